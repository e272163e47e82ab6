"""What brings an earlier release's checkpoint, policy file or `config.toml` up to date as it is read."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from reverie.core.protocols import State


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
    collector = checkpoint["flow"]["collector"]
    collector |= {"env_attributes": None, "env_faults": None, "was_cut": False}
    checkpoint["scorer"]["env_attributes"] = None
    checkpoint["recording"] = None
    env = collector["env"]
    while isinstance(env, dict) and env.keys() in ({"env"}, {"env", "stack"}):
        env = env["env"]
    if isinstance(env, dict) and env.keys() >= {"seed", "logs", "live"}:
        for log in env["logs"]:
            was_played = bool(log["fingerprint"] or not log["over"])
            log |= {"seeded_at": log["number"], "is_abandoned": not was_played, "start": None, "own": None}


def _checkpoint_2(checkpoint: State) -> None:
    _with_one_tick(checkpoint)
    _with_env_attributes(checkpoint)


# For each format: from a version to the function that rewrites its state, in place, as the next version's.
MIGRATIONS: dict[str, dict[int, Callable[[State], None]]] = {
    "checkpoint": {1: _checkpoint_2},
    "policy": {},
    "config": {},
}
OLD_DEFAULTS: list[OldDefault] = []


def newest_version(kind: str) -> int:
    return max(MIGRATIONS[kind], default=0) + 1


def migrate(kind: str, version: int, state: State) -> None:
    """Rewrite `state`, which a file of this version held, as this release would have stored it."""
    for older in range(version, newest_version(kind)):
        MIGRATIONS[kind][older](state)
    settings = state if kind == "config" else state.get("settings", {})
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
