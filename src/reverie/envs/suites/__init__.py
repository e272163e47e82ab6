"""Families of tasks that are named by a prefix, each with its usual preprocessing. They import lazily."""

from typing import Any

from reverie.envs.suites.atari import AtariTask
from reverie.envs.suites.base import SuiteTask
from reverie.envs.suites.bridge import BridgeTask
from reverie.envs.suites.bullet import BulletTask
from reverie.envs.suites.dmc import ControlSuiteTask
from reverie.envs.suites.highway import HighwayTask
from reverie.envs.suites.minigrid import MiniGridTask
from reverie.envs.suites.petting_zoo import PettingZooTask
from reverie.envs.suites.procgen import ProcgenTask
from reverie.envs.suites.robosuite import RobosuiteTask

SUITES: tuple[type[SuiteTask], ...] = (
    AtariTask,
    ControlSuiteTask,
    BulletTask,
    MiniGridTask,
    ProcgenTask,
    RobosuiteTask,
    HighwayTask,
    PettingZooTask,
)
"""Each comes with an extra."""


def suite_of(env: Any) -> type[SuiteTask] | None:
    if not isinstance(env, str):
        return None
    suites: tuple[type[SuiteTask], ...] = (*SUITES, BridgeTask)
    return next((suite for suite in suites if suite.task_of(env) is not None), None)
