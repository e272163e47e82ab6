"""reverie resume RUN"""

from reverie.agents.impala import ActorsConfig
from reverie.cli.arguments import Outcome, describe_options, expect, split, switches_of
from reverie.envs.config import EnvConfig
from reverie.experiment.launch import relaunch
from reverie.experiment.recipe import OTHER_OPTIONS
from reverie.experiment.run_config import CHANGEABLE_ON_RESUME, RunConfig


def run(words: list[str]) -> Outcome:
    operands, options = split(words, switches_of(RunConfig))
    (path,) = expect(operands, "RUN", 1)
    return Outcome(relaunch(path, options, ()).summary)


def describe(words: list[str]) -> str:
    fields = ActorsConfig.fields | RunConfig.fields | EnvConfig.fields | OTHER_OPTIONS
    changeable = {name: fields[name] for name in CHANGEABLE_ON_RESUME}
    return describe_options("What can change (--steps is the new total)", changeable)
