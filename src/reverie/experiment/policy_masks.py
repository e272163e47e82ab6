"""Where a trained policy finds the action masks that it obeyed in training."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Tuple
from torch import Tensor, nn

from reverie.core import masks, spaces
from reverie.core.records import Spec
from reverie.core.tree import Tree


class ObservedMask(nn.Module):
    """Reads the mask from `obs["action_mask"]`. Of a stack of frames, the newest has it."""

    def __init__(self, spec: Spec, sizes: dict[spaces.Path, int]) -> None:
        super().__init__()
        self.sizes = sizes
        """The leaves that make up the mask, in its order, and their numbers in one frame."""
        self.counts = masks.choice_counts(spec.action_space)

    def forward(self, obs: Tree) -> Tensor:
        columns = []
        for path, size in self.sizes.items():
            leaf = spaces.at(obs, path)
            columns.append(leaf.reshape(leaf.shape[0], -1)[:, -size:] != 0)
        components = torch.cat(columns, dim=1).split(self.counts, dim=1)
        # A final state, or that of a player who waits, allows nothing. There any action will do.
        return torch.cat([each | ~each.any(1, keepdim=True) for each in components], dim=1)


def observed_mask(spec: Spec, settings: Mapping[str, Any]) -> ObservedMask | None:
    """None unless the observation holds a mask of the actions, and training did not ignore masks."""
    space = (spaces.children(spec.observation_space) or {}).get(masks.KEY)
    if space is None or not settings.get("action_masks", True):
        return None
    leaves = dict(spaces.leaves(spec.observation_space))
    paths = _paths(spec.action_space, space, (masks.KEY,))
    sizes = {path: math.prod(leaves[path].shape) // spec.frame_stack for path in paths}
    width = sum(masks.choice_counts(spec.action_space))
    return ObservedMask(spec, sizes) if width and sum(sizes.values()) == width else None


def _paths(actions: Space, mask: Space, path: spaces.Path) -> list[spaces.Path]:
    """In the order in which `masks.flat_mask` reads a nested mask."""
    parts = spaces.children(actions)
    given = spaces.children(mask)
    if given is None:
        return [path]
    if parts is None:
        pairs = [(actions, key) for key in given]
    else:
        keys = dict(zip(parts, given, strict=False)) if isinstance(mask, Tuple) else {k: k for k in given}
        wanted = [key for key in sorted(parts) if key in keys and masks.choice_counts(parts[key])]
        pairs = [(parts[key], keys[key]) for key in wanted]
    return [found for part, key in pairs for found in _paths(part, given[key], (*path, key))]
