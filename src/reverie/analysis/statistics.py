"""Aggregates over tasks and seeds, with intervals from a stratified bootstrap (Agarwal et al. 2021)."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option

METRICS = ("mean", "median", "iqm", "optimality_gap")
NUMBERS_AT_ONCE = 2**20


class Bootstrap(Options):
    resamples: int = option(2000, "Draws of the bootstrap.", low=100, high=100_000)
    confidence: float = option(0.95, "The level of the intervals.", above=0, high=0.999)
    seed: int = option(0, "The bootstrap's draws derive from it.", low=0)


@dataclass(frozen=True)
class Estimate:
    """A figure and its interval; for a curve, a list of each."""

    value: Any
    low: Any
    high: Any


class Strata:
    """All scores in one row, task after task, and each task's in rising order."""

    def __init__(self, scores: Any) -> None:
        tasks = _by_task(scores)
        self.names = list(tasks)
        self.scores = np.concatenate([np.sort(values) for values in tasks.values()])
        self.counts = np.array([len(values) for values in tasks.values()])
        self.starts = self.counts.cumsum() - self.counts
        self.task = np.repeat(np.arange(len(tasks)), self.counts)
        self.shares = 1 / (self.counts[self.task] * len(tasks))
        """Each score's weight, where every task counts the same."""

    def draw(self, generator: np.random.Generator, times: int) -> np.ndarray:
        """`[times, scores]` places. Each task's seeds are drawn again from its own, with replacement."""
        within = generator.random((times, len(self.scores))) * self.counts[self.task]
        return self.starts[self.task] + within.astype(np.int64)

    def task_means(self, rows: np.ndarray) -> np.ndarray:
        return np.add.reduceat(rows, self.starts, axis=1) / self.counts


def aggregate(scores: Any, **options: Any) -> dict[str, Estimate]:
    """The mean, median, interquartile mean and optimality gap of `[runs, tasks]` scores.

    Where tasks have unequal numbers of runs, pass a dict from each task to its scores.
    Takes `resamples`, `confidence` and `seed`.
    """
    strata = Strata(scores)

    def metrics(places: np.ndarray) -> np.ndarray:
        rows = strata.scores[places]
        means = strata.task_means(rows)
        gap = 1 - strata.task_means(np.minimum(rows, 1)).mean(1)
        return np.stack([means.mean(1), np.median(means, axis=1), interquartile_mean(rows), gap], axis=1)

    found = _estimate(metrics, [strata], options)
    return dict(zip(METRICS, map(Estimate, found.value, found.low, found.high), strict=True))


def interquartile_mean(rows: np.ndarray) -> np.ndarray:
    cut = rows.shape[1] // 4
    return np.sort(rows, axis=1)[:, cut : rows.shape[1] - cut].mean(1)


def performance_profile(scores: Any, thresholds: Any, **options: Any) -> Estimate:
    """For each threshold, the share of the runs that score above it. Every task counts the same."""
    strata = Strata(scores)
    order = strata.scores.argsort()
    not_above = np.searchsorted(
        strata.scores[order], _numbers(thresholds, "thresholds").ravel(), side="right"
    )

    def shares(places: np.ndarray) -> np.ndarray:
        below = _running_totals((_times_drawn(places) * strata.shares)[:, order])
        return (below[:, -1:] - below[:, not_above]).clip(0, 1)

    return _estimate(shares, [strata], options)


def probability_of_improvement(scores: Any, baseline: Any, **options: Any) -> Estimate:
    """The chance that a run of `scores` beats one of `baseline` on a random task. A tie counts half."""
    ours, theirs = Strata(scores), Strata(baseline)
    if ours.names != theirs.names:
        raise ReverieError("The two sets of scores must have the same tasks.")
    # One key orders the scores by task and then by size, so that one search serves every task.
    values = np.unique(np.concatenate([ours.scores, theirs.scores]))
    our_keys, their_keys = (
        each.task * len(values) + values.searchsorted(each.scores) for each in (ours, theirs)
    )
    beaten, reached = (their_keys.searchsorted(our_keys, side) for side in ("left", "right"))

    def chance(our_places: np.ndarray, their_places: np.ndarray) -> np.ndarray:
        totals = _running_totals(_times_drawn(their_places))
        wins = (totals[:, beaten] + totals[:, reached]) / 2 - theirs.starts[ours.task]
        return (wins / theirs.counts[ours.task] * _times_drawn(our_places) * ours.shares).sum(1)

    return _estimate(chance, [ours, theirs], options)


def sample_efficiency(curves: Any, **options: Any) -> Estimate:
    """The interquartile mean at each point of `[runs, tasks, points]`, or of a dict of `[runs, points]`."""
    if not isinstance(curves, Mapping):
        curves = _numbers(curves, "curves")
        if curves.ndim != 3:
            raise ReverieError(f"Curves are [runs, tasks, points], but these have the shape {curves.shape}.")
        curves = dict(enumerate(curves.swapaxes(0, 1)))
    tasks = {name: np.atleast_2d(_numbers(curves[name], "curves")) for name in sorted(curves, key=str)}
    if len({runs.shape[1] for runs in tasks.values()}) > 1:
        raise ReverieError("The curves of all tasks must have the same number of points.")
    strata = Strata({name: runs[:, 0] for name, runs in tasks.items()})
    points = np.concatenate(list(tasks.values())).T

    def means(places: np.ndarray) -> np.ndarray:
        return np.stack([interquartile_mean(point[places]) for point in points], axis=1)

    return _estimate(means, [strata], options)


def _estimate(
    statistic: Callable[..., np.ndarray], samples: list[Strata], options: dict[str, Any]
) -> Estimate:
    config = Bootstrap(**options)
    value = statistic(*[np.arange(len(each.scores))[None] for each in samples])[0]
    drawn = np.concatenate([statistic(*places) for places in _draws(samples, config)])
    low, high = np.quantile(drawn, [(1 - config.confidence) / 2, (1 + config.confidence) / 2], axis=0)
    return Estimate(value.tolist(), low.tolist(), high.tolist())


def _draws(samples: list[Strata], config: Bootstrap) -> Iterator[list[np.ndarray]]:
    generator = np.random.default_rng(config.seed)
    at_once = max(NUMBERS_AT_ONCE // sum(len(each.scores) for each in samples), 1)
    for done in range(0, config.resamples, at_once):
        yield [each.draw(generator, min(at_once, config.resamples - done)) for each in samples]


def _times_drawn(places: np.ndarray) -> np.ndarray:
    offsets = places.shape[1] * np.arange(len(places))[:, None]
    return np.bincount((places + offsets).ravel(), minlength=places.size).reshape(places.shape)


def _running_totals(rows: np.ndarray) -> np.ndarray:
    """Column k holds the sum of the first k."""
    return np.pad(rows.cumsum(1), ((0, 0), (1, 0)))


def _by_task(scores: Any) -> dict[Any, np.ndarray]:
    if isinstance(scores, Mapping) and scores:
        return {name: _numbers(scores[name], f"scores of {name}").ravel() for name in sorted(scores, key=str)}
    array = _numbers(scores, "scores")
    if array.ndim not in (1, 2):
        raise ReverieError(f"Scores are [runs, tasks], but these have the shape {array.shape}.")
    return dict(enumerate(array.reshape(len(array), -1).T))


def _numbers(given: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(given, float)
    except (TypeError, ValueError) as error:
        raise ReverieError(
            f"The {name} are not an array of numbers. For unequal numbers of runs, pass a dict by task."
        ) from error
    if not array.size:
        raise ReverieError(f"The {name} are empty.")
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ReverieError(f"The {name} hold {array[tuple(place)]} at {place}.")
    return array
