"""Elo ratings from the results of games: the Bradley-Terry model, with a draw as half a win for each side."""

import math

import numpy as np

# A player who is 400 points ahead scores ten times as much.
POINTS = 400 / math.log(10)
MOST_ROUNDS = 100
# In natural units. Far from the optimum a whole Newton step would overshoot.
LARGEST_STEP = 1.0
TOLERANCE = 1e-9


def ratings(scores: np.ndarray) -> np.ndarray:
    """The likeliest ratings, with a mean of 0, where `scores[..., i, j]` is what i has scored against j.

    They are finite if every group of players has scored something against the others.
    """
    games = scores + scores.swapaxes(-1, -2)
    strengths = np.zeros(scores.shape[:-1])
    identity = np.eye(scores.shape[-1])
    for _ in range(MOST_ROUNDS):
        expected = 0.5 + 0.5 * np.tanh((strengths[..., :, None] - strengths[..., None, :]) / 2)
        surplus = (scores - games * expected).sum(-1)
        variances = games * expected * (1 - expected)
        # The ones fix the mean, which results say nothing of.
        curvature = identity * variances.sum(-1, keepdims=True) - variances + 1
        step = np.linalg.solve(curvature, surplus[..., None])[..., 0]
        size = np.abs(step).max(-1, keepdims=True)
        strengths += step / np.maximum(size / LARGEST_STEP, 1)
        if size.max() < TOLERANCE:
            break
    return POINTS * strengths
