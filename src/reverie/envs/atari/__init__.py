"""Atari 2600 games, with the standard preprocessing."""
