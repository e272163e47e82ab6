"""A run with no env: the spaces of its recorded steps stand in for one."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Discrete

from reverie.agents.bc import BCConfig
from reverie.agents.costs import cost_limit_of
from reverie.core.errors import ReverieError
from reverie.envs.config import USUAL_COST_KEY
from reverie.envs.no_env import NO_ENV, NoEnv
from reverie.envs.wrappers import narrowed
from reverie.experiment.demos import Demos
from reverie.experiment.recipe import Recipe


def with_spaces_of(demos: Demos, recipe: Recipe) -> Recipe:
    """With no env, the data's spaces stand in for one."""
    if recipe.env != NO_ENV:
        return recipe
    config = recipe.env_config
    bounds = config.action_bounds
    may_choose = recipe.agent.source.can_use(Discrete(2)) and not bounds.given
    outcomes = not isinstance(recipe.agent_config, BCConfig)
    spec = demos.spec(may_choose, outcomes=outcomes, is_bounded=bool(bounds.low and bounds.high))
    if isinstance(actions := spec.action_space, Box):
        ends = {end: list(getattr(bounds, end)) or _plain(getattr(actions, end)) for end in ("low", "high")}
        spec = replace(spec, action_space=narrowed(Box(-np.inf, np.inf, actions.shape), **ends))
        config = config.replace(action_bounds=ends)
    columns = recipe.run_config.columns
    has_episodes = columns.episode or config.max_episode_steps or not columns.given
    if cost_limit_of(recipe.agent_config) is not None and not has_episodes:
        raise ReverieError(
            "cost_limit bounds the cost of an episode, and the log names none. "
            "Say for how many steps it holds, as max_episode_steps."
        )
    if columns.cost:
        config = config.replace(cost_key=config.cost_key or USUAL_COST_KEY)
    spec = replace(
        spec, max_episode_steps=config.max_episode_steps or spec.max_episode_steps, **config.info_spec
    )
    return replace(recipe, env=NoEnv(spec), env_config=config)


def _plain(bound: np.ndarray) -> list[float]:
    """In the fewest digits that give the same float32."""
    return [float(str(each)) for each in bound.ravel()]
