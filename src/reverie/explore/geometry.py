"""Augmentations that move an image's pixels. Each keeps its size, so acting needs no counterpart."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from reverie.core.options import Options, option
from reverie.explore.augmentation import Augmentation

# DrQ's 4 pixels of 84.
SIDES_PER_SHIFT = 21


class ShiftConfig(Options):
    pixels: int | None = option(None, "The largest shift; by default 4 for a side of 84.", low=0, high=4096)


class Shift(Augmentation):
    """Random shift by whole pixels, with the edge repeated as padding (Kostrikov et al. 2021)."""

    Config: ClassVar[Any] = ShiftConfig
    needs = "an image"

    def sources(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The `[B, height, 1]` rows and `[B, 1, width]` columns to read from, some outside the image."""
        count, _, height, width = images.shape
        reach = self.config.pixels
        if reach is None:
            reach = max(round(min(height, width) / SIDES_PER_SHIFT), 1)
        down, right = torch.randint(-reach, reach + 1, (2, count, 1, 1), device=images.device)
        rows = torch.arange(height, device=images.device).unsqueeze(1) + down
        return rows, torch.arange(width, device=images.device) + right

    def read(self, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        image = torch.arange(count, device=images.device).view(-1, 1, 1)
        places = (image * height + rows.clamp(0, height - 1)) * width + columns.clamp(0, width - 1)
        pixels = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, places.flatten())
        return pixels.view(count, height, width, channels).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        return self.read(images, *self.sources(images))


class Translate(Shift):
    """Random shift by whole pixels, with black padding."""

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = self.sources(images)
        height, width = images.shape[2:]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return self.read(images, rows, columns) * inside.unsqueeze(1)


class CropConfig(Options):
    least: float = option(0.8, "The smallest window, as a fraction of each side.", above=0, high=1)


class Crop(Augmentation):
    """Cuts out a window, and enlarges it to the image's size."""

    Config = CropConfig
    needs = "an image"

    def forward(self, images: Tensor) -> Tensor:
        size = self.uniform(images, self.config.least, 1).flatten()
        right, down = (1 - size) * images.new_empty(2, len(images)).uniform_(-1, 1)
        zero = torch.zeros_like(size)
        return _resampled(images, [size, zero, right, zero, size, down], "border")


class RotateConfig(Options):
    degrees: float = option(30.0, "The largest rotation, either way.", low=0, high=180)


class Rotate(Augmentation):
    """Turns about the centre, and leaves the corners black."""

    Config = RotateConfig
    needs = "an image"

    def forward(self, images: Tensor) -> Tensor:
        angle = math.radians(self.config.degrees) * self.uniform(images, -1, 1).flatten()
        # The grid runs from -1 to 1 on both sides, so a plain rotation would shear an oblong image.
        aspect = images.shape[2] / images.shape[3]
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        return _resampled(images, [cos, -sin * aspect, zero, sin / aspect, cos, zero], "zeros")


def _resampled(images: Tensor, matrix: list[Tensor], padding: str) -> Tensor:
    grid = functional.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), list(images.shape), False)
    return functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)


class FlipConfig(Options):
    share: float = option(0.5, "Probability that an image is mirrored.", low=0, high=1)


class Flip(Augmentation):
    """Swaps left and right. The action stays, so it suits only tasks in which the side does not matter."""

    Config = FlipConfig
    needs = "an image"

    def forward(self, images: Tensor) -> Tensor:
        chosen = self.uniform(images, 0, 1).squeeze(1) < self.config.share
        return torch.where(chosen, images.flip(3), images)


class CutoutConfig(Options):
    size: float = option(0.3, "The longest side of the box, as a fraction of the image's.", low=0, high=1)


class Cutout(Augmentation):
    """Blacks out a box, whose sides are from a third of `size` to all of it (Cobbe et al. 2019)."""

    Config: ClassVar[Any] = CutoutConfig
    needs = "an image"

    def fill(self, images: Tensor) -> Tensor:
        return images.new_zeros(())

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.shape[2:]
        box = self._span(images, height).transpose(3, 4) & self._span(images, width)
        return torch.where(box, self.fill(images), self.by_frame(images)).flatten(1, 2)

    def _span(self, images: Tensor, side: int) -> Tensor:
        length = (side * self.config.size * self.uniform(images, 1 / 3, 1)).ceil()
        start = ((side - length + 1) * self.uniform(images, 0, 1)).floor()
        places = torch.arange(side, device=images.device)
        return (places >= start) & (places < start + length)


class CutoutColor(Cutout):
    """Paints that box in a random colour."""

    def fill(self, images: Tensor) -> Tensor:
        return torch.rand(len(images), 1, self.shape[1], 1, 1, device=images.device)
