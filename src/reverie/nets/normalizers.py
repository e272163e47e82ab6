"""Running statistics for observations and rewards. Only real, ready steps move them."""

import math
from contextlib import AbstractContextManager
from typing import ClassVar

import torch
from torch import Tensor, nn

from reverie.core.records import Step
from reverie.core.returns import discounted_sums
from reverie.core.state import overriding
from reverie.nets.layers import TrainingOnly
from reverie.nets.outliers import LARGEST, OUTLIER_RATIO, RECURRENCES, Ceiling, Fence

OBSERVATION_LIMIT = 10.0
BACKGROUND_IMAGES = 10_000
LEAST_PIXEL_DEVIATION = 0.02
LARGEST_RETURN = 1e18
SPREAD_RATE = 0.01
MOST_RANKED = 257


class Scaler(nn.Module):
    """Standardises each of `size` columns by the mean and standard deviation of the rows it was fitted to."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(size))
        self.variance = nn.Buffer(torch.zeros(size))
        self.scale = nn.Buffer(torch.ones(size))

    def fit(self, rows: Tensor) -> None:
        """Forget the rows shown so far, and take the statistics of these."""
        self.count.fill_(len(rows))
        self.mean.zero_()
        self._merge(rows.clamp(-LARGEST, LARGEST), torch.ones_like(rows, dtype=torch.bool), self.count)

    def cover(self, rows: Tensor) -> None:
        """Lower the scale until none of these rows is clipped."""
        self.scale.clamp_(max=OBSERVATION_LIMIT / (rows - self.mean).abs().amax(0))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) * self.scale).clamp(-OBSERVATION_LIMIT, OBSERVATION_LIMIT)

    def _merge(self, rows: Tensor, taken: Tensor, total: Tensor) -> None:
        """Merge in the `taken` numbers, which bring each column's count to `total` (Chan et al. 1979)."""
        mean, variance = self.mean, self.variance
        earlier = total - taken.sum(0)
        total = total.clamp(min=1)
        before = torch.where(taken, rows - mean, 0.0)
        shift = before.sum(0) / total
        spread = torch.where(taken, before - shift, 0.0).square_().sum(0)
        # The earlier rows now lie `shift` further from the mean.
        variance.addcmul_(shift, shift).mul_(earlier / total).addcdiv_(spread, total)
        mean.add_(shift)
        # A column that has not varied yet passes unscaled, rather than magnified rounding error.
        varies = variance > 1e-12 * mean.square() + 1e-30
        self.scale.copy_(torch.where(varies, variance.rsqrt(), 1.0))


class Normalizer(Scaler):
    """A running mean and standard deviation, which leave outliers out."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.fence = Fence(size)

    def observe(self, rows: Tensor, mask: Tensor, ticks: int = 1) -> None:
        """Merge in the `[B, size]` rows of so many `ticks`, where `mask` holds."""
        rows = rows.clamp(-LARGEST, LARGEST)
        taken, is_spoiled = self.fence.observe(rows, mask.unsqueeze(1), ticks)
        self.count.add_(mask.sum())
        self.mean.mul_(~is_spoiled)
        self._merge(rows, taken, self.fence.taken)

    def trust_statistics(self) -> None:
        """Set the fence by statistics that were loaded without it."""
        self.fence.reach.copy_(self.variance.sqrt())
        self.fence.anchor.copy_(self.mean)
        self.fence.taken.copy_(self.count)


class Background(nn.Module):
    """The mean of a run's first images, and one standard deviation for all their pixels.

    On a plain backdrop, a filter is on everywhere or off everywhere, and most die before they have seen
    the few pixels that move. Without the backdrop those pixels are all that there is.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(1, *shape))
        self.variance = nn.Buffer(torch.zeros(()))
        self.scale = nn.Buffer(torch.ones(()))

    def is_open(self) -> Tensor:
        return self.count < BACKGROUND_IMAGES

    def observe(self, images: Tensor, taken: Tensor) -> None:
        """Take in the images where `taken` holds."""
        count = taken.sum()
        taken = taken.view(-1, 1, 1, 1)
        mean = torch.where(taken, images, 0.0).sum(0, keepdim=True) / count.clamp(min=1)
        variance = torch.where(taken, images - mean, 0.0).square().sum(0).mean() / count.clamp(min=1)
        share = count / self.count.add_(count).clamp(min=1)
        between = (mean - self.mean).square().mean()
        self.variance.lerp_(variance + (1 - share) * between, share)
        self.mean.lerp_(mean, share)
        scale = 1 / self.variance.sqrt().clamp(min=LEAST_PIXEL_DEVIATION)
        self.scale.copy_(torch.where(count > 0, scale, self.scale))

    def forget(self, condition: Tensor) -> None:
        for statistic in (self.count, self.mean, self.variance):
            statistic.mul_(~condition)

    def remove_from(self, images: Tensor) -> Tensor:
        return images.sub_(self.mean).mul_(self.scale)


class Spread(TrainingOnly):
    """The running range of returns from the 5th to the 95th percentile. It divides an actor's gains."""

    def __init__(self, least: float) -> None:
        super().__init__()
        self.least = least
        """Below this it would magnify noise."""
        self.range = nn.Buffer(torch.zeros(()))
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, returns: Tensor) -> Tensor:
        low, high = percentiles(returns.flatten()[:: math.ceil(returns.numel() / MOST_RANKED)], (0.05, 0.95))
        self.range.lerp_(high - low, (1 / self.count.add_(1)).clamp(min=SPREAD_RATE))
        return self.range.clamp(min=self.least)


def percentiles(numbers: Tensor, levels: tuple[float, ...]) -> list[Tensor]:
    """For each level, the least of the numbers that this fraction of them do not exceed. It needs no sort."""
    ranks = (numbers.unsqueeze(1) >= numbers).sum(1)
    return [torch.where(ranks >= level * len(numbers), numbers, torch.inf).amin() for level in levels]


class Rewards(nn.Module):
    """Clips rewards, and divides them by the root mean square of the running discounted return.

    Values then stay near 1 whatever the task's units. Unlike a standard deviation, the root mean square
    is also sound when every reward is the same. An outlier is clipped to the `ceiling`.
    """

    weight_roles: ClassVar = {"setting": ("running",)}

    def __init__(
        self, slots: int, gamma: float, *, normalize: bool, clip: bool, magnify: bool = True
    ) -> None:
        super().__init__()
        self.gamma = gamma
        self.normalize = normalize
        self.clip = clip
        self.magnify = magnify
        self._is_bypassed = False
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean_square = nn.Buffer(torch.zeros(()))
        self.scale = nn.Buffer(torch.ones(()))
        self.running = nn.Buffer(torch.zeros(slots))
        self.ceiling = Ceiling()

    def observe(self, steps: Step, settles_at: int | None = None) -> None:
        """Take in `[T, N]` steps. The zero that comes with a first observation is not a reward.

        The scale stands still once it rests on `settles_at` rewards.
        """
        if not self.normalize:
            return
        earned = steps.ready & ~steps.first
        rewards = torch.where(earned, self._clipped(steps.reward), 0.0)
        is_sound = ~self.ceiling.observe(rewards, earned.sum())
        for statistic in (self.count, self.mean_square, self.running):
            statistic.mul_(is_sound)
        rewards = rewards.clamp(-self.ceiling.limit, self.ceiling.limit)
        kept = torch.where(steps.ready, self.gamma * earned, 1.0)
        rewards[0].addcmul_(kept[0], self.running)
        returns = discounted_sums(rewards.flip(0), kept.flip(0)).flip(0) if len(rewards) > 1 else rewards
        self.running.copy_(returns[-1])
        if settles_at is not None:
            earned = earned & (self.count < settles_at)
        squares = returns.clamp(-LARGEST_RETURN, LARGEST_RETURN).square()
        mean_square = self.mean_square
        total = self.count.add_(earned.sum()).clamp(min=1)
        mean_square.add_(torch.where(earned, (squares - mean_square) / total, 0.0).sum())
        # A size that has just proved real came clipped so far, and a replay now gives it whole.
        mean_square.clamp_(min=RECURRENCES * self.ceiling.peaks[-1].square() / total)
        self.scale.copy_(torch.where(mean_square > 0, mean_square.rsqrt(), 1.0))
        if not self.magnify:
            self.scale.clamp_(max=1.0)

    def forward(self, reward: Tensor) -> Tensor:
        if self._is_bypassed:
            return reward
        reward = self._clipped(reward)
        if not self.normalize:
            return reward
        # Relabelled steps earn what real ones may never have.
        limit = self.ceiling.limit if self.magnify else OUTLIER_RATIO * self.ceiling.limit
        return reward.clamp(-limit, limit) * self.scale

    def bypassed(self) -> AbstractContextManager[None]:
        """For an update on rewards that are scaled already, as those are that hold a bonus."""
        return overriding(self, "_is_bypassed", True)

    def trust_statistics(self) -> None:
        """Set the ceiling by statistics that were loaded without it."""
        self.ceiling.peaks.copy_(self.mean_square.sqrt())

    def _clipped(self, reward: Tensor) -> Tensor:
        return reward.clamp(-1, 1) if self.clip else reward
