"""How a run's actors come by their envs."""

from dataclasses import dataclass
from typing import Any

import gymnasium

from reverie.core.errors import ReverieError
from reverie.core.protocols import Env
from reverie.envs.config import EnvConfig
from reverie.envs.registry import FORCE_GYMNASIUM
from reverie.envs.source import EnvSource
from reverie.experiment.policy_file import load_policy
from reverie.experiment.recipe import Recipe
from reverie.flows.distributed import refuse_with_actors


@dataclass
class ActorEnv:
    """Opens the run's env on the CPU of any process. An id that this program registered travels with it."""

    env: Any
    config: EnvConfig
    default_slots: int
    registration: Any

    def __call__(self) -> Env:
        if self.registration is not None:
            gymnasium.registry[self.registration.id] = self.registration
        source = EnvSource(self.env, self.config)
        return source.open(self.default_slots, load_policy=lambda path: load_policy(path, {}))


def actor_env(recipe: Recipe, source: EnvSource) -> ActorEnv | None:
    """None if the run has no actors. It opens nothing, so a robot is not woken only to be refused."""
    if not getattr(recipe.agent.source.Config(**recipe.agent.options), "actors", 0):
        return None
    if not source.copyable:
        raise ReverieError(
            "Actors build their own copies of the env, which a live env, a bridge or an instance lacks. "
            "Pass an id or a function that builds it, or set actors=0."
        )
    run = recipe.run_config
    refuse_with_actors(
        record=bool(run.record),
        control_period=run.control_period is not None,
        train_between=run.train_between == "episodes",
    )
    registration = gymnasium.registry.get(source.name.removeprefix(FORCE_GYMNASIUM))
    return ActorEnv(
        recipe.env, recipe.env_config.replace(device="cpu"), recipe.default_num_envs, registration
    )
