"""What the rules of lowering write kernels with."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from reverie.compile.expressions import Expr, argument, computed_in, maximum, minimum
from reverie.compile.kernels import Access, Buffer, Instruction, Kernel, Store, View, dense_strides, runs_of

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "i16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}
FOLDS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": Expr.__add__,
    "mul": Expr.__mul__,
    "max": maximum,
    "min": minimum,
}
# A reduction of so few terms is written out as a map, which can fuse with what follows.
MOST_UNROLLED_TERMS = 4


class Block:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._uniform: dict[Buffer, Expr] = {}
        """The buffers that hold one known number throughout."""

    def append(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)
        if not isinstance(instruction, Kernel):
            self._uniform.clear()
            return
        for buffer in instruction.writes:
            self._uniform.pop(buffer, None)

    def load(self, view: View, shape: Sequence[int] | None = None) -> Expr:
        access = Access.of(view if shape is None else view.expand(shape))
        known = self._uniform.get(view.buffer)
        if known is not None and known.dtype == view.dtype:
            return known
        return Expr("load", view.dtype, (), access).to(computed_in(view.dtype))

    def operand(self, value: Any, shape: Sequence[int], dtype: torch.dtype) -> Expr:
        dtype = computed_in(dtype)
        return self.load(value, shape).to(dtype) if isinstance(value, View) else argument(value, dtype)

    def gather(self, view: View, index: Expr) -> Expr:
        """The element that lies `index` elements after the view's own."""
        return Expr("load", view.dtype, (index,), Access.of(view, is_plain=False)).to(computed_in(view.dtype))

    def position(self, shape: Sequence[int], strides: Sequence[int]) -> Expr:
        return Expr("position", torch.int64, (), runs_of(shape, strides))

    def plain_store(self, out: View, value: Expr) -> Store:
        access = Access.of(out)
        if any(stride == 0 for _, stride in access.runs):
            raise ValueError("several elements of a tensor that is written share their memory")
        return Store(access, value.to(out.dtype))

    def store(self, out: View, value: Expr) -> None:
        store = self.plain_store(out, value)
        self.append(Kernel(out.size, [store]))
        if store.value.op in ("const", "scalar") and out.size * out.dtype.itemsize == out.buffer.size:
            self._uniform[out.buffer] = store.value

    def scatter(self, out: View, index: Expr, value: Expr) -> None:
        store = Store(Access.of(out, is_plain=False), value.to(out.dtype), index=index)
        self.append(Kernel(out.size, [store]))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        return View(Buffer(math.prod(shape) * dtype.itemsize), dtype, 0, tuple(shape), dense_strides(shape))

    def temporary(self, shape: Sequence[int], value: Expr) -> View:
        view = self.empty(shape, value.dtype)
        self.store(view, value)
        return view

    def reduce(self, out: View, fold: str, inputs: Sequence[View], term: Callable[..., Expr]) -> None:
        """Fold `term` of the inputs' elements along the axes on which `out` has the extent 1."""
        shape = [max(extents) for extents in zip(*(view.shape for view in inputs), strict=True)]
        inputs = [view.expand(shape) for view in inputs]
        axes = [axis for axis, extent in enumerate(shape) if extent > out.shape[axis]]
        if math.prod(shape[axis] for axis in axes) > MOST_UNROLLED_TERMS:
            store = Store(Access.of(out.expand(shape), is_plain=False), term(*map(self.load, inputs)), fold)
            self.append(Kernel(math.prod(shape), [store], _folded(shape, axes)))
            return
        terms = []
        for places in itertools.product(*(range(shape[axis]) for axis in axes)):
            parts = inputs
            for axis, place in zip(axes, places, strict=True):
                parts = [view.narrow(axis, place, 1) for view in parts]
            terms.append(term(*map(self.load, parts)))
        self.store(out, reduce(FOLDS[fold], terms))

    def scan(self, out: View, fold: str, value: Expr, axis: int) -> None:
        if not out.shape or out.shape[axis] == 1:
            self.store(out, value)
            return
        store = Store(Access.of(out, is_plain=False), value, fold, is_scan=True)
        self.append(Kernel(out.size, [store], _folded(out.shape, [axis])))


def _folded(shape: Sequence[int], axes: Sequence[int]) -> Any:
    """The runs of a dense result that is broadcast along these axes."""
    kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    return runs_of(shape, [0 if axis in axes else math.prod(kept[axis + 1 :]) for axis in range(len(shape))])
