"""Between an env's action units and the -1 to 1 that networks work in."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.tree import Tree
from reverie.nets.features import LARGEST_BOUND, Numbers, OneHot

# Of an action's range: what rounding may put outside its bounds.
ACTION_SLACK = 1e-4
# float32 holds every integer up to here.
EXACT_INTEGERS = 2**24
# The largest float32 that int64 holds.
CASTABLE = float(2**63 - 2**39)


def bounded(leaf: Box) -> np.ndarray:
    return np.abs([leaf.low, leaf.high], dtype=float).max(0) < LARGEST_BOUND


def check_bounded(leaf: Box, user: str = "A squashed policy") -> None:
    if not bounded(leaf).all():
        index = int(np.argmin(bounded(leaf)))
        raise ReverieError(
            f"{user} needs finite action bounds, but dimension {index} goes from "
            f"low={leaf.low.flat[index]} to high={leaf.high.flat[index]}. Bound the action space, "
            "as by action_bounds, or use ppo, trpo or me-trpo with the default distribution."
        )


def _constant(values: np.ndarray) -> Tensor:
    return nn.Buffer(torch.tensor(np.ravel(values).astype(float)).float(), persistent=False)


class BoxScale(nn.Module):
    """Maps a Box's bounds to -1 and 1. A dimension that lacks a bound keeps its units."""

    lowest: Tensor
    highest: Tensor

    def __init__(self, leaf: Box) -> None:
        super().__init__()
        self.action_shape = spaces.shape_of(leaf)
        self.shape = (math.prod(leaf.shape),)
        self.dtype = spaces.tensor_dtype(leaf)
        finite = bounded(leaf)
        low = np.where(finite, leaf.low, -1.0).astype(float)
        high = np.where(finite, leaf.high, 1.0).astype(float)
        self.low = _constant(leaf.low)
        self.high = _constant(leaf.high)
        self.center = _constant(np.clip((low + high) / 2, leaf.low, leaf.high))
        self.half_range = _constant(np.where(high > low, (high - low) / 2, 1.0))
        self.has_wide_integers = (
            leaf.dtype.kind in "iu" and np.abs([leaf.low, leaf.high], dtype=float).max() > EXACT_INTEGERS
        )
        if self.has_wide_integers:
            for name, bound in {"lowest": leaf.low, "highest": leaf.high}.items():
                exact = [min(each, np.iinfo(np.int64).max) for each in np.ravel(bound).tolist()]
                self.register_buffer(name, torch.tensor(exact), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        return (action.reshape(-1, *self.shape).float() - self.center) / self.half_range

    def action(self, unit: Tensor) -> Tensor:
        """The member of the Box that is nearest to `unit`."""
        action = torch.addcmul(self.center, unit, self.half_range).clamp(self.low, self.high)
        if self.has_wide_integers:
            action = self.whole(action).to(self.dtype)
        elif self.dtype != torch.float32:
            action = action.round().to(self.dtype)
        return action.reshape(-1, *self.action_shape)

    def whole(self, action: Tensor) -> Tensor:
        """`[B, size]` floats as int64. In float32 a wide bound may round outwards, even beyond its type."""
        return action.round().clamp(-CASTABLE, CASTABLE).long().clamp(self.lowest, self.highest)


class ActionFeatures(nn.Module):
    """Actions as one vector for a critic or a model: Boxes from -1 to 1, choices one-hot."""

    def __init__(self, space: Space, only: list[spaces.Path] | None = None) -> None:
        super().__init__()
        leaves = dict(spaces.leaves(space))
        self.paths = list(leaves) if only is None else only
        converters = [_converter(leaves[path]) for path in self.paths]
        self.converters = nn.ModuleList(converters)
        self.sizes = [math.prod(converter.shape) for converter in converters]
        self.size = sum(self.sizes)

    def forward(self, action: Tree) -> Tensor:
        pairs = zip(self.paths, self.converters, strict=True)
        columns = [convert(spaces.at(action, path)).flatten(1) for path, convert in pairs]
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)

    def action(self, units: Tensor) -> Tree:
        """The way back, where every leaf is a Box. Numbers beyond -1 and 1 are clipped."""
        boxes: Any = self.converters
        pairs = zip(boxes, units.split(self.sizes, dim=1), strict=True)
        return spaces.assemble(self.paths, [box.action(own) for box, own in pairs])


class PastActions(nn.Module):
    """A history of `length` actions: `[B, length, size]` features, oldest first.

    Before an episode's start it holds the blank action: the nearest to 0, and the first of any choices.
    """

    def __init__(self, space: Space, length: int) -> None:
        super().__init__()
        self.features = ActionFeatures(space)
        blank = self.features(spaces.blank(space, 1, torch.device("cpu")))
        self.padding = nn.Buffer(blank.expand(length, -1).clone(), persistent=False)

    @property
    def space(self) -> Box:
        return Box(-np.inf, np.inf, tuple(self.padding.shape))

    def blank(self, n: int) -> Tensor:
        return self.padding.repeat(n, 1, 1)

    def cleared(self, history: Tensor, first: Tensor) -> Tensor:
        return torch.where(first.view(-1, 1, 1), self.padding, history)

    def pushed(self, history: Tensor, action: Tree) -> Tensor:
        return torch.cat([history, self.features(action).unsqueeze(1)], dim=1)[:, 1:]

    def of_episode(self, actions: Tree) -> Tensor:
        """The history at each of the T + 1 observations around an episode's T actions."""
        padded = torch.cat([self.padding, self.features(actions)])
        return padded.unfold(0, len(self.padding), 1).transpose(1, 2).contiguous()


def _converter(leaf: Space) -> BoxScale | Numbers | OneHot:
    if isinstance(leaf, Box):
        return BoxScale(leaf)
    if isinstance(leaf, MultiBinary):
        return Numbers(leaf, normalize=False)
    return OneHot(leaf)  # type: ignore[arg-type]
