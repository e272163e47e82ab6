"""Copies and views that put a product's factors in the form that its tiles read.

bf16 is multiplied in pairs of neighbours along the depth. A pair is one word, and passes for a float32.
"""

import math
from collections.abc import Sequence

import torch

from reverie.compile.blocks import Block
from reverie.compile.expressions import constant
from reverie.compile.kernels import View, memory_order, replaced, runs_of


def is_dense(view: View) -> bool:
    return runs_of(view.shape, view.strides) in ((), ((view.size, 1),))


def dense(block: Block, view: View) -> View:
    """With the usual strides, also along its axes of one element."""
    if is_dense(view):
        return view.reshaped(view.shape)
    fresh = block.empty(view.shape, view.dtype)
    block.store(fresh, block.load(view))
    return fresh


def padded(block: Block, view: View, shape: Sequence[int], before: Sequence[int] | None = None) -> View:
    """Zeros of this shape, with `view` set in after so many `before` it. What sticks out is cut off."""
    before = before or [0] * len(shape)
    if tuple(shape) == view.shape and not any(before):
        return view
    inner = whole = block.empty(shape, view.dtype)
    block.store(whole, constant(0, torch.float32))
    for axis, shift in enumerate(before):
        start, stop = max(shift, 0), min(shift + view.shape[axis], shape[axis])
        if stop <= start:
            return whole
        inner, view = inner.narrow(axis, start, stop - start), view.narrow(axis, start - shift, stop - start)
    block.store(inner, block.load(view))
    return whole


def in_whole_pairs(view: View, axis: int) -> tuple[int, ...]:
    """The shape that it must be padded to."""
    extent = view.shape[axis]
    return replaced(view.shape, axis, extent + extent % 2 * (view.dtype == torch.bfloat16))


def words(block: Block, view: View, axis: int) -> View:
    """float32 as it is, or the pairs of bf16 along this axis. It is copied only if it must be."""
    if view.dtype != torch.bfloat16:
        return view
    view = padded(block, view, in_whole_pairs(view, axis))
    others = [stride for other, stride in enumerate(view.strides) if other != axis and view.shape[other] > 1]
    if view.strides[axis] == 1 and not any(number % 2 for number in (view.offset, *others)):
        shape = replaced(view.shape, axis, view.shape[axis] // 2)
        strides = replaced([stride // 2 for stride in view.strides], axis, 1)
        return View(view.buffer, torch.float32, view.offset // 2, shape, strides)
    order = memory_order(view)
    copy = dense_words(block, view.permute(order), order.index(axis))
    return copy.permute([order.index(each) for each in range(len(order))])


def dense_words(block: Block, view: View, axis: int) -> View:
    if view.dtype != torch.bfloat16:
        return dense(block, view)
    view = padded(block, view, in_whole_pairs(view, axis))
    stride = view.strides[axis]
    layout = replaced(view.shape, axis, view.shape[axis] // 2), replaced(view.strides, axis, 2 * stride)
    low, high = (block.load(view.laid_out(*layout, shift)).bits_as(torch.int32) for shift in (0, stride))
    return block.temporary(layout[0], (((low >> 16) & 0xFFFF) | high).bits_as(torch.float32))


def largest_divisor(number: int, most: float) -> int:
    return max(each for each in range(1, max(math.floor(min(most, number)), 1) + 1) if number % each == 0)
