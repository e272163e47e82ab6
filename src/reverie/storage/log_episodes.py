"""A log's rows as trajectories, and the spaces that they imply."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.nets.outliers import usual_range
from reverie.storage.arrays import RowError, actions, observations
from reverie.storage.logs import Log
from reverie.storage.trajectories import Trajectory

MOST_PIECES = 1_000_000
MOST_CHOICES = 20


class LogEpisodes:
    """A row holds an observation, the action on it, and what that earned. The next row shows where it led.

    A piece is a run of steps that no empty cell breaks. A row that has only its observation can end one.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        columns = log.columns
        has_label = log.episodes >= 0
        has_obs = self._are_filled(columns.obs) & has_label
        is_whole = self._are_filled(log.values) & has_label
        self.gaps = int((~is_whole).sum())
        """The rows that have an empty cell."""
        is_marked = np.zeros_like(has_label)
        if columns.terminated:
            is_marked = np.nan_to_num(log.values[columns.terminated]) != 0
        labelled = np.maximum.accumulate(np.where(has_label, np.arange(len(has_label)), 0))
        labels = log.episodes[labelled]
        begins = np.r_[True, (labels[1:] != labels[:-1]) | is_marked[:-1]]
        self.longest = int(np.diff(np.flatnonzero(np.r_[begins, True])).max())
        """The rows of the longest episode, its gaps included."""
        self._goes_on = is_whole & _next(has_obs & ~begins)
        # Some logs mark the end on a last row that has no action.
        is_final = is_marked & ~self._are_filled(columns.action)
        self._is_terminal = (is_whole & is_marked) | (self._goes_on & _next(is_final))
        self._is_step = self._goes_on | self._is_terminal
        self._check_enough(int(begins.sum()), len(np.unique(labels)))

    def _are_filled(self, names: Any) -> np.ndarray:
        return ~np.logical_or.reduce([np.isnan(self.log.values[name]) for name in names])

    def _check_enough(self, episodes: int, labels: int) -> None:
        log, steps = self.log, int(self._is_step.sum())
        rows = len(log.lines)
        if 2 * steps >= rows:
            return
        start = f"only {steps:,} of its {rows:,} rows make a step"
        if 2 * episodes > rows and episodes > labels:
            raise ReverieError(
                f"{start}, as its episodes take turns. Sort it by {log.columns.episode}, then by time"
            )
        if 2 * episodes > rows:
            raise ReverieError(f"{start}, as nearly each has another {log.columns.episode}")
        if not steps:
            empty = {name: int(np.isnan(values).sum()) for name, values in log.values.items()}
            empty[log.columns.episode] = int((log.episodes < 0).sum())
            name = max(empty, key=empty.__getitem__)
            raise ReverieError(f"{start}. The column {name} is empty in {empty[name]:,}")

    def spaces(self, may_choose: bool) -> tuple[Space, Space]:
        """Of one observation, and of the actions that were logged."""
        columns = self.log.columns
        rows = np.flatnonzero(self._is_step)
        taken = self.log.matrix(columns.action)[rows]
        low, high = (end.numpy() for end in usual_range(torch.from_numpy(taken)))
        for row, column in np.argwhere((taken < low) | (taken > high))[:1]:
            raise self.log.fault(
                rows[row],
                f"the {columns.action[column]} {taken[row, column]:g} lies far from all others, and would "
                "stretch the range of the actions. Empty that cell",
            )
        wants_choices = may_choose if columns.discrete is None else columns.discrete
        action_space = logged_actions(taken, wants_choices)
        if columns.discrete and isinstance(action_space, Box):
            raise ReverieError(
                f"discrete actions must be up to {MOST_CHOICES} whole numbers, with none left out"
            )
        return Box(-np.inf, np.inf, (len(columns.obs),)), action_space

    def trajectories(self, spec: Spec) -> list[Trajectory]:
        log, columns = self.log, self.log.columns
        steps = np.flatnonzero(self._is_step)
        is_last = ~(self._goes_on & _next(self._is_step))[steps]
        ends = np.flatnonzero(is_last) + 1
        if len(ends) > MOST_PIECES:
            raise ReverieError(
                f"it has {len(ends):,} episodes and pieces of them, and the limit is {MOST_PIECES:,}"
            )
        # No row shows a terminal state, and no value is asked of it. The one before stands in.
        seen = np.insert(steps, ends, (steps + self._goes_on[steps])[is_last])
        obs = self._as_members(observations, spec, columns.obs, seen, "observation")
        action = self._as_members(actions, spec, columns.action, steps, "action")
        reward = log.values[columns.reward][steps] if columns.reward else np.zeros(len(steps), np.float32)
        outcomes = {
            "reward": torch.from_numpy(reward),
            "cont": torch.from_numpy(~self._is_terminal[steps]).float(),
        }
        starts = np.r_[0, ends[:-1]]
        info = {}
        if columns.cost and spec.cost_key:
            info[spec.cost_key] = torch.from_numpy(np.insert(log.values[columns.cost][steps], starts, np.nan))
        shown, done = {"obs": obs, "info": info}, {"action": action, **outcomes}
        return [
            Trajectory(**_between(shown, start + number, end + number + 1), **_between(done, start, end))
            for number, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True))
        ]

    def _as_members(
        self, convert: Any, spec: Spec, names: tuple[str, ...], rows: np.ndarray, role: str
    ) -> Any:
        """The columns fill the leaves of the space, one after another."""
        space = getattr(spec, f"{role}_space")
        frames = role == "observation" and spec.frame_stack > 1
        shapes = {path: spaces.shape_of(leaf)[frames:] for path, leaf in spaces.leaves(space)}
        sizes = list(map(math.prod, shapes.values()))
        if sum(sizes) != len(names):
            raise ReverieError(
                f"columns names {len(names)} for the {role}, but {space} has {sum(sizes)} numbers"
            )
        parts = np.split(self.log.matrix(names)[rows], np.cumsum(sizes)[:-1], axis=1)
        leaves = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes.values(), strict=True)]
        try:
            return convert(spec, spaces.assemble(list(shapes), leaves), f"{role}s")
        except RowError as error:
            raise self.log.fault(rows[error.row], f"the {role} {error.cause}") from None


def logged_actions(taken: np.ndarray, may_choose: bool) -> Space:
    """A Box from the least to the most, or choices if those are a few whole numbers with none left out."""
    low, high = taken.min(0), taken.max(0)
    counts = high.astype(float) - low + 1
    if may_choose and (counts <= MOST_CHOICES).all() and (counts > 1).any() and (taken % 1 == 0).all():
        used = [len(np.unique(column)) for column in taken.reshape(len(taken), -1).T]
        if used == np.ravel(counts).tolist():
            start = np.ravel(low).astype(int)
            return Discrete(used[0], start=start[0]) if len(used) == 1 else MultiDiscrete(used, start=start)
    return Box(np.asarray(low, np.float32), np.asarray(high, np.float32))


def _next(flags: np.ndarray) -> np.ndarray:
    return np.r_[flags[1:], False]


def _between(columns: dict[str, Any], start: int, end: int) -> dict[str, Any]:
    return tree.map_leaves(lambda leaf: leaf[start:end], columns)
