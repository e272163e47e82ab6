"""bullet/ID: PyBullet's ports of Roboschool's tasks."""

from collections.abc import Iterable

import gymnasium

from reverie.envs.suites.base import GymnasiumTask, registered_by


class BulletTask(GymnasiumTask):
    prefix = "bullet"
    module = "pybullet_envs_gymnasium"
    example = "HopperBulletEnv-v0"

    def tasks(self) -> Iterable[str]:
        self.library()
        return registered_by(self.module)

    def make(self, render_mode: str | None) -> gymnasium.Env:
        return gymnasium.make(self.task, render_mode=render_mode, disable_env_checker=True)
