"""Copies of a simulator: how to build one, what to warn of, and how many fill the slots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reverie.core.errors import ReverieError, warn
from reverie.core.records import Spec
from reverie.envs.gym_wrappers import normalizing_wrappers
from reverie.envs.registry import Request
from reverie.envs.simulator import world_kind
from reverie.envs.worlds import GymWorld

MAX_COPIES = 4096


@dataclass(frozen=True)
class Copies:
    build: Callable[[], Any]
    max_episode_steps: int | None

    def inspect(self, env: Any) -> Spec:
        """The spec of one copy."""
        kind = world_kind(env)
        if kind is None:
            raise already_batched()
        spec = kind.spec_of(env)
        warn_of_wrappers(env)
        if self.max_episode_steps in (None, spec.max_episode_steps):
            return spec
        if kind is not GymWorld:
            raise ReverieError("max_episode_steps cannot end one agent of a PettingZoo env. Limit it inside.")
        warn(
            f"max_episode_steps is {self.max_episode_steps:,}, but the env's own limit of "
            f"{spec.max_episode_steps:,} steps ends its episodes first. Raise that limit where it is built."
        )
        return spec

    @staticmethod
    def count(request: Request, seats: int, at_least: int = 1) -> int:
        """The copies for `request`, where each has so many agents."""
        slots = request.num_envs
        count = max(slots // seats, at_least)
        if request.insists and slots % seats:
            raise ReverieError(
                f"Each of the env's {seats} agents is a slot, so num_envs must be a multiple of {seats}, "
                f"not {slots}."
            )
        if request.insists and count * seats != slots:
            raise ReverieError(f"workers is {at_least}, but num_envs={slots} is only {slots // seats} envs.")
        if count > MAX_COPIES:
            raise ReverieError(f"num_envs is at most {MAX_COPIES * seats:,} for this env, not {slots:,}.")
        return count


def already_batched() -> ReverieError:
    return ReverieError("workers step Gymnasium or PettingZoo envs. This one is already a batch of slots.")


def warn_of_wrappers(env: Any) -> None:
    for wrapper in normalizing_wrappers(env):
        warn(
            f"Gymnasium's {wrapper} keeps its statistics in each copy of the env, so a saved policy lacks "
            "them, and an evaluation has others. Remove it: agents have normalize_obs and normalize_reward."
        )
