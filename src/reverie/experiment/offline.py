"""What a run settles when it learns from recorded steps alone, or goes on from a run that did."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from reverie.agents.anchor import USUAL_ANCHOR, AnchorOptions
from reverie.agents.bc import BCConfig
from reverie.agents.sac import SACConfig
from reverie.core.errors import warn
from reverie.envs.config import USUAL_COST_KEY
from reverie.envs.no_env import NO_ENV, NoEnv
from reverie.envs.wrappers import narrowed
from reverie.experiment import tensor_file
from reverie.experiment.demos import Demos
from reverie.experiment.policy_file import find_policy
from reverie.experiment.recipe import Recipe, merge

# Without them a cautious run's model would not fit the new agent, or would be trusted everywhere.
OF_A_CAUTIOUS_RUN = ("model", "cautious")
# The usual one would at once trade the learned policy for noise.
FIRST_TEMPERATURE = 0.001


def with_spaces_of(demos: Demos, recipe: Recipe) -> Recipe:
    """With no env, the data's spaces stand in for one."""
    if recipe.env != NO_ENV:
        return recipe
    config = recipe.env_config
    bounds = config.action_bounds
    may_choose = recipe.agent.source.can_use(Discrete(2)) and not bounds.given
    spec = demos.spec(may_choose, outcomes=not isinstance(recipe.agent_config, BCConfig))
    if isinstance(actions := spec.action_space, Box):
        ends = {end: list(getattr(bounds, end)) or _plain(getattr(actions, end)) for end in ("low", "high")}
        spec = replace(spec, action_space=narrowed(Box(-np.inf, np.inf, actions.shape), **ends))
        config = config.replace(action_bounds=ends)
    if recipe.run_config.columns.cost:
        config = config.replace(cost_key=config.cost_key or USUAL_COST_KEY)
    spec = replace(
        spec, max_episode_steps=config.max_episode_steps or spec.max_episode_steps, **config.info_spec
    )
    return replace(recipe, env=NoEnv(spec), env_config=config)


def _plain(bound: np.ndarray) -> list[float]:
    """In the fewest digits that give the same float32."""
    return [float(str(each)) for each in bound.ravel()]


def as_source_was(recipe: Recipe) -> Recipe:
    """With the settings of the `init_from` run that its weights depend on, unless the user has named them."""
    source = recipe.run_config.init_from
    if source is None:
        return recipe
    stored = tensor_file.load(find_policy(source), "policy")["settings"]
    if bounds := stored.get("action_bounds"):
        own = recipe.env_config
        if not own.action_bounds.given:
            recipe = replace(recipe, env_config=own.replace(action_bounds=bounds))
        elif own.action_bounds != own.replace(action_bounds=bounds).action_bounds:
            warn(f"{source} has other action_bounds, so its actions are stretched to fit these.")
    config = recipe.agent_config
    inherited = _inherited_from(stored, config)
    by_preset = {name.partition(".")[0] for name in recipe.preset_changes}
    merged = merge(
        inherited, {name: value for name, value in recipe.agent.options.items() if name not in by_preset}
    )
    changes = {name: merged[name] for name in inherited}
    return replace(recipe, agent_config=config.replace(**changes)) if changes else recipe


def _inherited_from(stored: dict[str, Any], config: Any) -> dict[str, Any]:
    inherited: dict[str, Any] = {}
    if stored.get("cautious") is True and "cautious" in config.fields:
        inherited = {name: stored[name] for name in OF_A_CAUTIOUS_RUN if not _names_code(stored[name])}
    if stored["flow"]["name"] != "offline":
        return inherited
    if isinstance(config, AnchorOptions):
        inherited["anchor"] = USUAL_ANCHOR
    if isinstance(config, SACConfig) and config.tune_temperature:
        inherited["temperature"] = FIRST_TEMPERATURE
    return inherited


def _names_code(setting: Any) -> bool:
    """A stored run is never trusted to say what is imported."""
    return any(mark in repr(list(setting.values())) for mark in ":<") if isinstance(setting, dict) else False
