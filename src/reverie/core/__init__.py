"""Records, protocols and formulas that every other part builds on."""
