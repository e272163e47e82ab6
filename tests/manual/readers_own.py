"""Stands for the code that a page calls the reader's own."""

import gymnasium
import numpy as np


class Integrator(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1.0, 1.0, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.age = 0
        return self.state, {}

    def step(self, action):
        reward = -float(self.state @ self.state + 0.1 * action @ action)
        self.state = self.state + 0.1 * action
        self.age += 1
        return self.state, reward, False, self.age == 20, {}


def gentle(obs):
    return np.random.uniform(-0.5, 0.5, 1)
