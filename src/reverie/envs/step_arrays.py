"""The host arrays in which Gymnasium's results are gathered into a `Step`."""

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
from reverie.envs import mask_sources

# Up to here Python adds up an array sooner than NumPy sets out to.
FEW_NUMBERS = 64
Slots = int | slice
Place = Callable[[np.ndarray], np.ndarray]
"""Gives an array its memory."""


def in_place(array: np.ndarray) -> np.ndarray:
    return array


class StepArrays:
    """Results are copied in, so an env may rewrite its own arrays in place."""

    def __init__(self, spec: Spec, action_masks: bool = True, place: Place = in_place) -> None:
        self.spec = spec
        self._on_cpu = spec.device.type == "cpu"
        blank = spaces.blank_arrays(spec.observation_space, spec.num_envs)
        self.leaves = [
            (path, leaf, place(spaces.at(blank, path)))
            for path, leaf in spaces.leaves(spec.observation_space)
        ]
        self.reward = place(np.zeros(spec.num_envs, np.float32))
        self.cont = place(np.ones(spec.num_envs, np.float32))
        self.first = place(np.zeros(spec.num_envs, bool))
        self.last = place(np.zeros(spec.num_envs, bool))
        self.ready = place(np.ones(spec.num_envs, bool))
        self.info = {key: place(np.full(spec.num_envs, np.nan, np.float32)) for key in spec.info_keys}
        self._choices = sum(masks.choice_counts(spec.action_space)) if action_masks else 0
        self._component_starts = np.cumsum([0, *masks.choice_counts(spec.action_space)[:-1]])
        self._mask = place(np.ones((spec.num_envs, self._choices), bool))
        self._gives_masks = place(np.zeros(1, bool))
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

    def put_start(self, slot: int, obs: Any, info: Mapping[str, Any]) -> None:
        self.put_result(slot, obs, 0.0, False, False, info)
        self.first[slot] = True

    def put_result(
        self, slot: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]
    ) -> None:
        self.put_observation(slot, obs)
        self.reward[slot] = reward if type(reward) is float else number(reward, "reward")
        self.cont[slot] = 0.0 if terminated else 1.0
        self.first[slot] = False
        self.last[slot] = bool(terminated or truncated)
        for key, values in self.info.items():
            reported = info.get(key)
            values[slot] = math.nan if reported is None else number(reported, f"info[{key!r}]")
        if self._choices:
            self.put_mask(slot, mask_sources.in_info(info) if info else None)

    def put_mask(self, slot: int, given: Any) -> None:
        """A result that comes without a mask allows everything."""
        if not self._choices or (given is None and not self._gives_masks[0]):
            return
        self._gives_masks[0] = True
        self._mask[slot] = True if given is None else masks.flat_mask(self.spec.action_space, given)

    def check_mask(self, slot: int) -> None:
        if not self._gives_masks[0] or self.last[slot]:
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
        if self._shared is None or (self._gives_masks[0] and masks.KEY not in self._shared.info):
            self._shared = self._step_of(torch.from_numpy)
        return self._shared

    def _step_of(self, convert: Callable[[np.ndarray], torch.Tensor]) -> Step:
        paths = [path for path, _, _ in self.leaves]
        info = self.info | {masks.KEY: self._mask} if self._gives_masks[0] else self.info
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
        return (
            torch.from_numpy(array.copy())
            if self._on_cpu
            else upload(torch.from_numpy(array), self.spec.device)
        )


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
