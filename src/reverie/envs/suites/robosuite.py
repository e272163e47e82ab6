"""robosuite/TASK: robot arms in MuJoCo (Zhu et al. 2020), observed through joints and objects."""

import logging
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

from reverie.core.errors import unknown
from reverie.core.options import Options, option
from reverie.core.seeding import forked
from reverie.envs.suites.base import GymnasiumTask

CONTROL_HZ = 20
RENDERED_SIDE = 256


class RobosuiteConfig(Options):
    robot: str = option("Panda", "The arm; a task for two arms gets two of it.")
    shaped: bool = option(True, "Reward reaching and grasping too, and not only success.")
    horizon: int = option(500, "Decisions in an episode, 20 a second.", low=1)


class RobosuiteTask(GymnasiumTask):
    prefix = "robosuite"
    module = "robosuite"
    example = "Lift"
    Config = RobosuiteConfig

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        super().__init__(name, options)
        robots = {robot.lower(): robot for robot in self.library().ALL_ROBOTS}
        if self.config.robot.lower() not in robots:
            raise unknown("robot", self.config.robot, robots.values())
        self.config = self.config.replace(robot=robots[self.config.robot.lower()])

    def tasks(self) -> Iterable[str]:
        # It logs pages of advice on optional packages, and a line for each controller that it loads.
        logging.getLogger("robosuite_logs").disabled = True
        return list(self.library().ALL_ENVIRONMENTS)

    def make(self, render_mode: str | None) -> gymnasium.Env:
        # It draws its objects' sizes when it is built. Equal ones let any copy replay any episode.
        with forked(torch.device("cpu"), 0):
            simulator = self.library().make(
                self.task,
                robots=[self.config.robot] * (2 if self.task.startswith("TwoArm") else 1),
                has_renderer=False,
                has_offscreen_renderer=render_mode is not None,
                use_camera_obs=False,
                reward_shaping=self.config.shaped,
                control_freq=CONTROL_HZ,
                ignore_done=True,
                hard_reset=False,
            )
            return gymnasium.wrappers.TimeLimit(RobosuiteEnv(simulator), self.config.horizon)


class RobosuiteEnv(gymnasium.Env):
    """Episodes never terminate. `info["success"]` says whether the task is done at that step."""

    def __init__(self, simulator: Any) -> None:
        self.simulator = simulator
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": CONTROL_HZ}
        low, high = simulator.action_spec
        self.action_space = Box(low.astype(np.float32), high.astype(np.float32))
        self.observation_space = Box(-np.inf, np.inf, _state(simulator.reset()).shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # It places its objects with NumPy's global generator.
        with forked(torch.device("cpu"), int(self.np_random.integers(2**31))):
            return _state(self.simulator.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observations, reward, _, _ = self.simulator.step(action)
        return _state(observations), reward, False, False, {"success": self.simulator._check_success()}

    def render(self) -> Any:
        return self.simulator.sim.render(RENDERED_SIDE, RENDERED_SIDE, camera_name="frontview")[::-1]

    def close(self) -> None:
        self.simulator.close()


def _state(observations: dict[str, np.ndarray]) -> np.ndarray:
    parts = [observations[key] for key in sorted(observations) if key.endswith("-state")]
    return np.concatenate(parts, dtype=np.float32)
