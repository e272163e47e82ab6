"""Distributions over a Box."""

import math

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from reverie.core.tree import Tree
from reverie.nets.actions import BoxScale, check_bounded
from reverie.nets.distributions.base import Distribution

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = (-10.0, 2.0)


class Gaussian(Distribution):
    """A diagonal Gaussian with a learned standard deviation, for actions scaled to -1..1. It is clipped.

    `log_std`: The first log standard deviation.
    """

    takes = (Box,)

    def __init__(self, leaf: Box, *, log_std: float = -0.5) -> None:
        super().__init__()
        self.scale = BoxScale(leaf)
        self.inputs = self.width = math.prod(leaf.shape)
        self.log_std = nn.Parameter(torch.full((self.width,), log_std))

    def sample(self, params: Tensor) -> Tensor:
        return torch.addcmul(params, torch.randn_like(params), self.log_std.exp())

    def mode(self, params: Tensor) -> Tensor:
        return params

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        return _normal_log_prob((sample - params) / self.log_std.exp(), self.log_std)

    def entropy(self, params: Tensor) -> Tensor:
        return (self.log_std + (0.5 + HALF_LOG_TWO_PI)).sum().expand(params.shape[0])

    def describe(self, params: Tensor) -> Tree:
        return params, self.log_std.expand_as(params)

    def kl(self, before: Tree, after: Tree) -> Tensor:
        return _normal_kl(*before, *after)

    def action(self, sample: Tensor) -> Tensor:
        return self.scale.action(sample)

    def sample_of(self, action: Tensor) -> Tensor:
        return self.scale(action)


class SquashedNormal(Distribution):
    """tanh of a normal whose mean and log standard deviation both come from the network.

    A sample is the value before the squash, because tanh cannot be undone in float32 near the bounds.
    Densities are over -1 to 1, so that an entropy target does not depend on the action's units.
    """

    takes = (Box,)

    def __init__(self, leaf: Box) -> None:
        super().__init__()
        check_bounded(leaf)
        self.scale = BoxScale(leaf)
        self.width = math.prod(leaf.shape)
        self.inputs = 2 * self.width

    def _split(self, params: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = params.chunk(2, dim=1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def sample(self, params: Tensor) -> Tensor:
        mean, log_std = self._split(params)
        return torch.addcmul(mean, torch.randn_like(mean), log_std.exp())

    def mode(self, params: Tensor) -> Tensor:
        return params[:, : self.width]

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        mean, log_std = self._split(params)
        return _normal_log_prob((sample - mean) / log_std.exp(), log_std + _log_tanh_slope(sample))

    def rsample(self, params: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self._split(params)
        noise = torch.randn_like(mean)
        sample = torch.addcmul(mean, noise, log_std.exp())
        return sample.tanh(), _normal_log_prob(noise, log_std + _log_tanh_slope(sample))

    def kl(self, before: Tensor, after: Tensor) -> Tensor:
        """The squash is one-to-one, so it changes no divergence."""
        return _normal_kl(*self._split(before), *self._split(after))

    def action(self, sample: Tensor) -> Tensor:
        return self.scale.action(sample.tanh())

    def sample_of(self, action: Tensor) -> Tensor:
        """An action on a bound would lie at infinity."""
        return self.scale(action).clamp(-0.999, 0.999).atanh()


class BoundedNormal(Distribution):
    """A Gaussian whose mean lies in -1..1, and whose standard deviation lies in 0.1..1. It is clipped."""

    takes = (Box,)
    LEAST_STD = 0.1

    def __init__(self, leaf: Box) -> None:
        super().__init__()
        check_bounded(leaf, "The distribution bounded-normal")
        self.scale = BoxScale(leaf)
        self.width = math.prod(leaf.shape)
        self.inputs = 2 * self.width

    def _split(self, params: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = params.chunk(2, dim=1)
        return mean.tanh(), (self.LEAST_STD + (1 - self.LEAST_STD) * (std + 2).sigmoid()).log()

    def sample(self, params: Tensor) -> Tensor:
        mean, log_std = self._split(params)
        return torch.addcmul(mean, torch.randn_like(mean), log_std.exp())

    def mode(self, params: Tensor) -> Tensor:
        return params[:, : self.width].tanh()

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        mean, log_std = self._split(params)
        return _normal_log_prob((sample - mean) / log_std.exp(), log_std)

    def entropy(self, params: Tensor) -> Tensor:
        return (self._split(params)[1] + (0.5 + HALF_LOG_TWO_PI)).sum(1)

    def kl(self, before: Tensor, after: Tensor) -> Tensor:
        return _normal_kl(*self._split(before), *self._split(after))

    def action(self, sample: Tensor) -> Tensor:
        return self.scale.action(sample)

    def sample_of(self, action: Tensor) -> Tensor:
        return self.scale(action)


def _normal_kl(mean: Tensor, log_std: Tensor, new_mean: Tensor, new_log_std: Tensor) -> Tensor:
    narrowing = log_std - new_log_std
    shift = (mean - new_mean) / new_log_std.exp()
    return (0.5 * ((2 * narrowing).expm1() + shift.square()) - narrowing).sum(1)


def _normal_log_prob(noise: Tensor, log_scale: Tensor) -> Tensor:
    return (-HALF_LOG_TWO_PI * noise.shape[1]) - torch.addcmul(log_scale, noise, noise, value=0.5).sum(1)


def _log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), in a form that stays finite for large x."""
    return 2 * (math.log(2) + x - functional.softplus(x + x))
