"""Where experience is kept: one write cursor a slot, and raw observations and rewards."""
