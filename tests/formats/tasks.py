"""The envs that stored samples name. A resume replays their episodes, so they must never change."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

LENGTH = 9


class Corridor(gymnasium.Env):
    """Go left, stay or go right, to the right end. The mask forbids going further left than -0.5."""

    observation_space = Box(-2.0, 2.0, (1,))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(-2, 3) / 4
        self.elapsed = 0
        return self.observe(), self.info()

    def step(self, action):
        self.place += (int(action) - 1) / 4
        self.elapsed += 1
        return self.observe(), self.reward(), bool(self.place >= 1), self.elapsed == LENGTH, self.info()

    def observe(self):
        return np.array([self.place], np.float32)

    def reward(self):
        return float(self.place)

    def info(self):
        return {"action_mask": np.array([self.place > -0.5, 1, 1], np.int8)}


class DimCorridor(Corridor):
    """Its place is a faint column of an image, and its action is a number."""

    observation_space = Box(0, 255, (1, 8, 8), np.uint8)
    action_space = Box(0.0, 2.0, (1,))

    def step(self, action):
        return super().step(round(float(action[0])))

    def observe(self):
        image = np.zeros((1, 8, 8), np.uint8)
        image[..., int(4 * self.place) % 8] = 20
        return image

    def info(self):
        return {}


class GoalCorridor(Corridor):
    """Each step away from a goal costs 1."""

    observation_space = Dict(achieved_goal=Box(-2.0, 2.0, (1,)), desired_goal=Box(-2.0, 2.0, (1,)))

    def observe(self):
        if not self.elapsed:
            self.goal = np.array([self.np_random.integers(-2, 3) / 4], np.float32)
        return {"achieved_goal": super().observe(), "desired_goal": self.goal}

    def reward(self):
        return float(self.compute_reward(super().observe(), self.goal, {}))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(np.float32)


class Heater(gymnasium.Env):
    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat, self.leak = options["heat"], options["leak"]
        return np.array([self.heat], np.float32), {}

    def step(self, action):
        self.heat += 0.1 * float(action[0]) - self.leak * self.heat
        return np.array([self.heat], np.float32), self.heat, False, False, {"cost": self.heat**2}
