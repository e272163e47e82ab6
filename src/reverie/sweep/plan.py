"""From a user's arguments to a sweep's trials, and from a trial to the recipes of its runs."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from reverie.core.errors import ReverieError, unknown
from reverie.core.imports import name_of
from reverie.core.options import nest
from reverie.core.terminal import printable
from reverie.envs.config import EnvConfig
from reverie.envs.typed_options import declared_options
from reverie.experiment.config_file import storable
from reverie.experiment.recipe import OTHER_OPTIONS, Recipe, choose_agent, merge
from reverie.experiment.run_config import MACHINE_SETTINGS, UNRECORDED, RunConfig
from reverie.experiment.seeds import choose_seeds
from reverie.sweep.config import MOST_TRIALS, USUAL_TRIALS, SweepConfig, without_secrets
from reverie.sweep.space import SYNTAX, Axis, RangeAxis, dotted, label, parse_axis

EVALUATIONS_FOR_PRUNER = 10
NEVER_VARIED = {*SweepConfig.fields, *UNRECORDED, "seed", "config", "vary"}
# A point is what the study holds of a setting: a number for a range, and a label for a choice.
Point = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A grid's trial is one run. A search's trial is one setting, on each seed in turn."""

    config: SweepConfig
    axes: dict[str, Axis]
    seeds: list[int]
    agent: Any
    env: Any
    options: dict[str, Any]
    file: dict[str, Any]

    @classmethod
    def resolve(cls, agent: Any, env: Any, options: Mapping[str, Any], file: Mapping[str, Any]) -> "Plan":
        options, file = nest(options), nest(file)
        own = {
            name: each.pop(name) for each in (file, options) for name in SweepConfig.fields if name in each
        }
        for each in (file, options):
            # A sweep always goes on with what it finds.
            each.pop("resume_if_exists", None)
        named = {name: value for name, value in {"agent": agent, "env": env}.items() if value is not None}
        in_file = _take_varied(file, {})
        varied = _take_varied(options, named)
        fixed = dotted(options | named)
        varied = {name: given for name, given in in_file.items() if name not in fixed} | varied
        declared = {}
        if any(name.startswith("env_kwargs.") for name in varied):
            task = (file | options | named).get("env")
            declared = {f"env_kwargs.{name}": each for name, each in declared_options(task).items()}
        axes = {name: parse_axis(name, varied[name], declared.get(name)) for name in sorted(varied)}
        _check_names(agent, env, axes, options, file)
        if not varied and "seeds" not in own:
            raise ReverieError(
                "There is nothing to sweep. Add --seeds 5, say, or --vary.lr 1e-3 3e-4; "
                "in a file, that is lr = [1e-3, 3e-4] under [vary]."
            )
        config = _completed(SweepConfig(**own), axes)
        seeds = choose_seeds(config.seeds, RunConfig(seed=(file | options).get("seed", 0)).seed)
        plan = cls(config=config, axes=axes, seeds=seeds, agent=agent, env=env, options=options, file=file)
        plan._check_size()
        return plan

    @property
    def is_grid(self) -> bool:
        return self.config.sampler == "grid"

    @property
    def size(self) -> int:
        if not self.is_grid:
            return self.config.trials or USUAL_TRIALS
        return len(self.seeds) * math.prod(axis.size or 0 for axis in self.axes.values())

    @property
    def has_a_best(self) -> bool:
        """Scores on different tasks cannot be ranked."""
        return bool(self.axes) and "env" not in self.axes

    @property
    def fresh_seeds(self) -> list[int]:
        first = max(self.seeds) + 1
        return list(range(first, first + self.config.fresh_seeds))

    @property
    def first_point(self) -> Point:
        return {name: axis.probes()[0] for name, axis in self.axes.items()}

    def grid(self) -> list[Point]:
        points = itertools.product(*(axis.points() for axis in self.axes.values()))
        return [dict(zip(self.axes, each, strict=True)) for each in points]

    def grid_point(self, index: int) -> Point:
        return self.grid()[index // len(self.seeds)]

    def seeds_of(self, index: int) -> list[int]:
        return [self.seeds[index % len(self.seeds)]] if self.is_grid else self.seeds

    def values(self, point: Point) -> dict[str, Any]:
        return {name: axis.value(point[name]) for name, axis in self.axes.items() if name in point}

    def recipe(self, point: Point) -> Recipe:
        values = self.values(point)
        agent = values.pop("agent", self.agent)
        env = values.pop("env", self.env)
        recipe = Recipe.resolve(agent, env, merge(self.options, nest(values)), self.file)
        run = recipe.run_config
        if self.config.pruner == "none" or run.eval_every is not None or not run.eval_episodes:
            return recipe
        every = max(step_budget_of(recipe) // EVALUATIONS_FOR_PRUNER, 1)
        return replace(recipe, run_config=run.replace(eval_every=every))

    def record(self) -> dict[str, Any]:
        """All that a restart must keep, the same whether it was typed or read from a file."""
        recipe = self.recipe(self.first_point)
        settings = {
            "agent": recipe.agent.name,
            "env": name_of(recipe.env),
            "eval_env": "none" if recipe.eval_env is None else name_of(recipe.eval_env),
            "flow": {"name": recipe.flow.name, **recipe.flow.resolved()},
            **recipe.run_config.plain_values(),
            **recipe.env_config.record(),
            **recipe.agent_config.record(),
        }
        left_out = {*self.axes, *MACHINE_SETTINGS, *UNRECORDED}
        kept = {name: value for name, value in dotted(storable(settings)).items() if name not in left_out}
        own = self.config.record()
        return {
            **{f"vary.{name}": str(axis) for name, axis in self.axes.items()},
            **{name: own[name] for name in ("sampler", "pruner", "prune_after", "startup_trials")},
            "study": without_secrets(own["study"]),
            "seeds": self.seeds,
            **kept,
        }

    def _check_size(self) -> None:
        if self.size > MOST_TRIALS:
            raise ReverieError(
                f"This grid has {self.size:,} runs, and a sweep takes at most {MOST_TRIALS:,}. "
                "Vary less, or search it with --trials N."
            )
        if self.config.index is not None and self.config.index >= self.size:
            raise ReverieError(f"index must be from 0 to {self.size - 1}, not {self.config.index}.")


def step_budget_of(recipe: Recipe) -> int:
    """A run's steps. One that is limited by seconds counts as the agent's usual length."""
    return int(recipe.run_config.steps or recipe.agent.source.default_steps)


def labels_of(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{each:.6g}" if isinstance(each, float) else label(each) for name, each in values.items()}


def in_words(values: Mapping[str, Any]) -> str:
    return printable(" ".join(f"{name}={each}" for name, each in labels_of(values).items()))


def _take_varied(options: dict[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
    table = options.pop("vary", None)
    if table is not None and not isinstance(table, Mapping):
        raise ReverieError(f"Say what to vary, as in --vary.lr, or lr = ... under [vary]. {SYNTAX}")
    varied = dotted(table or {})
    fixed = dotted(options | dict(named))
    for name in varied:
        if name in NEVER_VARIED:
            raise ReverieError(
                f"{name} cannot be varied. Use seeds for seeds; in a file, write the rest above [vary]."
            )
        if name in fixed:
            hint = ", and name the env with --env" if name == "agent" and "env" not in fixed else ""
            raise ReverieError(f"{name} is both set and varied. Leave out one of the two{hint}.")
    return varied


def _check_names(
    agent: Any, env: Any, axes: Mapping[str, Axis], options: Mapping[str, Any], file: Mapping[str, Any]
) -> None:
    """A misspelt option may be one of the sweep's, which a recipe would not suggest."""
    if "agent" in axes:
        agent = axes["agent"].value(axes["agent"].probes()[0])
    agent = agent or file.get("agent")
    has_env = env is not None or "env" in axes or "env" in file or "demos" in {**file, **options}
    if agent is None or not has_env:
        raise ReverieError("Name an agent and an env, as in: reverie sweep ppo CartPole-v1 --seeds 5")
    chosen = choose_agent(agent)
    known = [*chosen.source.Config.names(), *RunConfig.fields, *EnvConfig.fields, *OTHER_OPTIONS]
    for name in (*options, *file):
        if name not in (*known, "agent", "env"):
            raise unknown(f"option of a sweep of {chosen.name}:", name, [*known, *SweepConfig.fields, "vary"])


def _completed(config: SweepConfig, axes: Mapping[str, Axis]) -> SweepConfig:
    sampler = config.sampler
    if sampler == "auto":
        has_range = any(isinstance(axis, RangeAxis) for axis in axes.values())
        sampler = "tpe" if has_range or config.trials is not None else "grid"
    if sampler != "grid":
        if not axes:
            raise ReverieError(
                "A search needs something to vary, such as --vary.lr log:1e-4:1e-2; "
                'in a file, that is lr = "log:1e-4:1e-2" under [vary].'
            )
        if "env" in axes:
            raise ReverieError("A search cannot rank scores on different envs. Vary env in a grid.")
        return config.replace(sampler=sampler, pruner="median" if config.pruner == "auto" else config.pruner)
    for name, axis in axes.items():
        if axis.size is None:
            raise ReverieError(f"A grid cannot try all of vary.{name}, {axis}. List its values, or search.")
    if config.pruner not in ("auto", "none") or config.prune_after is not None:
        raise ReverieError("A grid trains every run to its end. To prune, search with --trials N.")
    return config.replace(sampler=sampler, pruner="none")
