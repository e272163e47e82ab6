"""reverie match PLAYER PLAYER ..."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from reverie.analysis.match import ENV_OPTIONS, MatchConfig, check_players, match
from reverie.cli.arguments import Outcome, describe_options, refuse_unknown, split, switches_of
from reverie.core.options import nest
from reverie.envs.config import EnvConfig
from reverie.envs.screen import render_without_screen
from reverie.experiment.dry_run import UNKNOWN_ENV, check_env_name
from reverie.monitor.video import check_video_path

PLAYERS = "\nA player is a run, a policy file, module:function or random."
OPTIONS: dict[str, Any] = {
    "env": "The game; by default that of the first trained player.",
    **MatchConfig.fields,
    **{name: EnvConfig.fields[name] for name in ENV_OPTIONS},
}


def run(words: list[str]) -> Outcome:
    players, options = _parse(words)
    if "video" in options:
        render_without_screen()
    played = match(players, **options)
    written = f"\nWrote {options['video']}" if "video" in options else ""
    return Outcome(asdict(played), f"{played}{written}")


def validate(words: list[str]) -> None:
    players, options = _parse(words)
    check_players(players)
    env = options.pop("env", UNKNOWN_ENV)
    check_env_name(env, EnvConfig(**{name: options.pop(name) for name in ENV_OPTIONS if name in options}))
    if (video := MatchConfig(**options).video) is not None:
        check_video_path(Path(video))


def describe(words: list[str]) -> str:
    return "\n".join([PLAYERS, describe_options("Options", OPTIONS)])


def _parse(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    players, options = split(words, switches_of(EnvConfig))
    options = nest(options)
    refuse_unknown(options, OPTIONS)
    return players, options
