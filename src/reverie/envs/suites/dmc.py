"""dmc/DOMAIN-TASK: the DeepMind Control Suite (Tassa et al. 2018), from states or from pixels."""

import math
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from reverie.core.errors import ReverieError
from reverie.core.options import Options, option
from reverie.envs.suites.base import GymnasiumTask

EPISODE_STEPS = 1000
PIXEL_STACK = 3
PIXEL_REPEAT = 2
RENDERED_SIZE = (240, 320)
# The quadruped's first camera does not follow it.
CAMERA_OF_DOMAIN = {"quadruped": 2}


class ControlSuiteConfig(Options):
    pixels: bool = option(False, "Observe a camera's image, three frames deep, and not the state.")
    size: int = option(84, "The side of that image.", low=8, high=480)
    camera: int | None = option(None, "The camera's number; by default one that shows the task.", low=-1)
    action_repeat: int | None = option(
        None, "Simulator steps for each decision; by default 1, or 2 with pixels.", low=1, high=EPISODE_STEPS
    )


class ControlSuiteTask(GymnasiumTask):
    prefix = "dmc"
    module = "dm_control"
    example = "walker-walk"
    Config = ControlSuiteConfig

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__(name, options)
        config = self.config
        self.domain, self.goal = self.task.split("-")
        self.frame_stack = PIXEL_STACK if config.pixels else 1
        self.config = config.replace(
            action_repeat=config.action_repeat or (PIXEL_REPEAT if config.pixels else 1),
            camera=CAMERA_OF_DOMAIN.get(self.domain, 0) if config.camera is None else config.camera,
        )

    def tasks(self) -> Iterable[str]:
        return [f"{domain}-{task}" for domain, task in self.library("dm_control.suite").ALL_TASKS]

    def make(self, render_mode: str | None) -> gymnasium.Env:
        # Seeded, since a few tasks draw their model when they are built.
        simulator = self.library("dm_control.suite").load(self.domain, self.goal, task_kwargs={"random": 0})
        limit = math.ceil(EPISODE_STEPS / self.config.action_repeat)
        return gymnasium.wrappers.TimeLimit(ControlSuiteEnv(simulator, self.config), limit)


class ControlSuiteEnv(gymnasium.Env):
    """The state's parts lie side by side in one vector. The rewards of repeated steps are summed."""

    def __init__(self, simulator: Any, config: ControlSuiteConfig) -> None:
        self.simulator = simulator
        self.config = config
        fps = round(1 / (simulator.control_timestep() * (config.action_repeat or 1)))
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": max(fps, 1)}
        if (config.camera or 0) >= simulator.physics.model.ncam:
            raise ReverieError(f"camera is {config.camera}, but the task has {simulator.physics.model.ncam}.")
        actions = simulator.action_spec()
        low, high = (np.broadcast_to(bound, actions.shape) for bound in (actions.minimum, actions.maximum))
        self.action_space = Box(low.astype(np.float32), high.astype(np.float32))
        numbers = sum(math.prod(part.shape) for part in simulator.observation_spec().values())
        self.observation_space = Box(-np.inf, np.inf, (numbers,))
        if config.pixels:
            self.observation_space = Box(0, 255, self._draw(config.size, config.size).shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulator.task.random.seed(self.np_random.integers(2**31))
        return self._observe(self.simulator.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = 0.0
        for _ in range(self.config.action_repeat or 1):
            result = self.simulator.step(action)
            reward += result.reward
            if result.last():
                break
        terminated = result.last() and result.discount == 0
        return self._observe(result), reward, bool(terminated), result.last() and not terminated, {}

    def render(self) -> Any:
        return self._draw(*RENDERED_SIZE)

    def close(self) -> None:
        self.simulator.physics.free()

    def _observe(self, result: Any) -> np.ndarray:
        if self.config.pixels:
            return self._draw(self.config.size, self.config.size)
        return np.concatenate([np.ravel(part) for part in result.observation.values()], dtype=np.float32)

    def _draw(self, height: int, width: int) -> np.ndarray:
        try:
            return np.ascontiguousarray(self.simulator.physics.render(height, width, self.config.camera))
        except RuntimeError as error:
            raise ReverieError(
                f"MuJoCo cannot draw here ({error}). Without a screen, install libosmesa6, or set "
                "MUJOCO_GL=egl on a machine with a GPU."
            ) from error
