"""A model as a Gymnasium env, for other libraries."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

from reverie.core import spaces
from reverie.core.records import Step
from reverie.models.standalone import StandaloneEnv, as_batch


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
        step = self.env.step(as_batch(self.env.spec, "action", action, None))
        self._in_episode = not step.last
        terminated = bool(step.cont == 0)
        truncated = bool(step.last) and not terminated
        info = {"diverged": True} if self.env.diverged > diverged else {}
        return self._observation(step), float(step.reward), terminated, truncated, info

    def _observation(self, step: Step) -> Any:
        def member(leaf: Any, values: torch.Tensor) -> np.ndarray:
            array = values[0].numpy(force=True)
            return np.clip(array, leaf.low, leaf.high) if isinstance(leaf, Box) else array

        space = self.observation_space
        return spaces.from_arrays(space, spaces.map_space(member, space, step.obs))
