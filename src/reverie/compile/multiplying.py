"""The rule for matrix products."""

import math
from collections.abc import Sequence
from functools import reduce

import torch

from reverie.compile import layouts
from reverie.compile.blocks import Block
from reverie.compile.elementwise import Unsupported
from reverie.compile.expressions import Expr
from reverie.compile.kernels import Kernel, Product, View
from reverie.compile.products import MOST_PACKED_DEPTH

TYPES = (torch.float32, torch.bfloat16)
# A tile would leave most of its lanes empty.
MOST_COLUMNS_WITHOUT_TILES = 2
# Transposing a factor this large for so few rows would take longer than the product.
LEAST_SIZE_TO_SWAP = 2**16
MOST_ROWS_TO_SWAP = 64
MOST_ROWS_IN_A_GROUP = 48


def add_product(block: Block, out: View, product: Product, addends: Sequence[View] = ()) -> None:
    terms = (block.load(each, out.shape) for each in addends)
    total = reduce(Expr.__add__, terms, Expr("product", torch.float32))
    block.append(Kernel(out.size, [block.plain_store(out, total)], product=product))


def matrix_product(block: Block, out: View, beta: float = 1, alpha: float = 1, **factors: View) -> None:
    *biases, left, right = factors.values()
    if out.dtype not in TYPES or (beta, alpha) != (1, 1):
        raise Unsupported
    if len(out.shape) == 2:
        out, left, right = out.unsqueeze(0), left.unsqueeze(0), right.unsqueeze(0)
    groups, rows, columns = out.shape
    needs_packing = right.strides[2] != 1
    if columns <= MOST_COLUMNS_WITHOUT_TILES or left.shape[2] == 1 or (needs_packing and rows < 4):
        total = out if out.dtype == torch.float32 else block.empty(out.shape, torch.float32)
        block.reduce(total.unsqueeze(2), "add", [left.unsqueeze(3), right.unsqueeze(1)], Expr.__mul__)
    elif needs_packing and groups == 1 and right.size >= LEAST_SIZE_TO_SWAP and rows <= MOST_ROWS_TO_SWAP:
        total = _swapped(block, left, right)
    else:
        _in_parts(block, out, left, right, biases)
        return
    if biases or total is not out:
        block.store(out, reduce(Expr.__add__, (block.load(each, out.shape) for each in (total, *biases))))


def _in_parts(block: Block, out: View, left: View, right: View, biases: list[View]) -> None:
    """A deep product is cut, so that its packed panel stays in the cache."""
    is_paired = left.dtype == torch.bfloat16
    left, right = layouts.words(block, left, 2), layouts.words(block, right, 1)
    depth = left.shape[2]
    part = math.ceil(depth / math.ceil(depth / MOST_PACKED_DEPTH))
    so_far = out if out.dtype == torch.float32 else block.empty(out.shape, torch.float32)
    for start in range(0, depth, part):
        length = min(part, depth - start)
        product = Product(left.narrow(2, start, length), right.narrow(1, start, length), 1, is_paired)
        add_product(block, out if start + length == depth else so_far, product, biases)
        biases = [so_far]


def _swapped(block: Block, left: View, right: View) -> View:
    """The transpose of the product of the transposes, which reads the large factor as it lies."""
    is_paired = left.dtype == torch.bfloat16
    large = layouts.words(block, right.permute([0, 2, 1]), 2)
    small = layouts.dense_words(block, left.permute([0, 2, 1]), 1)
    (_, columns, depth), (_, stride, depth_stride) = large.shape, large.strides
    each = layouts.largest_divisor(columns, MOST_ROWS_IN_A_GROUP)
    each = each if 4 * each > MOST_ROWS_IN_A_GROUP else columns
    groups, rows = columns // each, left.shape[1]
    large = large.laid_out((groups, each, depth), (each * stride, stride, depth_stride))
    total = block.empty((groups, each, rows), torch.float32)
    add_product(block, total, Product(large, small.expand((groups, depth, rows)), 1, is_paired))
    return total.laid_out((1, rows, columns), (0, 1, rows))
