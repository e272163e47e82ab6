"""First actions that real hardware can bear."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree
from reverie.nets.actions import BoxScale
from reverie.nets.random_policy import RandomPolicy

# Of the noise from one step to the next, and the chance that a choice is kept.
CORRELATION = 0.9
# In halves of an action's range.
STANDARD_DEVIATION = 0.2
LARGEST = 0.5


class GentlePolicy:
    """Small, slow noise that starts each episode at rest: at 0, or mid-range where 0 is out of bounds.

    Discrete choices are held for about ten steps, unless the env gives masks.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.random = RandomPolicy(spec)
        self.boxes = {
            path: _scale_and_rest(leaf, spec.device)
            for path, leaf in spaces.leaves(spec.action_space)
            if isinstance(leaf, Box)
        }
        self.paths = [path for path, _ in spaces.leaves(spec.action_space)]

    def initial(self, n: int) -> Tree:
        """For a Box the noise, and for a choice the latest one."""

        def start(leaf: Any, blank: Tensor) -> Tensor:
            return torch.zeros(n, math.prod(leaf.shape)) if isinstance(leaf, Box) else blank

        space = self.spec.action_space
        return spaces.map_space(start, space, spaces.blank(space, n, torch.device("cpu")))

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        drawn = self.random.act(step, {}, explore=True)[0].action
        may_hold = ~step.first & (masks.mask_of(step) is None)
        holds = may_hold & (torch.rand(len(may_hold), device=may_hold.device) < CORRELATION)
        actions, memories = [], []
        for path in self.paths:
            memory = spaces.at(carry, path)
            if path in self.boxes:
                scale, rest = self.boxes[path]
                push = torch.randn_like(memory) * (STANDARD_DEVIATION * math.sqrt(1 - CORRELATION**2))
                memory = torch.where(step.first.unsqueeze(1), 0.0, CORRELATION * memory) + push
                memory = memory.clamp(-LARGEST, LARGEST)
                actions.append(scale.action(rest + memory))
            else:
                memory = tree.select(holds, memory, spaces.at(drawn, path).to(memory.dtype))
                actions.append(memory)
            memories.append(memory)
        return Decision(spaces.assemble(self.paths, actions)), spaces.assemble(self.paths, memories)


def _scale_and_rest(leaf: Box, device: torch.device) -> tuple[BoxScale, Tensor]:
    scale = BoxScale(leaf).to(device)
    has_zero = torch.as_tensor(np.ravel((leaf.low <= 0) & (leaf.high >= 0)), device=device)
    return scale, torch.where(has_zero, scale(torch.zeros(scale.shape, device=device)), 0.0)
