"""The linear-quadratic regulator over an endless horizon."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core.errors import ReverieError

# Each doubling doubles the horizon that has been solved.
MOST_DOUBLINGS = 60


def solve_riccati(a: Tensor, b: Tensor, q: Tensor, r: Tensor, cross: Tensor) -> tuple[Tensor, Tensor]:
    """The gain K and the value P, for batches too, by structured doubling (Chu et al. 2004).

    They are not finite if there is no solution.
    """
    to_action = _solve(r, torch.cat([cross.mT, b.mT], dim=-1))
    direct, reach = to_action.chunk(2, dim=-1)
    power, control, value = a - b @ direct, b @ reach, q - cross @ direct
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    for _ in range(MOST_DOUBLINGS):
        damped, damped_control = _solve(identity + control @ value, torch.cat([power, control], -1)).chunk(
            2, -1
        )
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
