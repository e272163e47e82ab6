"""An ensemble's validation split, its bootstrap samples, and early stopping.

Split and samples follow from a hash of each transition. So they stay the same from fit to fit, however the
data has grown, wrapped around or been shuffled in between, and nothing needs to be stored.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from reverie.nets.layers import MLP

# The Poisson distribution of mean 1, which a bootstrap's counts follow as the data grows.
POISSON_THRESHOLDS = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(8)])
# A score is a mean of logarithms, so this is a gain of 1%.
LEAST_GAIN = 0.01
AVERAGED_UPDATES = 15


def split(rows: Tensor, fraction: float, members: int, bootstrap: bool) -> tuple[Tensor, Tensor]:
    """Whether each of `[B, numbers]` rows is held out, and `[members, B]` counts of it in their data."""
    keys = _keys(rows.numpy(force=True))
    held_out = _uniform(keys, 0) < fraction
    counts = np.ones((members, len(keys)))
    if bootstrap:
        levels = [_uniform(keys, member + 1) for member in range(members)]
        counts = np.searchsorted(POISSON_THRESHOLDS, levels).astype(float)
    counts[:, held_out] = 0
    # With a handful of rows, a member may have drawn none.
    counts[counts.sum(1) == 0] = ~held_out
    return torch.tensor(held_out, device=rows.device), torch.tensor(counts.astype("f4"), device=rows.device)


def row_lists(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each member's rows, each as often as it counts, and `[members, 1]` lengths of those lists.

    Drawing from a list is many times quicker than `multinomial`. The lists are padded to one length.
    """
    running = counts.long().cumsum(1)
    sizes = running[:, -1:]
    places = torch.arange(int(sizes.max()) + 1, device=counts.device).minimum(sizes - 1)
    return torch.searchsorted(running, places, right=True), sizes


def unmatched(values: Tensor, held_out: Tensor) -> Tensor:
    """If all the other rows have one value: the held-out rows that have another."""
    usual = values[~held_out].unique()
    return values != usual[0] if len(usual) == 1 else torch.zeros_like(held_out)


def _keys(rows: np.ndarray) -> np.ndarray:
    """A hash of each row. Copies are numbered, or a grid world would hold out whole states for good."""
    keys = np.zeros(len(rows), np.uint64)
    for column in np.ascontiguousarray(rows.T, np.float32).view(np.uint32):
        keys = _mix(keys + column)
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    copy_number = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    keys[order] = _mix(ordered + copy_number.astype(np.uint64))
    return keys


def _uniform(keys: np.ndarray, purpose: int) -> np.ndarray:
    return _mix(keys + np.uint64(purpose)) / 2.0**64


def _mix(bits: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele et al. 2014)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class EarlyStopping:
    """Keeps each member's best weights. It validates their moving average, which is free of SGD's noise."""

    def __init__(self, network: MLP, patience: int) -> None:
        self.network = network
        self.patience = patience
        self.average = copy.deepcopy(network).requires_grad_(False)
        self.best = copy.deepcopy(self.average)
        self._weights: list[Tensor] = list(network.parameters())
        self._averages: list[Tensor] = list(self.average.parameters())
        self.scores = torch.full_like(self._weights[0][:, 0, 0], torch.inf, requires_grad=False)
        self._updates = torch.zeros_like(self.scores[0])
        self._validations_without_gain = 0

    def restart(self) -> None:
        """For the next fit. A recorded update holds the addresses of the averages, so they are used again."""
        self.best.load_state_dict(self.network.state_dict())
        self.average.load_state_dict(self.network.state_dict())
        self.scores.fill_(torch.inf)
        self._updates.zero_()
        self._validations_without_gain = 0

    @torch.no_grad()
    def update_average(self) -> None:
        rate = 1 / self._updates.add_(1).clamp(max=AVERAGED_UPDATES)
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.lerp_(weight, rate)

    def should_stop(self, scores: Tensor) -> bool:
        """Take in each member's validation score of the averaged weights. Lower is better."""
        gained = bool((scores < self.scores - LEAST_GAIN).any())
        better = scores < self.scores
        self.scores.copy_(torch.where(better, scores, self.scores))
        for best, average in zip(self.best.parameters(), self._averages, strict=True):
            best.copy_(torch.where(better.view(-1, 1, 1), average, best))
        self._validations_without_gain = 0 if gained else self._validations_without_gain + 1
        return self._validations_without_gain >= self.patience

    def restore_best(self) -> None:
        self.network.load_state_dict(self.best.state_dict())
