"""Pooling and group normalisation, written in simpler operators. Each keeps its input's memory layout."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reverie.compile.decompositions import decomposes, filled_images, in_float32, pad

# Each place of a window is written out.
MOST_PLACES = 16


class Windows:
    """Those of a pooling, on images that are padded to `sides`."""

    def __init__(self, x: Tensor, size: Sequence[int], stride: Sequence[int], padding: Any) -> None:
        padding = [padding] if isinstance(padding, int) else padding
        self.size, self.stride, self.padding = (
            (each[0], each[-1]) for each in (size, stride or size, padding)
        )
        self.x = x
        self.sides = [side + 2 * margin for side, margin in zip(x.shape[-2:], self.padding, strict=True)]
        self.counts = [(self.sides[axis] - self.size[axis]) // self.stride[axis] + 1 for axis in (0, 1)]
        self.are_simple = x.dim() == 4 and x.is_floating_point() and math.prod(self.size) <= MOST_PLACES

    def padded(self, value: float) -> Tensor:
        down, across = self.padding
        return pad(self.x, (across, across, down, down), value) if down or across else self.x

    def inside(self, whole: Tensor) -> Tensor:
        return whole.narrow(2, self.padding[0], self.x.shape[2]).narrow(3, self.padding[1], self.x.shape[3])

    def places(self, whole: Tensor) -> Iterator[tuple[Tensor, int]]:
        """For each place in a window: what lies there in every window, and its distance from the corner."""
        for row, column in itertools.product(*map(range, self.size)):
            found = whole[:, :, row :: self.stride[0], column :: self.stride[1]]
            yield found[:, :, : self.counts[0], : self.counts[1]], row * self.x.shape[3] + column

    def corners(self, least: int | None = None) -> Tensor:
        """The index of each window's corner within its image. With `least=0`, of its first real pixel."""
        rows, columns = (
            torch.arange(self.counts[axis]) * self.stride[axis] - self.padding[axis] for axis in (0, 1)
        )
        if least is not None:
            rows, columns = rows.clamp(min=least), columns.clamp(min=least)
        return (rows.unsqueeze(1) * self.x.shape[3] + columns).int()


def _is_plain(dilation: Any, ceil_mode: bool) -> bool:
    return not ceil_mode and dilation in (1, [1], [1, 1])


@decomposes("max_pool2d_with_indices.default")
def max_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    """The first of equal maxima wins, and the last NaN, as in PyTorch."""
    windows = Windows(x, size, stride, padding)
    if not windows.are_simple or not _is_plain(dilation, ceil_mode):
        return NotImplemented
    corners = windows.corners()
    places = list(windows.places(windows.padded(-math.inf)))
    best = torch.full_like(places[0][0], -math.inf)
    distances = torch.empty_like(best, dtype=torch.int32).copy_(windows.corners(least=0) - corners)
    for values, distance in places:
        wins = (values > best) | values.isnan()
        best, distances = torch.where(wins, values, best), torch.where(wins, distance, distances)
    return best, (distances + corners).long()


@decomposes("max_pool2d_with_indices_backward.default")
def max_pool_backward(
    gradient: Tensor,
    x: Tensor,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    indices: Tensor,
) -> Any:
    windows = Windows(x, size, stride, padding)
    if not windows.are_simple or not _is_plain(dilation, ceil_mode):
        return NotImplemented
    distances = indices.int() - windows.corners()
    whole = filled_images(x, windows.sides, 0.0)
    for target, distance in windows.places(whole):
        target.add_(torch.where(distances == distance, gradient, 0.0))
    return torch.empty_like(x).copy_(windows.inside(whole))


@decomposes("avg_pool2d.default")
@in_float32
def average_pool(x: Tensor, size: Any, stride: Any = (), padding: Any = 0, *options: Any) -> Any:
    windows = Windows(x, size, stride, padding)
    if not windows.are_simple or options != (False, True, None)[: len(options)]:
        return NotImplemented
    first, *others = (values for values, _ in windows.places(windows.padded(0.0)))
    return sum(others, first) / math.prod(windows.size)


@decomposes("avg_pool2d_backward.default")
@in_float32
def average_pool_backward(
    gradient: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, *options: Any
) -> Any:
    windows = Windows(x, size, stride, padding)
    if not windows.are_simple or options != (False, True, None):
        return NotImplemented
    whole = filled_images(x, windows.sides, 0.0)
    for target, _ in windows.places(whole):
        target.add_(gradient, alpha=1 / math.prod(windows.size))
    return torch.empty_like(x).copy_(windows.inside(whole))


def _by_group(x: Tensor, groups: int) -> tuple[Tensor, list[int]]:
    return x.float().unflatten(1, (groups, -1)), list(range(2, x.dim() + 1))


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(*like.shape[1:3], *[1] * (like.dim() - 3))


@decomposes("native_group_norm.default")
def group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    if x.dtype == torch.float64 or (
        x.dtype == torch.bfloat16 and getattr(weight, "dtype", None) != torch.float32
    ):
        return NotImplemented
    grouped, axes = _by_group(x, groups)
    center = grouped.mean(axes, True)
    scale = ((grouped - center).square().mean(axes, True) + eps).rsqrt()
    output = (grouped - center) * scale
    output = output if weight is None else output * _by_channel(weight, grouped)
    output = output if bias is None else output + _by_channel(bias, grouped)
    return output.to(x.dtype).flatten(1, 2), center.flatten(1), scale.flatten(1)


@decomposes("native_group_norm_backward.default")
def group_norm_backward(
    gradient: Tensor, x: Tensor, center: Tensor, scale: Tensor, weight: Any, *sizes: Any
) -> Any:
    *_, groups, wanted = sizes
    if center.dtype != torch.float32:
        return NotImplemented
    (grouped, axes), (gradient, _) = _by_group(x, groups), _by_group(gradient, groups)
    center, scale = (each.view(*each.shape, *[1] * len(axes)) for each in (center, scale))

    # Computing these twice costs less than storing them.
    def normal() -> Tensor:
        return (grouped - center) * scale

    def inner() -> Tensor:
        return gradient if weight is None else gradient * _by_channel(weight, grouped)

    mean, along = inner().mean(axes, True), (inner() * normal()).mean(axes, True)
    of_input = (inner() - mean - normal() * along) * scale
    return (
        of_input.to(x.dtype).flatten(1, 2) if wanted[0] else None,
        (gradient * normal()).sum([0, *axes[1:]]).flatten() if wanted[1] else None,
        gradient.sum([0, *axes[1:]]).flatten() if wanted[2] else None,
    )
