"""highway/TASK: driving and parking (Leurent 2018)."""

from collections.abc import Iterable
from typing import Any

import gymnasium

from reverie.core.errors import ReverieError, unknown
from reverie.core.options import Options, option
from reverie.envs.suites.base import GymnasiumTask, registered_by


class HighwayConfig(Options):
    config: dict[str, Any] = option({}, "Changes to highway-env's own settings, such as vehicles_count.")


class HighwayTask(GymnasiumTask):
    prefix = "highway"
    module = "highway_env"
    example = "parking"
    Config = HighwayConfig

    def tasks(self) -> Iterable[str]:
        self.library()
        return [name for name in registered_by(self.module) if "multi-agent" not in name]

    def make(self, render_mode: str | None) -> gymnasium.Env:
        changes = self.config.config
        kind: Any = gymnasium.envs.registration.load_env_creator(str(gymnasium.spec(self.task).entry_point))
        known = kind.default_config()
        for name in set(changes) - set(known):
            raise unknown(f"setting of highway/{self.task}:", name, known)
        try:
            env = gymnasium.make(self.task, config=changes, render_mode=render_mode, disable_env_checker=True)
        except (TypeError, ValueError, KeyError) as error:
            raise ReverieError(
                f"highway/{self.task} cannot be built with the config {changes}: {error!r:.200}"
            ) from error
        return EndsAtGoal(env) if hasattr(env.unwrapped, "compute_reward") else env


class EndsAtGoal(gymnasium.Wrapper):
    """Parking ends at its goal, but lacks the method that tells hindsight replay so."""

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.unwrapped._is_success(achieved_goal, desired_goal)  # type: ignore[attr-defined]
