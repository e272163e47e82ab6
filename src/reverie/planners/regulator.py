"""LQR as a planner: exact for linear dynamics and a quadratic cost, until an action meets its bounds."""

import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.devices import widest_float
from reverie.core.options import Options, option
from reverie.core.tree import Tree
from reverie.planners.base import Planner
from reverie.planners.lookahead import Lookahead
from reverie.planners.riccati import solve_riccati
from reverie.planners.smooth import SmoothModel

# Undiscounted, a number that never changes, such as a goal, would have an endless cost.
LARGEST_GAMMA = 0.9999


class RegulatorConfig(Options):
    damping: float = option(1e-6, "Curvature added to the actions, as a share of the cost's size.", above=0)


class Regulator(Planner):
    """Linearises the model at the present state and the middle action, and looks ahead for ever."""

    Config = RegulatorConfig

    def __init__(self, lookahead: Lookahead, config: RegulatorConfig | None = None) -> None:
        super().__init__(lookahead, config)
        self.smooth = SmoothModel(lookahead, "lqr")

    def plan(self, state: Tree, guess: Tensor) -> Tensor:
        state, middle = tree.flatten_rows(state), torch.zeros_like(guess[:, 0])
        size, gamma = self.smooth.size, min(self.lookahead.gamma, LARGEST_GAMMA)
        drift = (self.smooth(state, middle).state - state) / self.smooth.deviation
        found = self.smooth.expand(state, middle, torch.zeros_like(state[:, 0]))
        jacobian, gradient, hessian, drift = (
            each.to(widest_float(state.device))
            for each in (found.jacobian, found.gradient.unsqueeze(2), found.hessian, drift.unsqueeze(2))
        )
        a, b = jacobian[:, :, :size], jacobian[:, :, size:]
        extra = self.config.damping * hessian.abs().amax((1, 2), keepdim=True) + 1e-30
        r = hessian[:, size:, size:] + extra * torch.eye(b.shape[2]).to(b)
        root = gamma**0.5
        gain, value = solve_riccati(root * a, root * b, hessian[:, :size, :size], r, hessian[:, :size, size:])

        # The slope p of the cost to go solves p = g_x - K'g_u + gamma (A - BK)'(P drift + p).
        closed_loop = gamma * (a - b @ gain).mT
        known = gradient[:, :size] - gain.mT @ gradient[:, size:] + closed_loop @ value @ drift
        slope = torch.linalg.solve_ex(torch.eye(size).to(a) - closed_loop, known)[0]
        pull = gradient[:, size:] + gamma * b.mT @ (value @ drift + slope)
        units = -torch.linalg.solve_ex(r + gamma * b.mT @ value @ b, pull)[0].mT.float()
        self.lookahead.count(~units.isfinite().all(2)[:, 0])
        return units.nan_to_num().clamp(-1, 1).expand_as(guess)
