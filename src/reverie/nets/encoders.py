"""Encoders turn an agent's float inputs into `[B, features]`. Each is built with the inputs' space."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.tree import Tree
from reverie.nets.layers import MLP

# Channels, kernel, stride and padding.
NATURE_LAYERS = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
SMALL_IMAGE_LAYERS = ((16, 3, 2, 1), (32, 3, 2, 1))
SMALLEST_NATURE_SIDE = 36


def _holds_pixels(leaf: Space) -> bool:
    return isinstance(leaf, Box) and len(leaf.shape) == 3 and leaf.is_bounded()


class Identity(nn.Module):
    """Flattens every leaf and puts them side by side."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.paths = [path for path, _ in spaces.leaves(space)]
        self.size = sum(math.prod(leaf.shape) for _, leaf in spaces.leaves(space))

    def forward(self, inputs: Tree) -> Tensor:
        if isinstance(inputs, Tensor):
            return inputs.flatten(1)
        return torch.cat([spaces.at(inputs, path).flatten(1) for path in self.paths], dim=1)


class MLPEncoder(nn.Module):
    def __init__(self, space: Space, *, hidden: tuple[int, ...] = (64,)) -> None:
        super().__init__()
        if not hidden or min(hidden) < 1:
            raise ReverieError(f"encoder.hidden needs one or more widths of at least 1, not {hidden}.")
        self.flatten = Identity(space)
        self.layers = MLP(self.flatten.size, hidden[:-1], hidden[-1], output_gain=math.sqrt(2))

    def forward(self, inputs: Tree) -> Tensor:
        return self.layers(self.flatten(inputs)).relu()


class Nature(nn.Module):
    """The convolutions of Mnih et al. 2015. An image too small for them gets two 3x3 layers."""

    def __init__(self, space: Space, *, features: int = 256) -> None:
        super().__init__()
        if not _holds_pixels(space):
            raise ReverieError("The encoder 'nature' needs one image. Use 'auto' for other observations.")
        if features < 1:
            raise ReverieError(f"encoder.features must be at least 1, not {features}.")
        channels, *sides = spaces.shape_of(space)
        plan = NATURE_LAYERS if min(sides) >= SMALLEST_NATURE_SIDE else SMALL_IMAGE_LAYERS
        layers: list[nn.Module] = []
        for width, kernel, stride, padding in plan:
            layers += [
                _orthogonal(nn.Conv2d(channels, width, kernel, stride, padding)),
                nn.ReLU(inplace=True),
            ]
            sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            channels = width
        projection = _orthogonal(nn.Linear(channels * math.prod(sides), features))
        self.layers = nn.Sequential(*layers, nn.Flatten(), projection, nn.ReLU(inplace=True))

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image)


def _orthogonal(layer: Any) -> nn.Module:
    nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer


class Combined(nn.Module):
    """An image encoder for each image, and the other leaves as they are."""

    def __init__(self, space: Space, *, features: int = 256) -> None:
        super().__init__()
        self.paths = [path for path, _ in spaces.leaves(space)]
        self.encoders = nn.ModuleList(
            Nature(leaf, features=features) if _holds_pixels(leaf) else Identity(leaf)
            for _, leaf in spaces.leaves(space)
        )

    def forward(self, inputs: Tree) -> Tensor:
        pairs = zip(self.paths, self.encoders, strict=True)
        return torch.cat([encode(spaces.at(inputs, path)) for path, encode in pairs], dim=1)


ENCODERS = {"auto": None, "identity": Identity, "mlp": MLPEncoder, "nature": Nature, "combined": Combined}


def usual_encoder(space: Space) -> str:
    if _holds_pixels(space):
        return "nature"
    return "combined" if any(_holds_pixels(leaf) for _, leaf in spaces.leaves(space)) else "identity"


def build_encoders(choice: Part, space: Space, count: int) -> tuple[Sequence[nn.Module], int]:
    """`count` encoders and their number of features. A user's weights are copied, never drawn again."""
    first = choice.build(space)
    if not isinstance(first, nn.Module):
        raise ReverieError(f"The encoder {choice.name} is a {type(first).__name__}, not a torch.nn.Module.")
    features = _count_features(first, choice.name, space)
    others = [choice.build(space) for _ in range(count - 1)]
    return [first, *[copy.deepcopy(first) if other is first else other for other in others]], features


@torch.no_grad()
def _count_features(encoder: nn.Module, name: str, space: Space) -> int:
    device = next(encoder.parameters(), torch.empty(0)).device
    try:
        features = encoder.eval()(spaces.blank(space, 2, device))
    except (RuntimeError, TypeError, KeyError, IndexError) as error:
        raise ReverieError(f"The encoder {name} failed on a batch of inputs from {space}: {error}") from error
    if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
        found = getattr(features, "shape", type(features).__name__)
        raise ReverieError(f"The encoder {name} must give [batch, features], but gave {found} for 2 rows.")
    return features.shape[1]
