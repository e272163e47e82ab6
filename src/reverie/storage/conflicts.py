"""Where recorded steps, though well formed, say something that a storage or an agent would take wrongly."""

from collections.abc import Sequence

import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.errors import ReverieError, warn
from reverie.core.records import Spec
from reverie.core.tree import Tree
from reverie.storage.trajectories import Trajectory

MOST_PADDED_SHARE = 0.1


def check_stacks(trajectories: Sequence[Trajectory], spec: Spec) -> None:
    """A replay keeps single frames, and pads at the start of each piece, even one from mid-episode."""
    if spec.frame_stack == 1:
        return
    cut = [each for each in trajectories if _starts_in_mid_episode(each, spec)]
    padded = sum(min(len(each), spec.frame_stack - 1) for each in cut)
    if padded > MOST_PADDED_SHARE * sum(map(len, trajectories)):
        raise ReverieError(
            f"{padded:,} of its stacks would lose their older frames. The rows must be in time order, from "
            f"each episode's start, with {spec.frame_padding} padding"
        )
    if padded:
        warn(f"{len(cut):,} demos begin in mid-episode, so {padded:,} stacks lose their older frames.")


def _starts_in_mid_episode(trajectory: Trajectory, spec: Spec) -> bool:
    for path, leaf in spaces.leaves(spec.observation_space):
        first = spaces.at(trajectory.obs, path)[0]
        if first.dim() == len(spaces.shape_of(leaf)):
            padding = 0 if spec.frame_padding == "zero" else first[-1]
            if (first[:-1] != padding).any():
                return True
    return False


def allow_what_was_taken(trajectories: Sequence[Trajectory], space: Space) -> None:
    """Some envs let a masked action through. Its probability would be 0, and its loss without bound."""
    forbidden = 0
    for trajectory in trajectories:
        if masks.KEY in trajectory.info:
            allowed = trajectory.info[masks.KEY].clone()
            taken = _as_mask(space, trajectory.action)
            forbidden += int((taken & ~allowed[:-1]).any(1).sum())
            allowed[:-1] |= taken
            trajectory.info[masks.KEY] = allowed
    if forbidden:
        warn(f"{forbidden:,} actions of the demos break their own action mask. They count as allowed.")


def _as_mask(space: Space, action: Tree) -> Tensor:
    columns = []
    for path, leaf in spaces.leaves(space):
        if isinstance(leaf, Box):
            continue
        values = spaces.at(action, path).reshape(tree.count_rows(action), -1)
        counts = masks.choice_counts(leaf)
        starts = [0] * len(counts) if isinstance(leaf, MultiBinary) else spaces.categories(leaf)[1]
        for chosen, count, start in zip(values.T, counts, starts, strict=True):
            columns.append(chosen.unsqueeze(1) == start + torch.arange(count))
    return torch.cat(columns, dim=1)
