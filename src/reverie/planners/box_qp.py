"""The least of a quadratic between bounds, and how it moves with the state (Tassa et al. 2014)."""

import torch
from torch import Tensor

MOST_PASSES = 8


def bounded_gains(curvature: Tensor, slopes: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Minimise u'Cu / 2 + u'S [x, 1] over low <= u <= high, at x = 0, by the primal-dual active-set method.

    Takes `[B, m, m]`, `[B, m, n + 1]` and two of `[B, m, 1]`. Returns `[B, m, n + 1]` gains G, with
    u = G [x, 1]. An action that rests on a bound gets no feedback.
    """
    actions = curvature.shape[1]
    if actions == 1:
        gains = -slopes / curvature
        step = gains[:, :, -1:]
        bounded = step.clamp(low, high)
        return torch.cat([gains[:, :, :-1] * (bounded == step), bounded], dim=2)
    identity = torch.eye(actions, dtype=curvature.dtype, device=curvature.device)
    diagonal = curvature.diagonal(dim1=1, dim2=2).unsqueeze(2)
    gains = -torch.linalg.solve_ex(curvature, slopes)[0]
    held = torch.zeros_like(low, dtype=torch.bool)
    for _ in range(MOST_PASSES):
        step = gains[:, :, -1:]
        wanted = step - torch.baddbmm(slopes[:, :, -1:], curvature, step) / diagonal
        bounded = wanted.clamp(low, high)
        now_held = bounded != wanted
        if not ((now_held != held) | (now_held & ~torch.isclose(bounded, step, atol=1e-5))).any():
            break
        held = now_held
        # The equation of an action that is held says only that it lies on its bound.
        on_bound = torch.nn.functional.pad(bounded, (slopes.shape[2] - 1, 0))
        gains = torch.linalg.solve_ex(
            torch.where(held, identity, curvature), torch.where(held, on_bound, -slopes)
        )[0]
    return torch.cat([gains[:, :, :-1], gains[:, :, -1:].clamp(low, high)], dim=2)
