"""Tuned settings for an agent on a task: one TOML file an agent, one table a task."""

import tomllib
from importlib import resources
from typing import Any

from reverie.core.errors import unknown
from reverie.envs.atari.games import PREFIX, game_of
from reverie.envs.registry import FORCE_GYMNASIUM


def presets_of(agent: str) -> dict[str, dict[str, Any]]:
    for file in resources.files(__name__).iterdir():
        if file.name == f"{agent}.toml":
            return tomllib.loads(file.read_text(encoding="utf-8"))
    return {}


def find_preset(agent: str, env: Any, choice: str) -> tuple[str, dict[str, Any]]:
    """The name and settings of a preset. `auto` takes the env's, if it has one."""
    presets = presets_of(agent)
    if choice.lower() == "auto":
        choice = next((name for name in _names_for(env) if name in presets), "none")
    if choice.lower() == "none":
        return "none", {}
    if choice not in presets:
        raise unknown(f"preset of {agent}:", choice, ["auto", "none", *presets])
    return choice, presets[choice]


def _names_for(env: Any) -> list[str]:
    """The presets that suit an env, the most specific first."""
    if game := game_of(env):
        return [PREFIX + game[0], PREFIX.rstrip("/")]
    return [env.removeprefix(FORCE_GYMNASIUM)] if isinstance(env, str) else []
