"""Tiny Gymnasium tasks whose answers are known, for any action space."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary

from reverie.core import spaces

Outcome = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


def agreement(space: Space, action: Any, cue: np.ndarray) -> float:
    """How well an action answers a cue of numbers from -1 to 1, one for each component. At best 1."""
    if not space.contains(action):
        raise AssertionError(f"The action {action!r} is not a member of {space}.")
    arrays = spaces.to_arrays(space, action)
    scores: list[float] = []
    for path, leaf in spaces.leaves(space):
        chosen = np.ravel(spaces.at(arrays, path))
        wanted = cue[len(scores) : len(scores) + len(chosen)]
        if isinstance(leaf, Box):
            unit = 2 * (chosen - leaf.low.ravel()) / (leaf.high - leaf.low).ravel() - 1
            scores += list(1 - np.abs(unit - 0.7 * wanted))
        elif isinstance(leaf, MultiBinary):
            scores += list(chosen == (wanted > 0))
        else:
            counts, starts = spaces.categories(leaf)
            scores += list(chosen - starts == np.floor((wanted + 1) / 2 * counts))
    return float(np.mean(scores))


def components(space: Space) -> int:
    return sum(int(np.prod(leaf.shape)) for _, leaf in spaces.leaves(space))


class Match(gymnasium.Env):
    """Each observation is a new cue, and each reward says how well the action answered it.

    The best return is `reward_scale`. Observations are `offset + observation_scale * cue`.
    """

    def __init__(
        self,
        action_space: Space,
        length: int = 4,
        observation_scale: float = 1.0,
        offset: float = 0.0,
        reward_scale: float = 1.0,
    ) -> None:
        self.action_space = action_space
        self.observation_space = Box(-np.inf, np.inf, (components(action_space),))
        self.length = length
        self.observation_scale = observation_scale
        self.offset = offset
        self.reward_scale = reward_scale

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.elapsed = 0
        return self._next_cue(), {}

    def step(self, action: Any) -> Outcome:
        reward = self.reward_scale * agreement(self.action_space, action, self.cue) / self.length
        self.elapsed += 1
        # A truncation, since the observation does not show that the end is near.
        return self._next_cue(), reward, False, self.elapsed == self.length, {}

    def _next_cue(self) -> np.ndarray:
        self.cue = self.np_random.uniform(-1, 1, components(self.action_space))
        return (self.offset + self.observation_scale * self.cue).astype(np.float32)


class Spot(Match):
    """`Match` from pixels: the cue is how far to the right a bright square lies, at any height."""

    def __init__(self, action_space: Space, shape: tuple[int, int, int] = (24, 32, 3)) -> None:
        super().__init__(action_space)
        self.observation_space = Box(0, 255, shape, np.uint8)
        self.shape = shape

    def _next_cue(self) -> np.ndarray:
        height, width, _ = self.shape
        side = max(min(height, width) // 6, 1)
        column = self.np_random.integers(3)
        self.cue = np.full(components(self.action_space), 0.9 * (column - 1))
        left = column * (width - side) // 2
        top = self.np_random.integers(height - side + 1)
        image = np.zeros(self.shape, np.uint8)
        image[top : top + side, left : left + side] = 255
        return image


class Delayed(gymnasium.Env):
    """The first action answers a cue, and is paid two steps later. The best return is 1."""

    LENGTH = 3

    def __init__(self, action_space: Space) -> None:
        self.action_space = action_space
        self.observation_space = Box(-2, self.LENGTH, (components(action_space) + 2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = np.full(components(self.action_space), self.np_random.choice([-0.9, 0.9]))
        self.elapsed = 0
        self.earned = 0.0
        return self._observe(), {}

    def step(self, action: Any) -> Outcome:
        if self.elapsed == 0:
            self.earned = agreement(self.action_space, action, self.cue)
        self.elapsed += 1
        over = self.elapsed == self.LENGTH
        return self._observe(), self.earned * over, over, False, {}

    def _observe(self) -> np.ndarray:
        return np.array([*self.cue, self.earned, self.elapsed], np.float32)


class Recall(gymnasium.Env):
    """The first observation shows a cue, and only the action `delay` steps later is paid for answering it.

    The observation is the cue, and whether the answer is due. The best return is 1.
    """

    def __init__(self, action_space: Space, delay: int = 10) -> None:
        self.action_space = action_space
        self.observation_space = Box(-1, 1, (2,))
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = np.full(components(self.action_space), self.np_random.choice([-0.9, 0.9]))
        self.elapsed = 0
        return np.array([self.cue[0], 0], np.float32), {}

    def step(self, action: Any) -> Outcome:
        over = self.elapsed == self.delay
        reward = agreement(self.action_space, action, self.cue) if over else 0.0
        self.elapsed += 1
        return np.array([0, self.elapsed == self.delay], np.float32), reward, over, False, {}


class Constant(gymnasium.Env):
    """One observation, a reward of 1, and a time limit. Its value is 1 / (1 - gamma), whatever the limit."""

    def __init__(self, action_space: Space | None = None, limit: int = 8) -> None:
        self.action_space = Discrete(2) if action_space is None else action_space
        self.observation_space = Box(0, 1, (1,))
        self.limit = limit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.elapsed = 0
        return np.ones(1, np.float32), {}

    def step(self, action: Any) -> Outcome:
        self.elapsed += 1
        return np.ones(1, np.float32), 1.0, False, self.elapsed == self.limit, {}
