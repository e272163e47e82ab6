"""A log's rows as trajectories, and the spaces that they imply."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.storage.arrays import RowError, actions, observations
from reverie.storage.logged_actions import GLITCH, MOST_CHOICES, find_glitch, logged_actions
from reverie.storage.logs import Log
from reverie.storage.trajectories import Trajectory

MOST_PIECES = 1_000_000
# Of the usual time between two rows.
LONGEST_STEP = 1.5
# A cost that is empty more often, and never 0, was left empty for 0.
MOST_EMPTY_COSTS = 0.05


class LogEpisodes:
    """A row holds an observation, the action on it, and what that earned. The next row shows where it led.

    A piece is a run of steps that no empty cell breaks. A row that has only its observation can end one.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        columns = log.columns
        if columns.terminated:
            self._settle_marks(log.values[columns.terminated])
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
        is_late = self._find_pauses(begins)
        self.pauses = int(is_late.sum())
        self._goes_on = is_whole & _next(has_obs & ~begins & ~is_late)
        # Some logs mark the end on a last row that has no action.
        is_final = is_marked & ~self._are_filled(columns.action)
        self._is_terminal = (is_whole & is_marked) | (self._goes_on & _next(is_final))
        self._is_step = self._goes_on | self._is_terminal
        self._check_enough(int(begins.sum()), len(np.unique(labels)))

    def _are_filled(self, names: Any) -> np.ndarray:
        return ~np.logical_or.reduce([np.isnan(self.log.values[name]) for name in names])

    def _settle_marks(self, marks: np.ndarray) -> None:
        """A column that is filled in only where it is true is empty for false."""
        for row in np.flatnonzero(~np.isin(np.nan_to_num(marks), (0, 1)))[:1]:
            raise self.log.fault(
                row, f"the {self.log.columns.terminated} {marks[row]:g} is neither true nor false"
            )
        if not (marks == 0).any():
            np.nan_to_num(marks, copy=False)

    def _find_pauses(self, begins: np.ndarray) -> np.ndarray:
        """The rows that come too long after the one before them in their episode."""
        name = self.log.columns.time
        if name is None:
            return np.zeros_like(begins)
        waits = np.where(begins, np.nan, np.diff(self.log.values[name], prepend=np.nan))
        for row in np.flatnonzero(waits <= 0)[:1]:
            raise self.log.fault(row, f"its {name} is no later than the row before's. Sort it, oldest first")
        known = waits[~np.isnan(waits)]
        return waits > LONGEST_STEP * (np.median(known) if len(known) else np.inf)

    def _check_enough(self, episodes: int, labels: int) -> None:
        log, steps = self.log, int(self._is_step.sum())
        rows = len(log.lines)
        costs = log.values.get(log.columns.cost)
        if costs is not None and np.isnan(costs).sum() > MOST_EMPTY_COSTS * rows + episodes and costs.all():
            raise ReverieError(
                f"its {log.columns.cost} is often empty, and never 0. Write 0 where there was none"
            )
        if 2 * steps >= rows:
            return
        start = f"only {steps:,} of its {rows:,} rows make a step"
        if 2 * episodes > rows and episodes > labels:
            raise ReverieError(
                f"{start}, as its episodes take turns. Sort it by {log.columns.episode}, then by time"
            )
        if 2 * episodes > rows:
            raise ReverieError(f"{start}, as nearly each has another {log.columns.episode}")
        empty = {name: int(np.isnan(values).sum()) for name, values in log.values.items()}
        empty[log.columns.episode] = int((log.episodes < 0).sum())
        name = max(empty, key=empty.__getitem__)
        # In a few rows, one gap and the episodes' last ones may be most.
        if not steps or empty[name] > episodes:
            raise ReverieError(f"{start}. The column {name} is empty in {empty[name]:,}")

    def spaces(self, may_choose: bool, is_bounded: bool) -> tuple[Space, Space]:
        """Of one observation, and of the actions that were logged."""
        columns = self.log.columns
        rows = np.flatnonzero(self._is_step)
        taken = self.log.matrix(columns.action)[rows]
        if not is_bounded and (glitch := find_glitch(taken)):
            raise self.log.fault(
                rows[glitch[0]], f"the {columns.action[glitch[1]]} {taken[glitch]:g} {GLITCH}"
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


def _next(flags: np.ndarray) -> np.ndarray:
    return np.r_[flags[1:], False]


def _between(columns: dict[str, Any], start: int, end: int) -> dict[str, Any]:
    return tree.map_leaves(lambda leaf: leaf[start:end], columns)
