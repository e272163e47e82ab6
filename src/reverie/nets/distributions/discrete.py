"""Distributions over choices."""

import math

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn
from torch.nn import functional

from reverie.core import masks, spaces
from reverie.nets.distributions.base import Distribution

# A logit whose sigmoid is exactly 0 or 1.
CERTAIN = 1e4


class MultiCategorical(Distribution):
    """Independent choices, one for each component of a MultiDiscrete."""

    takes = (Discrete, MultiDiscrete)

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
        self.starts = nn.Buffer(torch.tensor(starts), persistent=False)
        self.columns = nn.Buffer(torch.tensor(columns), persistent=False)
        self.real = nn.Buffer(torch.tensor(real), persistent=False)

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
