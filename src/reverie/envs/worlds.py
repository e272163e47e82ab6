"""A simulator with its agents: one for a Gymnasium env, and several for a PettingZoo env."""

import inspect
from collections.abc import Mapping
from typing import Any

from reverie.core import masks, spaces
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.envs.gym_wrappers import goal_functions, step_without_action, time_limit
from reverie.envs.mask_sources import mask_finder
from reverie.envs.seats import Seat


class World:
    """`begin` and `advance` write a tick into the seats, and return whether the episode is over."""

    def __init__(self, env: Any, seats: list[Seat]) -> None:
        self.env = env
        self.seats = seats

    @classmethod
    def spec_of(cls, env: Any) -> Spec:
        """Its `num_envs` is the number of seats."""
        raise NotImplementedError

    def begin(self, seed: int | None) -> bool:
        raise NotImplementedError

    def advance(self) -> bool:
        raise NotImplementedError


class GymWorld(World):
    def __init__(self, env: Any, seats: list[Seat]) -> None:
        super().__init__(env, seats)
        (self._seat,) = seats
        self._find_mask = mask_finder(env) if self._seat.arrays.takes_masks else None

    @classmethod
    def spec_of(cls, env: Any) -> Spec:
        check_spaces(env)
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=0)
        except TypeError:
            raise ReverieError(
                "The env's reset must take a seed: reset(self, *, seed=None, options=None)."
            ) from None
        return Spec(
            observation_space=env.observation_space,
            action_space=env.action_space,
            max_episode_steps=time_limit(env),
            goals=goal_functions(env),
        )

    def begin(self, seed: int | None) -> bool:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            raise ReverieError("The env's reset must return (observation, info), as Gymnasium's API has it.")
        return self._show(result[0], 0.0, False, False, result[1])

    def advance(self) -> bool:
        seat = self._seat
        result = self.env.step(seat.action()) if seat.deciding else step_without_action(self.env)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise ReverieError(
                "The env's step must return (observation, reward, terminated, truncated, info)."
            )
        return self._show(*result)

    def _show(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bool:
        if type(info) is not dict:
            info = as_info(info)
        # After a time limit the mask still counts, for the value to bootstrap from.
        if self._find_mask is not None and obs is not None and not terminated:
            mask = self._find_mask(obs, info)
            info = info if mask is None else {**info, masks.KEY: mask}
        return self._seat.show(obs, reward, terminated, truncated, info)


def as_info(info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping | None):
        raise ReverieError(f"The env's info must be a dict, not a {type(info).__name__}.")
    return info or {}


def check_spaces(holder: Any, prefix: str = "") -> None:
    for role in ("observation", "action"):
        space = getattr(holder, f"{prefix}{role}_space", None)
        if space is None:
            raise ReverieError(f"The env has no {prefix}{role}_space. Set one in its constructor.")
        spaces.check_supported(space, role)
