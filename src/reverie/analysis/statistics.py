"""The aggregates of Agarwal et al. 2021 over tasks and seeds. Tasks are fixed, and seeds are the sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.analysis import intervals
from reverie.core.errors import ReverieError
from reverie.core.options import Options, option


class IntervalConfig(Options):
    resamples: int = option(2000, "Has no effect: no interval is simulated.", low=100, high=100_000)
    confidence: float = option(0.95, "The level of the confidence intervals.", above=0, high=0.999)
    seed: int = option(0, "Has no effect: no interval is simulated.", low=0)


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its confidence interval; for a curve, a list of each."""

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

    def means(self, values: np.ndarray) -> np.ndarray:
        """Each task's, of a value for each score."""
        return np.add.reduceat(values, self.starts, dtype=float) / self.counts

    def squared_errors(self, values: np.ndarray) -> np.ndarray:
        """The estimated variance of each task's mean. One run shows none."""
        # From the first value, so that equal values give exactly 0.
        shifted = values - values[self.starts][self.task]
        return self.means((shifted - self.means(shifted)[self.task]) ** 2) / np.maximum(self.counts - 1, 1)


def aggregate(scores: Any, **options: Any) -> dict[str, Estimate]:
    """The mean, median, interquartile mean and optimality gap of `[runs, tasks]` scores.

    Where tasks have unequal numbers of runs, pass a dict from each task to its scores.
    Takes `confidence`. If a task has only one run, the intervals are unbounded.
    """
    strata = Strata(scores)
    config = IntervalConfig(**options)
    return {
        "mean": _mean(strata, strata.scores, config.confidence),
        "median": _median(strata, config.confidence),
        "iqm": _interquartile_mean(strata, config.confidence),
        "optimality_gap": _optimality_gap(strata, config.confidence),
    }


def _mean(strata: Strata, values: np.ndarray, confidence: float) -> Estimate:
    """Student's interval, with Welch and Satterthwaite's degrees of freedom."""
    variances = strata.squared_errors(values) / len(strata.counts) ** 2
    return _around(
        strata, strata.means(values).mean(), intervals.welch_margin(variances, strata.counts, confidence)
    )


def _median(strata: Strata, confidence: float) -> Estimate:
    tasks = len(strata.counts)
    if tasks <= 2:
        return _mean(strata, strata.scores, confidence)
    means = strata.means(strata.scores)
    if strata.counts.min() == 1:
        return _around(strata, np.median(means), np.inf)
    errors = np.sqrt(strata.squared_errors(strata.scores))
    middle = {(tasks + 1) // 2, tasks // 2 + 1}

    def lower_bound(values: np.ndarray) -> float:
        bounds = [intervals.ranked_mean_bound(values, errors, strata.counts, k, confidence) for k in middle]
        return float(np.mean(bounds))

    return Estimate(float(np.median(means)), lower_bound(means), -lower_bound(-means))


def _interquartile_mean(strata: Strata, confidence: float) -> Estimate:
    """Tukey and McLaughlin's interval of a trimmed mean, with the winsorised variance within each task."""
    total = len(strata.scores)
    middle = np.sort(strata.scores)[total // 4 : total - total // 4]
    kept = (len(middle) - 1) / (total - 1) if total > 1 else 1
    errors = strata.squared_errors(strata.scores.clip(middle[0], middle[-1]))
    variances = errors * strata.counts**2 / (total * len(middle) * kept)
    # With few scores left it covers 93.5% of normal samples. This factor, from simulation, widens it.
    widening = 1 + 1 / len(middle) ** 2 if len(middle) < total else 1
    return _around(
        strata, middle.mean(), widening * intervals.welch_margin(variances, strata.counts, confidence, kept)
    )


def _optimality_gap(strata: Strata, confidence: float) -> Estimate:
    def shortfalls(shift: Any) -> np.ndarray:
        return np.maximum(1 - strata.scores + shift, 0)

    gap = _mean(strata, shortfalls(0), confidence)
    if gap.high == np.inf:
        return Estimate(gap.value, 0.0, np.inf)
    # Runs above 1 all fall short by 0, which hides how they vary. So the upper margin is taken as a score
    # interval's is: from the scores as they would lie at that end.
    t = intervals.t_quantile(confidence, max((strata.counts - 1).sum(), 1))
    margins = t * np.sqrt(strata.squared_errors(strata.scores) / len(strata.counts))
    worse = _mean(strata, shortfalls(margins[strata.task]), confidence)
    return Estimate(gap.value, max(gap.low, 0.0), max(gap.high, gap.value + worse.high - worse.value))


def performance_profile(scores: Any, thresholds: Any, **options: Any) -> Estimate:
    """For each threshold, the fraction of the runs that score above it. Every task counts the same."""
    strata = Strata(scores)
    z = intervals.normal_quantile(IntervalConfig(**options).confidence)
    tasks = len(strata.counts)
    # Agresti and Coull's interval, with its pseudo-observations shared out among the tasks.
    runs = strata.counts + z**2 / tasks
    points = []
    for threshold in _numbers(thresholds, "thresholds").ravel():
        above = strata.means(strata.scores > threshold)
        adjusted = (above * strata.counts + z**2 / (2 * tasks)) / runs
        margin = z * np.sqrt((adjusted * (1 - adjusted) / (runs - 1 + 1 / tasks)).sum()) / tasks
        # A quarter of a run's weight corrects for continuity.
        margin += 0.25 / strata.counts.sum()
        value = above.mean()
        low, high = np.clip([adjusted.mean() - margin, adjusted.mean() + margin], [0, value], [value, 1])
        points.append(Estimate(float(value), float(low), float(high)))
    return _as_curve(points)


def probability_of_improvement(scores: Any, baseline: Any, **options: Any) -> Estimate:
    """The probability that a run of `scores` beats one of `baseline` on a random task. A tie counts half."""
    ours, theirs = Strata(scores), Strata(baseline)
    if ours.names != theirs.names:
        raise ReverieError("The two sets of scores must have the same tasks.")
    z = intervals.normal_quantile(IntervalConfig(**options).confidence)
    tasks = len(ours.counts)
    wins = _fractions_beaten(ours, theirs)
    value = float(ours.means(wins).mean())
    # Wilson's interval, on as many trials as make it the Mann-Whitney test at 0.5.
    pairs = ours.counts * theirs.counts
    trials = tasks**2 / ((ours.counts + theirs.counts + 1) / (3 * pairs)).sum()
    # Where one agent varies far more than the other, DeLong's variance is the larger.
    observed = (ours.squared_errors(wins) + theirs.squared_errors(_fractions_beaten(theirs, ours))).sum()
    if observed:
        trials = min(trials, value * (1 - value) * tasks**2 / observed)
    # Half of one pair's weight corrects for continuity.
    half = 0.5 / (tasks * pairs.min())
    low = intervals.wilson_bound(value - half, trials, -z) if value > half else 0
    high = intervals.wilson_bound(value + half, trials, z) if value < 1 - half else 1
    return Estimate(value, float(low), float(high))


def _fractions_beaten(ours: Strata, theirs: Strata) -> np.ndarray:
    """For each of our runs, the fraction of theirs on its task that it beats."""
    # One key orders the scores by task and then by size, so that one search serves every task.
    values = np.unique(np.concatenate([ours.scores, theirs.scores]))
    our_keys, their_keys = (
        each.task * len(values) + values.searchsorted(each.scores) for each in (ours, theirs)
    )
    places = (their_keys.searchsorted(our_keys, "left") + their_keys.searchsorted(our_keys, "right")) / 2
    return (places - theirs.starts[ours.task]) / theirs.counts[ours.task]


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
    confidence = IntervalConfig(**options).confidence
    count = next(iter(tasks.values())).shape[1]
    points = [Strata({name: runs[:, point] for name, runs in tasks.items()}) for point in range(count)]
    return _as_curve([_interquartile_mean(each, confidence) for each in points])


def _around(strata: Strata, value: Any, margin: Any) -> Estimate:
    if strata.counts.min() == 1:
        # One run shows nothing of how its task's runs vary, so no finite interval has the stated level.
        margin = np.inf
    return Estimate(float(value), float(value - margin), float(value + margin))


def _as_curve(points: list[Estimate]) -> Estimate:
    return Estimate(*([getattr(each, name) for each in points] for name in ("value", "low", "high")))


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
