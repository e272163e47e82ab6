"""Input scaling, encoders, layers, distributions and the optimiser."""
