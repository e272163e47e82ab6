"""Real transitions without the outliers that would spoil a model's scalers, trend and bounds."""

from dataclasses import replace

from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from reverie.core import spaces, tree
from reverie.core.records import Transitions
from reverie.nets.outliers import LARGEST, believed_rewards, usual_range


def without_outliers(data: Transitions, observation_space: Space) -> Transitions:
    """Drops transitions with an outlying observation or reward. A terminal one stays, its reward clipped."""
    has_ended = data.cont[:, 0] == 0
    reward = believed_rewards(data.reward)
    is_usual = has_ended | (reward == data.reward)[:, 0]
    data = replace(data, reward=reward)
    for path, leaf in spaces.leaves(observation_space):
        # A byte cannot be large enough to do harm, and sorting every pixel would be slow.
        if isinstance(leaf, Box) and leaf.dtype.itemsize > 1:
            before, after = (tree.flatten_rows(spaces.at(obs, path)) for obs in (data.obs, data.next_obs))
            # A crash may end anywhere, and the model must learn of it.
            is_crash = has_ended & (after.abs() < LARGEST).all(1)
            is_usual &= _is_usual(before) & (_is_usual(after) | is_crash)
    if is_usual.any() and not is_usual.all():
        data = tree.take(data, is_usual.nonzero().squeeze(1))
    return data


def _is_usual(rows: Tensor) -> Tensor:
    low, high = usual_range(rows)
    return ((rows >= low) & (rows <= high)).all(1)
