"""Saving and restoring an object's own attributes, so that a user's agent or flow resumes unaided."""

from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core.protocols import State, Stateful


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


def _is_plain(value: Any) -> bool:
    """A container of tensors is not: it may hold weights, which a copy would cut loose from their network."""
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) in (list, tuple, deque):
        return all(_is_plain(item) and not isinstance(item, deque) for item in value)
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number | np.bool_)


def load_attribute_state(owner: object, state: State) -> None:
    for name, saved in state.items():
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
        else:
            setattr(owner, name, saved.clone() if isinstance(saved, Tensor) else saved)
