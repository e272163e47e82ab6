"""docs/options.md, from the classes that validate the options."""

from collections.abc import Mapping
from typing import Any

from manual.option_tables import FUNCTIONS, declarations, option_table, options_of, own_docstring
from manual.text import page
from reverie.agents import AGENTS
from reverie.analysis.comparison import CompareConfig
from reverie.api import EvaluationConfig
from reverie.cli import compare, export, sweep, train
from reverie.cli import eval as evaluation
from reverie.copilot.answer import AskConfig
from reverie.core.options import Options
from reverie.core.parts import Part, PartOption
from reverie.deploy.publish import PushConfig
from reverie.envs.check import CheckConfig
from reverie.envs.config import EnvConfig
from reverie.envs.suites import SUITES
from reverie.envs.suites.bridge import BridgeTask
from reverie.experiment.recipe import OTHER_OPTIONS, choose_agent
from reverie.experiment.run_config import RunConfig
from reverie.flows import FLOWS
from reverie.sweep.config import SweepConfig

INTRODUCTION = """\
An option has [one name](training.md#options) in Python (`num_envs=16`), on the command line
(`--num-envs 16`) and in a TOML file. A [preset](training.md#presets) may change the defaults below. `none`
turns a limit off, or leaves the value to Reverie. Some follow a [schedule](training.md#schedules).
The [glossary](glossary.md) explains slot, tick, flow and carry, and lists hyperparameters by their usual
names."""
AGENT_TABLES = """\
Each table has all the hyperparameters of one agent, its own first. Every agent also takes the options of
[a run](#options-of-a-run) and of [an env](#options-of-an-env). [Agents](agents.md) says which to choose."""
COMMANDS: dict[str, Mapping[str, Any]] = {
    "Options of a run": RunConfig.fields | OTHER_OPTIONS | train.SEVERAL_RUNS,
    "Options of an env": EnvConfig.fields,
    "Options of eval": EvaluationConfig.fields | evaluation.OWN_OPTIONS,
    "Options of check": CheckConfig.fields,
    "Options of a sweep": sweep.OTHER_OPTIONS | SweepConfig.fields,
    "Options of compare": CompareConfig.fields | {"out": compare.OUT},
    "Options of export": export.OPTIONS,
    "Options of hub push": PushConfig.fields,
    "Options of ask": AskConfig.fields,
}
# A heading for each kind of part, and the noun that follows each part's name.
PARTS = {
    "encoder": ("Encoders", "encoder"),
    "memory": ("Memories", "memory"),
    "network": ("Network layouts", "layout"),
    "distribution": ("Distributions", "distribution"),
    "storage": ("Storages", "storage"),
    "noise": ("Exploration noise", "noise"),
    "augment": ("Augmentations", "augmentation"),
    "intrinsic": ("Intrinsic rewards", "bonus"),
    "model": ("Models", "model"),
    "planner": ("Planners", "planner"),
    "flow": ("Flows", "flow"),
    "log_to": ("Trackers", "tracker"),
}


def options_page() -> str:
    blocks = ["# Options", INTRODUCTION]
    for heading, options in COMMANDS.items():
        blocks += [f"## {heading}", option_table(options)]
    agents = {name: choose_agent(name).source for name in AGENTS}
    blocks += ["## Agents", AGENT_TABLES]
    for name, agent in agents.items():
        blocks += _agent(name, agent)
    catalogs = _catalogs([RunConfig, *(agent.Config for agent in agents.values())])
    for kind in sorted(catalogs, key=list(PARTS).index):
        blocks += _parts(kind, catalogs[kind])
    blocks += ["## Suites", "See [Suites](suites.md), [Atari](atari.md) and [Game engines](engines.md)."]
    for suite in (*SUITES, BridgeTask):
        blocks += _suite(suite)
    return page(blocks)


def _agent(name: str, agent: Any) -> list[str]:
    defaults = f"By default `steps` is {agent.default_steps:,} and `num_envs` is {agent.default_num_envs}."
    return [f"### {name}", f"{_summary(agent)}\n{defaults}", option_table(declarations(agent.Config))]


def _suite(suite: Any) -> list[str]:
    if not suite.Config.fields:
        return []
    about = f"For envs such as `{suite.prefix}/{suite.example}`."
    return [f"### {suite.prefix} envs", about, option_table(declarations(suite.Config), "env_kwargs.")]


def _catalogs(configs: list[type[Options]]) -> dict[str, dict[str, Any]]:
    """Every built-in part by its kind. A learner is an agent, and so has its section already."""
    catalogs: dict[str, dict[str, Any]] = {"flow": dict(FLOWS)}
    for config in configs:
        for kind, option in config.fields.items():
            if isinstance(option, PartOption) and kind not in (*FUNCTIONS, "learner"):
                catalogs.setdefault(kind, {}).update(option.catalog)
    return catalogs


def _parts(kind: str, catalog: dict[str, Any]) -> list[str]:
    heading, noun = PARTS[kind]
    sections = []
    without_options = []
    for name in [name for name, source in catalog.items() if source is not None]:
        part = Part.choose(kind, catalog, name)
        if options := options_of(part):
            sections += [f"### {name} {noun}", _summary(part.source), option_table(options, f"{kind}.")]
        else:
            without_options.append(f"- `{name}`: {_summary(part.source)}")
    choosing = f"The option `{kind}` chooses among them."
    if without_options:
        choosing += " These have no options:"
    return [f"## {heading}", choosing, "\n".join(without_options), *sections]


def _summary(thing: Any) -> str:
    if not own_docstring(thing):
        raise ValueError(f"{thing.__name__} needs a docstring, for the manual.")
    return " ".join(own_docstring(thing).partition("\n\n")[0].split())
