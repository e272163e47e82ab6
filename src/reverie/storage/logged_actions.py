"""The action space that recorded actions imply, and the glitches that would stretch it."""

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from reverie.nets.outliers import usual_range

MOST_CHOICES = 20
# A historian's error code, or a dropout to 0, is in at most this fraction of the rows at either end.
RARE = 0.01
# It lies beyond an empty stretch of this fraction of the other rows' range.
WIDE_GAP = 0.4
GLITCH = (
    "lies far from all others, and would stretch the range of the actions. "
    "Leave it out, or give action_bounds"
)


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


def find_glitch(taken: np.ndarray) -> tuple[int, int] | None:
    """The row and the column of the first action that lies apart from the rest."""
    low, high = (end.numpy() for end in usual_range(torch.from_numpy(taken)))
    for column, values in enumerate(taken.T):
        least, most = _unbroken_range(np.sort(values))
        low[column], high[column] = max(low[column], least), min(high[column], most)
    found = np.argwhere((taken < low) | (taken > high))
    return (int(found[0, 0]), int(found[0, 1])) if len(found) else None


def _unbroken_range(ordered: np.ndarray) -> tuple[float, float]:
    """From the bulk of the values outwards, to the first wide gap on either side."""
    first = int(RARE * len(ordered))
    last = len(ordered) - 1 - first
    if ordered[first] == ordered[last]:
        return ordered[0], ordered[-1]
    gaps = np.diff(ordered)
    # A column of a few settings has wide gaps everywhere.
    wide = np.flatnonzero(gaps > max(WIDE_GAP * (ordered[last] - ordered[first]), 2 * gaps[first:last].max()))
    return ordered[wide[wide < first].max(initial=-1) + 1], ordered[wide[wide >= last].min(initial=len(gaps))]
