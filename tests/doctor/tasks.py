"""Envs with one property each that the doctor must notice, or must not mistake for a fault."""

from time import sleep

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from reverie.testing import Match, Spot


class Slow(Match):
    def __init__(self, seconds=0.02):
        super().__init__(Discrete(2))
        self.seconds = seconds

    def step(self, action):
        sleep(self.seconds)
        return super().step(action)


class Scaled(Match):
    def __init__(self, scale=1.0):
        super().__init__(Discrete(3), observation_scale=scale)


class Steer(Match):
    """The best actions lie well inside the bounds."""

    def __init__(self):
        super().__init__(Box(1.0, 5.0, (2,)))


class BangBang(Match):
    """The further an action goes in the cue's direction, the better."""

    def __init__(self):
        super().__init__(Box(-1.0, 1.0, (1,)))

    def step(self, action):
        reward = float(action[0] * np.sign(self.cue[0]))
        obs, _, *rest = super().step(action)
        return obs, reward, *rest


class Rare(Match):
    """Each copy pays on one step of its life, if at all. Its episodes need not end."""

    def __init__(self, pays_at=None, length=4):
        super().__init__(Discrete(2), length=length)
        self.pays_at = pays_at
        self.lived = 0

    def step(self, action):
        self.lived += 1
        obs, _, *rest = super().step(action)
        return obs, float(self.lived == self.pays_at), *rest


class Pixels(Spot):
    def __init__(self):
        super().__init__(Discrete(3), shape=(16, 16, 3))


class DividedTwice(gymnasium.ObservationWrapper):
    """Its images go from 0 to 1, and its space still says 255."""

    def __init__(self):
        super().__init__(Pixels())
        self.observation_space = Box(0, 255, (16, 16, 3), np.float32)

    def observation(self, observation):
        return observation.astype(np.float32) / 255


class Faulty(Match):
    def __init__(self, fault="nan"):
        super().__init__(Discrete(2))
        self.fault = fault
        self.lived = 0

    def step(self, action):
        self.lived += 1
        obs, reward, *rest = super().step(action)
        if self.lived < 30:
            return obs, reward, *rest
        if self.fault == "nan":
            return obs, float("nan"), *rest
        raise RuntimeError(self.fault)


class Cart(gymnasium.Env):
    """A cart is paid for being near 0. Its wheels slip if it is pushed harder than `grip`."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1.0, 1.0, (1,))

    def __init__(self, grip=1.0):
        self.grip = grip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.8, 1.2, 1)
        self.elapsed = 0
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position = self.position + 0.2 * action * (np.abs(action) <= self.grip)
        self.elapsed += 1
        reward = -float(self.position[0] ** 2)
        return self.position.astype(np.float32), reward, False, self.elapsed == 20, {}


def perfect_grip(obs, action):
    return obs + 0.2 * action


def cart_reward(obs, action, next_obs):
    return -next_obs[:, 0].square()
