"""The rules for a convolution of images and its gradients.

Each is a matrix product whose factors are windows on memory that has the channels last. There, a row of a
window is one run of columns times channels. So nothing is copied but padding, and the weights.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from reverie.compile import layouts
from reverie.compile.blocks import Block
from reverie.compile.elementwise import Unsupported
from reverie.compile.kernels import Product, View
from reverie.compile.multiplying import TYPES, add_product

CHANNELS_LAST = (0, 2, 3, 1)
# The weights' gradient passes over the images many times, so it takes as many at once as stay in the cache.
BYTES_AT_ONCE = 400_000
Pair = tuple[int, int]


def convolution(block: Block, out: View, input: View, weight: View, bias: View | None, **given: Any) -> None:
    (down, across), padding = _geometry(input, weight, **given)
    out = out.permute(CHANNELS_LAST)
    count, height, width, filters = out.shape
    images = layouts.words(block, _padded_images(block, input, padding, pairs_along=3), 3)
    kernels = layouts.dense_words(block, weight.permute((2, 3, 1, 0)), 2)
    rows, columns, channels, _ = kernels.shape
    image, line, pixel, _ = images.strides
    run = columns * channels
    windows = images.laid_out(
        (count, height, width, rows, run), (image, down * line, across * pixel, line, 1)
    )
    kernels = kernels.laid_out((count, height, rows, run, filters), (0, 0, run * filters, filters, 1))
    total = out if layouts.is_dense(out) else block.empty(out.shape, torch.float32)
    product = Product(windows, kernels, 2, input.dtype == torch.bfloat16)
    add_product(block, total, product, [] if bias is None else [bias])
    if total is not out:
        block.store(out, block.load(total))


def convolution_backward(
    block: Block, out: Sequence[View | None], grad_output: View, input: View, weight: View, **given: Any
) -> None:
    stride, padding = _geometry(input, weight, **given)
    of_input, of_weight, of_bias = (
        each if asked else None for each, asked in zip(out, given["output_mask"], strict=True)
    )
    gradient = layouts.dense(block, grad_output.permute(CHANNELS_LAST))
    if of_bias is not None:
        block.reduce(of_bias.expand((1, 1, 1, of_bias.size)), "add", [gradient], lambda value: value)
    if of_weight is not None:
        images = _padded_images(block, input, padding, pairs_along=0)
        _weight_gradient(block, of_weight.permute(CHANNELS_LAST), gradient, images, stride)
    # Last, so that the activation's gradient can join its kernel.
    if of_input is not None:
        _input_gradient(block, of_input.permute(CHANNELS_LAST), gradient, weight, stride, padding)


def _geometry(input: View, weight: View, **given: Any) -> tuple[Pair, Pair]:
    is_plain = given["groups"] == 1 and not given["transposed"] and set(given["dilation"]) == {1}
    if not is_plain or len(input.shape) != 4 or input.dtype not in TYPES or weight.dtype != input.dtype:
        raise Unsupported
    stride, padding = given["stride"], given["padding"]
    return (stride[0], stride[-1]), (padding[0], padding[-1])


def _padded_images(block: Block, input: View, padding: Pair, pairs_along: int) -> View:
    images = input.permute(CHANNELS_LAST)
    count, height, width, channels = layouts.in_whole_pairs(images, pairs_along)
    shape = (count, height + 2 * padding[0], width + 2 * padding[1], channels)
    return layouts.dense(block, layouts.padded(block, images, shape, (0, *padding, 0)))


def _weight_gradient(block: Block, out: View, gradient: View, images: View, stride: Pair) -> None:
    """The depth is every place of a window. Each few images give a gradient, and those are summed."""
    is_paired = images.dtype == torch.bfloat16
    images, gradient = layouts.dense_words(block, images, 0), layouts.dense_words(block, gradient, 0)
    filters, rows, columns, channels = out.shape
    count, height, width, _ = gradient.shape
    image, line, pixel, _ = images.strides
    few = layouts.largest_divisor(count, BYTES_AT_ONCE / (4 * (image + gradient.strides[0])))
    groups, depths, run = (count // few, rows), (few, height, width), columns * channels
    left = gradient.laid_out(
        (*groups, filters, *depths), (few * gradient.strides[0], 0, 1, *gradient.strides[:3])
    )
    right = images.laid_out(
        (*groups, *depths, run), (few * image, line, image, stride[0] * line, stride[1] * pixel, 1)
    )
    parts = block.empty((count // few, *out.shape), torch.float32)
    by_rows = parts.laid_out((*groups, filters, run), (out.size, run, rows * run, 1))
    add_product(block, by_rows, Product(left, right, 2, is_paired))
    block.reduce(out.unsqueeze(0), "add", [parts], lambda value: value)


def _input_gradient(
    block: Block, out: View, gradient: View, weight: View, stride: Pair, padding: Pair
) -> None:
    """A convolution of the gradient with the flipped weights, for each phase of the stride.

    The padded input is cut into cells of one stride. A cell lies under `taps` windows along each axis, and
    each of its pixels meets other weights.
    """
    count, *sides, channels = out.shape
    taps = [math.ceil(side / step) for side, step in zip(weight.shape[2:], stride, strict=True)]
    skipped = [pad // step for pad, step in zip(padding, stride, strict=True)]
    cells = [math.ceil((padding[axis] + sides[axis]) / stride[axis]) - skipped[axis] for axis in (0, 1)]
    shape = (count, cells[0] + taps[0] - 1, cells[1] + taps[1] - 1, layouts.in_whole_pairs(gradient, 3)[3])
    before = (0, taps[0] - 1 - skipped[0], taps[1] - 1 - skipped[1], 0)
    gradient = layouts.words(block, layouts.padded(block, gradient, shape, before), 3)
    image, line, pixel, _ = gradient.strides
    groups, run, across = (count, cells[0], stride[0]), taps[1] * gradient.shape[3], stride[1] * channels
    windows = gradient.laid_out((*groups, cells[1], taps[0], run), (image, line, 0, pixel, line, 1))
    kernels = _flipped_by_phase(block, weight, stride, taps)
    kernels = kernels.laid_out((*groups, taps[0], run, across), (0, 0, *kernels.strides[:2], across, 1))
    covered = (count, cells[0] * stride[0], cells[1] * stride[1], channels)
    cut = [padding[axis] % stride[axis] for axis in (0, 1)]
    total = out if covered == out.shape and layouts.is_dense(out) else block.empty(covered, torch.float32)
    product = Product(windows, kernels, 3, weight.dtype == torch.bfloat16)
    add_product(block, total.reshaped(product.extents), product)
    if total is not out:
        block.store(out, block.load(total.narrow(1, cut[0], sides[0]).narrow(2, cut[1], sides[1])))


def _flipped_by_phase(block: Block, weight: View, stride: Pair, taps: Sequence[int]) -> View:
    """`[phase down, taps down, taps across, filters, phase across, channels]`."""
    filters, channels = weight.shape[:2]
    weight = layouts.padded(block, weight, (filters, channels, taps[0] * stride[0], taps[1] * stride[1]))
    by_filter, by_channel, row, column = weight.strides
    down, across = stride[0] * row, stride[1] * column
    flipped = weight.laid_out(
        (stride[0], *taps, filters, stride[1], channels),
        (row, -down, -across, by_filter, column, by_channel),
        shift=(taps[0] - 1) * down + (taps[1] - 1) * across,
    )
    return layouts.dense_words(block, flipped, 3)


RULES: dict[str, Any] = {
    "convolution": convolution,
    "convolution_backward": convolution_backward,
}
