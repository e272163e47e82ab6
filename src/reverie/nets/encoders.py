"""Encoders turn an agent's float inputs into `[B, features]`. Each is built with the inputs' space."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.tree import Tree
from reverie.nets.image_encoders import Impala, Nature, Pathak, Tassa, holds_pixels
from reverie.nets.layers import MLP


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
    """Linear layers on the flattened leaves.

    `hidden`: Their widths.
    """

    def __init__(self, space: Space, *, hidden: tuple[int, ...] = (64,)) -> None:
        super().__init__()
        if not hidden or min(hidden) < 1:
            raise ReverieError(f"encoder.hidden needs one or more widths of at least 1, not {hidden}.")
        self.flatten = Identity(space)
        self.layers = MLP(self.flatten.size, hidden[:-1], hidden[-1], output_gain=math.sqrt(2))

    def forward(self, inputs: Tree) -> Tensor:
        return self.layers(self.flatten(inputs)).relu()


class Combined(nn.Module):
    """An image encoder for each image, and the other leaves as they are.

    `features`: The features of each image.
    `image`: The encoder of each image.
    """

    def __init__(
        self,
        space: Space,
        *,
        features: int = 256,
        image: Literal["nature", "impala", "tassa", "pathak"] = "nature",
    ) -> None:
        super().__init__()
        self.paths = [path for path, _ in spaces.leaves(space)]
        self.encoders = nn.ModuleList(
            IMAGE_ENCODERS[image](leaf, features=features) if holds_pixels(leaf) else Identity(leaf)
            for _, leaf in spaces.leaves(space)
        )

    def forward(self, inputs: Tree) -> Tensor:
        pairs = zip(self.paths, self.encoders, strict=True)
        return torch.cat([encode(spaces.at(inputs, path)) for path, encode in pairs], dim=1)


IMAGE_ENCODERS: dict[str, Any] = {"nature": Nature, "impala": Impala, "tassa": Tassa, "pathak": Pathak}
ENCODERS = {"auto": None, "identity": Identity, "mlp": MLPEncoder, **IMAGE_ENCODERS, "combined": Combined}


def usual_encoder(space: Space, for_an_image: str = "nature") -> str:
    if holds_pixels(space):
        return for_an_image
    return "combined" if any(holds_pixels(leaf) for _, leaf in spaces.leaves(space)) else "identity"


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
