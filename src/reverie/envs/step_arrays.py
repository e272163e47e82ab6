"""The host arrays between envs and the learner: results go one way, and actions the other."""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from reverie.core import masks, spaces
from reverie.core.devices import upload
from reverie.core.errors import NonFiniteError, ReverieError
from reverie.core.records import Spec, Step
from reverie.core.tree import Tree
from reverie.envs.reset_options import AT_THE_END

# Up to this size, Python's sum is faster than a call to NumPy.
FEW_NUMBERS = 64
Slots = int | slice
Allocator = Callable[[np.ndarray], np.ndarray]
"""Gives an array its memory."""


class StepArrays:
    """Results are copied in, so an env may rewrite its own arrays in place."""

    def __init__(self, spec: Spec, action_masks: bool = True, allocate: Allocator = np.asarray) -> None:
        self.spec = spec
        self._on_cpu = spec.device.type == "cpu"
        blank = spaces.blank_arrays(spec.observation_space, spec.num_envs)
        self.leaves = [
            (path, leaf, allocate(spaces.at(blank, path)))
            for path, leaf in spaces.leaves(spec.observation_space)
        ]
        self.reward = allocate(np.zeros(spec.num_envs, np.float32))
        self.cont = allocate(np.ones(spec.num_envs, np.float32))
        self.first = allocate(np.zeros(spec.num_envs, bool))
        self.last = allocate(np.zeros(spec.num_envs, bool))
        self.ready = allocate(np.ones(spec.num_envs, bool))
        self.info = {key: allocate(np.full(spec.num_envs, np.nan, np.float32)) for key in spec.info_keys}
        self._choices = sum(masks.choice_counts(spec.action_space)) if action_masks else 0
        self._component_starts = np.cumsum([0, *masks.choice_counts(spec.action_space)[:-1]])
        self._mask = allocate(np.ones((spec.num_envs, self._choices), bool))
        self.gives_masks = allocate(np.zeros(1, bool))
        self._shared: Step | None = None
        self._plain_layouts = _plain_layouts(spec.observation_space)
        self._rows_of_slot: dict[int, tuple[list[Any], list[Any], list[np.ndarray]]] = {}

    @property
    def takes_masks(self) -> bool:
        return bool(self._choices)

    def put_observation(self, slots: Slots, obs: Any) -> None:
        if type(obs) is np.ndarray and type(slots) is int and (obs.shape, obs.dtype) in self._plain_layouts:
            self.leaves[0][2][slots] = obs
            return
        arrays = spaces.to_arrays(self.spec.observation_space, obs)
        for path, leaf, rows in self.leaves:
            value = spaces.at(arrays, path)
            expected = rows.shape[1:] if isinstance(slots, int) else rows.shape
            if value.shape != expected:
                raise ReverieError(
                    f"The env's {spaces.label('observation', path)} has the shape {value.shape}, "
                    f"but its space {leaf} calls for {expected}."
                )
            if isinstance(leaf, Discrete | MultiDiscrete):
                spaces.check_choices(leaf, value, spaces.label("The env's observation", path))
            rows[slots] = value

    def put_result(
        self, slot: int, reward: float, terminated: Any, over: bool, info: Mapping[str, Any]
    ) -> None:
        self.reward[slot] = reward
        self.cont[slot] = 0.0 if terminated else 1.0
        self.last[slot] = over
        for key, values in self.info.items():
            reported = info.get(key)
            values[slot] = math.nan if reported is None else number(reported, f"info[{key!r}]")

    def put_mask(self, slot: int, given: Any) -> None:
        """A result that comes without a mask allows everything."""
        if not self._choices or (given is None and not self.gives_masks[0]):
            return
        self.gives_masks[0] = True
        self._mask[slot] = True if given is None else masks.flat_mask(self.spec.action_space, given)

    def check_mask(self, slot: int) -> None:
        if not self.gives_masks[0] or self.last[slot]:
            return
        if not np.logical_or.reduceat(self._mask[slot], self._component_starts).all():
            raise ReverieError(masks.ALLOWS_NOTHING)

    def checked_fingerprint(self, slot: int, previous: int) -> int:
        """Extend a running hash with a slot's observation, reward and end flags, which must be finite."""
        hashed, few, many = self._rows_of_slot.get(slot) or self._find_rows(slot)
        for row in hashed:
            previous = zlib.crc32(row, previous)
        if not math.isfinite(sum(map(sum, few))) or (
            many and not all(np.isfinite(row).all() for row in many)
        ):
            self._refuse(slot)
        return previous

    def _find_rows(self, slot: int) -> tuple[list[Any], list[Any], list[np.ndarray]]:
        arrays = [*(rows for _, _, rows in self.leaves), self.reward, self.cont, self.last]
        rows = [array[slot : slot + 1].reshape(-1) for array in arrays]
        floats = [row for row in rows[:-2] if row.dtype.kind == "f"]
        few = [row.data for row in floats if len(row) <= FEW_NUMBERS]
        many = [row for row in floats if len(row) > FEW_NUMBERS]
        self._rows_of_slot[slot] = found = ([row.data for row in rows], few, many)
        return found

    def _refuse(self, slot: int) -> None:
        named = {spaces.label("observation", path): rows for path, _, rows in self.leaves}
        for name, rows in (named | {"reward": self.reward}).items():
            values = np.ravel(rows[slot])
            for value in values[~np.isfinite(values)][:1]:
                raise NonFiniteError(f"The env gave {value} in its {name} in slot {slot}.")

    def step(self) -> Step:
        return self._step_of(self._tensor)

    def shared_step(self) -> Step:
        """On the arrays' own memory."""
        if self._shared is None or (self.gives_masks[0] and masks.KEY not in self._shared.info):
            self._shared = self._step_of(torch.from_numpy)
        return self._shared

    def _step_of(self, convert: Callable[[np.ndarray], torch.Tensor]) -> Step:
        paths = [path for path, _, _ in self.leaves]
        info = self.info | {masks.KEY: self._mask} if self.gives_masks[0] else self.info
        return Step(
            obs=spaces.assemble(paths, [convert(rows) for _, _, rows in self.leaves]),
            reward=convert(self.reward),
            cont=convert(self.cont),
            first=convert(self.first),
            last=convert(self.last),
            ready=convert(self.ready),
            info={key: convert(values) for key, values in info.items()},
        )

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        if self._on_cpu:
            return torch.from_numpy(array.copy())
        return upload(torch.from_numpy(array), self.spec.device)


class SlotArrays(StepArrays):
    """With the actions, for envs that are stepped one by one."""

    def __init__(self, spec: Spec, action_masks: bool = True, allocate: Allocator = np.asarray) -> None:
        super().__init__(spec, action_masks, allocate)
        leaves = list(spaces.leaves(spec.action_space))
        columns = [("", spaces.array_dtype(leaf), spaces.shape_of(leaf)) for _, leaf in leaves]
        # One record a slot, so that an action is logged as one run of bytes.
        self.actions = allocate(np.zeros(spec.num_envs, dtype=columns))
        self.episode = allocate(np.full(spec.num_envs, -1))
        """In a sub-env's first slot: the number of its latest episode, which decides the seed."""
        self.early_reward = allocate(np.full(spec.num_envs, np.nan, np.float32))
        """What an agent was paid before its first decision, which counts only in a game's result."""
        self.progress = allocate(np.array(AT_THE_END))
        """How far the run has come, for the schedules of `reset_options`."""
        self._action_paths = [path for path, _ in leaves]
        self._columns = [self.actions[name] for name in self.actions.dtype.names or ()]
        space = spec.action_space
        self._is_choice = isinstance(space, Discrete)
        self._is_plain = isinstance(space, Box) and space.dtype == np.float32 and space.shape != ()
        self._source: Tree = None
        self._source_arrays: list[np.ndarray] = []

    def put_actions(self, action: Tree, slots: np.ndarray | slice = slice(None)) -> None:
        for rows, given in zip(self._columns, self._arrays_of(action), strict=True):
            rows[slots] = given.reshape(rows.shape)[slots]

    def put_reused_actions(self, action: Tree) -> None:
        """For a caller that changes its tensors in place. NumPy's views of them are then made only once."""
        if action is not self._source:
            self._source, self._source_arrays = action, self._arrays_of(action)
        for rows, given in zip(self._columns, self._source_arrays, strict=False):
            rows[...] = given if given.shape == rows.shape else given.reshape(rows.shape)

    def action_of(self, slot: int) -> Any:
        """As a Gymnasium env takes it."""
        if self._is_plain:
            return self._columns[0][slot].copy()
        if self._is_choice:
            return self._columns[0].item(slot)
        action = spaces.assemble(self._action_paths, [rows[slot] for rows in self._columns])
        return spaces.from_arrays(self.spec.action_space, action)

    def _arrays_of(self, action: Tree) -> list[np.ndarray]:
        return [spaces.at(action, path).numpy(force=True) for path in self._action_paths]


class SlotWriter:
    """Writes one agent's episodes into its slot.

    An observation of None means that no decision is wanted. Rewards then wait for the next one.
    """

    def __init__(self, arrays: SlotArrays, slot: int) -> None:
        self.arrays = arrays
        self.slot = slot
        self.clear()

    def clear(self) -> None:
        """Forget any episode under way. The next observation is a first one."""
        self.in_episode = False
        self._pending_reward = 0.0
        self._pending_sums: dict[str, float] = {}
        self._pending_truncation = False
        self.idle()

    def idle(self) -> None:
        self.wants_action = False
        self.arrays.ready[self.slot] = False

    def action(self) -> Any:
        return self.arrays.action_of(self.slot) if self.wants_action else None

    def write(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any], mask: Any
    ) -> bool:
        """Returns whether the episode is over. One that ends before its first decision makes no step."""
        if obs is None:
            self._add_to_sums(info)
            return self._pause(reward, terminated, truncated)
        if self._pending_sums:
            self._add_to_sums(info)
            info, self._pending_sums = {**info, **self._pending_sums}, {}
        arrays, slot = self.arrays, self.slot
        over = bool(terminated or truncated or self._pending_truncation)
        is_ready = self.in_episode or not over
        if not self.in_episode and arrays.spec.players:
            arrays.early_reward[slot] = number(reward, "reward")
        if is_ready:
            reward = number(reward, "reward") + self._pending_reward if self.in_episode else 0.0
            arrays.put_observation(slot, obs)
            arrays.put_result(slot, reward, terminated, over, info)
            arrays.put_mask(slot, mask)
            arrays.first[slot] = not self.in_episode
        arrays.ready[slot] = is_ready
        self.in_episode = self.wants_action = not over
        self._pending_reward = 0.0
        self._pending_truncation = False
        return over

    def _add_to_sums(self, info: Mapping[str, Any]) -> None:
        """What is summed waits through a pause, as rewards do."""
        for key in self.arrays.spec.summed_keys:
            if info.get(key) is not None:
                self._pending_sums[key] = self._pending_sums.get(key, 0.0) + number(
                    info[key], f"info[{key!r}]"
                )

    def _pause(self, reward: Any, terminated: Any, truncated: Any) -> bool:
        if terminated and self.in_episode:
            raise ReverieError("The env ended an episode with None. An ending needs its final observation.")
        self.idle()
        self._pending_reward += number(reward, "reward")
        # A time limit may fall in a pause. The next observation is then the final one.
        self._pending_truncation |= bool(truncated) and self.in_episode
        return bool(terminated or truncated) and not self.in_episode


def _plain_layouts(space: Space) -> set[tuple[tuple[int, ...], np.dtype]]:
    """The shapes and types of observations that need no check, which costs more than a small network does."""
    if not isinstance(space, Box):
        return set()
    held = spaces.array_dtype(space)
    return {(space.shape, held), (space.shape, np.dtype(np.float64) if held.kind == "f" else held)}


def number(value: Any, name: str) -> float:
    if isinstance(value, float):
        return value
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise ReverieError(f"The env's {name} must be one number, not {value!r}.") from None
