"""A simulator that steps all its slots on PyTorch tensors, as Isaac Lab's and ManiSkill's do, as an `Env`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.errors import BrokenContract, ReverieError
from reverie.core.records import Metrics, Spec, Step
from reverie.core.tree import Tree
from reverie.envs.commands import Command
from reverie.envs.gym_wrappers import wrappers_of
from reverie.envs.mask_sources import in_info

# As Isaac Lab and Gymnasium 1.1, and ManiSkill name it.
FINAL_OBSERVATIONS = ("final_obs", "final_observation")
# Their vector envs give arrays, so they need no reset to tell.
ON_ARRAYS = ("gymnasium.", "ale_py.", "envpool.")
TIME_LIMITS = ("max_episode_length", "_max_episode_steps")


def is_batched(env: Any) -> bool:
    """Whether it steps many slots though it is no `VectorEnv`, as Isaac Lab's and ManiSkill's classes do."""
    if isinstance(env, type | VectorEnv) or not isinstance(count := _attribute(env, "num_envs"), int):
        return False
    if _attribute(env, "single_action_space") is not None:
        # ManiSkill's CPUGymWrapper makes a plain env of one slot.
        return count > 1 or getattr(env, "observation_space", None) != _attribute(
            env, "single_observation_space"
        )
    shape = getattr(getattr(env, "action_space", None), "shape", None) or ()
    return shape[:1] == (count,) and _attribute(env, "device") is not None


def gives_tensors(env: Any, may_reset: bool) -> bool:
    if not isinstance(env, VectorEnv):
        return is_batched(env)
    if any(type(layer).__name__ == "NumpyToTorch" for layer in wrappers_of(env)):
        return True
    if type(env).__module__.startswith(ON_ARRAYS) and type(env.unwrapped).__module__.startswith(ON_ARRAYS):
        return False
    if not may_reset:
        return _attribute(env, "device") is not None
    return _holds_tensors(env.reset(seed=0)[0])


def _holds_tensors(obs: Any) -> bool:
    parts = obs.values() if isinstance(obs, Mapping) else obs if isinstance(obs, tuple) else None
    return isinstance(obs, Tensor) if parts is None else any(map(_holds_tensors, parts))


def _layers(env: Any) -> list[Any]:
    """ManiSkill's vector env is no wrapper, but holds the chain."""
    return [*wrappers_of(env), *wrappers_of(vars(env).get("_env", env)), getattr(env, "unwrapped", env)]


def _attribute(env: Any, name: str) -> Any:
    layers = _layers(env) if hasattr(env, "__dict__") else [env]
    return next((found for layer in layers if (found := getattr(layer, name, None)) is not None), None)


class TensorVector:
    """Its tensors stay on their device. An ending takes two ticks, as with a `GymVector`.

    Without a final observation, the one before stands in. So a truncation bootstraps from the value of the
    state that the last action was taken in, as in rsl_rl, and never from the next episode.
    """

    def __init__(self, env: Any, info_keys: tuple[str, ...] = ()) -> None:
        self.env = env
        count = _attribute(env, "num_envs")
        limits = [
            *(_attribute(env, name) for name in TIME_LIMITS),
            getattr(_attribute(env, "spec"), "max_episode_steps", None),
        ]
        self.spec = Spec(
            observation_space=_space_of_a_slot(env, "observation", count),
            action_space=_space_of_a_slot(env, "action", count),
            num_envs=count,
            device=torch.empty(0, device=_attribute(env, "device") or "cpu").device,
            info_keys=info_keys,
            max_episode_steps=next((int(limit) for limit in limits if limit), None),
        )
        self._resets_by_index = _is_maniskill(env) and not getattr(env, "auto_reset", False)
        # Some vector envs write their mode into the base class's dict, which all others then show too.
        metadata = getattr(env, "metadata", None)
        declared = None if metadata is VectorEnv.metadata else (metadata or {}).get("autoreset_mode")
        self._mode = (
            AutoresetMode.DISABLED if self._resets_by_index else AutoresetMode(declared or "SameStep")
        )
        self._everyone = torch.ones(count, dtype=torch.bool, device=self.spec.device)
        self._latest: Any = None
        self._second_tick: Step | None = None
        self._log: Any = None
        self._log_sums: dict[str, tuple[Any, int]] = {}
        self._closed = False

    def reset(self, seed: int) -> Step:
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ReverieError("The env's reset must return (observation, info), as Gymnasium's API has it.")
        self._second_tick = None
        nothing = torch.zeros(self.spec.num_envs, device=self.spec.device)
        self._latest = self._step(*result, nothing, nothing + 1, first=self._everyone, last=~self._everyone)
        return self._latest

    def step(self, action: Tree) -> Step:
        if self._second_tick is not None:
            self._latest, self._second_tick = self._second_tick, None
            return self._latest
        result = self.env.step(_as_given(self.spec.action_space, action))
        if len(result) != 5:
            raise BrokenContract(
                "The env's step must return (observation, reward, terminated, truncated, info). "
                "Pass the env itself, without the wrapper of another library."
            )
        obs, reward, terminated, truncated, info = result
        terminated = self._column(terminated, "terminated", torch.bool)
        last = terminated | self._column(truncated, "truncated", torch.bool)
        first = self._latest.last
        reward = torch.where(first, 0.0, self._column(reward, "reward", torch.float32))
        step = self._step(obs, info, reward, (~terminated).float(), first=first, last=last)
        has_endings = bool(last.any())
        self._note_log(info or {}, has_endings)
        if has_endings and self._mode is not AutoresetMode.NEXT_STEP:
            return self._split_ending(step, info or {})
        self._latest = step
        return step

    def _split_ending(self, step: Step, info: Mapping[str, Any]) -> Step:
        """First the slots that ended, while the others idle. Then their starts, with the others' steps."""
        ended = step.last
        if self._mode is AutoresetMode.DISABLED:
            final_obs, final_info = step.obs, step.info
            options = (
                {"env_idx": ended.nonzero().squeeze(1)}
                if self._resets_by_index
                else {"reset_mask": ended.cpu().numpy()}
            )
            new_obs = self._observation(self.env.reset(options=options)[0])
        else:
            given = next((info[key] for key in FINAL_OBSERVATIONS if key in info), None)
            final_obs = self._latest.obs if given is None else self._final_observation(given, ended)
            final_info = step.info | self._info(info["final_info"]) if "final_info" in info else step.info
            new_obs = step.obs
        self._second_tick = Step(
            obs=tree.select(ended, new_obs, step.obs),
            reward=torch.where(ended, 0.0, step.reward),
            cont=torch.ones_like(step.cont),
            first=ended,
            last=~self._everyone,
            ready=self._everyone,
            # ManiSkill then gives the info of its reset, and that of every slot's step as the final one.
            info=final_info | {key: value for key, value in step.info.items() if key == masks.KEY},
        )
        if "final_info" in info:
            for key in self.spec.info_keys:
                self._second_tick.info[key] = torch.where(
                    final_info[key].isnan(), step.info[key], final_info[key]
                )
        return Step(
            obs=final_obs,
            reward=step.reward,
            cont=step.cont,
            first=step.first,
            last=ended,
            ready=ended,
            info=final_info,
        )

    def _final_observation(self, given: Any, ended: Tensor) -> Tree:
        if not isinstance(given, list | np.ndarray):
            return self._observation(given)
        # Gymnasium's own vector envs give one for each slot that ended.
        space, final = self.spec.observation_space, tree.clone(self._latest.obs)
        for slot in ended.nonzero().flatten().tolist():
            own = spaces.to_arrays(space, given[slot])
            for path, _ in spaces.leaves(space):
                spaces.at(final, path)[slot] = torch.as_tensor(spaces.at(own, path))
        return final

    def _step(
        self, obs: Any, info: Any, reward: Tensor, cont: Tensor, *, first: Tensor, last: Tensor
    ) -> Step:
        obs, info = self._observation(obs), self._info(info or {})
        return Step(
            obs=obs, reward=reward, cont=cont, first=first, last=last, ready=self._everyone, info=info
        )

    def _observation(self, obs: Any) -> Tree:
        """A copy, since a simulator writes its next observation into the same tensors."""
        leaves = {}
        for path, leaf in spaces.leaves(self.spec.observation_space):
            value = obs
            for key in path:
                try:
                    value = value[int(key) if isinstance(value, tuple) else key]
                except (KeyError, IndexError, TypeError):
                    raise ReverieError(
                        f"The env's observation lacks {key!r}, which its space declares."
                    ) from None
            if isinstance(value, Mapping):
                raise ReverieError(f"The env's observation is a dict, but its space is {leaf}.")
            leaves[path] = (
                torch.as_tensor(value).detach().to(self.spec.device, spaces.tensor_dtype(leaf), copy=True)
            )
        return spaces.assemble(list(leaves), list(leaves.values()))

    def _info(self, info: Mapping[str, Any]) -> dict[str, Tensor]:
        found = {
            key: self._column(info.get(key, torch.nan), f"info[{key!r}]", torch.float32)
            for key in self.spec.info_keys
        }
        if (mask := in_info(info)) is not None:
            found[masks.KEY] = torch.as_tensor(mask).to(self.spec.device, copy=True)
        return found

    def _column(self, values: Any, name: str, dtype: torch.dtype) -> Tensor:
        """One number for each slot, from a column too, or from one for all."""
        try:
            column = torch.as_tensor(values).detach().to(self.spec.device, dtype, copy=True)
            return column.flatten().expand(self.spec.num_envs)
        except (TypeError, ValueError, RuntimeError):
            raise BrokenContract(
                f"The env's {name} must be a number for each slot, not {values!r:.60}."
            ) from None

    def _note_log(self, info: Mapping[str, Any], has_endings: bool) -> None:
        """Isaac Lab fills it when slots are reset, and leaves it in the info until the next time."""
        log = info.get("log")
        if not isinstance(log, Mapping) or (log is self._log and not has_endings):
            return
        self._log = log
        for name, value in log.items():
            if isinstance(value, Tensor | int | float | np.number):
                total, count = self._log_sums.get(name, (0.0, 0))
                mean = value.detach().float().mean() if isinstance(value, Tensor) else value
                self._log_sums[name] = (total + mean, count + 1)

    def take_log(self) -> Metrics:
        sums, self._log_sums = self._log_sums, {}
        return {f"log/{name}": float(total) / count for name, (total, count) in sums.items()}

    def obey(self, command: Command) -> list[Any]:
        return [command.run_on(self.env)]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            getattr(self.env, "close", bool)()


def _is_maniskill(env: Any) -> bool:
    return any(
        kind.__module__.startswith("mani_skill.") for kind in type(getattr(env, "unwrapped", env)).__mro__
    )


def _as_given(space: Space, action: Tree) -> Any:
    if isinstance(space, Tuple):
        return tuple(_as_given(part, action[str(index)]) for index, part in enumerate(space.spaces))
    return (
        {key: _as_given(part, action[key]) for key, part in space.items()}
        if isinstance(space, Dict)
        else action
    )


def _space_of_a_slot(env: Any, role: str, count: int) -> Space:
    single = _attribute(env, f"single_{role}_space")
    batched = _attribute(env, f"{role}_space")
    if single is None and batched is None:
        raise ReverieError(f"The env has no single_{role}_space. Set one in its constructor.")
    space: Space = _unbatched(batched, count, role) if single is None else single
    spaces.check_supported(space, role)
    return space


def _unbatched(space: Any, count: int, role: str) -> Space:
    if isinstance(space, Dict):
        return Dict({key: _unbatched(part, count, role) for key, part in space.items()})
    if isinstance(space, Box) and space.shape[:1] == (count,):
        return Box(space.low[0], space.high[0], space.shape[1:], space.dtype.type)
    if isinstance(space, MultiDiscrete) and space.shape[:1] == (count,):
        counts, starts = space.nvec[0], space.start[0]
        return MultiDiscrete(counts, start=starts) if counts.ndim else Discrete(counts, start=starts)
    raise ReverieError(f"The env's {role}_space is no batch of {count}. Give it a single_{role}_space.")
