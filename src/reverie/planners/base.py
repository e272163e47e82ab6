"""The base class of planners, and the noise that they sample plans with."""

from typing import Any

import torch
from torch import Tensor, nn

from reverie.core.options import Configurable, Options
from reverie.core.tree import Tree
from reverie.planners.lookahead import Lookahead


class Planner(Configurable, nn.Module):
    """A subclass writes `plan`. It draws its noise from PyTorch's global generator."""

    rollouts: int = 1
    """How many plans it tries at once for each slot. This decides how many slots go into one batch."""

    def __init__(self, lookahead: Lookahead, config: Options | None = None) -> None:
        super().__init__()
        self.lookahead = lookahead
        self.config: Any = config or self.Config()

    def plan(self, state: Tree, guess: Tensor) -> Tensor:
        """Improve `[slots, horizon, width]` plans, each for its own row of the model's `state`."""
        raise NotImplementedError


class SmoothNoise(nn.Module):
    """Normal noise that is drawn at a few knots, and interpolated in between.

    Few numbers then move a whole plan. The knots lie densest at the start, whose actions are the ones taken.
    """

    def __init__(self, horizon: int, knots: int) -> None:
        super().__init__()
        times = torch.arange(float(horizon))
        places = times / max(horizon - 1, 1)
        position = times if knots >= horizon else (knots - 1) * places.sqrt()
        basis = (1 - (position.unsqueeze(1) - torch.arange(min(knots, horizon))).abs()).clamp(min=0)
        self.basis = nn.Buffer(basis / basis.norm(dim=1, keepdim=True), persistent=False)

    def forward(self, count: int, width: int) -> Tensor:
        """`[count, horizon, width]`, in antithetic pairs. Slots share it, so none depends on another."""
        half = torch.randn((count + 1) // 2, self.basis.shape[1], width, device=self.basis.device)
        return self.basis @ torch.stack([half, -half], dim=1).flatten(0, 1)[:count]


def best_of(candidates: Tensor, returns: Tensor) -> Tensor:
    """Each slot's best of `[slots, count, ...]` candidates."""
    return candidates[torch.arange(len(returns), device=returns.device), returns.argmax(1)]
