"""Telling an outlier from the data's own scale, for the statistics that one odd number would spoil."""

import math

import torch
from torch import Tensor, nn

from reverie.compile.control import repeat
from reverie.nets.layers import TrainingOnly

# An outlier lies this many times further out than the usual numbers reach.
OUTLIER_RATIO = 30.0
# Numbers that are more frequent than this are the data's own, however large.
OUTLIER_SHARE = 1 / 16
# Larger numbers are cut to this, so that float32 can sum their squares.
LARGEST = 1e15
# The readings beyond a fence's reach that widen it: at first, and in a long run.
LEAST_EVIDENCE, MOST_EVIDENCE = 12, 100
# A reward's size is the task's own once it has come in this many windows, each of this many steps.
RECURRENCES, WINDOW_STEPS = 3, 128
MOST_SORTED_ROWS = 4096
# A rollout or a set of demos may be the only batch, and one round takes the reach only part of the way.
FURTHER_ROUNDS = 5
TICKS_THAT_OUTWEIGH_ONE = 48


class Fence(TrainingOnly):
    """Finds the outliers in a stream of rows, for each of `size` columns.

    Distances are from the reading nearest to 0, and those of 0 do not count, so a sparse column is judged by
    its events. `reach` is a high quantile of them. It only grows, or a policy that has learned to hold still
    would turn its own transients into outliers.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.anchor = nn.Buffer(torch.full((size,), LARGEST))
        self.reach = nn.Buffer(torch.zeros(size))
        """0 until there is evidence. So long, nothing is an outlier."""
        self.evidence = nn.Buffer(torch.zeros(size))
        """A CUSUM (Page 1954) of the readings beyond the reach, less the share that outliers may have."""
        self.nearness = nn.Buffer(torch.zeros(size))
        """The mean of their `distance ** -0.5`, which no outlier among them can move far."""
        self.largest = nn.Buffer(torch.zeros(size))
        self.taken = nn.Buffer(torch.zeros(size, dtype=torch.int64))
        """How many numbers a column's statistics hold. A spoiled column starts again from 0."""

    def observe(self, rows: Tensor, mask: Tensor, ticks: int = 1) -> tuple[Tensor, Tensor]:
        """Which numbers to take in, and which columns turn out to have taken in an outlier earlier.

        `rows` lie within `LARGEST`, and `mask` is `[B, 1]`. They come from this many `ticks`.
        """
        is_new = self.reach == 0
        sizes = rows.abs()
        smallest = torch.where(mask, sizes, LARGEST).amin(0)
        nearest = torch.where(mask & (sizes == smallest), rows, -LARGEST).amax(0)
        self.anchor.copy_(torch.where(is_new & (smallest < self.anchor.abs()), nearest, self.anchor))
        distances = torch.where(mask, (rows - self.anchor).abs(), 0.0)
        # A fault may strike every slot at once, so one tick cannot move a fence that stands.
        is_trusted = is_new | (ticks >= TICKS_THAT_OUTWEIGH_ONE)
        self._widen(distances, is_new, is_trusted)
        for _ in repeat(FURTHER_ROUNDS if ticks > 1 else 0):
            self._widen(distances * is_trusted, is_new, is_trusted)
        limit = self.limit()
        is_spoiled = is_new & (self.largest > self.anchor.abs() + limit)
        self.largest.clamp_(min=torch.where(mask, sizes, 0.0).amax(0))
        is_taken = mask & (distances <= limit)
        self.taken.mul_(~is_spoiled).add_(is_taken.sum(0))
        return is_taken, is_spoiled

    def limit(self) -> Tensor:
        """The distance from the anchor beyond which a number is an outlier."""
        return torch.where(self.reach > 0, OUTLIER_RATIO * self.reach, 2 * LARGEST)

    def _widen(self, distances: Tensor, is_new: Tensor, is_trusted: Tensor) -> None:
        is_beyond = distances > self.reach
        beyond = is_beyond.sum(0)
        nearness = torch.where(is_beyond, distances.rsqrt(), 0.0).sum(0)
        self.nearness.mul_(self.evidence).add_(nearness).div_((self.evidence + beyond).clamp(min=1))
        needed = (self.taken / 4 * ~is_new).clamp(LEAST_EVIDENCE, MOST_EVIDENCE)
        surplus = beyond - OUTLIER_SHARE * (distances > 0).sum(0)
        self.evidence.add_(torch.where(is_trusted, surplus, surplus.minimum(0.4 * needed))).clamp_(min=0)
        is_proven = self.evidence >= needed
        self.reach.copy_(torch.where(is_proven, self.nearness.reciprocal().square(), self.reach))
        self.evidence.masked_fill_(is_proven, 0.0)


class Ceiling(TrainingOnly):
    """The largest reward that is believed. Only recurrence tells a rare prize or penalty from a fault."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.peak = nn.Buffer(torch.zeros(()))
        """The largest size in the present window."""
        self.peaks = nn.Buffer(torch.zeros(RECURRENCES))
        """The largest of the past windows' peaks, in falling order."""
        self.limit = nn.Buffer(torch.tensor(LARGEST))
        self.largest = nn.Buffer(torch.zeros(()))
        """The largest size that the statistics hold."""

    def observe(self, rewards: Tensor, count: Tensor) -> Tensor:
        """Take in `count` rewards, among zeros. Returns whether an earlier one turns out to be an outlier."""
        sizes = rewards.abs()
        # The largest float is an error code, however often it comes.
        self.peak.clamp_(min=torch.where(sizes < LARGEST, sizes, 0.0).amax())
        is_over = self.steps.add_(count) >= WINDOW_STEPS
        above = torch.cat([self.peaks.new_full((1,), LARGEST), self.peaks[:-1]])
        self.peaks.clamp_(min=above.minimum(self.peak * is_over))
        self.peak.mul_(~is_over)
        self.steps.mul_(~is_over)
        usual = torch.where(self.peaks > 0, self.peaks, LARGEST).amin()
        self.limit.copy_((OUTLIER_RATIO * usual).clamp(max=LARGEST))
        is_spoiled = self.largest > self.limit
        self.largest.mul_(~is_spoiled).clamp_(min=sizes.amax().minimum(self.limit))
        return is_spoiled


def usual_range(rows: Tensor) -> tuple[Tensor, Tensor]:
    """For a whole batch: the bounds of each column, beyond which a number is an outlier."""
    rows = rows[:: math.ceil(len(rows) / MOST_SORTED_ROWS)].clamp(-LARGEST, LARGEST)
    median = rows.sort(0).values[(len(rows) - 1) // 2]
    distances = (rows - median).abs()
    # As in a `Fence`, distances of 0 do not count.
    outliers = (OUTLIER_SHARE * ((distances > 0).sum(0, keepdim=True) - 1)).ceil().long()
    reach = distances.sort(0, descending=True).values.gather(0, outliers)[0]
    limit = torch.where(reach > 0, OUTLIER_RATIO * reach, LARGEST).clamp(max=LARGEST / 2)
    return median - limit, median + limit


def believed_rewards(rewards: Tensor) -> Tensor:
    """For a whole batch: the rewards, clipped as a `Ceiling` would."""
    sizes = torch.where(rewards.abs() < LARGEST, rewards.abs(), 0.0).flatten()
    peaks = sizes.topk(min(RECURRENCES, len(sizes))).values
    limit = (OUTLIER_RATIO * torch.where(peaks > 0, peaks, LARGEST).amin()).clamp(max=LARGEST)
    return rewards.clamp(-limit, limit)
