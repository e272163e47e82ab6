"""Action masks. Inside Reverie a mask is `[N, width]` bools: one for each choice of each discrete component.

A MultiBinary has two for each bit, off and then on. A Box has none. Leaves come in the order of their keys.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.records import Step

KEY = "action_mask"
ALLOWS_NOTHING = f"An {KEY} allows no action in a state that is not final. Allow one, or end the episode."
# Finite, so that a probability of 0 times its logarithm is 0.
FORBIDDEN = -1e30


def mask_of(step: Step) -> Tensor | None:
    return step.info.get(KEY)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`[N, width]` scores with those of forbidden choices far below any other."""
    return scores if mask is None else torch.where(mask, scores, FORBIDDEN)


def or_all(mask: Tensor) -> Tensor:
    """A storage holds zeros for the rows from before an env's first mask."""
    return mask | ~mask.any(-1, keepdim=True)


def choice_counts(space: Space) -> list[int]:
    """The number of choices of each discrete component."""
    counts: list[int] = []
    for _, leaf in spaces.leaves(space):
        if isinstance(leaf, MultiBinary):
            counts += [2] * int(np.prod(leaf.shape))
        elif not isinstance(leaf, Box):
            counts += spaces.categories(leaf)[0]
    return counts


def allows(space: Space, mask: Tensor, action: Any) -> Tensor:
    """For each row, whether its mask allows every choice of its action."""
    choices = []
    for path, leaf in spaces.leaves(space):
        if not isinstance(leaf, Box):
            first = 0 if isinstance(leaf, MultiBinary) else torch.tensor(spaces.categories(leaf)[1])
            choices.append(spaces.at(action, path).reshape(len(mask), -1).long().cpu() - first)
    starts = torch.tensor([0, *choice_counts(space)[:-1]]).cumsum(0)
    return mask.gather(1, (torch.cat(choices, dim=1) + starts).to(mask.device)).bool().all(1)


def flat_mask(space: Space, given: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
    """A user's mask, flat or nested as the space is, as `[*rows, width]` bools."""
    width = sum(choice_counts(space))
    try:
        flat = _flatten(space, given, rows)
    except (TypeError, ValueError, KeyError, IndexError):
        flat = None
    if flat is None or flat.shape[-1] != width or not ((flat == 0) | (flat == 1)).all():
        each = f"each of {rows[0]} observations" if rows else "an observation"
        raise ReverieError(
            f"For the action space {space}, an {KEY} has {width} zeros or ones for {each}: "
            f"one for each choice, and two for each bit of a MultiBinary. This one is {given!r:.100}."
        )
    return flat.astype(bool)


def _flatten(space: Space, given: Any, rows: tuple[int, ...]) -> np.ndarray:
    parts = spaces.children(space)
    if parts is not None and isinstance(given, Mapping | tuple):
        named = given if isinstance(given, Mapping) else dict(zip(parts, given, strict=True))
        wanted = [key for key in sorted(parts) if choice_counts(parts[key])]
        return np.concatenate([_flatten(parts[key], named[key], rows) for key in wanted], axis=-1)
    if isinstance(given, tuple) and np.ndim(given[0]) > len(rows):
        # Gymnasium's form for a MultiDiscrete: an array for each component.
        return np.concatenate([_flatten(space, item, rows) for item in given], axis=-1)
    array = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    if array.shape[: len(rows)] != rows:
        raise ValueError
    return array.reshape(*rows, -1)


class Choices(nn.Module):
    """Which component of an action each column of a mask belongs to."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        counts = choice_counts(space)
        self.components = len(counts)
        self.width = sum(counts)
        component = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts, dtype=torch.int64))
        self.component = nn.Buffer(component, persistent=False)

    def highest(self, scores: Tensor) -> Tensor:
        """For each column of `[N, width]` floats, the highest in its component."""
        index = self.component.expand_as(scores)
        best = scores.new_zeros(len(scores), self.components)
        return best.scatter_reduce(1, index, scores, "amax", include_self=False).gather(1, index)

    def checked(self, mask: Any, deciding: Tensor) -> Tensor:
        """The mask as bools. Where no decision is due, a component that allows nothing allows all."""
        self.check_shape(mask, len(deciding))
        mask, is_stuck = self.mended(mask, deciding)
        if is_stuck:
            raise ReverieError(ALLOWS_NOTHING)
        return mask

    def check_shape(self, mask: Any, rows: int) -> None:
        if not isinstance(mask, Tensor) or mask.shape != (rows, self.width):
            found = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ReverieError(f"The {KEY} must be a tensor of shape {(rows, self.width)}, not {found}.")

    def mended(self, mask: Tensor, deciding: Tensor) -> tuple[Tensor, Tensor]:
        """What `checked` gives, and whether it would refuse."""
        mask = mask != 0
        stuck = self.highest(mask.float()) == 0
        return mask | stuck, (stuck.any(1) & deciding).any()
