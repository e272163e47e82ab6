"""reverie check ENV"""

from dataclasses import asdict
from typing import Any

from reverie.cli.arguments import Outcome, describe_options, expect, split
from reverie.envs.check import CheckConfig, check_env
from reverie.envs.config import EnvConfig
from reverie.experiment.dry_run import check_env_name


def run(words: list[str]) -> Outcome:
    env, options = _parse(words)
    # First, since an option such as --env would clash with the call's own arguments.
    CheckConfig(**options)
    report = check_env(env, **options)
    return Outcome({"ok": report.ok, **asdict(report)}, str(report), 0 if report.ok else 2)


def validate(words: list[str]) -> None:
    env, options = _parse(words)
    check_env_name(env, EnvConfig(env_kwargs=CheckConfig(**options).env_kwargs))


def describe(words: list[str]) -> str:
    return describe_options("Options", CheckConfig.fields)


def _parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    operands, options = split(words, {"live"})
    return expect(operands, "ENV", 1)[0], options
