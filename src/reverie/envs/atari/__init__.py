"""Atari 2600 games, with the standard preprocessing."""

from reverie.envs.atari.consoles import Consoles

__all__ = ["Consoles"]
