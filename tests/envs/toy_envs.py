"""Tiny envs and policies whose every result can be worked out by hand."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from reverie.api import make_env
from reverie.core.records import Decision, Spec, Step


class Counter(gymnasium.Env):
    """Counts from 0 to `length` in one array that it rewrites, and pays `reward` a step."""

    observation_space = Box(0, 10**6, (1,), np.float32)
    action_space = Discrete(100)

    def __init__(self, length=3, truncates=False, reward=1.0, in_place=True):
        self.length = length
        self.truncates = truncates
        self.reward = reward
        self.in_place = in_place
        self.count = np.zeros(1, np.float32)
        self.seeds = []
        self.actions = []
        self.closed = 0

    def observation(self):
        return self.count if self.in_place else self.count.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.count[0] = 0
        return self.observation(), {}

    def step(self, action):
        self.actions.append(action)
        self.count += 1
        over = bool(self.count[0] >= self.length)
        info = {"success": np.True_} if over else {}
        return self.observation(), self.reward, over and not self.truncates, over and self.truncates, info

    def close(self):
        self.closed += 1


class Echo(gymnasium.Env):
    """Shows random members of `space`, and keeps them and the actions that it is sent."""

    def __init__(self, space):
        self.observation_space = space
        self.action_space = space
        self.shown = []
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], {}

    def step(self, action):
        self.actions.append(action)
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], 1.0, False, False, {}


class Scripted:
    """A batched env that shows the given steps in turn."""

    def __init__(self, steps, **spec):
        self.steps = steps
        self.spec = Spec(
            observation_space=Counter.observation_space,
            action_space=Counter.action_space,
            num_envs=len(steps[0].ready),
            **spec,
        )

    def reset(self, seed):
        self.tick = 0
        return self.steps[0]

    def step(self, action):
        self.tick += 1
        return self.steps[self.tick % len(self.steps)]

    def close(self):
        pass


def step_of(kinds, obs=1.0, reward=1.0, **fields):
    """One letter a slot: f(irst), m(iddle), t(erminal), c(ut short), or - for idle with garbage."""

    def among(letters):
        return torch.tensor([kind in letters for kind in kinds])

    idle = among("-")
    usual = {
        "obs": torch.where(idle, torch.nan, obs).unsqueeze(1),
        "reward": torch.where(idle, torch.nan, reward * among("mtc")),
        "cont": torch.where(idle, torch.nan, among("fmc").float()),
        "first": among("f-"),
        "last": among("tc-"),
        "ready": ~idle,
    }
    return Step(**usual | fields)


class Announcer:
    """Answers a counter's observation with ten more, and counts each slot's decisions in its carry."""

    def initial(self, n):
        return {"decisions": torch.zeros(n, dtype=torch.int64)}

    def act(self, step, carry, *, explore):
        decisions = carry["decisions"] + 1
        seen = step.obs.flatten(1)[:, -1].long()
        return Decision(seen % 90 + 10, {"number": decisions}), {"decisions": decisions}


def counters(*lengths, **options):
    """A one-slot env for each length."""
    return [make_env(Counter(length, **options)) for length in lengths]


class Hesitant(gymnasium.Wrapper):
    """Holds each result back for some ticks, and pays its reward in parts meanwhile.

    A `repeatable` one draws its pauses from the episode's seed, and another from the clock's.
    """

    def __init__(self, env, longest=3, repeatable=True):
        super().__init__(env)
        self.longest = longest
        self.repeatable = repeatable

    def reset(self, *, seed=None, options=None):
        self.pauses = np.random.default_rng(seed if self.repeatable else None)
        obs, info = self.env.reset(seed=seed)
        self._hold((obs, 0.0, False, False, info))
        return self._next()[::4]

    def step(self, action):
        assert (action is None) == (self.held is not None), "an action is due after each observation, only"
        if action is not None:
            self._hold(self.env.step(action))
        return self._next()

    def _hold(self, result):
        self.held = result
        self.remaining = int(self.pauses.integers(self.longest + 1))

    def _next(self):
        obs, reward, *rest = self.held
        if self.remaining:
            self.remaining -= 1
            self.held = (obs, reward / 2, *rest)
            return None, reward / 2, False, False, {}
        self.held = None
        return obs, reward, *rest
