"""How a run's actors open their envs."""

from collections.abc import Callable
from functools import partial

from reverie.core.errors import ReverieError
from reverie.core.protocols import Env
from reverie.envs.source import EnvSource, PortableSource
from reverie.experiment.policy_file import load_policy
from reverie.experiment.recipe import Recipe
from reverie.flows.distributed import refuse_with_actors


def actor_env(recipe: Recipe, source: EnvSource) -> Callable[[], Env] | None:
    """None if the run has no actors. It opens nothing, so a robot is not woken only to be refused."""
    if not getattr(recipe.agent_config, "actors", 0):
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
    return partial(_open, PortableSource(recipe.env, recipe.env_config), recipe.default_num_envs)


def _open(source: PortableSource, default_slots: int) -> Env:
    return source().open(default_slots, load_policy=lambda path: load_policy(path, {}))
