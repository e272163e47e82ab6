"""reverie sweep AGENT ENV"""

from typing import Any

from reverie.agents.base import AgentConfig
from reverie.cli.arguments import Outcome, describe_options, with_agent_and_env
from reverie.envs.config import EnvConfig
from reverie.experiment.dry_run import check_unread
from reverie.experiment.run_config import RunConfig
from reverie.sweep.config import SweepConfig
from reverie.sweep.entry import run_sweep
from reverie.sweep.plan import Plan
from reverie.sweep.validation import check_choices

OTHER_OPTIONS = {
    "vary.OPTION": "Choices or a range for any hyperparameter or other option of `reverie train`.",
    "config": "A TOML file with the same names. What is varied goes under [vary].",
}
EXAMPLES = """
To vary:
  --vary.gamma 0.9 0.99       Choices. A list is one word: --vary.hidden 64,64 256,256
  --vary.lr log:1e-4:1e-2     A range on a log scale; int-log:16:512 for whole numbers
  --vary.clip uniform:0.1:0.4 A range, with :STEP at its end if you like
  --vary.epochs int:2:10      Whole numbers, likewise

Every other option is passed to each run: see `reverie train AGENT --help`."""


def run(words: list[str]) -> Outcome:
    return Outcome(run_sweep(**_parse(words)))


def validate(words: list[str]) -> None:
    options = _parse(words)
    # The file may be what says what to vary.
    file = {"seeds": 1} if "config" in options else {}
    check_unread(options, lambda agent, env, rest: check_choices(Plan.resolve(agent, env, rest, file)))


def describe(words: list[str]) -> str:
    return "\n".join([describe_options("Options", OTHER_OPTIONS | SweepConfig.fields), EXAMPLES])


def _parse(words: list[str]) -> dict[str, Any]:
    return with_agent_and_env(words, SweepConfig, RunConfig, EnvConfig, AgentConfig)
