"""Branches and loops on tensors. They are plain Python, unless the function is being recorded.

A recording sees each body once. So a body hands values to its next round in tensors that it changes in place.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

T = TypeVar("T")


class Obstacle(Exception):
    """Why a function cannot be compiled."""


class Restart(Exception):
    """From a function `on_host`: it changed what the recording assumed, so the loop must be entered anew."""


class _Current(threading.local):
    recorder: Any = None
    obstacles: list[str] | None = None


current = _Current()


def is_recording() -> bool:
    return current.recorder is not None


def when(condition: Tensor | bool, body: Callable[[], T]) -> T | None:
    """Call `body` if the condition holds. Its result means nothing otherwise."""
    recorder = current.recorder
    if recorder is None or not isinstance(condition, Tensor):
        return body() if condition else None
    end = object()
    recorder.jump(end, unless=condition)
    result = body()
    recorder.label(end)
    return result


def repeat(count: Tensor | int) -> Iterator[Any]:
    """As `range`. In a recording the number of the round is a tensor."""
    recorder = current.recorder
    if recorder is None or (isinstance(count, int) and count <= 1):
        yield from range(int(count))
        return
    start, end = object(), object()
    limit = count.clone() if isinstance(count, Tensor) else count
    number = torch.zeros((), dtype=torch.int64)
    recorder.label(start)
    recorder.jump(end, unless=number < limit)
    yield number
    number.add_(1)
    recorder.jump(start)
    recorder.label(end)


def until(is_done: Callable[[], Tensor]) -> Iterator[None]:
    """Rounds until `is_done()` holds after one of them."""
    recorder = current.recorder
    if recorder is None:
        yield
        while not is_done():
            yield
        return
    start = object()
    recorder.label(start)
    yield
    recorder.jump(start, unless=is_done())


def pick(rows: Tensor, number: Tensor | int) -> Tensor:
    """`rows[number]`, for the number that `repeat` gives."""
    return rows.index_select(0, number.view(1))[0] if isinstance(number, Tensor) else rows[number]


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any, length: int) -> Any:
    """`step(state, row)` gives the next state and an output, for each row of `inputs`. It stacks those."""
    if current.recorder is None:
        outputs = []
        for number in range(length):
            state, output = step(state, tree_map(partial(pick, number=number), inputs))
            outputs.append(output)
        return tree_map(lambda *rows: torch.stack(rows), *outputs)
    state = tree_map(Tensor.clone, state)
    for number in repeat(length):
        following, output = step(state, tree_map(partial(pick, number=number), inputs))
        # Making an empty tensor does nothing, so every round writes to the same one.
        stacked = tree_map(lambda row: row.new_empty((length, *row.shape)), output)
        place = torch.as_tensor(number).view(1)
        tree_map(lambda rows, row, at=place: rows.index_copy_(0, at, row.unsqueeze(0)), stacked, output)
        tree_map(Tensor.copy_, state, tree_map(Tensor.clone, following))
    return stacked


def on_host(function: Callable[[], object], *, may_draw: bool = True) -> None:
    """Call Python at this point of every run. It may use only tensors that outlast the function.

    Native code keeps the random generators' state through a function that will not draw from them.
    """
    if current.recorder is None:
        needs_python("it calls Python")
        function()
    else:
        current.recorder.call_host(function, may_draw)


def keep_fresh(refresh: Callable[[], object]) -> None:
    """`refresh` copies a clock or a flag into a tensor. Compiled code calls it every few milliseconds."""
    if current.recorder is None:
        refresh()
    else:
        current.recorder.refreshers[refresh] = None


def lasting() -> AbstractContextManager[Any]:
    """For tensors that are made on first use: they are made once, and not by every run of a recording."""
    return nullcontext() if current.recorder is None else current.recorder.paused()


def needs_python(cause: str) -> None:
    """Keep the function that gets here, and those around it, from being compiled."""
    if current.recorder is not None:
        current.recorder.refuse(cause)
    elif current.obstacles is not None:
        current.obstacles.append(cause)


@contextmanager
def noting_obstacles() -> Iterator[list[str]]:
    """For a real call that a CUDA graph is to repeat: the causes that `needs_python` is given."""
    obstacles: list[str] = []
    current.obstacles = obstacles
    try:
        yield obstacles
    finally:
        current.obstacles = None


@contextmanager
def apart() -> Iterator[None]:
    """In a recording: nothing within it is fused with anything outside."""
    current.recorder.label()
    yield
    current.recorder.label()
