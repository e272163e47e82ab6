"""Random decisions, for the steps before an agent has anything to learn from."""

from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import spaces
from reverie.core.protocols import Policy
from reverie.core.records import Decision, Spec, Step
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.nets.distributions import usual_distribution


class RandomPolicy:
    """Every action is equally likely. A dimension without bounds is drawn from -1 to 1."""

    def __init__(self, spec: Spec) -> None:
        self.space = spec.action_space
        self.distributions = spaces.map_space(
            lambda leaf: usual_distribution(leaf).to(spec.device), self.space
        )

    def initial(self, n: int) -> Tree:
        return {}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        def draw(leaf: Any, distribution: Any) -> Tensor:
            params = torch.zeros(len(step.ready), distribution.inputs, device=step.ready.device)
            if not isinstance(leaf, Box):
                return distribution.action(distribution.sample(params))
            params.uniform_(-1, 1)
            if leaf.dtype.kind != "f":
                # Rounding would give each bound half the share of the integers in between.
                params *= 1 + 0.5 / distribution.scale.half_range
            return distribution.action(params)

        return Decision(spaces.map_space(draw, self.space, self.distributions)), carry


class Warmup:
    """`before` decides for the first `steps` steps of a run, and `after` from then on."""

    def __init__(self, before: Policy, after: Policy, steps: int, status: Status) -> None:
        self.before = before
        self.after = after
        self.steps = steps
        self.status = status

    def initial(self, n: int) -> Tree:
        return self.after.initial(n)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        policy = self.before if self.status.steps < self.steps else self.after
        return policy.act(step, carry, explore=explore)
