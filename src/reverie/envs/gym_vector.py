"""A Gymnasium `VectorEnv`, in any autoreset mode, as an `Env`."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from reverie.core import masks, spaces
from reverie.core.errors import BrokenContract, ReverieError
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.core.tree import Tree
from reverie.envs import snapshots
from reverie.envs.attributes import Attributes
from reverie.envs.commands import Command
from reverie.envs.gym_wrappers import goal_functions
from reverie.envs.mask_sources import NAMES, key_in_observation, mask_method
from reverie.envs.step_arrays import StepArrays, number

EVERY_SLOT = slice(None)
# To undo what a NaN does to a wrapper's statistics.
TICKS_BETWEEN_SNAPSHOTS = 100
# As Gymnasium 1.1, Gymnasium 0.29 and Stable-Baselines3 name it.
FINAL_OBSERVATIONS = ("final_obs", "final_observation", "terminal_observation")
DECLARE_MODE = (
    'Set its metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.NEXT_STEP, if the step after an '
    'ending only resets. Otherwise set SAME_STEP, and give the last observations as info["final_obs"].'
)


class GymVector:
    """Only next-step autoreset can pause one slot. In the other modes an ending takes two ticks:
    `last` for the slots that ended while the others idle, then `first` beside the others' results.

    Its episodes cannot be replayed, so a resumed run starts new ones.
    """

    def __init__(
        self,
        env: VectorEnv,
        device: torch.device,
        info_keys: tuple[str, ...] = (),
        action_masks: bool = True,
        live: bool = False,
    ) -> None:
        self.env = env
        self.live = live
        self.spec = Spec(
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            num_envs=env.num_envs,
            device=device,
            info_keys=info_keys,
            max_episode_steps=_time_limit(env),
            goals=_goal_functions(env),
        )
        # Some vector envs share one metadata dict, so the attribute is more reliable.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._is_mode_declared = mode is not None
        # Some vector envs write their mode into the base class's dict, which all others then show too.
        self._is_mode_known = mode is not None and env.metadata is not VectorEnv.metadata
        self._rewards_first_steps: bool | None = None
        self.arrays = StepArrays(self.spec, action_masks)
        self._second_tick: Step | None = None
        self._mask_key = key_in_observation(self.spec.observation_space, self.spec.action_space)
        self._mask_method = mask_method(env) if self.arrays.takes_masks else None
        self._attributes = Attributes(env, env.num_envs)
        self._recent_attributes: State = {}
        self._ticks = 0
        self._is_restored = False
        self._closed = False

    def reset(self, seed: int) -> Step:
        seeds: Any = [child_seed(seed, slot) for slot in range(self.spec.num_envs)]
        if not isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            seeds = seeds[0]
        is_restored, self._is_restored = self._is_restored, False
        step = self._reset(None if is_restored else seeds)
        self._attributes.after_seeded_reset(seed)
        return step

    def reset_after_fault(self, seed: int) -> Step:
        """Gymnasium seeds an env only once, so `seed` is not used."""
        self._attributes.undo_non_finite(self._recent_attributes)
        return self._reset(None)

    def obey(self, command: Command) -> list[Any]:
        inner = self.env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            return [command.run_on(each) for each in inner.envs]
        if not isinstance(inner, AsyncVectorEnv):
            return [command.run_on(self.env)]
        # An error in one of its workers would end them all.
        if not all(inner.call("has_wrapper_attr", command.name)):
            raise ReverieError(f"The env has no attribute '{command.name}'.")
        if command.verb == "set":
            inner.set_attr(command.name, list(command.arguments) * inner.num_envs)
            return [None] * inner.num_envs
        if command.verb == "get":
            return list(inner.call("get_wrapper_attr", command.name))
        return list(inner.call(command.name, *command.arguments, **command.keywords))

    def own_state(self) -> bytes | None:
        return self._attributes.dump()

    def load_own_state(self, stored: bytes, seeds_anew: bool) -> list[str]:
        state = snapshots.load(stored)
        if self.live:
            return [*state["lost"], *(state["small"] | state["large"])]
        self.reset(state["first_seed"])
        _, lost = self._attributes.load(state)
        self._recent_attributes = self._attributes.small_changes()
        # Copies in other processes get nothing back, so they need a new seed.
        self._is_restored = not seeds_anew and isinstance(self.env.unwrapped, SyncVectorEnv)
        return lost

    def _reset(self, seeds: Any) -> Step:
        inner = self.env.unwrapped
        obs, info = self.env.reset(seed=seeds)
        arrays = self.arrays
        ended = arrays.last.copy()
        self._put(obs, 0.0, False, False, info)
        arrays.first[:] = True
        self._second_tick = None
        defers_autoreset = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        if defers_autoreset and self.mode is AutoresetMode.NEXT_STEP:
            # Its workers have yet to autoreset an ended slot, and do so on the next step.
            arrays.last[:] = ended
            arrays.ready[:] = ~ended
        return arrays.step()

    def step(self, action: Tree) -> Step:
        if self._second_tick is not None:
            step, self._second_tick = self._second_tick, None
            return step
        self._ticks += 1
        if self._ticks % TICKS_BETWEEN_SNAPSHOTS == 0:
            self._recent_attributes = self._attributes.small_changes()
        space = self.spec.action_space
        batch = spaces.from_arrays(space, spaces.to_arrays(space, action, "action"))
        arrays = self.arrays
        restarted = arrays.last.copy()
        obs, reward, terminated, truncated, info = self.env.step(batch)
        self._put(obs, reward, terminated, truncated, info)
        info = info or {}
        if self.mode is AutoresetMode.NEXT_STEP:
            self._infer_mode(restarted, info)
        arrays.first[:] = restarted
        arrays.reward[restarted] = 0.0
        if self.mode is AutoresetMode.NEXT_STEP or not arrays.last.any():
            return arrays.step()
        return self._split_ending(obs, info)

    def _infer_mode(self, restarted: np.ndarray, info: State) -> None:
        """A step that only resets has no reward. That tells it from a real one, if real ones have some."""
        arrays = self.arrays
        if arrays.last.any() and any(key in info for key in FINAL_OBSERVATIONS):
            self.mode = AutoresetMode.SAME_STEP
        elif self._rewards_first_steps is None:
            self._rewards_first_steps = bool(arrays.reward.all())
        elif not self._is_mode_known and restarted.any():
            is_real = arrays.reward[restarted].any() or arrays.last[restarted].any()
            if is_real or not (self._rewards_first_steps or self._is_mode_declared):
                raise BrokenContract(f"The vector env does not say how it resets. {DECLARE_MODE}")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.env.close()

    def _put(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: State) -> None:
        info = {} if info is None else info
        if not isinstance(info, dict):
            raise ReverieError("A vector env's info must be a dict. Remove the wrapper DictInfoToList.")
        arrays = self.arrays
        arrays.put_observation(EVERY_SLOT, obs)
        arrays.reward[:] = reward
        arrays.cont[:] = np.logical_not(terminated)
        arrays.last[:] = np.logical_or(terminated, truncated)
        arrays.ready[:] = True
        self._put_info(info, arrays.ready)
        self._put_masks(obs, info, arrays.ready)

    def _put_info(self, info: State, slots: np.ndarray) -> None:
        for key, values in self.arrays.info.items():
            reported = np.where(info.get(f"_{key}", True), _numbers(info.get(key), key), np.nan)
            values[slots] = reported[slots] if reported.ndim else reported

    def _put_masks(self, obs: Any, info: State, slots: np.ndarray) -> None:
        if not self.arrays.takes_masks:
            return
        key = next((name for name in NAMES if name in info), masks.KEY)
        if key not in info and self._mask_key is not None:
            key, info = self._mask_key, obs
        elif key not in info and self._mask_method is not None:
            info = {key: self._mask_method()}
        if key in info or self.arrays.gives_masks[0]:
            for slot in np.flatnonzero(slots).tolist():
                self.arrays.put_mask(slot, _info_of_slot(info, key, slot))

    def _final_mask(self, obs: Any, info: State, slot: int) -> Any:
        """A method would give that of the next episode."""
        for key in NAMES:
            if key in info:
                return _info_of_slot(info, key, slot)
        return None if self._mask_key is None else obs[self._mask_key]

    def _split_ending(self, obs: Any, info: State) -> Step:
        arrays = self.arrays
        ended = arrays.last.copy()
        if self.mode is AutoresetMode.SAME_STEP:
            finals = next((info[key] for key in FINAL_OBSERVATIONS if key in info), None)
            if finals is None:
                raise BrokenContract(
                    "A vector env that resets in the same step must give the last observations as "
                    'info["final_obs"].'
                )
            final_info = _as_columns(info.get("final_info", {}))
            for slot in np.flatnonzero(ended).tolist():
                arrays.put_observation(slot, finals[slot])
                arrays.put_mask(slot, self._final_mask(finals[slot], final_info, slot))
            self._put_info(final_info or info, ended)
        arrays.ready[:] = ended
        first_tick = arrays.step()

        if self.mode is AutoresetMode.DISABLED:
            obs, info = self.env.reset(options={"reset_mask": ended.copy()})
        starts = spaces.to_arrays(self.spec.observation_space, obs)
        for path, _, rows in arrays.leaves:
            rows[ended] = spaces.at(starts, path)[ended]
        self._put_info(info, ended)
        self._put_masks(obs, info, ended)
        arrays.reward[ended] = 0.0
        arrays.cont[:] = 1.0
        arrays.first[:] = ended
        arrays.last[:] = False
        arrays.ready[:] = True
        self._second_tick = arrays.step()
        return first_tick


def _numbers(values: Any, key: str) -> Any:
    """NaN stands for None, which an env reports until it knows."""
    if values is None:
        return np.nan
    values = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    if values.dtype != object:
        return values
    return np.array([np.nan if each is None else number(each, f"info[{key!r}]") for each in values.flat])


def _as_columns(infos: Any) -> State:
    """Before Gymnasium 1.0, `final_info` had a dict for each slot."""
    if isinstance(infos, dict):
        return infos
    keys = {key for each in infos for key in each or {}}
    return {key: np.fromiter([(each or {}).get(key) for each in infos], object) for key in keys}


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
