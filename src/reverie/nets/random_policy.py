"""Acting at random, under an action mask if there is one."""

from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import masks, spaces
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree
from reverie.nets.distributions import usual_distribution


class RandomPolicy:
    """Every action is equally likely. A dimension without bounds is drawn from -1 to 1."""

    def __init__(self, spec: Spec) -> None:
        self.paths, self.leaves = zip(*spaces.leaves(spec.action_space), strict=True)
        self.distributions = [usual_distribution(leaf).to(spec.device) for leaf in self.leaves]

    def initial(self, n: int) -> Tree:
        return {}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        def draw(leaf: Any, distribution: Any, mask: Tensor | None) -> Tensor:
            params = torch.zeros(len(step.ready), distribution.inputs, device=step.ready.device)
            if not isinstance(leaf, Box):
                return distribution.action(distribution.sample(distribution.apply_mask(params, mask)))
            params.uniform_(-1, 1)
            if leaf.dtype.kind != "f":
                # Rounding would give each bound half the chance of the integers in between.
                params *= 1 + 0.5 / distribution.scale.half_range
            return distribution.action(params)

        mask = masks.mask_of(step)
        widths = [distribution.choices for distribution in self.distributions]
        own_masks = [None] * len(widths) if mask is None else mask.split(widths, dim=1)
        actions = list(map(draw, self.leaves, self.distributions, own_masks))
        return Decision(spaces.assemble(list(self.paths), actions)), carry
