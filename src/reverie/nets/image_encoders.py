"""Convolutional encoders. Each takes `[B, channels, height, width]` of any size."""

import math
from contextlib import nullcontext
from typing import Any, Literal

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from reverie.core import spaces
from reverie.core.devices import without_autocast
from reverie.core.errors import ReverieError

# A larger map is halved by further convolutions, or the layer after it would have too many weights.
LARGEST_MAP = 42 * 42


def holds_pixels(leaf: Space) -> bool:
    return isinstance(leaf, Box) and len(leaf.shape) == 3 and leaf.is_bounded()


class ImageEncoder(nn.Module):
    """Convolutions, then one linear layer. Subclasses list the layers.

    `features`: The width of the last layer.
    """

    def __init__(
        self,
        space: Space,
        convolutions: list[nn.Module],
        features: int,
        after: list[nn.Module],
        size: tuple[int, ...] | None = None,
        largest_map: int = LARGEST_MAP,
    ) -> None:
        """An image that is smaller than `size` is padded to it, at the right and the bottom."""
        super().__init__()
        if features < 1:
            raise ReverieError(f"encoder.features must be at least 1, not {features}.")
        channels, height, width = spaces.shape_of(space)
        rows, columns = size or (height, width)
        self.padding = (0, columns - width, 0, rows - height)
        self.convolutions = nn.Sequential(*convolutions)
        with torch.no_grad():
            maps = self.convolutions(torch.zeros(1, channels, rows, columns))
            while math.prod(maps.shape[2:]) > largest_map:
                halving = nn.Sequential(
                    convolution(maps.shape[1], maps.shape[1], 3, 2, 1), nn.ReLU(inplace=True)
                )
                self.convolutions.append(halving)
                maps = halving(maps)
        # PyTorch's channels-last bf16 convolution is wrong on a map that is one pixel wide.
        self.needs_fp32 = min(maps.shape[2:]) == 1
        # On a CPU this layout halves the time of the first layer's gradient.
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.projection = nn.Sequential(_orthogonal(nn.Linear(maps.numel(), features)), *after)

    def forward(self, image: Tensor) -> Tensor:
        return self.projection(self.maps(image))

    def maps(self, image: Tensor) -> Tensor:
        """What the convolutions give, flattened."""
        if any(self.padding):
            image = functional.pad(image, self.padding)
        image = image.contiguous(memory_format=torch.channels_last)
        with without_autocast(image) if self.needs_fp32 else nullcontext():
            maps = self.convolutions(image.float())
        return maps.permute(0, 2, 3, 1).flatten(1)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> nn.Module:
    return _orthogonal(nn.Conv2d(inputs, outputs, kernel, stride, padding))


def _orthogonal(layer: Any) -> nn.Module:
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer


def _shape(space: Space, name: str) -> tuple[int, ...]:
    if not holds_pixels(space):
        raise ReverieError(f"The encoder '{name}' needs one image. Use 'auto' for other observations.")
    return spaces.shape_of(space)


class Nature(ImageEncoder):
    """Mnih et al. 2015. An image with a side under 36 gets three 3x3 layers of half the width instead.

    `channels`: The widths of the three convolutions.
    `norm`: Adds layer normalisation to the features, or to the convolutions as well.
    """

    KERNELS_AND_STRIDES = ((8, 4, 0), (4, 2, 0), (3, 1, 0))
    SMALL_KERNELS_AND_STRIDES = ((3, 2, 1), (3, 2, 1), (3, 2, 1))
    SMALLEST_SIDE = 36
    TOTAL_STRIDE = 8

    def __init__(
        self,
        space: Space,
        *,
        features: int = 256,
        channels: tuple[int, ...] = (32, 64, 64),
        norm: Literal["off", "features", "all"] = "off",
    ) -> None:
        inputs, *sides = _shape(space, "nature")
        if len(channels) != 3 or min(channels) < 1:
            raise ReverieError(f"encoder.channels needs three widths of at least 1, not {channels}.")
        plan = self.KERNELS_AND_STRIDES
        if min(sides) < self.SMALLEST_SIDE:
            plan = self.SMALL_KERNELS_AND_STRIDES
            channels = tuple(math.ceil(width / 2) for width in channels)
        else:
            # The strides would skip the last rows and columns of other sizes.
            sides = [side + (self.SMALLEST_SIDE - side) % self.TOTAL_STRIDE for side in sides]
        layers: list[nn.Module] = []
        for width, geometry in zip(channels, plan, strict=True):
            layers.append(convolution(inputs, width, *geometry))
            if norm == "all":
                layers.append(nn.GroupNorm(1, width))
            layers.append(nn.ReLU(inplace=True))
            inputs = width
        after: list[nn.Module] = [] if norm == "off" else [nn.LayerNorm(features)]
        super().__init__(space, layers, features, [*after, nn.ReLU(inplace=True)], tuple(sides), 16 * 16)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.second(self.first(maps.relu()).relu())


class Impala(ImageEncoder):
    """Espeholt et al. 2018: stages of a convolution, a max-pool and two residual blocks.

    `channels`: The width of each stage.
    """

    def __init__(
        self, space: Space, *, features: int = 256, channels: tuple[int, ...] = (16, 32, 32)
    ) -> None:
        inputs = _shape(space, "impala")[0]
        if not channels or min(channels) < 1:
            raise ReverieError(f"encoder.channels needs one or more widths of at least 1, not {channels}.")
        layers: list[nn.Module] = []
        for width in channels:
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [Residual(width), Residual(width)]
            inputs = width
        super().__init__(space, [*layers, nn.ReLU()], features, [nn.ReLU(inplace=True)], largest_map=16 * 16)


class Tassa(ImageEncoder):
    """The DeepMind Control encoder (Tassa et al. 2018), with the bounded features of DrQ."""

    SMALLEST_SIDE = 15

    def __init__(self, space: Space, *, features: int = 50) -> None:
        inputs, *sides = _shape(space, "tassa")
        layers = [convolution(inputs, 32, 3, 2), nn.ReLU(inplace=True)]
        for _ in range(3):
            layers += [convolution(32, 32, 3), nn.ReLU(inplace=True)]
        size = tuple(max(side, self.SMALLEST_SIDE) for side in sides)
        super().__init__(space, layers, features, [nn.LayerNorm(max(features, 1)), nn.Tanh()], size)

    def maps(self, image: Tensor) -> Tensor:
        return super().maps(image - 0.5)


class Pathak(ImageEncoder):
    """The encoder of the intrinsic curiosity module (Pathak et al. 2017)."""

    def __init__(self, space: Space, *, features: int = 256) -> None:
        layers: list[nn.Module] = []
        for inputs in (_shape(space, "pathak")[0], 32, 32, 32):
            layers += [convolution(inputs, 32, 3, 2, 1), nn.ELU(inplace=True)]
        super().__init__(space, layers, features, [nn.ELU(inplace=True)], largest_map=16 * 16)
