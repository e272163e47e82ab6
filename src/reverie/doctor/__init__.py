"""Says what is wrong with a run, from its records alone, and whether the installation works."""
