"""A kind of agent: the spaces that an engine declares, and its values as arrays and back."""

import base64
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from reverie.envs.bridge.wire import Malformed, Message, expect, name_in, only, quoted, whole

MAX_AGENTS = 4096
MAX_OBSERVATIONS = 32
MAX_VALUES = 2**22
MAX_AXES = 4
MAX_ACTIONS = 4096
DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "uint8": np.dtype("u1")}


@dataclass(frozen=True)
class Behaviour:
    """Two are equal if one policy can play both."""

    name: str
    observations: dict[str, tuple[tuple[int, ...], str]]
    """The shape and the dtype of each."""
    continuous: int
    discrete: tuple[int, ...]
    agents: int = field(compare=False)
    """The most that the engine has in an episode at once."""

    @classmethod
    def parse(cls, name: str, given: Any) -> "Behaviour":
        what = f"the behaviour {name_in(name, 'the name of a behaviour')}"
        given = only(given, ("agents", "observations", "continuous", "discrete"), what)
        declared = expect(given.get("observations"), dict, f"the observations of {what}")
        whole(len(declared), 1, MAX_OBSERVATIONS, f"the number of observations of {what}")
        observations = {
            key: _layout(name_in(key, "an observation's name"), declared[key]) for key in declared
        }
        values = sum(math.prod(shape) for shape, _ in observations.values())
        whole(values, 1, MAX_VALUES, f"the number of values that {what} observes")
        continuous = whole(given.get("continuous", 0), 0, MAX_ACTIONS, f"continuous, in {what},")
        branches = expect(given.get("discrete", []), list, f"discrete, in {what},")
        discrete = tuple(
            whole(count, 1, MAX_ACTIONS, f"a branch's choices, in {what},") for count in branches
        )
        whole(continuous + sum(discrete), 1, MAX_ACTIONS, f"the actions and choices of {what}")
        agents = whole(given.get("agents"), 1, MAX_AGENTS, f"agents, in {what},")
        return cls(name, observations, continuous, discrete, agents)

    @property
    def observation_space(self) -> Space:
        boxes: dict[str, Space] = {
            key: Box(0, 255, shape, np.uint8) if dtype == "uint8" else Box(-np.inf, np.inf, shape, np.float32)
            for key, (shape, dtype) in self.observations.items()
        }
        return Dict(boxes) if len(boxes) > 1 else next(iter(boxes.values()))

    @property
    def action_space(self) -> Space:
        parts: dict[str, Space] = {}
        if self.continuous:
            parts["continuous"] = Box(-1, 1, (self.continuous,), np.float32)
        if self.discrete:
            several = len(self.discrete) > 1
            parts["discrete"] = MultiDiscrete(list(self.discrete)) if several else Discrete(self.discrete[0])
        return Dict(parts) if len(parts) > 1 else next(iter(parts.values()))

    def read_observation(self, given: Any, agent: str) -> Any:
        given = only(given, tuple(self.observations), f"the observation of {agent}")
        arrays = {
            key: _array(given.get(key), shape, DTYPES[dtype], f"the observation {key} of {agent}")
            for key, (shape, dtype) in self.observations.items()
        }
        return arrays if len(arrays) > 1 else next(iter(arrays.values()))

    def read_mask(self, given: Any, agent: str) -> np.ndarray:
        what = f"the mask of {agent}"
        mask = _array(expect(given, list, what), (sum(self.discrete),), DTYPES["uint8"], what) != 0
        if not all(branch.any() for branch in np.split(mask, np.cumsum(self.discrete)[:-1])):
            raise Malformed(f"{what} allows no choice in some branch")
        return mask

    def write_action(self, action: Any) -> Message:
        kinds = [kind for kind in ("continuous", "discrete") if getattr(self, kind)]
        parts = action if len(kinds) > 1 else {kinds[0]: action}
        return {kind: np.ravel(parts.get(kind, [])).tolist() for kind in ("continuous", "discrete")}


def _layout(key: str, given: Any) -> tuple[tuple[int, ...], str]:
    what = f"the observation {key}"
    given = only(given, ("shape", "dtype"), what)
    sides = expect(given.get("shape"), list, f"the shape of {what}")
    whole(len(sides), 1, MAX_AXES, f"the number of axes of {what}")
    dtype = expect(given.get("dtype", "float32"), str, f"the dtype of {what}")
    if dtype not in DTYPES:
        raise Malformed(f"the dtype of {what} must be {' or '.join(DTYPES)}, not {quoted(dtype)}")
    return tuple(whole(side, 1, MAX_VALUES, f"a side of {what}") for side in sides), dtype


def _array(given: Any, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
    """From a flat list of numbers, or from raw bytes in Base64."""
    size = math.prod(shape)
    if isinstance(given, str):
        try:
            values = np.frombuffer(base64.b64decode(given, validate=True), dtype)
        except ValueError:
            raise Malformed(f"{what} is a string, but not {dtype.name} values in Base64") from None
    elif isinstance(given, list) and set(map(type, given)) <= {int, float, bool}:
        values = _from_numbers(given, dtype, what)
    else:
        raise Malformed(f"{what} must be a flat list of numbers or a Base64 string, not {quoted(given)}")
    if values.size != size:
        raise Malformed(f"{what} has {values.size:,} values, where {size:,} were declared")
    if not np.isfinite(values).all():
        raise Malformed(f"{what} holds NaN or infinity")
    return values.reshape(shape)


def _from_numbers(numbers: list[Any], dtype: np.dtype, what: str) -> np.ndarray:
    try:
        exact = np.array(numbers, np.float64)
    except OverflowError:
        raise Malformed(f"{what} holds a number that is too large") from None
    with np.errstate(over="ignore", invalid="ignore"):
        values = exact.astype(dtype)
    if dtype.kind == "u" and (values != exact).any():
        raise Malformed(f"{what} must hold whole numbers from 0 to 255")
    return values
