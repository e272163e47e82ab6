"""Atari games on ale-py's C++ vector env."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import tree
from reverie.core.devices import usable_cores
from reverie.core.errors import ReverieError, require
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.envs.atari.games import FRAME_SKIP, SIDE, AtariProtocol

MAX_CONSOLES = 4096
SCREEN = (210, 160)


def _consoles(rom: str, count: int, protocol: AtariProtocol, **picture: Any) -> Any:
    ale_py = require("ale_py", "atari")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return ale_py.AtariVectorEnv(
        rom,
        count,
        num_threads=min(count, protocol.threads or usable_cores()),
        frameskip=FRAME_SKIP,
        repeat_action_probability=protocol.sticky,
        # It draws from 0 to noop_max - 1.
        noop_max=max(protocol.noop_max, 1),
        use_fire_reset=protocol.fire_reset,
        max_num_frames_per_episode=protocol.max_frames,
        full_action_space=protocol.full_action_space,
        # Clipping is the agent's business, and its `episodic_life` would restart the whole game.
        reward_clipping=False,
        episodic_life=False,
        **picture,
    )


class AleEnv:
    """Grey 84 x 84 frames, four emulated frames a step. Episodes are whole games, and rewards are raw.

    ale-py cannot save its vector env, so a resumed run starts new games.
    """

    def __init__(
        self, rom: str, protocol: AtariProtocol, num_envs: int, device: torch.device, frame_stack: int
    ) -> None:
        if num_envs > MAX_CONSOLES:
            raise ReverieError(f"num_envs is at most {MAX_CONSOLES:,} for ale-py, not {num_envs:,}.")
        self.protocol = protocol
        self.consoles = _consoles(
            rom, num_envs, protocol, stack_num=frame_stack, img_height=SIDE, img_width=SIDE
        )
        self.spec = Spec(
            observation_space=self.consoles.single_observation_space,
            action_space=self.consoles.single_action_space,
            num_envs=num_envs,
            device=device,
            frame_stack=frame_stack,
            frame_padding="zero",
            max_episode_steps=-(-protocol.max_frames // FRAME_SKIP),
        )
        self._lives = np.zeros(num_envs, np.int64)
        self._ended = np.zeros(num_envs, bool)

    def reset(self, seed: int) -> Step:
        seeds = np.array([child_seed(seed, slot) for slot in range(self.spec.num_envs)])
        frames, info = self.consoles.reset(seed=seeds)
        self._ended[:] = True
        nothing = np.zeros_like(self._ended)
        return self._step_of(frames, nothing, nothing, nothing, info)

    def step(self, action: Tensor) -> Step:
        # A slot that has ended takes no action, so what it is sent may lie outside the space.
        indices = np.where(self._ended, 0, action.numpy(force=True)).astype(np.int64)
        return self._step_of(*self.consoles.step(indices))

    def close(self) -> None:
        # Its threads end when the last reference to it goes.
        self.consoles = None

    def _step_of(self, frames: np.ndarray, reward: Any, terminated: Any, truncated: Any, info: Any) -> Step:
        first = self._ended
        lives = np.array(info["lives"])
        terminal = np.array(terminated)
        if self.protocol.life_loss:
            # The last life ends with the game, which can be some frames after the count reaches 0.
            terminal |= ~first & (lives < self._lives) & (lives > 0)
        self._lives = lives
        self._ended = terminated | truncated
        step = Step(
            obs=torch.from_numpy(frames),
            reward=torch.tensor(reward, dtype=torch.float32),
            cont=torch.tensor(~terminal, dtype=torch.float32),
            first=torch.tensor(first),
            last=torch.tensor(self._ended),
            ready=torch.ones(len(first), dtype=torch.bool),
        )
        return step if self.spec.device.type == "cpu" else tree.to_device(step, self.spec.device)


class RenderedGame(gymnasium.Env):
    """One game that gives single grey frames, and renders in colour.

    The vector env gives one kind of picture, so a second console plays along, from the same seed.
    """

    def __init__(self, rom: str, protocol: AtariProtocol, stacked: bool) -> None:
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self.grey = _consoles(rom, 1, protocol, stack_num=1, img_height=SIDE, img_width=SIDE)
        height, width = SCREEN
        self.colour = _consoles(
            rom, 1, protocol, stack_num=1, img_height=height, img_width=width, grayscale=False
        )
        self.observation_space = Box(0, 255, (SIDE, SIDE) if stacked else (1, SIDE, SIDE), np.uint8)
        self.action_space = self.grey.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        shared = int(self.np_random.integers(2**31))
        self._screen = self.colour.reset(seed=shared)[0]
        return self.grey.reset(seed=shared)[0].reshape(self.observation_space.shape), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        indices = np.array([action], np.int64)
        self._screen = self.colour.step(indices)[0]
        frames, reward, terminated, truncated, _ = self.grey.step(indices)
        obs = frames.reshape(self.observation_space.shape)
        return obs, reward.item(), terminated.item(), truncated.item(), {}

    def render(self) -> Any:
        return self._screen[0, 0].repeat(2, axis=0).repeat(2, axis=1)
