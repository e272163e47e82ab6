"""Single Gymnasium envs, stepped one after another as the slots of an `Env`."""

import inspect
import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch

from reverie.core import spaces
from reverie.core.errors import ReverieError, warn
from reverie.core.protocols import State
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.core.tree import Tree
from reverie.envs.step_arrays import StepArrays

# An episode that never ends must not fill the memory with its actions.
MAX_REPLAYED_STEPS = 1_000_000


@dataclass
class EpisodeLog:
    """What it takes to play a slot's episode again, and to know that it came out the same."""

    number: int = -1
    length: int = 0
    fingerprint: int = 0
    over: bool = True
    actions: bytearray = field(default_factory=bytearray)


class GymSlots:
    """Each episode is reset with a seed of its own, so a checkpoint can restore it by replaying it.

    A `live` env is never replayed: after a restore it starts a new episode.
    """

    def __init__(
        self,
        envs: Sequence[gymnasium.Env],
        device: torch.device,
        info_keys: tuple[str, ...] = (),
        live: bool = False,
        action_masks: bool = True,
    ) -> None:
        self.envs = envs
        self.live = live
        _check_takes_seed(envs[0])
        self.spec = Spec(
            observation_space=envs[0].observation_space,
            action_space=envs[0].action_space,
            num_envs=len(envs),
            device=device,
            info_keys=info_keys,
            max_episode_steps=time_limit(envs[0]),
            goals=goal_functions(envs[0]),
        )
        self.arrays = StepArrays(self.spec, action_masks)
        self.seed = 0
        self.logs = [EpisodeLog() for _ in envs]
        action_leaves = list(spaces.leaves(self.spec.action_space))
        self._action_paths = [path for path, _ in action_leaves]
        columns = [("", spaces.array_dtype(leaf), spaces.shape_of(leaf)) for _, leaf in action_leaves]
        # One record a slot, so that an action is logged as one run of bytes.
        self._actions = np.zeros(len(envs), dtype=columns)
        self._columns = self._actions.dtype.names or ()

    def reset(self, seed: int) -> Step:
        self.seed = seed
        for slot in range(len(self.envs)):
            self._begin(slot, 0)
        return self.arrays.step()

    def step(self, action: Tree) -> Step:
        for column, path in zip(self._columns, self._action_paths, strict=True):
            rows = self._actions[column]
            rows[...] = spaces.at(action, path).numpy(force=True).reshape(rows.shape)
        for slot, log in enumerate(self.logs):
            if log.over:
                self._begin(slot, log.number + 1)
            else:
                self._advance(slot, self._actions[slot])
        return self.arrays.step()

    def close(self) -> None:
        envs, self.envs = self.envs, []
        with ExitStack() as stack:
            for env in envs:
                stack.callback(env.close)

    def _begin(self, slot: int, number: int) -> None:
        result = self.envs[slot].reset(seed=child_seed(self.seed, slot, number))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise ReverieError("The env's reset must return (observation, info), as Gymnasium's API has it.")
        self.arrays.put_start(slot, *result)
        self.logs[slot] = EpisodeLog(number, fingerprint=self.arrays.fingerprint(slot, 0), over=False)

    def _advance(self, slot: int, record: Any) -> None:
        action = spaces.assemble(self._action_paths, [record[column] for column in self._columns])
        result = self.envs[slot].step(spaces.from_arrays(self.spec.action_space, action))
        if not isinstance(result, tuple) or len(result) != 5:
            raise ReverieError(
                "The env's step must return (observation, reward, terminated, truncated, info)."
            )
        self.arrays.put_result(slot, *result)
        log = self.logs[slot]
        log.length += 1
        log.over = bool(self.arrays.last[slot])
        if not self.live and log.length <= MAX_REPLAYED_STEPS:
            log.actions += record.tobytes()
            log.fingerprint = self.arrays.fingerprint(slot, log.fingerprint)

    def state_dict(self) -> State:
        logs = [vars(log) | {"actions": bytes(log.actions)} for log in self.logs]
        return {"seed": self.seed, "logs": logs, "live": self.live}

    def load_state_dict(self, state: State) -> None:
        self.seed = state["seed"]
        causes = []
        for slot, plain in enumerate(state["logs"]):
            saved = EpisodeLog(**plain)
            cause = None if saved.over else self._replay(slot, saved, state["live"])
            if saved.over or cause:
                self.logs[slot] = EpisodeLog(saved.number)
            if cause:
                causes.append(cause)
        if causes:
            warn(f"Abandoned {len(causes)} unfinished episodes, so this resume is not exact: {causes[0]}.")

    def _replay(self, slot: int, saved: EpisodeLog, was_live: bool) -> str | None:
        """Bring a slot back to where it was, or say why that cannot be done."""
        if self.live or was_live:
            return "a live env or an env instance is never replayed"
        if saved.length > MAX_REPLAYED_STEPS:
            return f"an episode of over {MAX_REPLAYED_STEPS:,} steps is not replayed"
        self._begin(slot, saved.number)
        for record in np.frombuffer(saved.actions, dtype=self._actions.dtype):
            if not self.logs[slot].over:
                self._advance(slot, record)
        if self.logs[slot].fingerprint != saved.fingerprint:
            return "the same seed and actions gave other results than before"
        return None


def _check_takes_seed(env: gymnasium.Env) -> None:
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=0)
    except TypeError:
        raise ReverieError(
            "The env's reset must take a seed: reset(self, *, seed=None, options=None)."
        ) from None


def wrappers_of(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and the env itself."""
    chain = [env]
    while isinstance(chain[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        chain.append(chain[-1].env)
    return chain


def goal_functions(env: gymnasium.Env) -> Any:
    """A goal env's functions, each from the outermost wrapper that has it. None for another env."""
    found = {
        name: env.get_wrapper_attr(name)
        for name in ("compute_reward", "compute_terminated")
        if env.has_wrapper_attr(name)
    }
    if "compute_reward" not in found:
        return None
    outside = itertools.takewhile(lambda each: not hasattr(each, "compute_reward"), wrappers_of(env))
    reshaping = (gymnasium.RewardWrapper, gymnasium.wrappers.NormalizeReward)
    return SimpleNamespace(
        **found, reshaped_by=[type(each).__name__ for each in outside if isinstance(each, reshaping)]
    )


def time_limit(env: gymnasium.Env) -> int | None:
    limited = [each for each in wrappers_of(env) if isinstance(each, gymnasium.wrappers.TimeLimit)]
    return min((each._max_episode_steps for each in limited), default=None)


def normalizing_wrappers(env: Any) -> list[str]:
    """The names of Gymnasium's wrappers on `env` whose statistics outlive an episode."""
    chain = wrappers_of(env)
    if isinstance(chain[-1], gymnasium.vector.SyncVectorEnv):
        chain += wrappers_of(chain[-1].envs[0])
    names = {kind.__name__ for each in chain for kind in type(each).__mro__}
    return sorted(names & {"NormalizeObservation", "NormalizeReward"})
