"""The defaults that follow from a tensor simulator, which shows what it is only once it is open."""

import math
from dataclasses import replace

from reverie.agents.memory import CriticOptions
from reverie.core import spaces
from reverie.core.errors import warn
from reverie.core.records import Spec
from reverie.experiment.presets import presets_of
from reverie.experiment.recipe import Recipe

MANY_SLOTS = "many-slots"
FEWEST_OF_MANY = 256
# In that preset they are for its own `num_envs`, and grow with the slots.
PER_SLOT = ("steps", "rollout_steps", "batch_size")
ACTING_GROUP, CRITIC_GROUP = "policy", "critic"


def for_slots(recipe: Recipe, slots: int, is_simulator: bool) -> Recipe:
    """With the preset for many slots, if it was named or suits the simulator, and sized for these."""
    preset = presets_of(recipe.agent.name).get(MANY_SLOTS)
    suits = is_simulator and recipe.may_take_preset and slots >= FEWEST_OF_MANY
    if preset is None or not (suits or recipe.preset == MANY_SLOTS):
        return recipe
    given = {*recipe.agent.options, *recipe.run_config.given} - set(recipe.preset_changes)
    given |= {"num_envs", *["steps"] * (recipe.run_config.seconds is not None)}
    sized = preset | {name: math.ceil(preset[name] * slots / preset["num_envs"]) for name in PER_SLOT}
    changes = {name: value for name, value in sized.items() if name not in given}
    if "lr" in given and recipe.agent_config.lr.changes:
        changes.pop("desired_kl", None)
    of_run = {name: changes[name] for name in changes.keys() & {"steps"}}
    return replace(
        recipe,
        agent_config=recipe.agent_config.replace(**{name: changes[name] for name in changes.keys() - of_run}),
        run_config=recipe.run_config.replace(**of_run),
        preset=MANY_SLOTS,
        preset_changes=changes,
    )


def for_groups(recipe: Recipe, spec: Spec) -> Recipe:
    """Isaac Lab's group `critic` holds what the real robot will not know."""
    config = recipe.agent_config
    if not {ACTING_GROUP, CRITIC_GROUP} <= set(spaces.children(spec.observation_space) or ()):
        return recipe
    if not isinstance(config, CriticOptions):
        warn(f"{recipe.agent.name} has no critic_only, so its policy reads the group '{CRITIC_GROUP}' too.")
        return recipe
    if "critic_only" in config.given:
        return recipe
    return replace(recipe, agent_config=config.replace(critic_only=[CRITIC_GROUP]))
