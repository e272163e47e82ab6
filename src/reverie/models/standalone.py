"""A model as a drop-in replacement for the real env: as an `Env`, or as a Gymnasium env."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.records import Prediction, Spec, Step
from reverie.core.tree import Tree
from reverie.models.base import Model
from reverie.models.env import ModelEnv

# A learned probability is never quite 0 or 1, and over a long episode the rest would add up to a termination.
NEARLY_CERTAIN = 0.98


class StandaloneEnv(ModelEnv):
    """Each slot resets as soon as it has ended, terminations are sampled, and actions are clipped.

    A prediction that diverges truncates its episode where it stood, and earns `forfeit`.
    """

    def __init__(
        self, model: Model, starts: Callable[[int], Tree], horizon: int, num_envs: int, forfeit: Tensor
    ) -> None:
        def checked_starts() -> Tree:
            return _as_batch(model.spec, "observation", starts(num_envs), num_envs)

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
        threshold = torch.empty_like(prediction.cont).uniform_(1 - NEARLY_CERTAIN, NEARLY_CERTAIN)
        # The difference keeps a NaN, which must count as divergence.
        return replace(prediction, cont=(prediction.cont - threshold).ceil())

    def _restart(self, ended: Tensor, step: Step) -> Step:
        others = (self._state, self._going, self._elapsed)
        first = self._begin()
        fresh = (self._state, self._going, self._elapsed)
        self._state, self._going, self._elapsed = tree.select(ended, fresh, others)
        return tree.select(ended, first, step)


def _as_batch(spec: Spec, role: str, values: Any, rows: int | None) -> Tree:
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


class ModelAsGymnasium(gymnasium.Env):
    """Observations are clipped to their space."""

    def __init__(self, env: StandaloneEnv) -> None:
        self.env = env
        self.observation_space = env.spec.observation_space
        self.action_space = env.spec.action_space
        self._in_episode = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._in_episode = True
        return self._observation(self.env.reset(int(self.np_random.integers(2**31)))), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._in_episode:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step of each episode.")
        diverged = int(self.env.diverged)
        step = self.env.step(_as_batch(self.env.spec, "action", action, None))
        self._in_episode = not step.last
        terminated = bool(step.cont == 0)
        truncated = bool(step.last) and not terminated
        info = {"diverged": True} if self.env.diverged > diverged else {}
        return self._observation(step), float(step.reward), terminated, truncated, info

    def _observation(self, step: Step) -> Any:
        def member(leaf: Any, values: Tensor) -> np.ndarray:
            array = values[0].numpy(force=True)
            return np.clip(array, leaf.low, leaf.high) if isinstance(leaf, Box) else array

        space = self.observation_space
        return spaces.from_arrays(space, spaces.map_space(member, space, step.obs))
