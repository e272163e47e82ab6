"""A user's arrays of experience as trajectories, checked against an env's spaces."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.errors import ReverieError, warn
from reverie.core.records import Spec
from reverie.core.tree import Tree, find_non_finite
from reverie.nets.actions import ACTION_SLACK
from reverie.storage.trajectories import Trajectory

# Minari's names, each with those of D4RL and of other libraries.
NAMES = {
    "observations": ("observation", "obs"),
    "actions": ("action",),
    "rewards": ("reward",),
    "next_observations": ("next_observation", "next_obs"),
    "terminations": ("terminated", "terminals"),
    "truncations": ("truncated", "timeouts"),
    "dones": ("done",),
    "infos": (),
}
MAX_PADDED_FRACTION = 0.1


class RowError(ReverieError):
    """A caller that knows the rows by other numbers can say it anew."""

    def __init__(self, row: int, name: str, cause: str) -> None:
        super().__init__(f"row {row} of its {name} {cause}")
        self.row = row
        self.cause = cause


def from_arrays(given: Mapping[str, Any], spec: Spec, *, outcomes: bool) -> Iterator[Trajectory]:
    """Rows in time order, of one episode or of many. Without `outcomes`, only the actions' causes matter."""
    columns = named_columns(given, outcomes)
    action = actions(spec, columns["actions"], "actions")
    count = tree.count_rows(action)
    if not count:
        return
    obs = observations(spec, columns["observations"], "observations")
    reward = _numbers(columns, "rewards", count)
    ended, cut, done = (
        _numbers(columns, name, count) != 0 for name in ("terminations", "truncations", "dones")
    )
    if "terminations" not in columns:
        ended = done & ~cut
    cut |= done & ~ended
    steps = {"action": action, "reward": reward, "cont": (~ended).float()}
    info = _info(columns.get("infos") or {}, spec, tree.count_rows(obs))
    if tree.count_rows(obs) == count + 1 and "next_observations" not in columns:
        if cut[:-1].any():
            raise ReverieError("a truncation lies before the last row, so it needs next_observations")
        yield Trajectory(obs=obs, info=info, **steps)
        return
    if tree.count_rows(obs) != count:
        raise ReverieError(f"it has {count:,} actions, but {tree.count_rows(obs):,} observations")
    ends = ended | cut
    following = _following(columns, spec, obs, ends, bool(outcomes and ended.any()))
    for start, stop in pairwise([0, *(ends.nonzero().squeeze(1) + 1).tolist()]):
        rows = torch.arange(start, stop)
        seen = tree.take(obs, rows)
        if following is None and outcomes:
            # What the last action led to is unknown.
            yield Trajectory(obs=seen, info=tree.take(info, rows), **tree.take(steps, rows[:-1]))
            continue
        final = tree.take(obs if following is None else following, rows[-1:])
        shown = tree.map_leaves(
            lambda values: torch.cat([values, torch.ones_like(values[:1])]), tree.take(info, rows)
        )
        yield Trajectory(obs=tree.concatenate(seen, final), info=shown, **tree.take(steps, rows))


def _following(columns: dict[str, Any], spec: Spec, obs: Tree, ends: Tensor, needed: bool) -> Tree:
    """The next observations, if they are given. `ends` gains the rows after which the data jumps."""
    ends[-1] = True
    if "next_observations" not in columns:
        if needed:
            raise ReverieError("it has terminations, so it needs next_observations for the episodes' ends")
        return None
    following = observations(spec, columns["next_observations"], "next_observations")
    if tree.count_rows(following) != len(ends):
        raise ReverieError(
            f"it has {len(ends):,} actions, but {tree.count_rows(following):,} next_observations"
        )
    for after, before in zip(tree.leaves(following), tree.leaves(obs), strict=True):
        ends[:-1] |= (after != before.roll(-1, dims=0)).reshape(len(ends), -1).any(1)[:-1]
    return following


def named_columns(given: Mapping[str, Any], outcomes: bool) -> dict[str, Any]:
    spelled = {str(name).strip().lower(): name for name in given}
    columns = {}
    for name, others in NAMES.items():
        found = [spelled[spelling] for spelling in (name, *others) if spelling in spelled]
        if len(found) > 1:
            raise ReverieError(f"it has both {found[0]} and {found[1]}")
        if found:
            columns[name] = given[found[0]]
    for name in ("observations", "actions", *["rewards"] * outcomes):
        if name not in columns:
            raise ReverieError(f"it has no {name}, only: {', '.join(map(str, given)) or 'nothing'}")
    if "dones" in columns and not {"terminations", "truncations"} & set(columns):
        raise ReverieError("its dones do not say how episodes ended: name them terminations or truncations")
    return columns


def observations(spec: Spec, given: Any, name: str) -> Tree:
    """Where the env stacks frames, single frames will do too."""
    obs = _tensors(spec.observation_space, given, name, single_frames=spec.frame_stack > 1)
    for path, leaf in spaces.leaves(spec.observation_space):
        if isinstance(leaf, Discrete | MultiDiscrete):
            values = spaces.at(obs, path)
            stacked = values.dim() > len(spaces.shape_of(leaf))
            _check_range(leaf, values if stacked else values.unsqueeze(1), spaces.label(name, path))
    return obs


def _tensors(space: Space, given: Any, name: str, single_frames: bool = False) -> Tree:
    try:
        arrays = spaces.to_arrays(space, given, f"array of {name}")
    except ReverieError as error:
        raise ReverieError(str(error)[0].lower() + str(error)[1:].rstrip(".")) from None
    paths = [path for path, _ in spaces.leaves(space)]
    leaves = []
    for path, leaf in spaces.leaves(space):
        array = np.atleast_1d(spaces.at(arrays, path))
        shape = spaces.shape_of(leaf)
        if not len(array) or {array.shape[1:], shape} == {(), (1,)}:
            array = array.reshape(len(array), *shape)
        elif single_frames and array.ndim == 1 and shape[1:] == (1,):
            array = array[:, None]
        if array.shape[1:] != shape and not (single_frames and array.shape[1:] == shape[1:]):
            raise ReverieError(
                f"its {spaces.label(name, path)} have the shape {array.shape[1:]}, "
                f"but the env's space is {leaf}"
            )
        leaves.append(torch.from_numpy(array))
    if len({len(leaf) for leaf in leaves}) > 1:
        raise ReverieError(f"the parts of its {name} differ in length")
    return _finite(spaces.assemble(paths, leaves), name)


def _numbers(columns: dict[str, Any], name: str, count: int) -> Tensor:
    if name not in columns:
        return torch.zeros(count)
    values = _tensors(Box(-np.inf, np.inf, ()), columns[name], name)
    if len(values) != count:
        raise ReverieError(f"it has {count:,} actions, but {len(values):,} {name}")
    return values


def _finite(values: Tree, name: str) -> Tree:
    if tree.count_rows(values) and (fault := find_non_finite(values, name)):
        raise ReverieError(f"row {fault[1]} of its {fault[0]} holds {fault[2]}")
    return values


def actions(spec: Spec, given: Any, name: str) -> Tree:
    action = _tensors(spec.action_space, given, name)
    for path, leaf in spaces.leaves(spec.action_space):
        _check_range(leaf, spaces.at(action, path), spaces.label(name, path))
    return action


def _check_range(leaf: Any, values: Tensor, name: str) -> None:
    if isinstance(leaf, Box):
        slack = ACTION_SLACK * (leaf.high.astype(float) - leaf.low)
        low, high = leaf.low - slack, leaf.high + slack
    elif isinstance(leaf, MultiBinary):
        low, high = 0, 1
    else:
        low, high = leaf.start, leaf.start + (leaf.n if isinstance(leaf, Discrete) else leaf.nvec) - 1
    outside = (values.numpy() < low) | (values.numpy() > high)
    if outside.any():
        row = int(outside.reshape(len(outside), -1).any(1).argmax())
        raise RowError(
            row,
            name,
            f"is {values[row].tolist()}, outside the env's space {leaf}"
            + ", or its action_bounds" * (name == "actions"),
        )


def _info(infos: Mapping[str, Any], spec: Spec, rows: int) -> dict[str, Tensor]:
    """The masks, and the numbers that the run logs, if there is one for each observation."""
    kept = {key: infos[key] for key in spec.info_keys if np.shape(infos.get(key, ())) == (rows,)}
    info = {key: torch.tensor(np.asarray(values, np.float32)) for key, values in kept.items()}
    if masks.KEY in infos and masks.choice_counts(spec.action_space):
        info[masks.KEY] = torch.from_numpy(masks.flat_mask(spec.action_space, infos[masks.KEY], (rows,)))
    return info


def check_stacks(trajectories: Sequence[Trajectory], spec: Spec) -> None:
    """A replay keeps single frames, and pads at the start of each piece, even one from mid-episode."""
    if spec.frame_stack == 1:
        return
    cut = [each for each in trajectories if _starts_in_mid_episode(each, spec)]
    padded = sum(min(len(each), spec.frame_stack - 1) for each in cut)
    if padded > MAX_PADDED_FRACTION * sum(map(len, trajectories)):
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


def unmask_taken_actions(trajectories: Sequence[Trajectory], space: Space) -> None:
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
