"""`compare`: from sources of scores to every statistic of every agent."""

import codecs
import itertools
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np

from reverie.analysis import statistics
from reverie.analysis.caveats import caveats, grouped, named, refuse_faults
from reverie.analysis.references import Span, spans_of
from reverie.analysis.scores import BUDGET_TOLERANCE, Score, read_scores
from reverie.analysis.statistics import Estimate, IntervalConfig
from reverie.core.errors import ReverieError, warn
from reverie.core.options import option
from reverie.core.tables import Decimal, Dialect

MOST_AGENTS = 100
# With more, the pairs would grow as their square, so the best agent is paired with each of the others.
MOST_AGENTS_IN_PAIRS = 6
THRESHOLDS = 81
# A table does not say how many slots its runs had.
TABLE_SLACK = 0.002
CURVE_POINTS = 20

ByAgent = dict[str, dict[str, list[Score]]]


class CompareConfig(IntervalConfig):
    normalize: str = option(
        "none", "none, minmax, human (Atari), or a table of each env's low and high score."
    )
    by: tuple[str, ...] = option((), "Options, or a table's columns, to group the runs by.")
    at_steps: int | None = option(None, "Take each run's score at this budget.", low=1)
    decimal: Decimal = option("auto", "The decimal mark of the tables, where their numbers leave it open.")
    encoding: str | None = option(
        None, "The tables' text encoding, such as cp1251 or gbk; by default Unicode or cp1252."
    )

    def check(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ReverieError(f"There is no encoding '{self.encoding}'. Name one such as cp1251.") from None


@dataclass(kw_only=True)
class Comparison:
    """What `compare` returns."""

    config: CompareConfig
    tasks: list[str]
    """The tasks that every agent has. Everything but `per_task` is over these, and normalised."""
    agents: dict[str, dict[str, Estimate]]
    """An `Estimate` by agent and metric, as in `agents["ppo"]["iqm"]`."""
    per_task: dict[str, dict[str, list[float]]]
    """The raw scores, by agent and task."""
    thresholds: list[float]
    profiles: dict[str, Estimate]
    improvement: dict[tuple[str, str], Estimate]
    """The probability that the first agent beats the second."""
    curve_axis: str = "steps"
    curve_points: list[float] = field(default_factory=list)
    curves: dict[str, Estimate] = field(default_factory=dict)
    warnings: list[str]

    def __str__(self) -> str:
        # These two modules need this one.
        from reverie.analysis.text import for_terminal

        return for_terminal(self)

    def _repr_html_(self) -> str:
        from reverie.analysis.output import for_notebook

        return for_notebook(self)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        pairs = self.improvement.items()
        return {
            "agents": {name: _plain(metrics) for name, metrics in self.agents.items()},
            "tasks": self.tasks,
            "settings": self.config.record(),
            "per_task": self.per_task,
            "profiles": {"thresholds": self.thresholds, "agents": _plain(self.profiles)},
            "improvement": [
                {"agent": first, "over": second, **asdict(each)} for (first, second), each in pairs
            ],
            "curves": {"axis": self.curve_axis, "points": self.curve_points, "agents": _plain(self.curves)},
            "warnings": self.warnings,
        }


def compare_sources(sources: Any, config: CompareConfig) -> Comparison:
    many = isinstance(sources, Iterable) and not isinstance(sources, str | PathLike)
    by = [name.replace("-", "_") for name in config.by]
    dialect = Dialect(config.decimal, config.encoding)
    warnings: list[str] = []
    scores = read_scores(list(sources) if many else [sources], by, dialect, warnings)
    if not scores:
        raise ReverieError("Name the run folders or the table to compare.")
    refuse_faults(scores)
    if config.at_steps is not None:
        scores = _at_budget(scores, config.at_steps, warnings)
    warnings += caveats(scores)
    agents = grouped(scores, lambda each: each.agent)
    if len(agents) > MOST_AGENTS:
        raise ReverieError(f"There are {len(agents):,} agents, and a comparison takes at most {MOST_AGENTS}.")
    everything = {name: grouped(own, lambda each: each.env) for name, own in agents.items()}
    tasks = _shared_tasks(everything, warnings)
    shared = {name: {env: own[env] for env in tasks} for name, own in everything.items()}
    spans = spans_of(config.normalize, [each for each in scores if each.env in shared[each.agent]], dialect)
    if len(tasks) > 1 and config.normalize.strip().lower() == "none":
        warnings.append("The scores are not normalised, so the tasks with the largest ones weigh most.")
    comparison = _statistics(config, shared, spans, everything, warnings)
    _add_curves(comparison, shared, spans)
    for warning in warnings:
        warn(warning)
    return comparison


def _at_budget(scores: list[Score], budget: int, warnings: list[str]) -> list[Score]:
    cut = []
    for score in scores:
        if not score.curve:
            raise ReverieError(f"at_steps needs each score's steps, and {score.origin} has none.")
        curve = [point for point in score.curve if point[0] <= budget + _slack(score, budget)]
        if not curve or score.curve[-1][0] < budget:
            span = f"from {score.curve[0][0]:,} to {score.curve[-1][0]:,}"
            raise ReverieError(f"{score.origin} has no score at {budget:,} steps: its scores go {span}.")
        is_final = len(curve) == len(score.curve) and score.status == "finished"
        shortened = replace(score, score=curve[-1][1], steps=curve[-1][0], curve=curve, status="finished")
        cut.append(replace(shortened, from_training=score.from_training and not is_final))
    if training := [score.origin for score in cut if score.from_training]:
        warnings.append(f"These runs had no eval_every, so their training returns count: {named(training)}.")
    if early := [
        f"{each.origin} ({each.steps:,})" for each in cut if (each.steps or 0) * BUDGET_TOLERANCE < budget
    ]:
        warnings.append(f"The latest scores of these runs lie well before {budget:,} steps: {named(early)}.")
    return cut


def _slack(score: Score, budget: int) -> int:
    """A run logs at the first tick that reaches a step, and a tick is a step of every slot."""
    if "agent" in score.settings:
        return int(score.settings.get("num_envs", 1)) - 1
    is_on_the_budget = any(steps == budget for steps, _ in score.curve)
    return 0 if is_on_the_budget else int(TABLE_SLACK * budget)


def _shared_tasks(agents: ByAgent, warnings: list[str]) -> list[str]:
    tasks = sorted({env for own in agents.values() for env in own})
    shared = [env for env in tasks if all(env in own for own in agents.values())]
    missing = named(f"{name} on {env}" for name, own in agents.items() for env in tasks if env not in own)
    if not shared:
        raise ReverieError(f"No task has scores of every agent. These are missing: {missing}.")
    if missing:
        left_out = named(sorted(set(tasks) - set(shared)))
        warnings.append(f"Scores are missing for {missing}. So the aggregates leave out {left_out}.")
    return shared


def _statistics(
    config: CompareConfig, shared: ByAgent, spans: dict[str, Span], everything: ByAgent, warnings: list[str]
) -> Comparison:
    options = {"confidence": config.confidence}
    normal = {
        name: {env: _normalised([each.score for each in runs], spans[env]) for env, runs in own.items()}
        for name, own in shared.items()
    }
    metrics = {name: statistics.aggregate(own, **options) for name, own in normal.items()}
    ranked = sorted(metrics, key=lambda name: (-metrics[name]["iqm"].value, name))
    pairs = list(itertools.combinations(ranked, 2))
    if len(ranked) > MOST_AGENTS_IN_PAIRS:
        pairs = pairs[: len(ranked) - 1]
    values = np.concatenate([each for own in normal.values() for each in own.values()])
    # A few games score a hundred times the human, and would squeeze all the others into the corner.
    low, high = np.quantile(values, [0, 1] if len(spans) == 1 else [0.02, 0.95])
    margin = 0.02 * ((high - low) or 1)
    thresholds = np.linspace(low - margin, high + margin, THRESHOLDS).tolist()
    return Comparison(
        config=config,
        tasks=sorted(spans),
        agents={name: metrics[name] for name in ranked},
        per_task={name: _raw_scores(everything[name]) for name in ranked},
        thresholds=thresholds,
        profiles={
            name: statistics.performance_profile(normal[name], thresholds, **options) for name in ranked
        },
        improvement={
            (first, second): statistics.probability_of_improvement(normal[first], normal[second], **options)
            for first, second in pairs
        },
        warnings=warnings,
    )


def _add_curves(comparison: Comparison, shared: ByAgent, spans: dict[str, Span]) -> None:
    """Over the steps that every run covers. Each point is a run's latest return by then."""
    scores = [each for own in shared.values() for runs in own.values() for each in runs]
    if any(len(score.curve) < 2 for score in scores):
        return
    tasks = grouped(scores, lambda each: each.env)
    budgets = {env: min(score.curve[-1][0] for score in own) for env, own in tasks.items()}
    start = max(score.curve[0][0] / max(budgets[score.env], 1) for score in scores)
    if start >= 1:
        return
    fractions = np.linspace(start, 1, CURVE_POINTS)
    for name in comparison.agents:
        curves = {
            env: _normalised([_sampled(score, fractions, budgets[env]) for score in runs], spans[env])
            for env, runs in shared[name].items()
        }
        comparison.curves[name] = statistics.sample_efficiency(
            curves, confidence=comparison.config.confidence
        )
    smallest = min(budgets.values())
    if max(budgets.values()) <= BUDGET_TOLERANCE * smallest:
        comparison.curve_points = (fractions * smallest).round().tolist()
    else:
        comparison.curve_axis = "fraction of each task's budget"
        comparison.curve_points = fractions.tolist()


def _sampled(score: Score, fractions: np.ndarray, budget: int) -> list[float]:
    """Runs of one budget end a few steps apart, and each curve must still end in its final score."""
    end = score.curve[-1][0]
    steps = fractions * (end if end <= BUDGET_TOLERANCE * budget else budget)
    places = [bisect_right(score.curve, round(step), key=lambda point: point[0]) for step in steps]
    return [score.curve[max(place - 1, 0)][1] for place in places]


def _raw_scores(tasks: dict[str, list[Score]]) -> dict[str, Any]:
    """In the order of their seeds, whatever that of the rows."""
    ordered = {env: sorted(tasks[env], key=lambda each: (len(each.seed), each.seed)) for env in sorted(tasks)}
    return {env: [each.score for each in runs] for env, runs in ordered.items()}


def _normalised(values: Any, span: Span) -> np.ndarray:
    return (np.array(values) - span[0]) / (span[1] - span[0])


def _plain(estimates: dict[str, Estimate]) -> dict[str, Any]:
    return {
        name: {end: _finite(each) for end, each in asdict(estimate).items()}
        for name, estimate in estimates.items()
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity, so an unbounded end is null."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return value if np.isfinite(value) else None
