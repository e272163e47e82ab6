"""Envs and parts as a user would write them."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import reverie as rv


class Walk(gymnasium.Env):
    """Seven noisy steps, each worth `reward`. It notes every call, and can fail at a given step."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(2)

    def __init__(self, reward=1.0, extra="unset", fault=None, fault_at=0, on_close=None):
        self.reward = reward
        self.extra = extra
        self.fault = fault
        self.fault_at = fault_at
        self.on_close = on_close
        self.calls = []
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.calls.append("reset")
        self.seeds.append(seed)
        self.age = 0
        self.place = self.np_random.normal(size=2).astype(np.float32)
        return self.place, {}

    def step(self, action):
        assert "close" not in self.calls
        assert action in self.action_space
        self.calls.append("step")
        self.age += 1
        self.place = (self.place + action - self.np_random.random(2)).astype(np.float32)
        reward = self.reward if self.extra is not None else -1.0
        obs = self.place
        if self.calls.count("step") == self.fault_at:
            if self.fault == "observation":
                obs = obs * np.nan
            elif self.fault == "reward":
                reward = np.nan
            else:
                self.fault()
        return obs, reward, False, self.age == 7, {"success": self.age == 7}

    def close(self):
        self.calls.append("close")
        if self.on_close is not None:
            self.on_close()


class Spaces(gymnasium.Env):
    """Random observations of any space. It refuses an action outside its action space."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.age += 1
        return self.observation_space.sample(), 1.0, self.age == 5, False, {}


def walk_with_tripwire():
    """Sends its own process the signal that the environment variable TRIPWIRE names, at step 73."""
    number = int(os.environ.get("TRIPWIRE", "0"))
    return Walk(fault=lambda: os.kill(os.getpid(), number), fault_at=73, on_close=lambda: print("env closed"))


class Encoder(nn.Module):
    def __init__(self, space, *, width: int = 6):
        super().__init__()
        self.layer = nn.Linear(space.shape[0], width)

    def forward(self, inputs):
        return self.layer(inputs).tanh()


class OwnConfig(rv.PPOConfig):
    break_at: int = rv.option(0, "The update whose loss is NaN.", low=0)


class OwnAgent(rv.PPO):
    Config = OwnConfig

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.lessons = 0

    def update(self, batch):
        self.lessons += 1
        metrics = super().update(batch)
        if self.lessons == self.config.break_at:
            loss = sum(weight.sum() for weight in self.network.parameters()) * torch.nan
            self.optimizer.minimize(loss)
            metrics["own_loss"] = loss
        return metrics


class OwnFlow(rv.OnPolicy):
    def __init__(self, env, agent):
        super().__init__(env, agent)
        self.lessons = 0

    def advance(self):
        metrics = super().advance()
        if metrics is None:
            return None
        self.lessons += 1
        return metrics | {"lessons": self.lessons}


def write_module(folder, name):
    """A user's file with an env and an encoder. It leaves a mark when it is imported."""
    mark = Path(folder) / f"{name}.imported"
    lines = [
        "import pathlib",
        "from tests.experiment.own_parts import Encoder, Walk",
        f"pathlib.Path({str(mark)!r}).touch()",
    ]
    (Path(folder) / f"{name}.py").write_text("\n".join(lines))
    return mark
