"""The infinite-horizon linear-quadratic regulator (LQR), as a planner and as a function of matrices."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.devices import widest_float
from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.tree import Tree
from reverie.planners.base import Planner
from reverie.planners.lookahead import Lookahead
from reverie.planners.smooth import SmoothModel

# Each doubling doubles the horizon that has been solved.
MOST_DOUBLINGS = 60
# Undiscounted, a number that never changes, such as a goal, would have an infinite cost.
LARGEST_GAMMA = 0.9999


class RegulatorConfig(Options):
    damping: float = option(1e-6, "Ridge on the action Hessian, relative to the cost's size.", above=0)


class Regulator(Planner):
    """Infinite-horizon LQR on the model, linearised at the present state and the middle action.

    It is exact for linear dynamics and a quadratic cost, until an action meets its bounds.
    """

    Config = RegulatorConfig

    def __init__(self, lookahead: Lookahead, config: RegulatorConfig | None = None) -> None:
        super().__init__(lookahead, config)
        self.smooth = SmoothModel(lookahead, "lqr")

    def plan(self, state: Tree, guess: Tensor) -> Tensor:
        state, middle = tree.flatten_rows(state), torch.zeros_like(guess[:, 0])
        size, gamma = self.smooth.size, min(self.lookahead.gamma, LARGEST_GAMMA)
        drift = (self.smooth(state, middle).state - state) / self.smooth.state_std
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
        slope = _solve(torch.eye(size).to(a) - closed_loop, known)
        pull = gradient[:, size:] + gamma * b.mT @ (value @ drift + slope)
        units = -_solve(r + gamma * b.mT @ value @ b, pull).mT.float()
        self.lookahead.diverged.add_((~units.isfinite().all(2)[:, 0]).sum())
        return units.nan_to_num().clamp(-1, 1).expand_as(guess)


def solve_riccati(a: Tensor, b: Tensor, q: Tensor, r: Tensor, cross: Tensor) -> tuple[Tensor, Tensor]:
    """The gain K and the value P, for batches too, by structured doubling (Chu et al. 2004).

    They are not finite if there is no solution.
    """
    to_action = _solve(r, torch.cat([cross.mT, b.mT], dim=-1))
    direct, reach = to_action.chunk(2, dim=-1)
    power, control, value = a - b @ direct, b @ reach, q - cross @ direct
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    for _ in range(MOST_DOUBLINGS):
        solved = _solve(identity + control @ value, torch.cat([power, control], -1))
        damped, damped_control = solved.chunk(2, -1)
        gain = power.mT @ value @ damped
        value = value + gain
        control = control + power @ damped_control @ power.mT
        power = power @ damped
        if not (gain.abs() > torch.finfo(a.dtype).eps * value.abs().amax((-1, -2), keepdim=True)).any():
            break
    else:
        value = torch.where(gain.abs().amax((-1, -2), keepdim=True) > 1e-3 * value.abs(), torch.nan, value)
    value = (value + value.mT) / 2
    return _solve(r + b.mT @ value @ b, b.mT @ value @ a + cross.mT), value


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrix, right)[0]


def lqr(A: Any, B: Any, Q: Any, R: Any, N: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """The gain K and the value matrix P for x' = Ax + Bu, at a cost of x'Qx + u'Ru + 2x'Nu a step.

    The best action is u = -Kx, and the total cost from x is x'Px.
    """
    given = {"A": A, "B": B, "Q": Q, "R": R}
    matrices = {name: _matrix(name, value) for name, value in given.items()}
    states, actions = matrices["B"].shape
    matrices["N"] = torch.zeros_like(matrices["B"]) if N is None else _matrix("N", N)
    shapes = {"A": (states, states), "Q": (states, states), "R": (actions, actions), "N": (states, actions)}
    for name, shape in shapes.items():
        if matrices[name].shape != shape:
            raise ReverieError(
                f"B has {states} states and {actions} actions, so {name} must have the shape {shape}, "
                f"not {tuple(matrices[name].shape)}."
            )
    a, b, q, r, cross = matrices.values()
    q, r = (q + q.T) / 2, (r + r.T) / 2
    if torch.linalg.eigvalsh(r).min() <= 0:
        raise ReverieError("R must be positive definite: every action must cost something.")
    levels = torch.linalg.eigvalsh(q - cross @ torch.linalg.solve(r, cross.T))
    if levels.min() < -1e-9 * q.abs().max():
        raise ReverieError(
            "Q (less N R^-1 N') must be positive semidefinite: no state may have a negative cost."
        )
    gain, value = solve_riccati(a, b, q, r, cross)
    if not gain.isfinite().all() or torch.linalg.eigvals(a - b @ gain).abs().max() >= 1:
        raise ReverieError(
            "No gain makes this system stable: B cannot reach one of its unstable modes, or Q ignores it."
        )
    return gain.numpy(), value.numpy()


def _matrix(name: str, value: Any) -> Tensor:
    try:
        matrix = np.atleast_2d(np.asarray(value, dtype=float))
    except (TypeError, ValueError):
        matrix = np.array([[np.nan]])
    if matrix.ndim != 2 or not matrix.size or not np.isfinite(matrix).all():
        raise ReverieError(f"{name} must be a matrix of finite numbers, not {value!r:.60}.")
    return torch.tensor(matrix)
