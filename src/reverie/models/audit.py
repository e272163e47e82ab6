"""Measuring a model's open-loop error on real steps that it has not been fitted on.

The real actions are played again in the model, from many of the real observations, with no feedback.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.records import Metrics, Rollout
from reverie.models.base import Model
from reverie.nets.outliers import LARGEST

HORIZON = 20
MOST_STARTS = 128
SHOWN_DIMENSIONS = 5


@dataclass
class Audit:
    metrics: Metrics = field(default_factory=dict)
    trace: dict[str, Any] = field(default_factory=dict)
    """For `model.png`, in lists: `errors` by horizon, and one trajectory as `real` and as `predicted`."""


@dataclass(kw_only=True)
class Foresight:
    """What a world model expects of the real actions, `[steps ahead, starts, ...]`, with no feedback."""

    parts: dict[str, int]
    """What the numbers of `real` and `predicted` belong to, in their order, and how many each has."""
    real: Tensor
    predicted: Tensor
    reward: Tensor
    """Predicted, in the env's units."""
    images: tuple[Tensor, Tensor] | None = None
    """Real and predicted, as `[steps, starts, channels, height, width]` from 0 to 1."""

    def name_of(self, column: int) -> str:
        for name, size in self.parts.items():
            if column < size:
                return f"{name} {column}"
            column -= size
        raise IndexError(column)


@torch.no_grad()
def audit(model: Model, rollout: Rollout, std: Tensor) -> Audit:
    """Errors are in units of `std`, the standard deviation of each of an observation's dimensions."""
    starts = rollout.valid[1:].flatten().nonzero().squeeze(1)
    if not len(starts):
        return Audit()
    starts = starts[torch.linspace(0, len(starts) - 1, min(len(starts), MOST_STARTS)).long()]
    real, predicted, cont_errors, alive = _open_loop(model, rollout, starts)
    real, predicted, std = (each.cpu().double() for each in (real, predicted, std))
    # Metrics are summed in float32.
    is_finite = (predicted.abs() < LARGEST).all(3).all(1) & (real.abs() < LARGEST).all(2)
    alive = alive.cpu() & is_finite.cumprod(0).bool()
    steps = int(alive.any(1).sum())
    if not steps:
        return Audit()
    residuals = predicted.mean(1) - real
    errors = [_root_mean_square(residuals[step, alive[step], :-1] / std) for step in range(steps)]
    disagreement = predicted[0, :, alive[0], :-1].std(0, correction=0) / std
    imagined = predicted[..., -1].mean(1)
    metrics: Metrics = {
        "model_held_out_error": errors[0],
        "model_reward_error": _root_mean_square(residuals[0, alive[0], -1]),
        "model_termination_error": _root_mean_square(cont_errors.cpu()[0, alive[0]]),
        "model_disagreement": _root_mean_square(disagreement),
        "imagined_return": float(torch.where(alive, imagined, 0.0).sum() / alive[0].sum()),
        "real_return": float(torch.where(alive, real[..., -1], 0.0).sum() / alive[0].sum()),
    }
    longest = int(alive.sum(0).argmax())
    shown = [*range(min(len(std), SHOWN_DIMENSIONS)), len(std)]
    trace = {
        "errors": errors,
        "real": real[:steps, longest, shown].T.tolist(),
        "predicted": predicted[:steps, :, longest][:, :, shown].permute(2, 1, 0).tolist(),
    }
    return Audit(metrics, trace)


def _open_loop(model: Model, rollout: Rollout, starts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What followed each start: really, `[steps, starts, numbers + 1]`, and by each member, on axis 1.

    The last number is the reward. Also the error in the probability of continuing, and whether the real
    episode got that far. No model is fitted on terminal observations, so they count as predicted exactly.
    """
    length, slots = rollout.valid.shape
    steps, actions, valid = tree.map_leaves(
        lambda leaf: leaf.flatten(0, 1), (rollout.steps, rollout.decisions.action, rollout.valid)
    )
    members = model.members
    state = tree.tile(model.encode(tree.take(steps.obs, starts)), members)
    alive = torch.ones_like(starts, dtype=torch.bool)
    records = []
    for ahead in range(1, min(HORIZON + 1, length)):
        rows = starts + ahead * slots
        alive = alive & (rows < len(valid))
        rows = rows.clamp(max=len(valid) - 1)
        alive = alive & valid[rows]
        prediction = model.predict_members(state, tree.tile(tree.take(actions, rows), members))
        state = prediction.state
        predicted = tree.flatten_rows((model.decode(state), prediction.reward)).unflatten(0, (members, -1))
        real = tree.flatten_rows(tree.take((steps.obs, steps.reward), rows))
        ended = (steps.cont[rows] == 0).unsqueeze(1)
        predicted[..., :-1] = torch.where(ended, real[:, :-1], predicted[..., :-1])
        cont_error = prediction.cont.nan_to_num().view(members, -1).mean(0) - steps.cont[rows]
        records.append((real, predicted, cont_error, alive))
    return tree.map_leaves(lambda *each: torch.stack(each), *records)


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
