"""What a run shows and writes down: console, metrics, curve and video."""
