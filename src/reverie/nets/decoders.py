"""From a latent state back to what an encoder was given, and from that to raw observations."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn
from torch.nn import functional

from reverie.core import spaces
from reverie.core.losses import binary_cross_entropy
from reverie.core.tree import Tree
from reverie.nets.features import Inputs, Numbers, OneHot, Pixels
from reverie.nets.layers import MLP

PATCH = 8
# A scene has many pixels to speak for it, and a number only itself. At 1, its error stays near a third of
# its standard deviation, which is too coarse to act on.
NUMBER_WEIGHT = 10.0


class PatchDecoder(nn.Module):
    """Gives each 8 x 8 patch of an image a code, from which one small network paints them all."""

    def __init__(self, inputs: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        channels, height, width = shape
        self.grid = (math.ceil(height / PATCH), math.ceil(width / PATCH))
        code = inputs // 4
        self.codes = MLP(inputs, (), math.prod(self.grid) * code, output_gain=math.sqrt(math.prod(self.grid)))
        self.painter = MLP(code, (inputs,), PATCH * PATCH * channels, activation="silu", output_gain=0.1)

    def forward(self, features: Tensor) -> Tensor:
        channels, height, width = self.shape
        rows, columns = self.grid
        codes = self.codes(features).reshape(features.shape[0] * rows * columns, -1)
        patches = self.painter(codes).view(-1, rows, columns, PATCH, PATCH * channels)
        image = patches.transpose(2, 3).reshape(-1, rows * PATCH, columns * PATCH, channels)
        return image[:, :height, :width].permute(0, 3, 1, 2) + 0.5


class Decoder(nn.Module):
    """Predicts every leaf of what `inputs` gives for the observations of `space`."""

    def __init__(self, state_size: int, hidden: tuple[int, ...], inputs: Inputs, space: Space) -> None:
        super().__init__()
        self.paths = inputs.paths
        # A list, since they belong to `inputs`.
        self._converters: list[Any] = list(inputs.converters)
        self.shapes = [each.shape for each in self._converters]
        self._are_bits = [
            isinstance(converter, Numbers) and _holds_bits(leaf)
            for (_, leaf), converter in zip(spaces.leaves(space), self._converters, strict=True)
        ]
        self.trunk = MLP(state_size, hidden[:-1], hidden[-1], activation="silu", layer_norm=True)
        self.heads = nn.ModuleList(
            PatchDecoder(hidden[-1], each.shape)
            if isinstance(each, Pixels)
            else MLP(hidden[-1], (), math.prod(each.shape), output_gain=0.1)
            for each in self._converters
        )

    def forward(self, states: Tensor) -> Tree:
        leaves = zip(self._outputs(states), self._converters, self._are_bits, strict=True)
        decoded = [convert(output.sigmoid()) if is_bits else output for output, convert, is_bits in leaves]
        return spaces.assemble(self.paths, decoded)

    def losses(self, states: Tensor, inputs: Tree, raw: Tree) -> Tensor:
        """For each row: the cross-entropy of its bits, and the squared error of all else."""
        losses = []
        for index, (path, output) in enumerate(zip(self.paths, self._outputs(states), strict=True)):
            if self._are_bits[index]:
                # Standardised, a bit that is seldom set would outweigh all others.
                errors = binary_cross_entropy(output, spaces.at(raw, path).reshape(output.shape).float())
            else:
                weight = NUMBER_WEIGHT if isinstance(self._converters[index], Numbers) else 1.0
                errors = weight * (output - spaces.at(inputs, path)).square()
            losses.append(errors.sum(tuple(range(1, errors.dim()))))
        return torch.stack(losses).sum(0)

    def _outputs(self, states: Tensor) -> list[Tensor]:
        features = self.trunk(states)
        features = functional.silu(functional.layer_norm(features, features.shape[1:]))
        return [
            head(features).reshape(-1, *shape) for head, shape in zip(self.heads, self.shapes, strict=True)
        ]


def _holds_bits(leaf: Any) -> bool:
    if isinstance(leaf, MultiBinary):
        return True
    return leaf.dtype.kind != "f" and leaf.low.min() >= 0 and leaf.high.max() <= 1


def restore(inputs: Inputs, decoded: Tree, space: Space) -> Tree:
    """The raw observations that are nearest to these floats: it undoes `inputs`."""
    leaves = []
    for (path, leaf), converter in zip(spaces.leaves(space), inputs.converters, strict=True):
        values = spaces.at(decoded, path)
        if isinstance(converter, OneHot):
            counts, starts = spaces.categories(leaf)
            choices = [
                own.argmax(1) + start for own, start in zip(values.split(counts, dim=1), starts, strict=True)
            ]
            leaves.append(torch.stack(choices, dim=1).reshape(-1, *leaf.shape))
        elif isinstance(converter, Pixels):
            leaves.append(_as_member(leaf, _raw_images(converter, values, leaf.shape)))
        else:
            leaves.append(_as_member(leaf, _raw_numbers(converter, values).reshape(-1, *leaf.shape)))
    return spaces.assemble(inputs.paths, leaves)


def uncentered(converter: Pixels, images: Tensor) -> Tensor:
    background = converter.background
    return images if background is None else images / background.scale + background.mean


def _raw_images(converter: Pixels, images: Tensor, shape: tuple[int, ...]) -> Tensor:
    divisor = converter.bound if converter.brightness is None else converter.brightness.divisor
    images = uncentered(converter, images) * divisor
    if not converter.channels_last:
        return images.reshape(-1, *shape)
    return images.reshape(-1, *shape[:-3], shape[-1], *shape[-3:-1]).movedim(-3, -1)


def _raw_numbers(converter: Any, values: Tensor) -> Tensor:
    normalizer = converter.normalizer
    if normalizer is None:
        return values
    # A number that has never varied stays as it is.
    return torch.where(normalizer.variance > 0, values.flatten(1) / normalizer.scale, 0.0) + normalizer.mean


def _as_member(leaf: Any, values: Tensor) -> Tensor:
    low, high = (leaf.low, leaf.high) if isinstance(leaf, Box) else (0, 1)
    values = values.clamp(*(values.new_tensor(np.asarray(bound, np.float32)) for bound in (low, high)))
    dtype = spaces.tensor_dtype(leaf)
    return (values if dtype.is_floating_point else values.round()).to(dtype).contiguous()
