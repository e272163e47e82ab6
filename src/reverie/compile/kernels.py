"""What a recording is lowered to: kernels, jumps, and calls of Python.

A kernel visits `size` points in order, and stores values at each. That one form is a map, a reduction, a
scan, a gather and a scatter. With a `product` it is a matrix product, and its stores are the epilogue.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reverie.compile.expressions import Expr, walk

Runs = tuple[tuple[int, int], ...]
"""The extent and the stride of each axis, outermost first, with no two that could be one."""


@dataclass(eq=False, slots=True)
class Buffer:
    size: int
    """In bytes."""
    owner: Tensor | None = None
    """The tensor that was there before the recording. Without one, the buffer is temporary."""
    address: int = 0


class View(NamedTuple):
    """A tensor without its values. The offset and the strides count elements."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def expand(self, shape: Sequence[int]) -> "View":
        if self.shape == shape:
            return self
        added = len(shape) - len(self.shape)
        if added < 0:
            raise ValueError(f"the shape {self.shape} does not fit {tuple(shape)}")
        strides = [0] * added
        for wanted, extent, stride in zip(shape[added:], self.shape, self.strides, strict=True):
            if extent not in (1, wanted):
                raise ValueError(f"the shape {self.shape} does not fit {tuple(shape)}")
            strides.append(stride if extent > 1 else 0)
        return self.laid_out(shape, strides)

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, self.dtype, self.offset + shift, tuple(shape), tuple(strides))

    def narrow(self, axis: int, start: int, length: int) -> "View":
        return self.laid_out(replaced(self.shape, axis, length), self.strides, start * self.strides[axis])

    def reshaped(self, shape: Sequence[int]) -> "View":
        """For a view without gaps, whose axes lie in their order."""
        return self.laid_out(shape, dense_strides(shape))

    def permute(self, order: Sequence[int]) -> "View":
        return self.laid_out([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def unsqueeze(self, axis: int) -> "View":
        shape, strides = self.shape, self.strides
        return self.laid_out((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))


def replaced(items: Sequence[int], place: int, value: int) -> tuple[int, ...]:
    return (*items[:place], value, *items[place + 1 :])


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def memory_order(view: View) -> list[int]:
    """Its axes, from the longest stride to the shortest."""
    return sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))


def runs_of(shape: Sequence[int], strides: Sequence[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 1:
            continue
        if runs and runs[-1][1] == extent * stride:
            extent *= runs.pop()[0]
        runs.append((extent, stride))
    return tuple(runs)


def strides_along(runs: Runs, extents: Sequence[int]) -> list[int]:
    """The strides for axes that may cut the runs into pieces."""
    strides: list[int] = []
    waiting = list(runs)
    left, stride = 1, 0
    for extent in reversed(extents):
        if left == 1 and extent > 1:
            left, stride = waiting.pop()
        strides.append(stride if extent > 1 else 0)
        left //= extent
        stride *= extent
    return strides[::-1]


def cuts_of(runs: Runs) -> set[int]:
    """The numbers of points after which a run starts again."""
    return {math.prod(extent for extent, _ in runs[start:]) for start in range(1, len(runs))}


class Access(NamedTuple):
    """Where each point of a kernel reads or writes. Equal accesses meet the same element at every point."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    runs: Runs
    is_plain: bool = True
    """False if an index is added to it, or if an element is visited at several points."""

    @classmethod
    def of(cls, view: View, is_plain: bool = True) -> "Access":
        return cls(view.buffer, view.dtype, view.offset, runs_of(view.shape, view.strides), is_plain)

    def overlaps(self, other: "Access") -> bool:
        if not (self.is_plain and other.is_plain):
            return True
        (low, high), (other_low, other_high) = self._span(), other._span()
        return low < other_high and other_low < high

    def _span(self) -> tuple[int, int]:
        reaches = [(extent - 1) * stride for extent, stride in self.runs]
        low = self.offset + sum(reach for reach in reaches if reach < 0)
        high = self.offset + sum(reach for reach in reaches if reach > 0) + 1
        return low * self.dtype.itemsize, high * self.dtype.itemsize


@dataclass(slots=True)
class Store:
    access: Access
    value: Expr
    fold: str | None = None
    """How a reduction or a scan combines the values along the kernel's folded axes."""
    is_scan: bool = False
    index: Expr | None = None
    """For a scatter: elements that are added to the access."""

    @property
    def roots(self) -> list[Expr]:
        return [self.value] if self.index is None else [self.value, self.index]


class Product(NamedTuple):
    """`[*groups, rows, *depths]` times `[*groups, *depths, columns]`, in float32."""

    left: View
    right: View
    group_axes: int = 1
    is_paired: bool = False
    """Whether each element is really two of bf16, which follow one another along the depth."""

    @property
    def factors(self) -> tuple[View, View]:
        return self.left, self.right

    @property
    def extents(self) -> tuple[int, ...]:
        return *self.left.shape[: self.group_axes + 1], self.right.shape[-1]

    @property
    def depths(self) -> tuple[int, ...]:
        return self.left.shape[self.group_axes + 1 :]

    @property
    def multiplications(self) -> int:
        return math.prod(self.extents + self.depths)


@dataclass(eq=False, slots=True)
class Kernel:
    """At each point, every load comes before any store."""

    size: int
    stores: list[Store]
    folded: Runs = ()
    """Has the stride 0 along the axes that are reduced or scanned."""
    product: Product | None = None
    nodes: list[Expr] = field(default_factory=list)
    cuts: set[int] = field(default_factory=set)
    reads: dict[Buffer, list[Access]] = field(default_factory=dict)
    writes: dict[Buffer, list[Store]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.survey()

    def survey(self) -> None:
        """Work out the other fields from the stores."""
        self.nodes = walk([root for store in self.stores for root in store.roots])
        self.reads = {}
        self.writes = {}
        patterns = {self.folded}
        for node in self.nodes:
            if node.op == "load":
                self.reads.setdefault(node.detail.buffer, []).append(node.detail)
                patterns.add(node.detail.runs)
            elif node.op == "position":
                patterns.add(node.detail)
        for store in self.stores:
            self.writes.setdefault(store.access.buffer, []).append(store)
            patterns.add(store.access.runs)
        self.cuts = {cut for runs in patterns if len(runs) > 1 for cut in cuts_of(runs)}
        if self.product is not None:
            self.cuts |= set(accumulate(reversed(self.product.extents), mul)) - {1, self.size}
        for factor in self.factors:
            self.reads.setdefault(factor.buffer, []).append(Access.of(factor, is_plain=False))

    @property
    def factors(self) -> tuple[View, ...]:
        return () if self.product is None else self.product.factors

    @property
    def extents(self) -> list[int]:
        """The fewest axes along which every access has a constant stride."""
        cuts = sorted({1, self.size, *self.cuts}, reverse=True)
        return [outer // inner for outer, inner in pairwise(cuts)] or [1]


@dataclass(eq=False)
class Draw:
    """Fills a buffer from a generator, by a routine of runtime.ll."""

    routine: str
    generator: torch.Generator
    out: View


@dataclass(eq=False)
class Operation:
    """A call of an ATen operator, with `View`s for tensors. Unless it is lowered, PyTorch runs it."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass(eq=False)
class HostCall:
    function: Callable[[], object]
    may_draw: bool


@dataclass(eq=False)
class Label:
    """A place to jump to. Nothing is fused across one."""

    name: object = None


@dataclass(eq=False)
class Jump:
    name: object
    unless: View | None


Instruction = Kernel | Draw | Operation | HostCall | Label | Jump


def views_in(value: Any) -> list[View]:
    if isinstance(value, View):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [view for item in value for view in views_in(item)] if isinstance(value, list | tuple) else []


def buffers_of(instruction: Instruction) -> list[Buffer]:
    match instruction:
        case Kernel():
            return [*instruction.reads, *instruction.writes]
        case Draw():
            return [instruction.out.buffer]
        case Operation():
            return [
                view.buffer for view in views_in([instruction.args, instruction.kwargs, instruction.result])
            ]
        case Jump(unless=View() as condition):
            return [condition.buffer]
    return []
