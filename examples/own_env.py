"""Your own Gymnasium env: check it, train on it, and use the saved policy."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import reverie as rv

Info = dict[str, Any]


class Corridor(gymnasium.Env):
    """Walk left (0) or right (1) to a goal. Arriving pays 1, and every other step costs a little."""

    def __init__(self, cells: int = 7) -> None:
        self.cells = cells
        self.observation_space = Box(0, cells - 1, (2,))
        self.action_space = Discrete(2)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        # Drawing only from self.np_random is what lets a run resume in mid-episode.
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.choice(self.cells, 2, replace=False).tolist()
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        move = 1 if action == 1 else -1
        bumped = not 0 <= self.position + move < self.cells
        self.position += 0 if bumped else move
        arrived = self.position == self.goal
        reward = 1.0 if arrived else -0.05
        return self._observe(), reward, arrived, False, {"success": arrived, "bumps": bumped}

    def _observe(self) -> np.ndarray:
        return np.array([self.position, self.goal], np.float32)


def main() -> None:
    print(rv.check_env(Corridor, steps=300))
    # The class, not an instance, so that Reverie can make copies for its slots and for evaluation.
    # An episode counts with its last success, and with the sum of its bumps.
    logged = ["success", "bumps:sum"]
    run = rv.train(
        "ppo", Corridor, env_kwargs={"cells": 9}, max_episode_steps=20, log_info=logged, steps=6_000
    )
    policy = rv.load(run.path)
    print("From cell 1 to cell 6 it takes action", policy.predict([1, 6]))


if __name__ == "__main__":
    main()
