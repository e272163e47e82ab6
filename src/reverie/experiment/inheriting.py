"""The settings that a run takes over from its `init_from`, unless the user has named them."""

from dataclasses import replace
from typing import Any

from reverie.agents.anchor import USUAL_ANCHOR, AnchorOptions
from reverie.agents.costs import CostOptions, cost_limit_of
from reverie.agents.model_based import ModelBasedConfig
from reverie.agents.sac import SACConfig
from reverie.core.errors import ReverieError, warn
from reverie.envs.config import USUAL_COST_KEY
from reverie.experiment import tensor_file
from reverie.experiment.policy_file import find_policy
from reverie.experiment.recipe import Recipe, merge
from reverie.experiment.sb3.archive import is_archive
from reverie.experiment.sb3.importing import inherited_options

# Without them a cautious run's model would not fit the new agent, or would be trusted everywhere.
OF_A_CAUTIOUS_RUN = ("model", "cautious")
# A policy from a log is narrower than the target entropy. A tuned temperature would rise until living
# cost more than it earned.
SOFT_ACTOR = {"temperature": 1e-4, "tune_temperature": False}


def as_source_was(recipe: Recipe) -> Recipe:
    source = recipe.run_config.init_from
    file = None if source is None else find_policy(source)
    if recipe.run_config.vec_normalize and not (file and is_archive(file)):
        raise ReverieError("vec_normalize is for an init_from that is a Stable-Baselines3 model's .zip.")
    if file is None:
        return recipe
    if is_archive(file):
        vec_normalize = recipe.run_config.vec_normalize
        options = inherited_options(file, vec_normalize, recipe.agent.name, recipe.agent_config)
        if "num_envs" in options:
            changes = {name: value for name, value in recipe.preset_changes.items() if name != "num_envs"}
            recipe = replace(recipe, default_num_envs=options.pop("num_envs"), preset_changes=changes)
        return _with(recipe, options)
    stored = tensor_file.load(file, "policy")["settings"]
    if bounds := stored.get("action_bounds"):
        own = recipe.env_config
        if not own.action_bounds.given:
            recipe = replace(recipe, env_config=own.replace(action_bounds=bounds))
        elif own.action_bounds != own.replace(action_bounds=bounds).action_bounds:
            warn(f"{source} has other action_bounds, so its actions are stretched to fit these.")
    recipe = _with_limit_of(stored, _with(recipe, _inherited_from(stored, recipe.agent_config)))
    _refuse_to_forget(stored, recipe)
    return recipe


def _with_limit_of(stored: dict[str, Any], recipe: Recipe) -> Recipe:
    """A limit holds until the user names another, or none."""
    limit = stored.get("cost_limit")
    if not isinstance(limit, int | float):
        return recipe
    if not isinstance(recipe.agent_config, CostOptions):
        if recipe.run_config.init_parts:
            return recipe
        raise ReverieError(
            f"{recipe.run_config.init_from} keeps a cost_limit of {limit:g}, which {recipe.agent.name} "
            "cannot. To take its weights all the same, name them as init_parts."
        )
    recipe = _with(recipe, {"cost_limit": limit})
    key = recipe.env_config.cost_key or stored.get("cost_key", USUAL_COST_KEY)
    return replace(recipe, env_config=recipe.env_config.replace(cost_key=key))


def _refuse_to_forget(stored: dict[str, Any], recipe: Recipe) -> None:
    """A model is fitted to the replay alone, so its first fit would replace what the source had learned."""
    config = recipe.agent_config
    is_at_stake = stored["flow"]["name"] == "offline" or cost_limit_of(config) is not None
    is_refitted = isinstance(config, ModelBasedConfig) and "fit_every" in stored
    if is_at_stake and is_refitted and recipe.run_config.demos is None:
        raise ReverieError(
            f"{recipe.agent.name} fits its model to all its steps, so with only a few new ones it would "
            f"forget what {recipe.run_config.init_from} learned. Pass that run's data too, as demos."
        )


def _with(recipe: Recipe, inherited: dict[str, Any]) -> Recipe:
    """They go before a preset."""
    if not inherited:
        return recipe
    by_preset = {name.partition(".")[0] for name in recipe.preset_changes}
    merged = merge(
        inherited, {name: value for name, value in recipe.agent.options.items() if name not in by_preset}
    )
    changes = {name: merged[name] for name in inherited}
    return replace(
        recipe,
        agent=replace(recipe.agent, options=recipe.agent.options | changes),
        agent_config=recipe.agent_config.replace(**changes),
        preset_changes={
            name: value
            for name, value in recipe.preset_changes.items()
            if name.partition(".")[0] not in changes
        },
    )


def _inherited_from(stored: dict[str, Any], config: Any) -> dict[str, Any]:
    inherited: dict[str, Any] = {}
    if stored.get("cautious") is True and "cautious" in config.fields:
        inherited = {name: stored[name] for name in OF_A_CAUTIOUS_RUN if not _names_code(stored[name])}
    if stored["flow"]["name"] != "offline":
        return inherited
    if isinstance(config, AnchorOptions):
        inherited["anchor"] = USUAL_ANCHOR
    if isinstance(config, SACConfig):
        inherited |= SOFT_ACTOR
    return inherited


def _names_code(setting: Any) -> bool:
    """A stored run is never trusted to say what is imported."""
    return any(mark in repr(list(setting.values())) for mark in ":<") if isinstance(setting, dict) else False
