"""Confidence intervals that keep their nominal coverage from three seeds up, unlike bootstrap percentiles."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

ANGLES = 4096
# A bound is found among so many levels, each time between two neighbours of the time before.
LEVELS = 32
ZOOMS = 4
CLEARLY_LOWER = 0.98


def normal_quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def t_quantile(confidence: float, dof: float) -> float:
    """The two-sided critical value of Student's t. It takes at least one degree of freedom."""
    angles, mass = _t_table(dof)
    return math.sqrt(dof) * math.tan(np.interp(confidence, mass, angles))


def t_survival(values: np.ndarray, dof: float) -> np.ndarray:
    """The probability that Student's t exceeds each value."""
    angles, mass = _t_table(dof)
    within = np.interp(np.arctan(np.abs(values) / math.sqrt(dof)), angles, mass)
    return (1 - np.sign(values) * within) / 2


@lru_cache(maxsize=64)
def _t_table(dof: float) -> tuple[np.ndarray, np.ndarray]:
    # With t = sqrt(dof) tan(angle), the density is cos(angle)^(dof - 1), on a finite range.
    angles = np.linspace(0, min(math.pi / 2, 8 / math.sqrt(dof)), ANGLES + 1)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (dof - 1)
    return angles, np.concatenate([[0], density.cumsum()]) / density.sum()


def ranked_mean_bound(
    means: np.ndarray, errors: np.ndarray, counts: np.ndarray, rank: int, confidence: float
) -> float:
    """The lower end of the interval of the `rank`-th lowest true mean, however the true means lie.

    It is the highest level that a partial conjunction test rules out.
    Resampling around the means that were seen fails where many tasks lie close together on one side.
    """
    alpha = (1 - confidence) / 2
    # Below every task's own wide interval, each level is ruled out.
    margin = errors * t_quantile(1 - alpha / rank, int(counts.min()) - 1)
    low, high = (means - margin).min(), np.sort(means)[rank - 1]
    if not errors.any():
        return float(high)
    for _ in range(ZOOMS):
        levels = np.linspace(low, high, LEVELS)
        ruled_out = np.flatnonzero(_p_value_at_most(levels[:-1], means, errors, counts, rank) <= alpha)
        last = ruled_out.max(initial=0)
        low, high = levels[last], levels[last + 1]
    return float(high)


def _p_value_at_most(
    levels: np.ndarray, means: np.ndarray, errors: np.ndarray, counts: np.ndarray, rank: int
) -> np.ndarray:
    """For each level, the p-value of "at least `rank` true means are no higher", by Fisher's method."""
    gaps = means - levels[:, None]
    distances = np.divide(gaps, errors, out=np.where(gaps > 0, np.inf, -np.inf), where=errors > 0)
    p_values = np.empty_like(distances)
    for count in set(counts.tolist()):
        p_values[:, counts == count] = t_survival(distances[:, counts == count], count - 1)
    largest = np.sort(p_values, axis=1)[:, -rank:]
    # Tasks that lie clearly lower would only dilute the evidence, so the test is conditional on the rest.
    is_near = largest <= CLEARLY_LOWER
    evidence = -np.log(np.clip(largest / CLEARLY_LOWER, 1e-300, 1)).sum(1, keepdims=True)
    # A chi-squared tail with 2 n degrees of freedom is the sum of Poisson's first n terms.
    terms = np.arange(rank)
    logs = terms * np.log(np.maximum(evidence, 1e-300)) - evidence - np.log(np.maximum(terms, 1)).cumsum()
    return np.exp(logs).sum(1, where=terms < np.maximum(is_near.sum(1, keepdims=True), 1))


def welch_margin(variances: np.ndarray, counts: np.ndarray, confidence: float, kept: float = 1) -> float:
    """Half the interval of a sum of independent terms, each with a variance estimated from `counts` runs.

    `kept` is the fraction of the degrees of freedom that trimming leaves.
    """
    total = variances.sum()
    if not total:
        return 0.0
    dof = kept / ((variances / total) ** 2 / np.maximum(counts - 1, 1)).sum()
    return t_quantile(confidence, max(dof, 1)) * math.sqrt(total)


def wilson_bound(proportion: float, trials: float, z: float) -> float:
    """The upper end of Wilson's score interval, or the lower end for a negative `z`."""
    margin = z * math.sqrt(proportion * (1 - proportion) / trials + (z / trials) ** 2 / 4)
    return (proportion + z**2 / (2 * trials) + margin) / (1 + z**2 / trials)
