"""A distribution over mixed actions."""

from typing import Any

import torch
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.tree import Tree
from reverie.nets.distributions.base import Distribution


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

    def rsample(self, params: Tensor) -> tuple[Tensor, Tensor]:
        units, log_probs = zip(*[part.rsample(own) for part, own in self._pairs(params)], strict=True)
        return torch.cat(units, dim=1), torch.stack(log_probs).sum(0)

    def action(self, sample: Tensor) -> Tree:
        pairs = zip(self.parts, sample.split(self.widths, dim=1), strict=True)
        return spaces.assemble(self.paths, [part.action(drawn) for part, drawn in pairs])

    def sample_of(self, action: Tree) -> Tensor:
        pairs = zip(self.parts, self.paths, strict=True)
        return torch.cat([part.sample_of(spaces.at(action, path)) for part, path in pairs], dim=1)
