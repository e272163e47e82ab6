"""A Gymnasium `VectorEnv`, in any autoreset mode, as an `Env`."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from reverie.core import masks, spaces
from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.core.tree import Tree
from reverie.envs.gym_wrappers import goal_functions
from reverie.envs.step_arrays import StepArrays

EVERY_SLOT = slice(None)


class GymVector:
    """Only next-step autoreset can pause one slot. In the other modes an ending takes two ticks:
    `last` for the slots that ended while the others idle, then `first` beside the others' results.

    It has no state to save, so a resumed run starts new episodes.
    """

    def __init__(
        self, env: VectorEnv, device: torch.device, info_keys: tuple[str, ...] = (), action_masks: bool = True
    ) -> None:
        self.env = env
        self.spec = Spec(
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            num_envs=env.num_envs,
            device=device,
            info_keys=info_keys,
            max_episode_steps=_time_limit(env),
            goals=_goal_functions(env),
        )
        # Some vector envs share one metadata dict, so the attribute is the better witness.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.arrays = StepArrays(self.spec, action_masks)
        self._second_tick: Step | None = None
        self._gives_masks = False
        self._closed = False

    def reset(self, seed: int) -> Step:
        inner = self.env.unwrapped
        seeds: Any = [child_seed(seed, slot) for slot in range(self.spec.num_envs)]
        takes_list = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        obs, info = self.env.reset(seed=seeds if takes_list else seeds[0])
        arrays = self.arrays
        ended = arrays.last.copy()
        self._put(obs, 0.0, False, False, info)
        arrays.first[:] = True
        self._second_tick = None
        forgetful = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        if forgetful and self.mode is AutoresetMode.NEXT_STEP:
            # Its workers still owe the autoreset of an ended slot, and pay it on the next step.
            arrays.last[:] = ended
            arrays.ready[:] = ~ended
        return arrays.step()

    def step(self, action: Tree) -> Step:
        if self._second_tick is not None:
            step, self._second_tick = self._second_tick, None
            return step
        space = self.spec.action_space
        batch = spaces.from_arrays(space, spaces.to_arrays(space, action, "action"))
        arrays = self.arrays
        restarted = arrays.last.copy()
        obs, reward, terminated, truncated, info = self.env.step(batch)
        self._put(obs, reward, terminated, truncated, info)
        arrays.first[:] = restarted
        arrays.reward[restarted] = 0.0
        if self.mode is AutoresetMode.NEXT_STEP or not arrays.last.any():
            return arrays.step()
        return self._split_ending(obs, info)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.env.close()

    def _put(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: State) -> None:
        if not isinstance(info, dict):
            raise ReverieError("A vector env's info must be a dict. Remove the wrapper DictInfoToList.")
        arrays = self.arrays
        arrays.put_observation(EVERY_SLOT, obs)
        arrays.reward[:] = reward
        arrays.cont[:] = np.logical_not(terminated)
        arrays.last[:] = np.logical_or(terminated, truncated)
        arrays.ready[:] = True
        self._put_info(info, arrays.ready)

    def _put_info(self, info: State, slots: np.ndarray) -> None:
        for key, values in self.arrays.info.items():
            reported = np.where(info.get(f"_{key}", True), info.get(key, np.nan), np.nan)
            values[slots] = reported[slots] if reported.ndim else reported
        if masks.KEY in info or self._gives_masks:
            self._gives_masks = True
            for slot in np.flatnonzero(slots).tolist():
                self.arrays.put_mask(slot, _info_of_slot(info, masks.KEY, slot))

    def _split_ending(self, obs: Any, info: State) -> Step:
        arrays = self.arrays
        ended = arrays.last.copy()
        if self.mode is AutoresetMode.SAME_STEP:
            for slot in np.flatnonzero(ended).tolist():
                arrays.put_observation(slot, info["final_obs"][slot])
            self._put_info(info.get("final_info", {}), ended)
        arrays.ready[:] = ended
        first_tick = arrays.step()

        if self.mode is AutoresetMode.DISABLED:
            obs, info = self.env.reset(options={"reset_mask": ended.copy()})
        starts = spaces.to_arrays(self.spec.observation_space, obs)
        for path, _, rows in arrays.leaves:
            rows[ended] = spaces.at(starts, path)[ended]
        self._put_info(info, ended)
        arrays.reward[ended] = 0.0
        arrays.cont[:] = 1.0
        arrays.first[:] = ended
        arrays.last[:] = False
        arrays.ready[:] = True
        self._second_tick = arrays.step()
        return first_tick


def _info_of_slot(info: State, key: str, slot: int) -> Any:
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][slot]):
        return None
    value = info[key]
    if isinstance(value, dict):
        return {name: _info_of_slot(value, name, slot) for name in value if not name.startswith("_")}
    return value[slot]


def _goal_functions(env: VectorEnv) -> Any:
    """Those of the first copy. An AsyncVectorEnv keeps its copies in other processes."""
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return goal_functions(inner.envs[0])
    return inner if hasattr(inner, "compute_reward") else None


def _time_limit(env: VectorEnv) -> int | None:
    """A limit given to `make_vec` is among the spec's keywords, while its field keeps the registry's."""
    if env.spec is None:
        return None
    limit = env.spec.kwargs.get("max_episode_steps") or env.spec.max_episode_steps
    return limit if limit and limit > 0 else None
