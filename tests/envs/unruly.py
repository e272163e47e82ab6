"""Envs as people really write them. What a test must see from outside goes into `SEEN`."""

import ctypes
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

SEEN = defaultdict(list)


class Cue(gymnasium.Env):
    """Each step shows 0 or 1, and pays 1 for the action that matches."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)
    length = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show(), {}

    def step(self, action):
        reward = float(action == self.cue)
        self.age += 1
        return self.show(), reward, self.age == self.length, False, {}

    def draw(self):
        return self.np_random.integers(2)

    def show(self):
        self.cue = self.draw()
        return np.float32([self.cue])


class Days(Cue):
    """Goes back to day 0 of its data when seeded, and otherwise takes the next day."""

    def reset(self, *, seed=None, options=None):
        self.day = 0 if seed is not None else self.day + 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, over, _, _ = super().step(action)
        return obs + self.day, reward, over, False, {"day": self.day}


@dataclass
class Stage:
    bonus: float
    visits: int = 0


class Curriculum(Cue):
    """Keeps state of many kinds. All of it reaches the reward, some only episodes later."""

    def __init__(self):
        self.episodes = 0
        self.stages = [Stage(0.0), Stage(1.0), Stage(2.0)]
        self.stage = self.stages[0]
        self.scores = deque(maxlen=4)
        self.history = []
        self.counts = defaultdict(int)
        self.heat = np.zeros((300, 300))
        self.state = np.zeros(2)
        self.halves = {"first": self.state[:1], "all": self.state}

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.stage = self.stages[min(self.episodes // 3, 2)]
        self.stage.visits += 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, over, _, info = super().step(action)
        self.state += reward
        self.counts[int(self.cue), action] += 1
        self.heat[self.episodes, action] += 1
        if over:
            self.scores.append(np.float32(reward))
            self.history.append(Stage(reward, self.episodes))
        past = sum(self.scores) + sum(each.bonus for each in self.history) + self.heat[: self.episodes].std()
        extra = self.stage.bonus * self.stages[0].visits + self.halves["first"][0] + self.counts[0, 0] + past
        return obs, reward + extra / 100, over, False, info


class Shuffled(Cue):
    """Its place in its data is an iterator's."""

    def __init__(self):
        self.days = itertools.count()

    def reset(self, *, seed=None, options=None):
        self.day = next(self.days)
        return super().reset(seed=seed)


class Workdir(Cue):
    """Each episode has a new folder, which the next one removes."""

    folder = None

    def reset(self, *, seed=None, options=None):
        self.close()
        self.folder = tempfile.mkdtemp()
        return super().reset(seed=seed)

    def close(self):
        if self.folder:
            shutil.rmtree(self.folder)


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_double),)


class Cached(Cue):
    """Loads a level's data once, opens its log in its first step, and keeps a C struct."""

    episodes, loaded, is_open = 0, None, False

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.point = Point(0.0)
        if self.loaded != (level := self.episodes // 3):
            self.frame, self.loaded = pd.DataFrame({"price": [10.0 * level]}), level
        return super().reset(seed=seed)

    def step(self, action):
        if not self.is_open:
            self.log, self.is_open = threading.Lock(), True
        with self.log:
            return super().step(action)

    def show(self):
        return super().show() + np.float32(self.frame.price[0])


PRICES = [np.full(3, 1.0), np.full(3, 20.0), np.full(10**5, 300.0)]


class Portfolio(Cue):
    """Shuffles data that it shares, draws a maze once, pops from a long list, and counts in odd places."""

    def __init__(self):
        self.series = list(PRICES)
        self.stages = [Stage(bonus) for bonus in range(4)]
        self.maze = None
        self.days = list(range(1000))
        self.settings = {"episodes": 0, "file": Path("prices.csv"), "lock": threading.Lock()}
        self.date = pd.Timestamp("2020-01-01")

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.maze = self.maze or self.np_random.random()
        self.np_random.shuffle(self.series)
        self.stage = self.stages[self.np_random.integers(4)]
        self.stage.visits += 1
        self.day = self.days.pop()
        self.settings["episodes"] += 1
        self.date += pd.Timedelta(days=1)
        return super().reset()

    def show(self):
        counts = self.stage.visits * self.stage.bonus + self.settings["episodes"] + self.date.day + self.day
        return super().show() + np.float32(self.series[0][0] + self.maze + counts)


DRAWS = {
    "python": random.random,
    "python normal": lambda: random.gauss(0, 1),
    "numpy": np.random.rand,
    "numpy normal": np.random.randn,
    "torch": lambda: float(torch.rand(())),
    "torch normal": lambda: float(torch.randn(())),
    "torch double normal": lambda: float(torch.randn((), dtype=torch.float64)),
}


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Global(Cue):
    """Draws from the process-wide generators. With `fixed` it seeds them in each reset."""

    def __init__(self, fixed=None):
        self.fixed = fixed

    def reset(self, *, seed=None, options=None):
        if self.fixed is not None:
            seed_everything(self.fixed)
        return super().reset(seed=seed)

    def show(self):
        return super().show() + np.float32(sum(draw() for draw in DRAWS.values()))


class HandsOnItsSeed(Cue):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.other = random.Random(seed)
        random.seed(seed)
        np.random.seed(seed)
        return super().reset(seed=seed)

    def show(self):
        return super().show() + np.float32(
            self.rng.random() + self.other.random() + random.random() + np.random.rand()
        )


def learn_something():
    weight = torch.ones(1, requires_grad=True)
    (2 * weight).sum().backward()
    assert weight.grad == 2


MEDDLINGS = {
    "seeds": lambda: seed_everything(42),
    "draws": lambda: [draw() for draw in DRAWS.values()],
    "backward": learn_something,
    "no gradients": lambda: torch.set_grad_enabled(False),
    "float64": lambda: torch.set_default_dtype(torch.float64),
    "device": lambda: torch.set_default_device("meta"),
    "threads": lambda: torch.set_num_threads(3),
    "folder": lambda: os.chdir(os.sep),
    "errors": lambda: np.seterr(all="raise"),
    "warnings": lambda: warnings.simplefilter("ignore"),
    "stdout": lambda: setattr(sys, "stdout", sys.stderr),
    "signal": lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
}


def process_state():
    settings = torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(), Path.cwd()
    # An import may add narrower filters at any time.
    ignores_all = ("ignore", None, Warning, None, 0) in warnings.filters
    return settings, np.geterr(), ignores_all, sys.stdout, signal.getsignal(signal.SIGTERM)


class Meddler(Cue):
    def __init__(self, how=None, where=None):
        self.meddle = lambda place: MEDDLINGS[how]() if place == where else None
        self.meddle("constructor")

    def reset(self, *, seed=None, options=None):
        self.meddle("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.meddle("step")
        return super().step(action)


class Flaky(Cue):
    """Fails with this chance in each step, by its seed."""

    def __init__(self, how="raise", chance=1 / 300, after=30):
        self.how = how
        self.chance = chance
        self.after = after
        self.steps = 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.np_random.random() < self.chance and self.steps > self.after:
            SEEN["faults"].append(self.how)
            if self.how == "raise":
                raise FloatingPointError("the solver diverged")
            obs = {"nan": obs * np.nan, "shape": np.zeros(3)}.get(self.how, obs)
            reward = np.inf if self.how == "reward" else reward
        return obs, reward, *rest


class Doors(gymnasium.Env):
    """One of four doors is open. It notes each action at a shut one."""

    action_space = Discrete(4)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, where="method", render_mode=None):
        self.where = where
        self.observation_space = Box(0, 1, (1,))
        if where == "obs":
            self.observation_space = Dict(cue=Box(0, 1, (1,)), action_mask=MultiBinary(4))
        if where == "plural obs":
            self.observation_space = Dict(cue=Box(0, 1, (1,)), action_masks=MultiBinary(4))
        if where in ("method", "singular method"):
            setattr(self, "action_masks" if where == "method" else "action_mask", lambda: list(self.open))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show()

    def step(self, action):
        SEEN["legal"].append(bool(self.open[action]))
        self.age += 1
        obs, info = self.show()
        return obs, 1.0, self.age == 5, False, info

    def show(self):
        self.open = np.eye(4, dtype=np.int8)[self.np_random.integers(4)]
        obs = np.zeros(1, np.float32)
        if self.where == "attribute":
            self.action_mask = self.open
        if self.where.endswith("obs"):
            obs = {"cue": obs, "action_mask" + "s" * (self.where != "obs"): self.open}
        return obs, {"action_masks": self.open} if self.where == "plural info" else {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)
