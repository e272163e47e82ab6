"""procgen/GAME: generated levels (Cobbe et al. 2020), on EnvPool. procgen/GAME/test has unseen ones."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from reverie.core import tree
from reverie.core.devices import usable_cores
from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.envs.gym_wrappers import SingleSlot
from reverie.envs.registry import Request
from reverie.envs.suites.base import SuiteTask

TEST_SUFFIX = "/test"
TEST_LEVELS = 2**30
MAX_GAMES = 4096
SCREEN = Box(0, 255, (3, 64, 64), np.uint8)
ACTIONS = 15


class ProcgenConfig(Options):
    split: Literal["train", "test"] = option("train", "The training levels, or any but those.")
    levels: int = option(200, "How many training levels there are.", low=1, high=2**29)
    difficulty: Literal["easy", "hard"] = option("easy", "The paper trains for 25 or 200 million steps.")


class ProcgenTask(SuiteTask):
    prefix = "procgen"
    module = "envpool"
    example = "starpilot"
    Config = ProcgenConfig
    evaluation_slots = 32
    kept_options = ("levels", "difficulty")

    @classmethod
    def task_of(cls, name: str) -> str | None:
        return super().task_of(name.removesuffix(TEST_SUFFIX))

    @classmethod
    def defaults_of(cls, name: str) -> dict[str, Any]:
        return {"split": "test"} if name.endswith(TEST_SUFFIX) else {}

    def tasks(self) -> Iterable[str]:
        return [game for game, _, _ in self.library("envpool.procgen.registration").procgen_game_config]

    def open_pool(self, count: int, seed: int) -> Any:
        config = self.config
        first, levels = (0, config.levels) if config.split == "train" else (config.levels, TEST_LEVELS)
        return self.library().make_gymnasium(
            f"{self.task.capitalize()}{config.difficulty.capitalize()}-v0",
            num_envs=count,
            num_threads=min(count, usable_cores()),
            seed=[child_seed(seed, slot) for slot in range(count)],
            start_level=first,
            num_levels=levels,
        )

    def build(self, request: Request, frame_stack: int) -> "ProcgenEnv":
        return ProcgenEnv(self, request.num_envs, request.device)

    def build_for_rendering(self, frame_stack: int) -> "RenderedLevel":
        return RenderedLevel(ProcgenEnv(self, 1, torch.device("cpu")))


class ProcgenEnv:
    """A pool cannot be saved, so a resumed run starts new episodes. `info["level"]` is the level's number."""

    def __init__(self, task: ProcgenTask, num_envs: int, device: torch.device) -> None:
        if num_envs > MAX_GAMES:
            raise ReverieError(f"num_envs is at most {MAX_GAMES:,} for Procgen, not {num_envs:,}.")
        self.task = task
        self.spec = Spec(
            observation_space=SCREEN, action_space=Discrete(ACTIONS), num_envs=num_envs, device=device
        )
        self._pool: Any = None
        self._ended = np.zeros(num_envs, bool)

    def reset(self, seed: int) -> Step:
        # A pool takes its seeds only when it is built.
        self._pool = self.task.open_pool(self.spec.num_envs, seed)
        frames, info = self._pool.reset()
        self._ended[:] = True
        nothing = np.zeros_like(self._ended)
        return self._step_of(frames, nothing, nothing, nothing, info)

    def step(self, action: Tensor) -> Step:
        return self._step_of(*self._pool.step(np.where(self._ended, 0, action.numpy(force=True))))

    def close(self) -> None:
        # Its threads end when the last reference to it goes.
        self._pool = None

    def _step_of(self, frames: np.ndarray, reward: Any, terminated: Any, truncated: Any, info: Any) -> Step:
        first = self._ended
        self._ended = terminated | truncated
        step = Step(
            obs=torch.from_numpy(frames),
            reward=torch.tensor(np.where(first, 0, reward), dtype=torch.float32),
            cont=torch.tensor(~terminated, dtype=torch.float32),
            first=torch.tensor(first),
            last=torch.tensor(self._ended),
            ready=torch.ones(len(first), dtype=torch.bool),
            info={"level": torch.tensor(info["level_seed"])},
        )
        return tree.to_device(step, self.spec.device)


class RenderedLevel(SingleSlot):
    """One game, which renders what the agent sees, enlarged."""

    def render(self) -> Any:
        return self.obs.transpose(1, 2, 0).repeat(4, axis=0).repeat(4, axis=1)
