"""reverie check ENV"""

from dataclasses import asdict

from reverie.cli.arguments import Outcome, describe_options, expect, split
from reverie.envs.check import CheckConfig, check_env


def run(words: list[str]) -> Outcome:
    operands, options = split(words, {"live"})
    (env,) = expect(operands, "ENV", 1)
    # First, since an option such as --env would clash with the call's own arguments.
    CheckConfig(**options)
    report = check_env(env, **options)
    return Outcome({"ok": report.ok, **asdict(report)}, str(report), 0 if report.ok else 2)


def describe(words: list[str]) -> str:
    return describe_options("Options", CheckConfig.fields)
