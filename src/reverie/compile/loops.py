"""A kernel as LLVM IR: a nest of loops with constant bounds, of which one works on vectors."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from reverie.compile.blocks import FOLDS
from reverie.compile.builder import Builder, Index, Value, literal
from reverie.compile.expressions import Expr
from reverie.compile.functions import LIBM
from reverie.compile.kernels import Access, Kernel, Runs, Store, strides_along

# A body this short takes several vectors at once, which hides the latency of a reduction's sums.
MOST_NODES_OF_A_LIGHT_BODY = 16
# Adding up a vector's lanes, in the units of one operation.
COST_OF_FOLDING = 8
# Handing a job to another core costs about as much as a tenth of these take.
POINTS_IN_A_JOB = 2**15
MOST_JOBS = 32


class Signature:
    """Splits a kernel into what its code depends on, and the table of addresses and scalars that it gets."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.slots: dict[Access | Expr, int] = {}
        factors = [Access.of(factor, is_plain=False) for factor in kernel.factors]
        self.factor_slots = [self._slot(factor) for factor in factors]
        numbers = {node: number for number, node in enumerate(kernel.nodes)}
        nodes = [
            (node.op, node.dtype, self._detail(node), [numbers[operand] for operand in node.args])
            for node in kernel.nodes
        ]
        stores = [
            (self._place(store.access), store.fold, store.is_scan, [numbers[root] for root in store.roots])
            for store in kernel.stores
        ]
        layouts = [(factor.shape, factor.strides) for factor in kernel.factors]
        form = kernel.product and (kernel.product.group_axes, kernel.product.is_paired)
        self.key = repr((kernel.size, kernel.folded, self.factor_slots, layouts, form, nodes, stores))

    def _slot(self, holder: Access | Expr) -> int:
        return self.slots.setdefault(holder, len(self.slots))

    def _place(self, access: Access) -> Hashable:
        return self._slot(access), access.dtype, access.runs

    def _detail(self, node: Expr) -> Hashable:
        if node.op == "load":
            return self._place(node.detail)
        return self._slot(node) if node.op == "scalar" else node.detail


class Points:
    """Evaluates a kernel's expressions at `lanes` neighbouring points along one axis."""

    def __init__(self, builder: Builder, signature: Signature, extents: Sequence[int], axis: int) -> None:
        self.builder = builder
        self.slots = signature.slots
        self.extents = extents
        self.axis = axis
        self.table = []
        for holder, slot in signature.slots.items():
            entry = builder.shifted("%table", torch.int64, slot)
            if isinstance(holder, Expr):
                self.table.append(builder.cast(builder.load(entry, torch.float64), holder.dtype).name)
            else:
                self.table.append(builder.emit(f"load ptr, ptr {entry}"))

    def evaluate(
        self, roots: Sequence[Expr], indices: Sequence[Index], lanes: int, product: Value | None = None
    ) -> list[Value]:
        known: dict[Expr, Value] = {}
        leaf = partial(self._leaf, indices, lanes, product)
        return [self.builder.evaluate(root, known, leaf) for root in roots]

    def store(
        self, access: Access, value: Value, indices: Sequence[Index], lanes: int, index: Value | None = None
    ) -> None:
        builder = self.builder
        pointer, stride = self._locate(access, indices)
        if index is not None:
            pointer = builder.shifted(pointer, access.dtype, index.name)
        builder.store(pointer, builder.cast(value, access.dtype), lanes, stride)

    def _locate(self, access: Access, indices: Sequence[Index]) -> tuple[str, int]:
        offset, stride = self._offset(access.runs, indices)
        return self.builder.shifted(self.table[self.slots[access]], access.dtype, offset), stride

    def _offset(self, runs: Runs, indices: Sequence[Index]) -> tuple[Index, int]:
        strides = strides_along(runs, self.extents)
        return self.builder.offset(indices, strides), strides[self.axis]

    def _leaf(
        self, indices: Sequence[Index], lanes: int, product: Any, node: Expr, index: Value | None = None
    ) -> Value:
        builder = self.builder
        if node.op == "product":
            return product
        if node.op == "scalar":
            return Value(self.table[self.slots[node]], node.dtype)
        if node.op == "position":
            offset, stride = self._offset(node.detail, indices)
            steps = builder.joined([literal(k * stride, torch.int64) for k in range(lanes if stride else 1)])
            return builder.apply("add", torch.int64, [Value(str(offset), torch.int64), steps])
        pointer, stride = self._locate(node.detail, indices)
        if index is None or index.lanes == 1:
            pointer = pointer if index is None else builder.shifted(pointer, node.dtype, index.name)
            return builder.load(pointer, node.dtype, lanes, stride)
        places = [builder.shifted(pointer, node.dtype, builder.lane(index, k).name) for k in range(lanes)]
        return builder.joined(
            [
                builder.load(builder.shifted(place, node.dtype, k * stride), node.dtype)
                for k, place in enumerate(places)
            ]
        )


class LoopNest:
    """The axes that are kept are the outer loops, so that a fold's running values stay in registers."""

    def __init__(self, kernel: Kernel, width: int) -> None:
        self.kernel = kernel
        self.extents = extents = kernel.extents
        self.folds = [store for store in kernel.stores if store.fold]
        steps = strides_along(kernel.folded, extents) if self.folds else [1] * len(extents)
        self.folded = [axis for axis, step in enumerate(steps) if step == 0]
        plans = [self._plan(axis, width) for axis in reversed(range(len(extents)))]
        _, self.axis, self.lanes = min(plans, key=lambda plan: plan[0])
        kept = [axis for axis in range(len(extents)) if axis not in self.folded]
        self.kept = sorted(kept, key=lambda axis: axis == self.axis)
        self.jobs = self._count_jobs()

    def write(self, builder: Builder, signature: Signature) -> None:
        self.builder = builder
        self.points = Points(builder, signature, self.extents, self.axis)
        indices: list[Index] = [0] * len(self.extents)
        if self.jobs == 1:
            self._kept_loops(self.kept, indices, 1)
            return
        (_, whole, step), *rest = self._stretches(self.kept[0])
        self._kept_loop(self.kept, indices, 1, (*builder.share_of(whole // step, self.jobs, step), step))
        for stretch in rest:
            is_last = builder.emit(f"icmp eq i64 %end, {self.jobs}")
            builder.branch(is_last, partial(self._kept_loop, self.kept, indices, 1, stretch), lambda: None)

    def _count_jobs(self) -> int:
        """Each takes a part of the outermost loop. The points of a scatter must keep their order."""
        if not self.kept or not can_share(self.kernel) or any(store.index for store in self.kernel.stores):
            return 1
        _, whole, step = self._stretches(self.kept[0])[0]
        return max(min(whole // step, self.kernel.size // POINTS_IN_A_JOB, MOST_JOBS), 1)

    def _plan(self, axis: int, width: int) -> tuple[float, int, int]:
        """The cost of putting the vectors along this axis, the axis, and their lanes."""
        kernel, extent = self.kernel, self.extents[axis]
        varies: dict[Expr, bool] = {}
        work = scattered = 0
        for node in kernel.nodes:
            runs = node.detail.runs if node.op == "load" else node.detail if node.op == "position" else None
            stride = 0 if runs is None else strides_along(runs, self.extents)[axis]
            inherits = any(varies[operand] for operand in node.args)
            varies[node] = inherits or stride != 0
            work += 20 if node.op in LIBM else node.op not in ("const", "scalar", "same")
            scattered += node.op == "load" and (inherits or stride not in (0, 1))
        is_serial = False
        for store in kernel.stores:
            stride = strides_along(store.access.runs, self.extents)[axis]
            scattered += stride != 1 and (store.fold is None or store.is_scan)
            is_serial |= store.is_scan and axis in self.folded
            is_serial |= store.index is not None and (varies[store.index] or stride == 0)
        is_light = work <= MOST_NODES_OF_A_LIGHT_BODY and not scattered
        widest = max(node.dtype.itemsize for node in kernel.nodes)
        lanes = 1 if is_serial else min(extent, width * (4 if is_light and widest <= 4 else 1))
        vectors = extent if is_serial else math.ceil(extent / width)
        folding = COST_OF_FOLDING * len(self.folds) if axis in self.folded else 0
        return (vectors * (work + 2) + 2 * extent * scattered + folding) / extent, axis, lanes

    def _stretches(self, axis: int) -> list[tuple[int, int, int]]:
        """The start, the stop and the lanes of the loops that cover an axis."""
        extent = self.extents[axis]
        lanes = self.lanes if axis == self.axis else 1
        whole = extent - extent % lanes
        return [(0, whole, lanes)] + [(whole, extent, extent - whole)] * (whole < extent)

    def _kept_loops(self, axes: list[int], indices: list[Index], lanes: int) -> None:
        if not axes:
            self._fold(indices, lanes)
            return
        for stretch in self._stretches(axes[0]):
            self._kept_loop(axes, indices, lanes, stretch)

    def _kept_loop(
        self, axes: list[int], indices: list[Index], lanes: int, stretch: tuple[Index, Index, int]
    ) -> None:
        def body(index: Index, _: list[Value]) -> None:
            self._kept_loops(axes[1:], _with(indices, axes[0], index), max(lanes, stretch[2]))

        self.builder.loop(*stretch, body)

    def _fold(self, indices: list[Index], lanes: int) -> None:
        builder = self.builder
        across = self.axis in self.folded
        others = [axis for axis in self.folded if axis != self.axis]
        totals: list[list[Value]] = []
        for start, stop, step in self._stretches(self.axis) if across else [(0, 0, lanes)]:
            loops = [(axis, 0, self.extents[axis], 1) for axis in others] + [
                (self.axis, start, stop, step)
            ] * across
            neutral = [builder.splat(_neutral(store), step) for store in self.folds]
            totals.append(self._folded_loops(loops, indices, step, neutral))
        for store, *parts in zip(self.folds, *totals, strict=True):
            if not store.is_scan:
                total = self._across_lanes(store, parts) if across else parts[0]
                self.points.store(store.access, total, indices, lanes)

    def _folded_loops(
        self, loops: list[tuple[int, int, int, int]], indices: list[Index], lanes: int, running: list[Value]
    ) -> list[Value]:
        if not loops:
            return self._body(indices, lanes, running)
        axis, *bounds = loops[0]

        def body(index: Index, running: list[Value]) -> list[Value]:
            return self._folded_loops(loops[1:], _with(indices, axis, index), lanes, running)

        return self.builder.loop(bounds[0], bounds[1], bounds[2], body, running)

    def _body(self, indices: list[Index], lanes: int, running: list[Value]) -> list[Value]:
        stores = self.kernel.stores
        values = iter(
            self.points.evaluate([root for store in stores for root in store.roots], indices, lanes)
        )
        following: list[Value] = []
        for store in stores:
            value = next(values)
            index = None if store.index is None else next(values)
            if store.fold:
                value = self._combine(store, running[len(following)], value)
                following.append(value)
            if store.is_scan or not store.fold:
                self.points.store(store.access, value, indices, lanes, index)
        return following

    def _combine(self, store: Store, first: Value, second: Value) -> Value:
        return self.builder.evaluate(FOLDS[store.fold or ""](first.as_leaf, second.as_leaf), {})

    def _across_lanes(self, store: Store, parts: list[Value]) -> Value:
        builder = self.builder
        scalars = []
        for vector in parts:
            while vector.lanes > 1:
                half = vector.lanes // 2
                if vector.lanes % 2:
                    scalars.append(builder.lane(vector, 2 * half))
                halves = [builder.shuffle(vector, vector, range(at, at + half)) for at in (0, half)]
                vector = self._combine(store, *halves)
            scalars.append(vector)
        total = scalars.pop()
        for scalar in scalars:
            total = self._combine(store, total, scalar)
        return total


def can_share(kernel: Kernel) -> bool:
    """A helper could not report a fault."""
    return all(node.op != "checked" for node in kernel.nodes)


def _with(indices: list[Index], axis: int, index: Index) -> list[Index]:
    return [*indices[:axis], index, *indices[axis + 1 :]]


def _neutral(store: Store) -> Value:
    dtype = store.value.dtype
    if store.fold in ("add", "mul"):
        return literal(int(store.fold == "mul"), dtype)
    if dtype == torch.bool:
        return literal(store.fold == "min", dtype)
    low, high = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return literal(low if store.fold == "max" else high, dtype)
