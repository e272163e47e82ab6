"""The option `cost_limit`, for the agents that can keep one."""

from typing import Any

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.nets.multiplier import Multiplier

MARGIN = 0.03


class CostOptions(Options):
    cost_limit: float | None = option(
        None, "The most that an episode's summed info['cost'] may be, on average."
    )


def aim_of(limit: float) -> float:
    """Aiming at the limit itself would break it every other time."""
    return limit - MARGIN * abs(limit)


def cost_limit_of(config: Any) -> float | None:
    """An agent of a user's may have an option of the same name."""
    return config.cost_limit if isinstance(config, CostOptions) else None


def multiplier_for(config: Any) -> Multiplier | None:
    if config.cost_limit is None:
        return None
    for name in ("clip_reward", "reward_free"):
        if getattr(config, name):
            raise ReverieError(
                f"cost_limit takes a price for the cost off each reward, which {name} would undo."
            )
    return Multiplier(aim_of(config.cost_limit))
