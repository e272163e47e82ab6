"""Tuned settings for an agent on a task: one TOML file an agent, one table a task."""

import tomllib
from importlib import resources
from typing import Any

from reverie.core.devices import resolve_device
from reverie.core.errors import unknown
from reverie.envs.config import EnvConfig
from reverie.envs.registry import FORCE_GYMNASIUM
from reverie.envs.suites import suite_of
from reverie.envs.suites.base import simplified

FOR_GPU = "-gpu"
# For any env that has no preset of its own, if it is played against an opponent.
FOR_GAMES = "opponent"


def presets_of(agent: str) -> dict[str, dict[str, Any]]:
    """A table that is `like` an earlier one lists only what differs."""
    for file in resources.files(__name__).iterdir():
        if file.name == f"{agent}.toml":
            presets = tomllib.loads(file.read_text(encoding="utf-8"))
            for name, table in presets.items():
                if "like" in table:
                    presets[name] = presets[table.pop("like")] | table
            return presets
    return {}


def find_preset(
    agent: str, env: Any, choice: str, where: EnvConfig | None = None
) -> tuple[str, dict[str, Any]]:
    """The name and settings of a preset. `auto` takes the env's, if it has one."""
    presets = presets_of(agent)
    if choice.lower() == "auto":
        where = where or EnvConfig()
        for_games = [FOR_GAMES] if where.opponent is not None and FOR_GAMES in presets else []
        choice = next(iter(_suiting(env, where, presets) + for_games), "none")
    if choice.lower() == "none":
        return "none", {}
    if choice not in presets:
        raise unknown(f"preset of {agent}:", choice, ["auto", "none", *presets])
    return choice, presets[choice]


def _suiting(env: Any, where: EnvConfig, presets: dict[str, Any]) -> list[str]:
    """The presets that suit an env, the most specific first."""
    suite = suite_of(env)
    if suite is None:
        return [
            name for name in presets if isinstance(env, str) and name == env.removeprefix(FORCE_GYMNASIUM)
        ]
    if not suite.suits_presets(where.env_kwargs):
        return []
    wanted = [simplified(f"{suite.prefix}/{suite.task_of(env)}"), suite.prefix]
    if suite.runs_on_cuda(env, where.env_kwargs) and resolve_device(where.device).type == "cuda":
        wanted = [simplified(name + FOR_GPU) for name in wanted] + wanted
    return [name for each in wanted for name in presets if simplified(name) == each]
