"""A task whose return is a formula of its options, whatever the agent does."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np

TOP = 0.3


def height(x, y=0.0):
    return -((x - TOP) ** 2) + y / 100


class Hill(gymnasium.Env):
    """Each episode is one step. An env with a `fault` has it for as long as the file `broken` exists."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, x=0.0, y=0.0, luck=0.0, fault="", broken="broken", note=""):
        self.reward = height(x, y)
        self.luck = luck
        self.fault = fault
        self.broken = Path(broken)
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps > 20 and self.broken.exists():
            self._break()
        reward = self.reward + self.luck * self.np_random.normal()
        return np.zeros(1, np.float32), reward, True, False, {}

    def _break(self):
        if self.fault == "raise":
            raise ZeroDivisionError("the hill gave way")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "slow":
            self.broken.with_name("slowed").touch()
            time.sleep(1)
