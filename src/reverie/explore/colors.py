"""Augmentations that change an image's colours."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from reverie.core.devices import without_autocast
from reverie.core.options import Options, option
from reverie.explore.augmentation import Augmentation

# ITU-R BT.601.
LUMA = (0.299, 0.587, 0.114)


def _grey(frames: Tensor) -> Tensor:
    """The brightness of `[B, frames, 3, height, width]`, as one channel."""
    red, green, blue = frames.split(1, dim=2)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


class GrayscaleConfig(Options):
    share: float = option(0.3, "Probability that an image is turned to grey.", low=0, high=1)


class Grayscale(Augmentation):
    """Removes the colour."""

    Config = GrayscaleConfig
    needs = "a colour image"

    def forward(self, images: Tensor) -> Tensor:
        frames = self.by_frame(images)
        chosen = self.uniform(images, 0, 1) < self.config.share
        return torch.where(chosen, _grey(frames), frames).flatten(1, 2)


class ColorJitterConfig(Options):
    brightness: float = option(0.4, "The largest relative change of brightness.", low=0, high=1)
    contrast: float = option(0.4, "The largest relative change of contrast.", low=0, high=1)
    saturation: float = option(0.4, "The largest relative change of saturation, in colour.", low=0, high=1)
    hue: float = option(0.5, "The largest turn of the colour wheel; 0.5 reaches every hue.", low=0, high=0.5)


class ColorJitter(Augmentation):
    """Changes brightness and contrast, and in a colour image also saturation and hue."""

    Config = ColorJitterConfig
    needs = "an image"

    def forward(self, images: Tensor) -> Tensor:
        config = self.config
        frames = self.by_frame(images) * self._factor(images, config.brightness)
        middle = frames.mean((1, 2, 3, 4), keepdim=True)
        frames = middle + (frames - middle) * self._factor(images, config.contrast)
        if self.shape[1] == 3:
            grey = _grey(frames)
            frames = grey + (frames - grey) * self._factor(images, config.saturation)
            frames = _turned(frames, 2 * math.pi * self.uniform(images, -config.hue, config.hue))
        # An image with negative pixels is scaled to -1..1.
        darkest = -(self.by_frame(images).amin((1, 2, 3, 4), keepdim=True) < 0).to(frames.dtype)
        return frames.clamp(max=1).maximum(darkest).flatten(1, 2)

    def _factor(self, images: Tensor, change: float) -> Tensor:
        return self.uniform(images, 1 - change, 1 + change)


def _turned(frames: Tensor, angle: Tensor) -> Tensor:
    """Colours turned about the axis of greys, by Rodrigues' formula."""
    grey = frames.mean(2, keepdim=True)
    across = (frames.roll(1, dims=2) - frames.roll(-1, dims=2)) / math.sqrt(3)
    return grey + (frames - grey) * angle.cos() + across * angle.sin()


class ConvolutionConfig(Options):
    strength: float = option(1.0, "Weight of the filtered image against the original.", low=0, high=1)


class Convolution(Augmentation):
    """A random 3x3 filter, which changes colours and textures but keeps shapes (Lee et al. 2020)."""

    Config = ConvolutionConfig
    needs = "an image"

    def forward(self, images: Tensor) -> Tensor:
        count, channels = len(images), self.shape[1]
        fan_in = 9 * channels
        kernels = torch.randn(count * channels, channels, 3, 3, device=images.device) / math.sqrt(fan_in)
        # With frames as the batch and rows as groups, each row has its own filter for all of its frames.
        grouped = self.by_frame(images).transpose(0, 1).flatten(1, 2)
        padded = functional.pad(grouped, (1, 1, 1, 1), mode="replicate")
        # In bf16 it would be wrong on a narrow image, and of another type than `lerp` takes.
        with without_autocast(padded):
            filtered = functional.conv2d(padded, kernels, groups=count).unflatten(1, (count, channels))
        return images.lerp(filtered.transpose(0, 1).flatten(1, 2), self.config.strength)
