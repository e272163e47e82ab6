"""Envs that report on the actors that step them, or fail there."""

import os
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
from gymnasium.spaces import Discrete

from reverie.testing import Constant, Match

PATIENCE = 300
SMALL = {"rollout_steps": 16, "num_envs": 2, "hidden": [8], "eval_episodes": 0, "quiet": True}


class Signing(Match):
    """Each process that steps it leaves a file, named by its id, with a byte for each step."""

    def __init__(self, folder):
        super().__init__(Discrete(3))
        self.folder = Path(folder)
        self.has_stepped = False

    def step(self, action):
        self.has_stepped = True
        with (self.folder / f"{os.getpid()}.steps").open("ab") as file:
            file.write(b".")
        return super().step(action)

    def close(self):
        if self.has_stepped:
            (self.folder / f"{os.getpid()}.closed").touch()


def steps_by_process(folder):
    return {int(file.stem): file.stat().st_size for file in Path(folder).glob("*.steps")}


class Failing(Constant):
    """Fails at its `at`-th step."""

    def __init__(self, how, at):
        super().__init__()
        self.how = how
        self.left = at

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.left -= 1
        if self.left > 0 or (self.left and self.how in ("exit", "hang")):
            return obs, reward, *rest
        if self.how == "raise":
            raise ValueError("the arm fell off")
        if self.how == "exit":
            os._exit(7)
        if self.how == "hang":
            time.sleep(10 * PATIENCE)
        warnings.warn("the reward is odd", stacklevel=1)
        return obs, float("nan") if self.how == "nan" else reward, *rest


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
