"""Gymnasium tasks with action masks, with goals, and with control from pixels."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector.utils import concatenate, create_empty_array

from reverie.core import masks, spaces
from reverie.testing import Match


def chosen_columns(space, action):
    """The columns of a flat mask that an action takes."""
    arrays = spaces.to_arrays(space, action)
    choices = []
    for path, leaf in spaces.leaves(space):
        if not isinstance(leaf, Box):
            choices += np.ravel(spaces.at(arrays, path) - getattr(leaf, "start", 0)).tolist()
    return np.cumsum([0, *masks.choice_counts(space)[:-1]]) + choices


def random_demos(env, seed=0, episodes=12):
    """Episodes of allowed random actions, as plain arrays."""
    env.action_space.seed(seed)
    demos = []
    for episode in range(episodes):
        obs, info = env.reset(seed=1000 * seed + episode)
        seen, done = [obs], []
        over = False
        while not over:
            mask = {"mask": info["action_mask"]} if "action_mask" in info else {}
            action = env.action_space.sample(**mask)
            obs, reward, terminated, truncated, info = env.step(action)
            seen.append(obs)
            done.append((action, reward, terminated))
            over = terminated or truncated
        actions, rewards, terminations = zip(*done, strict=True)
        arrays = {
            "observations": batched(env.observation_space, seen),
            "actions": batched(env.action_space, actions),
        }
        demos.append(arrays | {"rewards": rewards, "terminations": terminations})
    return demos


def batched(space, members):
    return concatenate(space, members, create_empty_array(space, len(members)))


class Strict(gymnasium.Wrapper):
    """Raises on an action that the latest mask forbids."""

    def reset(self, **keywords):
        obs, self.info = self.env.reset(**keywords)
        return obs, self.info

    def step(self, action):
        allowed = self.info["action_mask"][chosen_columns(self.action_space, action)]
        assert allowed.all(), f"{action} is forbidden by {self.info['action_mask']}"
        *results, self.info = self.env.step(action)
        return *results, self.info


class Gated(Match):
    """`Match`, where the sign of the first cue forbids each component's first choice or its last."""

    def reset(self, **keywords):
        obs, _ = super().reset(**keywords)
        return obs, self.masked()

    def step(self, action):
        return *super().step(action)[:4], self.masked()

    def masked(self):
        parts = [np.ones(count, np.int8) for count in masks.choice_counts(self.action_space)]
        for part in parts:
            part[0 if self.cue[0] < 0 else -1] = 0
        return {"action_mask": np.concatenate(parts)}


class BitFlip(gymnasium.Env):
    """Flip one bit a step until all equal the goal's, at a cost of 1 a step (Andrychowicz et al. 2017)."""

    def __init__(self, bits=15):
        self.bits = bits
        self.action_space = Discrete(bits)
        self.observation_space = Dict(achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.elapsed = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.elapsed += 1
        success = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.observe(), success - 1.0, success, self.elapsed == self.bits, {"success": success}

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


class Walk(gymnasium.Env):
    """A goal env on a line. Any action moves it on by 1, so an episode visits start, start + 1, ..."""

    def __init__(self, action_space=None, length=3, goal=-7.0):
        self.action_space = Discrete(2) if action_space is None else action_space
        place = Box(-np.inf, np.inf, (1,))
        self.observation_space = Dict(observation=place, achieved_goal=place, desired_goal=place)
        self.length = length
        self.goal = goal
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.place = 100.0 * self.episodes
        self.episodes += 1
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        obs = self.observe()
        goals = (obs["achieved_goal"], obs["desired_goal"], {})
        ended = bool(self.compute_terminated(*goals))
        return obs, float(self.compute_reward(*goals)), ended, self.place == self.start + self.length, {}

    def observe(self):
        place = np.float32([self.place])
        return {
            "observation": place,
            "achieved_goal": place,
            "desired_goal": np.float32([self.start + self.goal]),
        }

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


class Homing(gymnasium.Env):
    """Steer a dot to the middle of a small picture. It is paid for nearness, at most 1 over its 10 steps."""

    SIDE = 21
    LENGTH = 10

    def __init__(self):
        self.action_space = Box(-1, 1, (2,))
        self.observation_space = Box(0, 255, (self.SIDE, self.SIDE, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-8, 8, 2)
        self.elapsed = 0
        return self.observe(), {}

    def step(self, action):
        self.place = np.clip(self.place + 3 * action, -8, 8)
        self.elapsed += 1
        reward = max(1 - np.linalg.norm(self.place) / 8, 0) / self.LENGTH
        return self.observe(), reward, False, self.elapsed == self.LENGTH, {}

    def observe(self):
        rows, columns = np.exp(-((np.arange(self.SIDE) - self.SIDE // 2 - self.place[:, None]) ** 2) / 4)
        return (255 * np.outer(rows, columns)[:, :, None]).astype(np.uint8)
