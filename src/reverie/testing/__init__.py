"""The suite that every agent passes. Run it on your own: `reverie.testing.check_agent(MyAgent)`.

Each check takes an agent as `reverie.train` does, with any options, and raises AssertionError.
"""

from reverie.testing.checks import (
    check_agent,
    check_delayed_reward,
    check_learning,
    check_loading,
    check_memory,
    check_pixels,
    check_resume,
    check_seeding,
    check_value,
)
from reverie.testing.pauses import Pauses
from reverie.testing.tasks import Constant, Delayed, Match, Recall, Spot

__all__ = [
    "Constant",
    "Delayed",
    "Match",
    "Pauses",
    "Recall",
    "Spot",
    "check_agent",
    "check_delayed_reward",
    "check_learning",
    "check_loading",
    "check_memory",
    "check_pixels",
    "check_resume",
    "check_seeding",
    "check_value",
]
