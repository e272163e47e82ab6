"""Saving and restoring an object's own attributes, so that a user's agent or flow resumes unaided."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.core.protocols import State, Stateful


def attribute_state(owner: object, skip: Container[str] = ()) -> State:
    """The public attributes that are numbers, tensors, arrays, generators or have a `state_dict`."""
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
        elif isinstance(value, int | float | Tensor | np.ndarray | np.generic):
            state[name] = value
    return state


def load_attribute_state(owner: object, state: State) -> None:
    for name, saved in state.items():
        current: Any = getattr(owner, name, None)
        if isinstance(current, Stateful):
            current.load_state_dict(saved)
        elif isinstance(current, torch.Generator):
            current.set_state(saved)
        elif isinstance(current, np.random.Generator):
            current.bit_generator.state = saved
        elif isinstance(current, Tensor) and isinstance(saved, Tensor) and current.shape == saved.shape:
            current.detach().copy_(saved)
        else:
            setattr(owner, name, saved.clone() if isinstance(saved, Tensor) else saved)
