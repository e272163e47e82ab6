"""Encoders turn an agent's float inputs into `[B, features]`. Each is built with the inputs' space."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.tree import Tree
from reverie.nets.image_encoders import Impala, Nature, Pathak, Tassa, convolution, holds_pixels
from reverie.nets.layers import MLP
from reverie.nets.memory import Recurrent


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


class Board(nn.Module):
    """For each leaf with three axes, of which the shortest holds the planes: 3 x 3 convolutions at full size.

    `channels`: Their widths.
    """

    def __init__(self, space: Space, *, channels: tuple[int, ...] = (32, 32)) -> None:
        super().__init__()
        if not channels or min(channels) < 1:
            raise ReverieError(f"encoder.channels needs one or more widths of at least 1, not {channels}.")
        shapes = {path: spaces.shape_of(leaf) for path, leaf in spaces.leaves(space)}
        self.boards = {path: shape for path, shape in shapes.items() if len(shape) == 3}
        self.others = [path for path in shapes if path not in self.boards]
        if not self.boards:
            raise ReverieError(
                f"The encoder 'board' needs an array with three axes, and there is none in {space}."
            )
        self.stacks = nn.ModuleList()
        for shape in self.boards.values():
            widths = pairwise([min(shape[0], shape[2]), *channels])
            layers = [
                each for pair in widths for each in (convolution(*pair, 3, padding=1), nn.ReLU(inplace=True))
            ]
            self.stacks.append(nn.Sequential(*layers).to(memory_format=torch.channels_last))  # type: ignore[call-overload]

    def forward(self, inputs: Tree) -> Tensor:
        features = [spaces.at(inputs, path).flatten(1) for path in self.others]
        for (path, shape), stack in zip(self.boards.items(), self.stacks, strict=True):
            board = spaces.at(inputs, path)
            planes = board if shape[0] < shape[2] else board.permute(0, 3, 1, 2)
            maps = stack(planes.contiguous(memory_format=torch.channels_last))
            features.append(maps.permute(0, 2, 3, 1).flatten(1))
        return torch.cat(features, dim=1)


IMAGE_ENCODERS: dict[str, Any] = {"nature": Nature, "impala": Impala, "tassa": Tassa, "pathak": Pathak}
ENCODERS = {
    "auto": None,
    "identity": Identity,
    "mlp": MLPEncoder,
    **IMAGE_ENCODERS,
    "combined": Combined,
    "board": Board,
}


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


class Selection(nn.Module):
    """An encoder of some keys of the inputs."""

    def __init__(self, keys: Sequence[str], encoder: nn.Module) -> None:
        super().__init__()
        self.keys = keys
        self.selected = encoder

    def forward(self, inputs: Tree) -> Tensor:
        return self.selected({key: inputs[key] for key in self.keys})


@dataclass(frozen=True)
class Encoding(Part):
    """A choice of encoder, with the memory that follows it and the keys that the policy's must not read."""

    memory: Part
    action_size: int
    critic_only: tuple[str, ...]


def build_acting_and_critic_encoders(
    choice: Part, space: Space, shared: bool
) -> tuple[Sequence[nn.Module], list[int]]:
    """The policy's encoder, then the critics' unless that is `shared`, and their numbers of features."""
    hidden = choice.critic_only if isinstance(choice, Encoding) else ()
    if not hidden:
        encoders, features = build_encoders(choice, space, 1 if shared else 2)
        sizes = [features] * len(encoders)
    elif shared:
        raise ReverieError(
            "critic_only needs an encoder each for actor and critics: "
            "network='separate' on-policy, and shared_encoder=false off-policy."
        )
    else:
        seen = spaces.without(space, hidden)
        (acting,), acting_size = build_encoders(_for_policy(choice, seen), seen, 1)
        (judging,), judging_size = build_encoders(choice, space, 1)
        judging = copy.deepcopy(judging) if judging is acting else judging
        encoders, sizes = [Selection(list(seen.spaces), acting), judging], [acting_size, judging_size]
    if not isinstance(choice, Encoding) or not choice.memory.members:
        return encoders, sizes
    named = zip(("policy", "critic"), encoders, sizes, strict=False)
    recurrent = [Recurrent(*each, choice.memory, choice.action_size) for each in named]
    if len(recurrent) == 2 and recurrent[0].memory is recurrent[1].memory:
        recurrent[1].memory = copy.deepcopy(recurrent[0].memory)
    return recurrent, [each.features for each in recurrent]


def _for_policy(choice: Part, seen: Space) -> Part:
    """If only the critics see images, the policy's leaves stay as they are, and can be exported as such."""
    has_no_image = choice.source is Combined and usual_encoder(seen) == "identity"
    return Part.choose("encoder", ENCODERS, "identity") if has_no_image else choice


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
