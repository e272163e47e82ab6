"""Saving and restoring an object's own attributes, so that a user's agent or flow resumes unaided."""

import re
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.errors import ReverieError
from reverie.core.imports import is_built_in
from reverie.core.protocols import State, Stateful

CONTAINERS = (list, tuple, deque, dict)
# The generator of a device that the run has left, the workers' reason for keeping no episode logs, and what
# steered an episode that has been abandoned.
LET_GO = re.compile(r"generators/(cuda|mps|xpu)|flow/.*/(env/unlogged|logs/\d+/(progress|settings|commands))")
UNKNOWN_FIELD = re.compile(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(.+?)'")


class UnknownKeyError(ReverieError):
    """Stored state has a key that nothing takes."""

    def __init__(self, key: str, owner: str = "") -> None:
        super().__init__(key, owner)

    def __str__(self) -> str:
        key, owner = self.args
        return (
            f"Nothing takes the stored key '{key}'{f' of {owner}' if owner else ''}, so its value would be "
            "lost. Use the parts and the release of Reverie that it was saved with."
        )


def attribute_state(owner: object, skip: Container[str] = ()) -> State:
    """The public attributes that are plain values, tensors, arrays, generators or have a `state_dict`."""
    state: State = {}
    for name, value in vars(owner).items():
        if name.startswith("_") or name in skip:
            continue
        if isinstance(value, Stateful):
            state[name] = value.state_dict()
        elif isinstance(value, torch.Generator):
            state[name] = value.get_state()
        elif isinstance(value, np.random.Generator):
            state[name] = value.bit_generator.state
        elif isinstance(value, Tensor | np.ndarray):
            state[name] = value
        elif _is_plain(value):
            state[name] = list(value) if isinstance(value, deque) else value
    return state


def unsaved_attributes(owner: object) -> list[str]:
    """Of a user's part: the public containers that hold data which `attribute_state` leaves out."""
    if is_built_in(type(owner)):
        return []
    public = {name: value for name, value in vars(owner).items() if not name.startswith("_")}
    containers = [name for name, value in public.items() if type(value) in CONTAINERS and _holds_data(value)]
    return [f"{type(owner).__name__}.{name}" for name in containers]


def _holds_data(value: Any) -> bool:
    """Weights are saved with their network."""
    if type(value) in CONTAINERS:
        return any(map(_holds_data, value.values() if type(value) is dict else value))
    is_record = (
        is_dataclass(value) and not isinstance(value, type) and _holds_data(getattr(value, "__dict__", None))
    )
    return is_record or (isinstance(value, Tensor | np.ndarray) and not isinstance(value, nn.Parameter))


def _is_plain(value: Any) -> bool:
    """A container of tensors is not: it may hold weights, which a copy would cut loose from their network."""
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple, deque):
        return all(_is_plain(item) and not isinstance(item, deque) for item in value)
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number | np.bool_)


def load_attribute_state(owner: object, state: State, is_open: bool = False) -> None:
    """Reverie's classes have their attributes from the start, unless one `is_open` to users' own."""
    for name, saved in state.items():
        if not hasattr(owner, name) and is_built_in(type(owner)) and not is_open:
            raise UnknownKeyError(name, type(owner).__name__)
        current: Any = getattr(owner, name, None)
        if isinstance(current, Stateful):
            current.load_state_dict(saved)
        elif isinstance(current, torch.Generator):
            current.set_state(saved)
        elif isinstance(current, np.random.Generator):
            current.bit_generator.state = saved
        elif isinstance(current, deque):
            current.clear()
            current.extend(saved)
        elif isinstance(current, Tensor) and isinstance(saved, Tensor) and current.shape == saved.shape:
            current.detach().copy_(saved)
        elif isinstance(current, Tensor) and _can_hold(current, saved):
            current.detach().fill_(saved)
        else:
            setattr(owner, name, saved.clone() if isinstance(saved, Tensor) else saved)


def _can_hold(tensor: Tensor, number: Any) -> bool:
    """A counter would cut off a fraction, and a flag a count."""
    if tensor.ndim or type(number) not in (bool, int, float):
        return False
    if tensor.is_floating_point():
        return True
    if tensor.dtype == torch.bool:
        return number in (0, 1)
    limits = torch.iinfo(tensor.dtype)
    return limits.min <= number <= limits.max and number == int(number)


@contextmanager
def overriding(owner: object, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for the length of a block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def check_taken(stored: State, restored: State) -> None:
    """Each key of `stored` must be in `restored`: the state that its owner gives once it has loaded it."""
    for path in _lost_paths(stored, restored, ""):
        if not LET_GO.fullmatch(path):
            raise UnknownKeyError(path)


def _lost_paths(stored: Any, restored: Any, prefix: str) -> Iterator[str]:
    if isinstance(stored, list | tuple) and isinstance(restored, list | tuple):
        for index, (before, after) in enumerate(zip(stored, restored, strict=False)):
            yield from _lost_paths(before, after, f"{prefix}{index}/")
    # None stands for what was abandoned with a warning, such as the episodes of a live env.
    elif isinstance(stored, Mapping) and restored is not None:
        for key, value in stored.items():
            if isinstance(restored, Mapping) and key in restored:
                yield from _lost_paths(value, restored[key], f"{prefix}{key}/")
            else:
                yield f"{prefix}{key}"


@contextmanager
def refusing_unknown_keys(file: Path) -> Iterator[None]:
    """Name the file in the refusal. A record that is built from its stored fields raises a TypeError."""
    try:
        try:
            yield
        except TypeError as error:
            if match := UNKNOWN_FIELD.match(str(error)):
                raise UnknownKeyError(match[2], match[1]) from error
            raise
    except UnknownKeyError as error:
        raise ReverieError(f"Cannot load {file}. {error}") from error
