"""What brings an earlier release's checkpoint, policy file or `config.toml` up to date as it is read."""

import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from reverie.agents.base import AgentConfig, OffPolicyConfig
from reverie.core.protocols import State
from reverie.nets.policy_state import roles_by_name


@dataclass(frozen=True)
class OldDefault:
    """The value that runs had before they recorded an option. Every new run must record it."""

    option: str
    """Dotted for that of a part, as in `model.lr`."""
    value: Any
    """As `config.toml` holds it."""
    applies: Callable[[State], bool]
    """Whether a run with these settings has the option. Ask for a related option, such as `clip`, and not
    for the agent's name: a user's subclass has another."""
    of_agent: bool = True
    """False for an option of the run, the env or the flow."""


def _with_one_tick(checkpoint: State) -> None:
    """Version 1 showed ticks to the normalisers several at a time, and summed all metrics in the recorder."""
    flow = checkpoint["flow"]
    checkpoint["unobserved_ticks"] = flow.pop("_unseen", [])
    flow["row_sums"] = {}
    if "_rollouts" in flow:
        flow.setdefault("actors_started", 0)


def _with_env_attributes(checkpoint: State) -> None:
    """Version 1 gave each episode a seed of its own, and kept nothing of an env that outlives one."""
    checkpoint["scorer"]["env_attributes"] = None
    checkpoint |= {"recording": None, "unsaved": []}
    # A user's flow or agent may hold further collectors and envs.
    for table in _tables_in(checkpoint):
        if table.keys() >= {"seed", "step", "carry", "pending", "episodes", "env"}:
            table |= {"env_attributes": None, "env_faults": None, "was_cut": False}
        elif table.keys() >= {"seed", "logs", "live"}:
            for log in table["logs"]:
                was_played = bool(log["fingerprint"] or not log["over"])
                log |= {"is_seeded": True, "is_abandoned": not was_played, "start": None, "own": None}


def _tables_in(state: Any) -> list[State]:
    """Every dict of a nested state, itself included."""
    if isinstance(state, dict):
        return [state, *_tables_in(list(state.values()))]
    return [table for item in state for table in _tables_in(item)] if isinstance(state, list | tuple) else []


def _with_fences(state: State) -> None:
    """Version 1 kept no watch for outliers. Its statistics now say what is usual."""
    for key, value in list(state.items()):
        if re.search(r"converters\.\d+\.normalizer\.mean$", str(key)):
            owner = key.removesuffix("mean")
            fence = {name: torch.zeros_like(value) for name in ("evidence", "nearness", "largest")}
            fence["anchor"] = value.clone()
            fence["reach"] = state[owner + "variance"].sqrt()
            fence["taken"] = state[owner + "count"].expand(len(value)).clone()
            state |= {f"{owner}fence.{name}": each for name, each in fence.items()}
        elif re.search(r"(^|\.)rewards\.mean_square$", str(key)):
            owner = key.removesuffix("mean_square")
            ceiling = {name: torch.zeros_like(value) for name in ("peak", "largest")}
            ceiling["steps"] = torch.tensor(0)
            ceiling["peaks"] = value.sqrt().repeat(3)
            ceiling["limit"] = torch.tensor(1e15)
            state |= {f"{owner}ceiling.{name}": each for name, each in ceiling.items()}


def _checkpoint_2(checkpoint: State) -> None:
    _with_one_tick(checkpoint)
    _with_env_attributes(checkpoint)
    for table in _tables_in(checkpoint):
        _with_fences(table)


def _with_hooks(checkpoint: State) -> None:
    """Version 2 kept each optional feature's state in an attribute of the flow."""
    flow = checkpoint["flow"]
    hooks = {"diagnostics": flow.pop("vitals", None), "bonuses": flow.pop("bonuses", None)}
    warmup = {"demo_steps": flow.pop("demo_steps", 0), "starts_trained": flow.pop("starts_trained", False)}
    carry = flow["collector"]["carry"]
    if isinstance(carry, dict) and carry.keys() == {"before", "after"}:
        hooks["warmup"] = warmup
    elif warmup["demo_steps"] and "shape" not in flow:
        # Without a warm-up only the offline flow, which has a `shape`, took demos. So the count is a user's.
        flow["demo_steps"] = warmup["demo_steps"]
    flow["attached_hooks"] = {name: state for name, state in hooks.items() if state is not None}
    if "modeller" in flow:
        flow["model_trainer"] = trainer = flow.pop("modeller")
        trainer["mask_predictor"] = trainer.pop("legality")


def _with_codec(checkpoint: State) -> None:
    """Version 3 kept the range of SAC's rescaled values beside its critics, and not in its value codec."""
    for table in _tables_in(checkpoint):
        for key in [key for key in table if re.search(r"(^|\.)value_range\.(low|high)est_reward$", str(key))]:
            table[key.replace("value_range.", "codec.range.")] = table.pop(key)


def _with_roles(policy: State) -> None:
    """Version 1 did not say which weights are a critic's or an encoder's. Their names do."""
    roles: dict[str, dict[str, None]] = {}
    for name in policy["weights"]:
        attributes = name.split(".")
        for depth, attribute in enumerate(attributes):
            path = ".".join(attributes[: depth + 1])
            found = roles_by_name(attribute)
            if path == "world":
                found.append("model")
            if path == "planner" or (path == name and name.endswith((".value", "rewards.running"))):
                found.append("setting")
            for role in found:
                roles.setdefault(role, {})[path] = None
    policy["roles"] = {role: list(paths) for role, paths in roles.items()}


def _with_one_value(settings: State) -> None:
    """Runs once recorded two values for a setting with two names. The one that took effect is kept."""
    learner = settings.get("learner")
    if isinstance(learner, dict):
        shared = AgentConfig if "rollout_steps" in learner else OffPolicyConfig
        for name in learner.keys() & shared.fields.keys():
            if (name, learner[name]) != ("batch_size", "none"):
                settings[name] = learner.pop(name)
    for table in [settings, learner] if isinstance(learner, dict) else [settings]:
        noise = table.get("noise")
        if "epsilon" in table and isinstance(noise, dict) and noise.get("epsilon", "none") != "none":
            table["epsilon"] = noise["epsilon"]
    storage = settings.get("storage")
    if "priority_alpha" not in settings or not isinstance(storage, dict):
        return
    if storage["name"] == "reverie.storage.prioritized:PrioritizedReplay":
        # Its default alpha was recorded beside the agent's, and `prioritized` overwrote its beta.
        if storage.get("alpha") == 0.5 and settings["prioritized"]:
            storage["alpha"] = "none"
        if settings["prioritized"]:
            storage["beta"] = "none"
    for name in ("alpha", "beta"):
        if isinstance(storage.get(name), float) and 0 <= storage[name] <= 1:
            settings[f"priority_{name}"] = storage[name]


def _has_images(settings: State) -> bool:
    """A run settles `image_layout` if it has images, unless they differ in it."""
    return settings.get("image_layout", "auto") != "auto" or _name_of(settings, "encoder") == "combined"


def _name_of(settings: State, part: str) -> Any:
    choice = settings.get(part)
    return choice.get("name") if isinstance(choice, dict) else choice


# For each format: from a version to the function that rewrites its state, in place, as the next version's.
MIGRATIONS: dict[str, dict[int, Callable[[State], None]]] = {
    "checkpoint": {1: _checkpoint_2, 2: _with_hooks, 3: _with_codec},
    "policy": {1: _with_roles},
    "config": {},
}
# An `Experiment` records its envs by their classes, and goes on with a run only if they are the same.
RENAMED_ENVS = {
    "<object GymSlots>": "<object SyncEnv>",
    "<object Checked>": "<object SandboxedEnv>",
    "<object GymVector>": "<object SandboxedEnv>",
    "<object Guarded>": "<object SandboxedEnv>",
}
OLD_DEFAULTS: list[OldDefault] = [
    OldDefault("scale_images", False, _has_images),
    OldDefault("actor_trunk", False, lambda stored: "cautious_actor" in stored and _has_images(stored)),
    OldDefault(
        "learner.actor_trunk",
        False,
        lambda stored: "cautious_actor" in stored["learner"] and _has_images(stored),
    ),
    OldDefault("planner.polish", False, lambda stored: {"guesses", "damping"} <= stored["planner"].keys()),
    OldDefault("intrinsic.forward_weight", 0.0, lambda stored: _name_of(stored, "intrinsic") == "ride"),
    OldDefault("intrinsic.ride.forward_weight", 0.0, lambda stored: True),
]


def newest_version(kind: str) -> int:
    return max(MIGRATIONS[kind], default=0) + 1


def migrate(kind: str, version: int, state: State) -> None:
    """Rewrite `state`, which a file of this version held, as this release would have stored it."""
    for member in state.get("members", {}).values() if kind == "policy" else ():
        migrate(kind, version, member)
    for older in range(version, newest_version(kind)):
        MIGRATIONS[kind][older](state)
    settings = state if kind == "config" else state.get("settings", {})
    # Every agent that has a setting with two names records this option, since they have had one value.
    if "center_images" in settings and "scale_images" not in settings:
        _with_one_value(settings)
    for name in settings.keys() & {"env", "eval_env"}:
        settings[name] = RENAMED_ENVS.get(str(settings[name]), settings[name])
    for default in OLD_DEFAULTS:
        if _fill(settings, default) and kind == "policy" and default.of_agent:
            # A policy's agent is built from the listed options alone.
            name = default.option.partition(".")[0]
            if name not in state["agent_options"]:
                state["agent_options"].append(name)


def _fill(settings: State, default: OldDefault) -> bool:
    """Whether the settings lacked the option, and now have it."""
    *parts, name = default.option.split(".")
    table: Any = settings
    for part in parts:
        table = table.get(part) if isinstance(table, dict) else None
    if not isinstance(table, dict) or name in table or not default.applies(settings):
        return False
    table[name] = deepcopy(default.value)
    return True
