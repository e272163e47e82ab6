"""A model as a Gymnasium env, for other libraries."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

from reverie.core import spaces, tree
from reverie.core.records import Step
from reverie.models.env import ModelEnv


class ModelAsGymnasium(gymnasium.Env):
    """Observations are clipped to their space. A prediction that diverges truncates the episode."""

    def __init__(self, env: ModelEnv) -> None:
        self.env = env
        self.observation_space = env.spec.observation_space
        self.action_space = env.spec.action_space
        self._shown: Step | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._shown = self.env.reset(int(self.np_random.integers(2**31)))
        return self._observation(self._shown), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before = self._shown
        if before is None:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step of each episode.")
        space = self.action_space
        arrays = spaces.to_arrays(space, action, "action")
        batch = spaces.map_space(lambda leaf, array: torch.tensor(array).view(1, *leaf.shape), space, arrays)
        step = self.env.step(tree.to_device(batch, self.env.spec.device))
        self._shown = None if step.last or not step.ready else step
        if not step.ready:
            return self._observation(before), 0.0, False, True, {"diverged": True}
        terminated = bool(step.cont < 0.5)
        return self._observation(step), float(step.reward), terminated, bool(step.last) and not terminated, {}

    def _observation(self, step: Step) -> Any:
        def member(leaf: Any, values: torch.Tensor) -> np.ndarray:
            array = values[0].numpy(force=True)
            return np.clip(array, leaf.low, leaf.high) if isinstance(leaf, Box) else array

        space = self.observation_space
        return spaces.from_arrays(space, spaces.map_space(member, space, step.obs))
