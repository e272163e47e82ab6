"""minigrid/TASK: grid worlds with sparse rewards (Chevalier-Boisvert et al. 2023)."""

from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, MultiDiscrete

from reverie.core.options import Options, option
from reverie.envs.suites.base import GymnasiumTask, registered_by

ID_PREFIX = "MiniGrid-"
MISSION_WORDS = 20


class MiniGridConfig(Options):
    full_view: bool = option(False, "Observe the whole grid, and not only the 7 by 7 cells ahead.")
    pixels: bool = option(False, "Observe the view as an image, 8 pixels a cell.")


class MiniGridTask(GymnasiumTask):
    prefix = "minigrid"
    module = "minigrid"
    example = "DoorKey-6x6"
    Config = MiniGridConfig

    def tasks(self) -> Iterable[str]:
        self.library()
        ids = [name for name in registered_by("minigrid.envs") if name.startswith(ID_PREFIX)]
        return [name.removeprefix(ID_PREFIX).removesuffix("-v0") for name in ids if "WFC" not in name]

    def make(self, render_mode: str | None) -> gymnasium.Env:
        wrappers = self.library("minigrid.wrappers")
        name = next(each for each in (f"{self.task}-v0", self.task) if ID_PREFIX + each in gymnasium.registry)
        env: Any = gymnasium.make(ID_PREFIX + name, render_mode=render_mode, disable_env_checker=True)
        has_missions = env.observation_space["mission"].ordered_placeholders is not None
        if self.config.pixels:
            draw = wrappers.RGBImgObsWrapper if self.config.full_view else wrappers.RGBImgPartialObsWrapper
            env = draw(env)
        elif self.config.full_view:
            env = wrappers.FullyObsWrapper(env)
        if has_missions:
            env = wrappers.DictObservationSpaceWrapper(env, max_words_in_mission=MISSION_WORDS)
        env = View(env, self.config.pixels, has_missions)
        return gymnasium.wrappers.TimeLimit(env, env.unwrapped.max_steps)


class View(gymnasium.ObservationWrapper):
    """A cell's three codes are choices, not brightnesses. The mission's words are shown if it can vary."""

    def __init__(self, env: Any, pixels: bool, has_missions: bool) -> None:
        super().__init__(env)
        from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX

        self.has_missions = has_missions
        view = env.observation_space["image"]
        if not pixels:
            # In a full view, the agent's own cell has one of four directions for its state.
            view = MultiDiscrete(np.broadcast_to([len(OBJECT_TO_IDX), len(COLOR_TO_IDX), 4], view.shape))
        self.view = self.observation_space = view
        if has_missions:
            words = MultiDiscrete([len(env.word_dict) + 1] * MISSION_WORDS)
            self.observation_space = Dict(view=view, mission=words)

    def observation(self, observation: Any) -> Any:
        view = observation["image"].astype(self.view.dtype)
        return {"view": view, "mission": np.array(observation["mission"])} if self.has_missions else view
