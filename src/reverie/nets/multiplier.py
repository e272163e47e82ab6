"""The Lagrange multiplier of a cost limit, set by a PID controller (Stooke et al. 2020)."""

import torch
from torch import Tensor, nn

# The error is a fraction of the limit, and time a fraction of the run. So no gain depends on any unit.
PROPORTIONAL_GAIN = 0.5
INTEGRAL_GAIN = 20.0
DERIVATIVE_GAIN = 0.5
# The episodes' costs are averaged over these fractions of the run, for the error and for its trend.
RECENT, EARLIER = 0.01, 0.05
# However few episodes a run has, one counts as no more of it.
LARGEST_SHARE = 0.01
# The multiplier grows in proportion up to this many reward deviations a cost deviation, and then by factors.
UNIT = 0.2
HIGHEST_LEVEL = 7.0


class Multiplier(nn.Module):
    """The price of a unit of cost, in units of reward. It rises while episodes cost more than the limit."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.integral = nn.Buffer(torch.zeros(()))
        self.level = nn.Buffer(torch.zeros(()))
        self.episodes = nn.Buffer(torch.zeros(()))
        self.recent_cost = nn.Buffer(torch.zeros(()))
        self.earlier_cost = nn.Buffer(torch.zeros(()))
        self.length = nn.Buffer(torch.zeros(()))
        self.batches = nn.Buffer(torch.zeros(()))
        self.variances = nn.Buffer(torch.zeros(2))
        """Of a step's reward and of its cost, over all batches."""

    @property
    def value(self) -> Tensor:
        reward, cost = torch.where(self.variances > 0, self.variances, 1.0).sqrt()
        return UNIT * reward / cost * self.level.expm1()

    def priced(self, reward: Tensor, cost: Tensor, valid: Tensor) -> Tensor:
        """The rewards less the price of their costs. A step that reported no cost had none."""
        cost = torch.where(valid & ~cost.isnan(), cost, 0.0)
        variances = torch.stack([_variance(torch.where(valid, each, 0.0), valid) for each in (reward, cost)])
        self.variances.lerp_(variances, 1 / self.batches.add_(1))
        return reward - self.value * cost

    def observe(self, costs: Tensor, lengths: Tensor, has_ended: Tensor, run_steps: float) -> None:
        """Take in each slot's episode, where it has just ended."""
        count = has_ended.sum()
        cost, length = (
            torch.where(has_ended, each, 0.0).sum().float() / count.clamp(min=1) for each in (costs, lengths)
        )
        fresh = count / self.episodes.add_(count).clamp(min=1)
        share = count * (self.length / run_steps).clamp(max=LARGEST_SHARE)
        self.recent_cost.lerp_(cost, fresh.maximum(-(-share / RECENT).expm1()))
        self.earlier_cost.lerp_(cost, fresh.maximum(-(-share / EARLIER).expm1()))
        self.length.lerp_(length, fresh.maximum(-(-share / EARLIER).expm1()))

        # It lags behind the episodes, so that one of them does not shrink its own error.
        scale = self.earlier_cost.abs().clamp(min=max(abs(self.limit), 1e-30))
        error = (cost - self.limit) / scale
        self.integral.add_(INTEGRAL_GAIN * share.clamp(max=EARLIER) * error).clamp_(0, HIGHEST_LEVEL)
        excess = ((self.recent_cost - self.limit) / scale).clamp(max=1)
        rise = ((self.recent_cost - self.earlier_cost) / scale).clamp(0, 1)
        self.level.copy_(
            (self.integral + PROPORTIONAL_GAIN * excess + DERIVATIVE_GAIN * rise).clamp(0, HIGHEST_LEVEL)
        )


def _variance(values: Tensor, valid: Tensor) -> Tensor:
    """A constant, as the reward for staying alive is, counts with a tenth of its size."""
    count = valid.sum().clamp(min=1)
    mean = values.sum() / count
    variance = torch.where(valid, values - mean, 0.0).square().sum() / count
    return torch.where(variance > 1e-10 * mean.square(), variance, 0.01 * mean.square())
