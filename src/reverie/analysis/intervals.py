"""Intervals that cover what they say from three seeds up, which percentiles of a bootstrap do not."""

import math
from statistics import NormalDist

import numpy as np

ANGLES = 4096


def normal_quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def t_quantile(confidence: float, freedom: float) -> float:
    """Student's t lies within plus and minus this. It takes at least one degree of freedom."""
    # With t = sqrt(freedom) tan(angle), the density is cos(angle)^(freedom - 1), on a finite range.
    edges = np.linspace(0, min(math.pi / 2, 8 / math.sqrt(freedom)), ANGLES + 1)
    density = np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)
    mass = np.concatenate([[0], density.cumsum()])
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges))


def welch_margin(variances: np.ndarray, counts: np.ndarray, confidence: float, kept: float = 1) -> float:
    """Half the interval of a sum of independent terms, each with a variance estimated from `counts` runs.

    `kept` is the share of the degrees of freedom that trimming leaves.
    """
    total = variances.sum()
    if not total:
        return 0.0
    freedom = kept / ((variances / total) ** 2 / np.maximum(counts - 1, 1)).sum()
    return t_quantile(confidence, max(freedom, 1)) * math.sqrt(total)


def wilson_bound(share: float, trials: float, z: float) -> float:
    """The upper end of Wilson's score interval, or the lower end for a negative `z`."""
    reach = z * math.sqrt(share * (1 - share) / trials + (z / trials) ** 2 / 4)
    return (share + z**2 / (2 * trials) + reach) / (1 + z**2 / trials)
