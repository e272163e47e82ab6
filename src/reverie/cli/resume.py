"""reverie resume RUN"""

from typing import Any

from reverie.agents.impala import ActorsConfig
from reverie.cli.arguments import Outcome, describe_options, expect, split, switches_of
from reverie.core.devices import resolve_device
from reverie.core.errors import unknown
from reverie.core.options import Option, nest
from reverie.envs.config import EnvConfig
from reverie.experiment.dry_run import check_env_name
from reverie.experiment.launch import relaunch
from reverie.experiment.recipe import OTHER_OPTIONS
from reverie.experiment.run_config import CHANGEABLE_ON_RESUME, RunConfig


def run(words: list[str]) -> Outcome:
    path, options = _parse(words)
    return Outcome(relaunch(path, options, ()).summary)


def validate(words: list[str]) -> None:
    # Whether the env's own options may change depends on the run.
    fields = _changeable() | {"env": "", "env_kwargs": EnvConfig.fields["env_kwargs"]}
    for name, value in nest(_parse(words)[1]).items():
        if name not in fields:
            raise unknown("option of resume:", name, fields)
        field = fields[name]
        if isinstance(field, Option):
            field.validate(name, value)
        if name == "device":
            resolve_device(value)
        if name in ("env", "eval_env") and value != "none":
            check_env_name(value, EnvConfig())


def describe(words: list[str]) -> str:
    return describe_options("What can change (--steps is the new total)", _changeable())


def _parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    operands, options = split(words, switches_of(RunConfig))
    return expect(operands, "RUN", 1)[0], options


def _changeable() -> dict[str, Option | str]:
    fields = ActorsConfig.fields | RunConfig.fields | EnvConfig.fields | OTHER_OPTIONS
    return {name: fields[name] for name in CHANGEABLE_ON_RESUME}
