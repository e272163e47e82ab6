"""Hyperparameter sweeps on Optuna: seeds, grids and searches over any option."""
