"""Seeds, grids and searches over any option, on Optuna."""
