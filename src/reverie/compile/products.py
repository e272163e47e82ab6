"""A matrix product as LLVM IR, after Goto and van de Geijn 2008.

A tile of the result stays in registers while the depth goes by. The right factor is cut into panels as wide
as a tile, and a panel that is read often is first packed side by side. One panel of one group is one job.
"""

import math
from functools import partial

import torch

from reverie.compile.builder import Builder, Index, Value, literal
from reverie.compile.kernels import Product
from reverie.compile.loops import Points, Signature

FLOAT = torch.float32
TILE_ROWS = 6
MOST_TILE_ROWS = 12
MOST_TILE_VECTORS = 8
# Packing pays once so many rows read a panel whose own rows are spread over more than the cache holds.
LEAST_ROWS_TO_PACK = 24
CACHED_FLOATS = 4096
TRANSPOSED_BLOCK = 4


def panel_width(product: Product, width: int, accumulators: int) -> int:
    """With few rows, a tile is wider, so that it still has enough independent sums."""
    _, rows, columns = product.extents
    vectors = min(accumulators // min(rows, TILE_ROWS), MOST_TILE_VECTORS, math.ceil(columns / width))
    return width * 2 ** int(math.log2(vectors)) if vectors * width < columns else vectors * width


def count_jobs(product: Product, width: int, accumulators: int) -> int:
    groups, _, columns = product.extents
    return groups * math.ceil(columns / panel_width(product, width, accumulators))


class TiledProduct:
    def __init__(self, builder: Builder, signature: Signature, width: int, accumulators: int) -> None:
        product = signature.kernel.product
        assert product is not None
        self.builder = builder
        self.stores = signature.kernel.stores
        self.left, self.right = product
        _, self.rows, self.columns = product.extents
        self.depth = self.left.shape[2]
        self.width = width
        self.accumulators = accumulators
        self.panel = panel_width(product, width, accumulators)
        self.points = Points(builder, signature, product.extents, axis=2)
        self.factors = [self.points.table[slot] for slot in signature.factor_slots]
        self.packed = builder.emit(f"alloca [{self.depth * self.panel} x float], align 64")

    def write(self) -> None:
        self.builder.loop("%first", "%end", 1, self._job)

    def _job(self, job: Index, _: list[Value]) -> None:
        builder = self.builder
        whole, rest = divmod(self.columns, self.panel)
        panels = whole + bool(rest)
        group = builder.emit(f"udiv i64 {job}, {panels}")
        number = builder.emit(f"urem i64 {job}, {panels}")
        full = partial(self._panel, group, builder.offset([number], [self.panel]), self.panel)
        ragged = partial(self._panel, group, whole * self.panel, rest)
        if whole and rest:
            builder.branch(builder.emit(f"icmp ult i64 {number}, {whole}"), full, ragged)
        else:
            (full if whole else ragged)()

    def _panel(self, group: Index, column: Index, columns: int) -> None:
        builder = self.builder
        _, stride, column_stride = self.right.strides
        panel = self._at(self.factors[1], [group, 0, column], self.right.strides)
        lanes = [min(self.width, columns - start) for start in range(0, columns, self.width)]
        loaded = lanes
        is_awkward = self.depth * stride > CACHED_FLOATS or columns % self.width
        if column_stride != 1 or (self.rows >= LEAST_ROWS_TO_PACK and is_awkward):
            self._pack(panel, columns)
            panel, stride, loaded = self.packed, self.panel, [self.width] * len(lanes)
        # Rows are dealt evenly, since a tile of one or two rows would wait for its own sums.
        most = min(self.accumulators // len(lanes), MOST_TILE_ROWS)
        tiles = math.ceil(self.rows / most)
        short, taller = divmod(self.rows, tiles)
        border = taller * (short + 1)
        for start, stop, rows in ((0, border, short + 1), (border, self.rows, short)):

            def tile(row: Index, _: list[Value], rows: int = rows) -> None:
                sums = self._multiply(group, row, rows, panel, stride, loaded)
                self._finish(sums, [group, row, column], lanes)

            builder.loop(start, stop, rows, tile)

    def _multiply(
        self, group: Index, row: Index, rows: int, panel: str, stride: int, lanes: list[int]
    ) -> list[Value]:
        builder = self.builder
        _, row_stride, depth_stride = self.left.strides
        corner = self._at(self.factors[0], [group, row, 0], self.left.strides)

        def step(depth: Index, sums: list[Value]) -> list[Value]:
            left, right = self._at(corner, [depth], [depth_stride]), self._at(panel, [depth], [stride])
            vectors = [
                builder.load(self._at(right, [k], [self.width]), FLOAT, n) for k, n in enumerate(lanes)
            ]
            following: list[Value] = []
            for number in range(rows):
                factor = builder.load(self._at(left, [number], [row_stride]), FLOAT)
                for vector in vectors:
                    following.append(builder.apply("fmuladd", FLOAT, [factor, vector, sums[len(following)]]))
            return following

        zeros = [builder.splat(literal(0, FLOAT), count) for count in lanes] * rows
        return builder.loop(0, self.depth, 1, step, zeros)

    def _finish(self, sums: list[Value], corner: list[Index], lanes: list[int]) -> None:
        builder = self.builder
        group, row, column = corner
        for number, total in enumerate(sums):
            down, across = divmod(number, len(lanes))
            count = lanes[across]
            if count < total.lanes:
                total = builder.shuffle(total, total, range(count))
            indices = [
                group,
                builder.offset([row, down], [1, 1]),
                builder.offset([column, across], [1, self.width]),
            ]
            values = self.points.evaluate([store.value for store in self.stores], indices, count, total)
            for store, value in zip(self.stores, values, strict=True):
                self.points.store(store.access, value, indices, count)

    def _pack(self, panel: str, columns: int) -> None:
        """Lanes beyond the last column hold copies of the first. Their sums are never stored."""
        builder = self.builder
        _, stride, column_stride = self.right.strides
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
