"""A matrix product as LLVM IR, after Goto and van de Geijn 2008.

A tile of the result stays in registers while the depth goes by. The right factor is cut into panels as wide
as a tile, and a panel that is read often is first packed side by side. A job is a run of panels.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from reverie.compile.builder import Builder, Index, Value, literal
from reverie.compile.kernels import Kernel, Product
from reverie.compile.loops import MOST_JOBS, Points, Signature, can_share

FLOAT = torch.float32
TILE_ROWS = 6
MOST_TILE_ROWS = 12
MOST_TILE_VECTORS = 8
# Packing pays once so many rows read a panel whose own rows are spread over more than the cache holds.
LEAST_ROWS_TO_PACK = 24
CACHED_FLOATS = 4096
MOST_PACKED_DEPTH = 512
TRANSPOSED_BLOCK = 4
# Handing jobs to another core costs about as much as two of these take.
MULTIPLICATIONS_IN_A_JOB = 500_000
Depth = tuple[int, int, int]


def panel_width(product: Product, width: int, accumulators: int) -> int:
    """With few rows, a tile is wider, so that it still has enough independent sums."""
    *_, rows, columns = product.extents
    vectors = min(accumulators // min(rows, TILE_ROWS), MOST_TILE_VECTORS, math.ceil(columns / width))
    return width * 2 ** int(math.log2(vectors)) if vectors * width < columns else vectors * width


def _merged(*axes: Sequence[int]) -> list[Depth]:
    """With one axis for two that follow one another in both factors."""
    depths: list[Depth] = []
    for extent, left, right in zip(*axes, strict=True):
        if depths and (depths[-1][0] == 1 or depths[-1][1:] == (extent * left, extent * right)):
            extent *= depths.pop()[0]
        if extent > 1 or not depths:
            depths.append((extent, left, right))
    return depths


class TiledProduct:
    def __init__(self, kernel: Kernel, width: int, accumulators: int) -> None:
        product = kernel.product
        assert product is not None
        self.product = product
        self.stores = kernel.stores
        *self.groups, self.rows, self.columns = product.extents
        axes = product.group_axes
        self.row_stride, *left_steps = product.left.strides[axes:]
        *right_steps, self.column_stride = product.right.strides[axes:]
        self.depths = _merged(product.depths, left_steps, right_steps)
        """For each axis of the depth: its extent, and its strides in the left and the right factor."""
        self.depth = math.prod(product.depths)
        self.width = width
        self.accumulators = accumulators
        self.panel = panel_width(product, width, accumulators)
        self.panels = math.ceil(self.columns / self.panel)
        self.is_large = product.multiplications >= 2 * MULTIPLICATIONS_IN_A_JOB
        most = (
            product.multiplications // MULTIPLICATIONS_IN_A_JOB if self.is_large and can_share(kernel) else 1
        )
        self.jobs = min(math.prod(self.groups) * self.panels, most, MOST_JOBS)
        self.can_pack = len(self.depths) == 1 and self.depth <= MOST_PACKED_DEPTH

    def write(self, builder: Builder, signature: Signature) -> None:
        self.builder = builder
        self.points = Points(builder, signature, self.product.extents, axis=len(self.groups) + 1)
        self.factors = [self.points.table[slot] for slot in signature.factor_slots]
        if self.can_pack:
            self.packed = builder.emit(f"alloca [{self.depth * self.panel} x float], align 64")
        builder.loop(
            *builder.share_of(math.prod(self.groups) * self.panels, self.jobs), 1, self._numbered_panel
        )

    def _numbered_panel(self, place: Index, _: list[Value]) -> None:
        builder = self.builder
        indices: list[Index] = []
        for extent in reversed([*self.groups, self.panels]):
            indices.insert(0, builder.emit(f"urem i64 {place}, {extent}"))
            place = builder.emit(f"udiv i64 {place}, {extent}")
        *group, number = indices
        whole, rest = divmod(self.columns, self.panel)
        full = partial(self._panel, group, builder.offset([number], [self.panel]), self.panel)
        ragged = partial(self._panel, group, whole * self.panel, rest)
        if whole and rest:
            builder.branch(builder.emit(f"icmp ult i64 {number}, {whole}"), full, ragged)
        else:
            (full if whole else ragged)()

    def _panel(self, group: list[Index], column: Index, columns: int) -> None:
        builder, depths = self.builder, self.depths
        left, right = (
            self._at(pointer, group, factor.strides[: len(group)])
            for pointer, factor in zip(self.factors, self.product.factors, strict=True)
        )
        panel = self._at(right, [column], [self.column_stride])
        lanes = [min(self.width, columns - start) for start in range(0, columns, self.width)]
        loaded = lanes
        is_spread = depths[0][2] != columns and self.depth * depths[0][2] > CACHED_FLOATS
        pays = self.can_pack and self.rows >= LEAST_ROWS_TO_PACK and (is_spread or columns % self.width)
        if pays or (self.column_stride != 1 and self.columns > 1):
            self._pack(panel, columns)
            panel, loaded = self.packed, [self.width] * len(lanes)
            depths = [(self.depth, depths[0][1], self.panel)]
        # Rows are dealt evenly, since a tile of one or two rows would wait for its own sums.
        most = min(self.accumulators // len(lanes), self.accumulators if self.is_large else MOST_TILE_ROWS)
        tiles = math.ceil(self.rows / most)
        short, taller = divmod(self.rows, tiles)
        border = taller * (short + 1)
        for start, stop, rows in ((0, border, short + 1), (border, self.rows, short)):

            def tile(row: Index, _: list[Value], rows: int = rows) -> None:
                zeros = [builder.splat(literal(0, FLOAT), count) for count in loaded] * rows
                corner = self._at(left, [row], [self.row_stride])
                self._finish(
                    self._multiply(corner, panel, depths, loaded, zeros), [*group, row, column], lanes
                )

            builder.loop(start, stop, rows, tile)

    def _multiply(
        self, left: str, right: str, depths: list[Depth], lanes: list[int], sums: list[Value]
    ) -> list[Value]:
        if not depths:
            return self._add_terms(left, right, lanes, sums)
        (extent, left_step, right_step), *inner = depths

        def step(depth: Index, sums: list[Value]) -> list[Value]:
            places = self._at(left, [depth], [left_step]), self._at(right, [depth], [right_step])
            return self._multiply(*places, inner, lanes, sums)

        return self.builder.loop(0, extent, 1, step, sums)

    def _add_terms(self, left: str, right: str, lanes: list[int], sums: list[Value]) -> list[Value]:
        builder = self.builder
        vectors = [builder.load(self._at(right, [k], [self.width]), FLOAT, n) for k, n in enumerate(lanes)]
        following: list[Value] = []
        for number in range(len(sums) // len(lanes)):
            factor = builder.load(self._at(left, [number], [self.row_stride]), FLOAT)
            for vector in vectors:
                terms = [factor, vector, sums[len(following)]]
                is_paired = self.product.is_paired
                following.append(
                    builder.add_pairs(*terms) if is_paired else builder.apply("fmuladd", FLOAT, terms)
                )
        return following

    def _finish(self, sums: list[Value], corner: list[Index], lanes: list[int]) -> None:
        builder = self.builder
        *group, row, column = corner
        for number, total in enumerate(sums):
            down, across = divmod(number, len(lanes))
            count = lanes[across]
            if count < total.lanes:
                total = builder.shuffle(total, total, range(count))
            indices = [
                *group,
                builder.offset([row, down], [1, 1]),
                builder.offset([column, across], [1, self.width]),
            ]
            values = self.points.evaluate([store.value for store in self.stores], indices, count, total)
            for store, value in zip(self.stores, values, strict=True):
                self.points.store(store.access, value, indices, count)

    def _pack(self, panel: str, columns: int) -> None:
        """Lanes beyond the last column hold copies of the first. Their sums are never stored."""
        builder = self.builder
        stride, column_stride = self.depths[0][2], self.column_stride
        side = TRANSPOSED_BLOCK
        transposes = stride == 1 and column_stride != 1 and columns % self.width == 0
        done = self.depth - self.depth % side if transposes else 0

        def blocks(depth: Index, _: list[Value]) -> None:
            def block(column: Index, _: list[Value]) -> None:
                source = self._at(panel, [depth, column], [1, column_stride])
                target = self._at(self.packed, [depth, column], [self.panel, 1])
                vectors = [
                    builder.load(self._at(source, [k], [column_stride]), FLOAT, side) for k in range(side)
                ]
                for number, vector in enumerate(self._transposed(vectors)):
                    builder.store(self._at(target, [number], [self.panel]), vector, side)

            builder.loop(0, columns, side, block)

        def row(depth: Index, _: list[Value]) -> None:
            for start in range(0, columns, self.width):
                count = min(self.width, columns - start)
                source = self._at(panel, [depth, start], [stride, column_stride])
                vector = builder.load(source, FLOAT, count, column_stride)
                if 1 < vector.lanes < self.width:
                    vector = builder.shuffle(vector, vector, [*range(count), *[0] * (self.width - count)])
                builder.store(self._at(self.packed, [depth, start], [self.panel, 1]), vector, self.width)

        builder.loop(0, done, side, blocks)
        builder.loop(done, self.depth, 1, row)

    def _transposed(self, vectors: list[Value]) -> list[Value]:
        """Interleaving the first half with the second, twice, transposes four vectors of four."""
        for _ in range(2):
            pairs = zip(vectors[:2], vectors[2:], strict=True)
            vectors = [
                self.builder.shuffle(*pair, lanes) for pair in pairs for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])
            ]
        return vectors

    def _at(self, pointer: str, indices: list[Index], strides: list[int] | tuple[int, ...]) -> str:
        return self.builder.shifted(pointer, FLOAT, self.builder.offset(indices, strides))
