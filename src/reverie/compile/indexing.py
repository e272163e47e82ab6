"""The rules for gathers and scatters. Every index is checked before it is used."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from reverie.compile.blocks import FOLDS, Block
from reverie.compile.elementwise import Unsupported
from reverie.compile.expressions import Expr, checked, constant, minimum, select
from reverie.compile.kernels import View, replaced, runs_of

SCATTER_FOLDS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _distance(index: Expr, extent: int, stride: int, wraps: bool = False) -> Expr:
    """The elements from the start of an axis to its entry `index`."""
    index = index.to(torch.int64)
    if wraps:
        index = select(index < 0, index + extent, index)
    return checked(index, (index < 0) | (index >= extent), "index") * stride


def _along(block: Block, view: View, dim: int, index: View, shape: Sequence[int]) -> tuple[View, Expr]:
    """For an index that replaces one axis: where each point is on the others, and how far along that one."""
    axis = dim % len(view.shape)
    if any(wanted > view.shape[other] for other, wanted in enumerate(shape) if other != axis):
        raise ValueError(f"an index of the shape {tuple(shape)} does not fit {view.shape}")
    distance = _distance(block.load(index, shape), view.shape[axis], view.strides[axis])
    return view.laid_out(shape, replaced(view.strides, axis, 0)), distance


def _spread(index: View, dim: int, axes: int) -> View:
    """A list of indices, as a view that varies along one of so many axes."""
    if not axes:
        raise Unsupported
    stride = index.strides[0] if index.shape else 0
    return index.laid_out(replaced([1] * axes, dim % axes, index.size), [stride] * axes)


def gather(block: Block, out: View, self: View, dim: int, index: View, sparse_grad: bool = False) -> None:
    if not self.shape:
        raise Unsupported
    block.store(out, block.gather(*_along(block, self, dim, index, out.shape)))


def index_select(block: Block, out: View, self: View, dim: int, index: View) -> None:
    gather(block, out, self, dim, _spread(index, dim, len(self.shape)))


def take(block: Block, out: View, self: View, index: View) -> None:
    runs = runs_of(self.shape, self.strides) or ((1, 0),)
    if len(runs) > 1:
        raise Unsupported
    distance = _distance(block.load(index), *runs[0], wraps=True)
    block.store(out, block.gather(self.laid_out(out.shape, [0] * len(out.shape)), distance))


def index(block: Block, out: View, self: View, indices: Sequence[View | None]) -> None:
    """`self[indices]`, where the axes that are indexed lie side by side."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    first, after = min(given), max(given) + 1
    if after - first != len(given):
        raise Unsupported
    distances = []
    for axis, each in given.items():
        for _ in self.shape[after:]:
            each = each.unsqueeze(len(each.shape))
        distances.append(_distance(block.load(each, out.shape), self.shape[axis], self.strides[axis], True))
    added = len(out.shape) - len(self.shape) + len(given)
    base = self.laid_out(out.shape, (*self.strides[:first], *[0] * added, *self.strides[after:]))
    block.store(out, block.gather(base, reduce(Expr.__add__, distances)))


def searchsorted(block: Block, out: View, sorted_sequence: View, self: Any, **given: Any) -> None:
    """A bisection, written out. It counts the entries that lie before each value."""
    is_plain = len(sorted_sequence.shape) == 1 and not given.get("sorter") and not given.get("side")
    if not is_plain or not isinstance(self, View) or self.dtype != sorted_sequence.dtype:
        raise Unsupported
    (length,), (stride,) = sorted_sequence.shape, sorted_sequence.strides
    entries = sorted_sequence.laid_out(out.shape, [0] * len(out.shape))
    value = block.load(self)
    count = constant(0, torch.int64)
    for bit in reversed(range(length.bit_length())):
        further = minimum(count + 2**bit, length)
        entry = block.gather(entries, (further - 1) * stride)
        count = select(entry > value if given.get("right") else entry >= value, count, further)
    block.store(out, count)


def scatter(
    block: Block, out: View, self: View, dim: int, index: View, reduce: str | None = None, **given: Any
) -> None:
    source = given.get("src", given.get("value"))
    if not out.shape or (reduce is not None and reduce not in SCATTER_FOLDS):
        raise Unsupported
    if len(index.shape) != len(out.shape):
        raise Unsupported
    if isinstance(source, View):
        fits = all(have >= wanted for have, wanted in zip(source.shape, index.shape, strict=True))
        if not fits or source.dtype != out.dtype:
            raise Unsupported
        source = source.laid_out(index.shape, source.strides)
    # Without its own value, an element starts from one of those that it is given.
    passes = [reduce] if given.get("include_self", True) else [None, reduce]
    if len(passes) > 1 and reduce not in ("amax", "amin"):
        raise Unsupported
    for name in passes:
        base, distance = _along(block, out, dim, index, index.shape)
        value = block.operand(source, index.shape, out.dtype)
        if name is not None:
            value = FOLDS[SCATTER_FOLDS[name]](block.gather(base, distance), value)
        block.scatter(base, distance, value)


def index_copy(block: Block, out: View, self: View, dim: int, index: View, source: View) -> None:
    spread = _spread(index, dim, len(out.shape))
    if source.shape != replaced(out.shape, dim % len(out.shape), index.size):
        raise Unsupported
    scatter(block, out, self, dim, spread.expand(source.shape), src=source)


RULES: dict[str, Callable[..., None]] = {
    "gather": gather,
    "index_select": index_select,
    "take": take,
    "index": index,
    "searchsorted": searchsorted,
    "scatter_": scatter,
    "scatter_reduce_": scatter,
    "scatter_add_": partial(scatter, reduce="sum"),
    "index_copy_": index_copy,
}
