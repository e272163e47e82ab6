"""reverie train AGENT ENV"""

from typing import Any

from reverie import api
from reverie.agents import AGENTS
from reverie.agents.base import AgentConfig
from reverie.cli.arguments import Outcome, describe_options, split, with_agent_and_env
from reverie.core.options import Options, nest
from reverie.core.parts import PartOption
from reverie.envs.config import EnvConfig
from reverie.experiment.dry_run import check_training, check_unread
from reverie.experiment.recipe import OTHER_OPTIONS, choose_agent
from reverie.experiment.run_config import RunConfig
from reverie.experiment.seeds import JOBS

SEVERAL_RUNS: dict[str, Any] = {
    "seeds": "Train on this many seeds, or on a list such as 0,3,7, each in OUT/seed-N.",
    "jobs": JOBS,
}
SCHEDULES = "\nA rate such as --lr also takes a schedule: linear:1e-3:0, or cosine:1:0.05:20% (of the run)."
PARTS = "Name a part before --help to see its options. --no-NAME turns a switch off."


def run(words: list[str]) -> Outcome:
    options = _parse(words)
    if "seeds" in options:
        return Outcome({"runs": api.train_seeds(**options)})
    return Outcome(api.train(**options).summary)


def validate(words: list[str]) -> None:
    check_unread(_parse(words), check_training)


def describe(words: list[str]) -> str:
    sections = [
        describe_options("Run", RunConfig.fields | OTHER_OPTIONS | SEVERAL_RUNS),
        describe_options("Env", EnvConfig.fields),
    ]
    operands, options = split(words)
    if not operands:
        agents = f"\nAgents: {', '.join(AGENTS)}. `reverie train AGENT --help` has its options."
        return "\n".join([*sections, agents])
    agent = choose_agent(operands[0])
    own = describe_options(agent.name, _with_parts(agent.source.Config, nest(options)))
    return "\n".join([*sections, own, SCHEDULES, PARTS])


def _parse(words: list[str]) -> dict[str, Any]:
    return with_agent_and_env(words, RunConfig, EnvConfig, AgentConfig)


def _with_parts(config: type[Options], chosen: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, field in config.fields.items():
        fields[name] = field
        if isinstance(field, PartOption):
            members = field.validate(name, chosen.get(name, field.default)).members
            for part in members:
                prefix = name if len(members) == 1 else f"{name}.{part.short_name}"
                fields |= {f"{prefix}.{key}": value for key, value in part.declared().items()}
    return fields
