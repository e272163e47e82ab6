"""Distributions over actions, as closed formulas.

A distribution takes `inputs` numbers a row from a network. A sample is `[B, width]` floats in the
distribution's own terms, and `action` turns it into the env's. Scores are one number a row.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn
from torch.nn import functional

from reverie.core import masks, spaces
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.records import Decision
from reverie.core.tree import Tree
from reverie.nets.actions import BoxScale, check_bounded

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = (-10.0, 2.0)
# A logit whose sigmoid is exactly 0 or 1.
CERTAIN = 1e4


class Distribution(nn.Module):
    """The base of an action distribution, which is built with one leaf of the action space.

    A subclass sets `inputs` and `width`, and writes `sample`, `mode`, `log_prob` and `action`. TRPO, PPG and
    `invariance` also need `kl`.
    """

    takes: tuple[type[Space], ...] = (Space,)
    inputs: int
    """The parameters that the network gives for each row."""
    width: int
    """The numbers in a sample."""
    choices: int = 0
    """The columns of an action mask that `masked` takes."""

    def sample(self, params: Tensor) -> Tensor:
        """A `[B, width]` draw."""
        raise NotImplementedError

    def mode(self, params: Tensor) -> Tensor:
        """The likeliest sample."""
        raise NotImplementedError

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        """The `[B]` log-probabilities of samples."""
        raise NotImplementedError

    def action(self, sample: Tensor) -> Tree:
        """Samples as actions in the env's own units."""
        raise NotImplementedError

    def sample_of(self, action: Tree) -> Tensor:
        """The way back from `action`."""
        raise ReverieError(
            f"This agent needs a distribution with `sample_of`, which {type(self).__name__} lacks."
        )

    def entropy(self, params: Tensor) -> Tensor:
        """A one-sample estimate, for distributions with no formula."""
        return -self.log_prob(params, self.sample(params))

    def masked(self, params: Tensor, mask: Tensor) -> Tensor:
        """`params` with no probability left on the forbidden choices. Here they are taken for logits."""
        return masks.masked(params, mask) if self.choices else params

    def obeying(self, params: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return params
        if mask.shape[1] != self.choices:
            raise ReverieError(
                "The env gives action masks, and this distribution of your own cannot obey them. Give it "
                "`choices` and, unless its inputs are logits, `masked`; or set action_masks to false."
            )
        return self.masked(params, mask)

    def unit_sample(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """A Box action from -1 to 1 that gradients flow through, and its log-probability."""
        raise ReverieError(f"This agent needs a squashed distribution, which {type(self).__name__} is not.")

    def describe(self, params: Tensor) -> Tree:
        """All that fixes each row's distribution, its own weights included. `kl` compares two of these."""
        return params

    def kl(self, before: Tree, after: Tree) -> Tensor:
        """The KL divergence of `after` from `before`: the mean under `before` of their log ratio."""
        raise ReverieError(f"This agent needs a distribution with `kl`, which {type(self).__name__} lacks.")

    def check_has_kl(self) -> None:
        described = self.describe(torch.zeros(1, self.inputs))
        self.kl(described, described)

    def decide(self, params: Tensor, explore: bool) -> Decision:
        """The likeliest action, or a drawn one with the `sample` and `log_prob` that an update needs."""
        if not explore:
            return Decision(self.action(self.mode(params)))
        sample = self.sample(params)
        return Decision(self.action(sample), {"sample": sample, "log_prob": self.log_prob(params, sample)})


class MultiCategorical(Distribution):
    """Independent choices, one for each component of a MultiDiscrete."""

    takes = (Discrete, MultiDiscrete)
    starts: Tensor
    columns: Tensor
    real: Tensor

    def __init__(self, leaf: Discrete | MultiDiscrete) -> None:
        super().__init__()
        counts, starts = spaces.categories(leaf)
        self.shape = spaces.shape_of(leaf)
        self.inputs = self.choices = sum(counts)
        self.width = len(counts)
        self.ragged = min(counts) < max(counts)
        # Components with fewer choices are padded, so that all of them share one softmax.
        real = np.arange(max(counts)) < np.array(counts)[:, None]
        columns = real.cumsum().reshape(real.shape) - 1
        for name, value in {"starts": starts, "columns": columns, "real": real}.items():
            self.register_buffer(name, torch.tensor(value), persistent=False)

    def _logits(self, params: Tensor) -> Tensor:
        if self.ragged:
            return torch.where(self.real, params[:, self.columns], masks.FORBIDDEN)
        return params.reshape(params.shape[0], self.width, -1)

    def sample(self, params: Tensor) -> Tensor:
        logits = self._logits(params)
        # The Gumbel trick. Unlike `multinomial`, it reads nothing back from the device.
        # A draw of 0 would put the only allowed choice below the forbidden ones.
        gumbel = -torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_()
        return (logits + gumbel).argmax(2).float()

    def mode(self, params: Tensor) -> Tensor:
        return self._logits(params).argmax(2).float()

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        return self._logits(params).log_softmax(2).gather(2, sample.long().unsqueeze(2)).sum((1, 2))

    def entropy(self, params: Tensor) -> Tensor:
        log_probs = self._logits(params).log_softmax(2)
        return -(log_probs.exp() * log_probs).sum((1, 2))

    def kl(self, before: Tensor, after: Tensor) -> Tensor:
        old, new = self._logits(before).log_softmax(2), self._logits(after).log_softmax(2)
        return (old.exp() * (old - new)).sum((1, 2))

    def action(self, sample: Tensor) -> Tensor:
        return (sample.long() + self.starts).reshape(-1, *self.shape)

    def sample_of(self, action: Tensor) -> Tensor:
        return (action.reshape(-1, self.width) - self.starts).float()


class Categorical(MultiCategorical):
    """One choice of a Discrete."""

    takes = (Discrete,)  # type: ignore[assignment]


class Bernoulli(Distribution):
    """Independent bits of a MultiBinary."""

    takes = (MultiBinary,)

    def __init__(self, leaf: MultiBinary) -> None:
        super().__init__()
        self.shape = spaces.shape_of(leaf)
        self.inputs = self.width = math.prod(self.shape)
        self.choices = 2 * self.width

    def masked(self, params: Tensor, mask: Tensor) -> Tensor:
        may_be_off, may_be_on = mask.unflatten(1, (-1, 2)).unbind(2)
        return torch.where(may_be_on, torch.where(may_be_off, params, CERTAIN), -CERTAIN)

    def sample(self, params: Tensor) -> Tensor:
        return (torch.rand_like(params) < params.sigmoid()).float()

    def mode(self, params: Tensor) -> Tensor:
        return (params > 0).float()

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        return (sample * params - functional.softplus(params)).sum(1)

    def entropy(self, params: Tensor) -> Tensor:
        return -self.log_prob(params, params.sigmoid())

    def kl(self, before: Tensor, after: Tensor) -> Tensor:
        return self.log_prob(before, before.sigmoid()) - self.log_prob(after, before.sigmoid())

    def action(self, sample: Tensor) -> Tensor:
        return sample.to(torch.int8).reshape(-1, *self.shape)

    def sample_of(self, action: Tensor) -> Tensor:
        return action.reshape(-1, self.width).float()


class Gaussian(Distribution):
    """A diagonal Gaussian with a learned deviation, in half-ranges of the Box. The env gets it clipped.

    `log_std`: The first log deviation.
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
    """tanh of a normal whose mean and log deviation both come from the network.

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

    def unit_sample(self, params: Tensor) -> tuple[Tensor, Tensor]:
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


def _normal_kl(mean: Tensor, log_std: Tensor, new_mean: Tensor, new_log_std: Tensor) -> Tensor:
    narrowing = log_std - new_log_std
    shift = (mean - new_mean) / new_log_std.exp()
    return (0.5 * ((2 * narrowing).expm1() + shift.square()) - narrowing).sum(1)


def _normal_log_prob(noise: Tensor, log_scale: Tensor) -> Tensor:
    return (-HALF_LOG_TWO_PI * noise.shape[1]) - torch.addcmul(log_scale, noise, noise, value=0.5).sum(1)


def _log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), in a form that stays finite for large x."""
    return 2 * (math.log(2) + x - functional.softplus(x + x))


class Joint(Distribution):
    """Independent distributions over the leaves of a Dict or Tuple."""

    def __init__(self, paths: list[spaces.Path], parts: list[Distribution]) -> None:
        super().__init__()
        self.paths = paths
        self.parts: Any = nn.ModuleList(parts)
        self.input_sizes = [part.inputs for part in parts]
        self.widths = [part.width for part in parts]
        self.inputs = sum(self.input_sizes)
        self.width = sum(self.widths)
        self.choices = sum(part.choices for part in parts)

    def _pairs(self, params: Tensor) -> list[tuple[Distribution, Tensor]]:
        return list(zip(self.parts, params.split(self.input_sizes, dim=1), strict=True))

    def masked(self, params: Tensor, mask: Tensor) -> Tensor:
        pairs = zip(self._pairs(params), mask.split([part.choices for part in self.parts], 1), strict=True)
        return torch.cat([part.masked(own, allowed) for (part, own), allowed in pairs], dim=1)

    def sample(self, params: Tensor) -> Tensor:
        return torch.cat([part.sample(own) for part, own in self._pairs(params)], dim=1)

    def mode(self, params: Tensor) -> Tensor:
        return torch.cat([part.mode(own) for part, own in self._pairs(params)], dim=1)

    def log_prob(self, params: Tensor, sample: Tensor) -> Tensor:
        pairs = zip(self._pairs(params), sample.split(self.widths, dim=1), strict=True)
        return torch.stack([part.log_prob(own, drawn) for (part, own), drawn in pairs]).sum(0)

    def entropy(self, params: Tensor) -> Tensor:
        return torch.stack([part.entropy(own) for part, own in self._pairs(params)]).sum(0)

    def describe(self, params: Tensor) -> Tree:
        return tuple(part.describe(own) for part, own in self._pairs(params))

    def kl(self, before: Tree, after: Tree) -> Tensor:
        triples = zip(self.parts, before, after, strict=True)
        return torch.stack([part.kl(old, new) for part, old, new in triples]).sum(0)

    def unit_sample(self, params: Tensor) -> tuple[Tensor, Tensor]:
        units, log_probs = zip(*[part.unit_sample(own) for part, own in self._pairs(params)], strict=True)
        return torch.cat(units, dim=1), torch.stack(log_probs).sum(0)

    def action(self, sample: Tensor) -> Tree:
        pairs = zip(self.parts, sample.split(self.widths, dim=1), strict=True)
        return spaces.assemble(self.paths, [part.action(drawn) for part, drawn in pairs])

    def sample_of(self, action: Tree) -> Tensor:
        pairs = zip(self.parts, self.paths, strict=True)
        return torch.cat([part.sample_of(spaces.at(action, path)) for part, path in pairs], dim=1)


def usual_distribution(leaf: Any, *, log_std: float = -0.5) -> Distribution:
    """Categorical, Bernoulli or Gaussian, by the kind of action.

    `log_std`: The first log deviation of a Gaussian, in half-ranges.
    """
    if isinstance(leaf, Box):
        return Gaussian(leaf, log_std=log_std)
    if isinstance(leaf, MultiBinary):
        return Bernoulli(leaf)
    return Categorical(leaf) if isinstance(leaf, Discrete) else MultiCategorical(leaf)


DISTRIBUTIONS = {
    "auto": usual_distribution,
    "categorical": Categorical,
    "multi-categorical": MultiCategorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "squashed-normal": SquashedNormal,
}


def build_distribution(choice: Part, space: Space) -> Distribution:
    """The chosen distribution on every leaf that it fits, and the usual one on the others."""
    if not choice.is_factory:
        return choice.source
    paths, leaves = zip(*spaces.leaves(space), strict=True)
    takes = getattr(choice.source, "takes", Distribution.takes)
    if not any(isinstance(leaf, takes) for leaf in leaves):
        kinds = " or ".join(kind.__name__ for kind in takes)
        raise ReverieError(f"The distribution '{choice.name}' needs {kinds} actions, not {space}.")
    parts = [choice.build(leaf) if isinstance(leaf, takes) else usual_distribution(leaf) for leaf in leaves]
    return parts[0] if paths == ((),) else Joint(list(paths), parts)
