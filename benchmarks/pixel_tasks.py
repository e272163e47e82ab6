"""Small tasks that show only a picture."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

SIDE = 32


def pixel_pendulum() -> gymnasium.Env:
    """Pendulum-v1 as a white rod on black, 32 x 32. One frame does not show its speed."""
    up, right = np.meshgrid(np.linspace(1, -1, SIDE), np.linspace(-1, 1, SIDE), indexing="ij")

    def draw(obs: np.ndarray) -> np.ndarray:
        cos, sin, _ = obs
        along = np.clip(up * cos - right * sin, 0, 0.85)
        distance = np.hypot(up - along * cos, right + along * sin)
        return (255 * np.clip((0.15 - distance) * SIDE / 2, 0, 1)).astype(np.uint8)[..., None]

    space = Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    return gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), draw, space)


class Catch(gymnasium.Env):
    """A dot falls down one of 8 columns, and a paddle steps left or right. A catch pays 1, and a miss -1."""

    CELLS = 8
    observation_space = Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = 0
        self.column, self.paddle = self.np_random.integers(self.CELLS, size=2).tolist()
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action), 0), self.CELLS - 1)
        self.row += 1
        has_landed = self.row == self.CELLS - 1
        reward = (1.0 if self.paddle == self.column else -1.0) if has_landed else 0.0
        return self._draw(), reward, has_landed, False, {}

    def _draw(self) -> np.ndarray:
        cells = np.zeros((self.CELLS, self.CELLS), np.uint8)
        cells[-1, self.paddle] = 160
        cells[self.row, self.column] = 255
        return np.kron(cells, np.ones((SIDE // self.CELLS,) * 2, np.uint8))[..., None]


def minatar_breakout() -> gymnasium.Env:
    """With its three useful actions, and sticky actions as published."""
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)
