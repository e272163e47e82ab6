"""A model as an env that stands in for the real one, outside any flow that knows it is a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.records import Prediction, Spec, Step
from reverie.core.tree import Tree
from reverie.models.base import Model
from reverie.models.env import ModelEnv

# A learned chance is never quite 0 or 1, and over a long episode the rest would add up to an ending.
NEARLY_CERTAIN = 0.98


class StandaloneEnv(ModelEnv):
    """Each slot starts again as soon as it has ended, endings are drawn, and actions are clipped.

    A prediction that diverges truncates its episode where it stood, and earns `forfeit`.
    """

    def __init__(
        self, model: Model, starts: Callable[[int], Tree], horizon: int, num_envs: int, forfeit: Tensor
    ) -> None:
        def checked_starts() -> Tree:
            return as_batch(model.spec, "observation", starts(num_envs), num_envs)

        super().__init__(model, checked_starts, horizon, num_envs)
        self.forfeit = forfeit

    def step(self, action: Tree) -> Step:
        with self._own_randomness():
            going = self._going
            before = self.model.decode(self._state)
            step = self._advance(spaces.map_space(_clipped, self.spec.action_space, action))
            everyone = self._everyone
            cut = replace(
                step, obs=before, reward=self.forfeit * everyone, cont=everyone.float(), last=everyone
            )
            step = replace(tree.select(step.ready, step, cut), ready=everyone)
            return step if going.all() else self._restart(~going, step)

    def _predict(self, action: Tree) -> Prediction:
        prediction = super()._predict(action)
        luck = torch.empty_like(prediction.cont).uniform_(1 - NEARLY_CERTAIN, NEARLY_CERTAIN)
        # The difference keeps a NaN, which must count as divergence.
        return replace(prediction, cont=(prediction.cont - luck).ceil())

    def _restart(self, ended: Tensor, step: Step) -> Step:
        others = (self._state, self._going, self._elapsed)
        first = self._begin()
        fresh = (self._state, self._going, self._elapsed)
        self._state, self._going, self._elapsed = tree.select(ended, fresh, others)
        return tree.select(ended, first, step)


def as_batch(spec: Spec, role: str, values: Any, rows: int | None) -> Tree:
    """`rows` observations or actions as tensors. With None, a single one becomes a batch of one."""
    space = getattr(spec, f"{role}_space")

    def convert(leaf: Any, array: Any) -> Tensor:
        shape = spaces.shape_of(leaf)
        expected = shape if rows is None else (rows, *shape)
        if array.shape != expected:
            raise ReverieError(f"The model's env got an {role} of the shape {array.shape}, not {expected}.")
        return torch.tensor(array, device=spec.device).view(rows or 1, *shape)

    return spaces.map_space(convert, space, spaces.to_arrays(space, values, role))


def _clipped(leaf: Any, action: Tensor) -> Tensor:
    if not isinstance(leaf, Box) or not action.is_floating_point():
        return action
    return action.clamp(action.new_tensor(leaf.low), action.new_tensor(leaf.high))
