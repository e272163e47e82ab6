import numpy as np
import pytest
import torch
from scipy.linalg import solve_discrete_are
from scipy.optimize import lsq_linear

import reverie as rv
from reverie.planners.ilqr import bounded_gains


@pytest.mark.parametrize("seed", range(10))
def test_lqr_matches_scipy(seed):
    generator = np.random.default_rng(seed)
    states, actions = generator.integers(1, 7), generator.integers(1, 4)
    a, b = generator.normal(size=(states, states)), generator.normal(size=(states, actions))
    root = generator.normal(size=(states + actions,) * 2)
    cost = root @ root.T + 0.1 * np.eye(states + actions)
    q, r, cross = cost[:states, :states], cost[states:, states:], cost[:states, states:]
    expected = solve_discrete_are(a, b, q, r, s=cross)
    gain, value = rv.lqr(a, b, q, r, cross)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    best = np.linalg.solve(r + b.T @ expected @ b, b.T @ expected @ a + cross.T)
    np.testing.assert_allclose(gain, best, rtol=1e-5)


def test_lqr_of_plain_numbers_gives_the_golden_ratio():
    gain, value = rv.lqr(1, 1, 1, 1)
    assert value.item() == pytest.approx((1 + 5**0.5) / 2)
    assert gain.item() == pytest.approx((5**0.5 - 1) / 2)


@pytest.mark.parametrize(
    ("matrices", "words"),
    [
        ((2, 0, 1, 1), "No gain makes this system stable"),
        ((1, 1, 1, 0), "R must be positive definite"),
        ((1, 1, -1, 1), "positive semidefinite"),
        ((np.eye(2), [[1], [0]], 1, 1), r"Q must have the shape \(2, 2\)"),
        ((np.nan, 1, 1, 1), "A must be a matrix of finite numbers"),
        (("fast", 1, 1, 1), "A must be a matrix of finite numbers"),
    ],
)
def test_a_problem_with_no_answer_is_refused(matrices, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.lqr(*matrices)


@pytest.mark.parametrize("actions", [1, 2, 4])
def test_bounded_steps_match_scipys_bounded_least_squares(actions):
    root = torch.eye(actions) + 0.3 * torch.randn(50, actions, actions)
    wanted = 1.5 * torch.randn(50, actions, 1)
    slopes = torch.cat([torch.randn(50, actions, 2), -root.mT @ wanted], dim=2)
    bound = torch.ones(50, actions, 1)
    gains = bounded_gains(root.mT @ root, slopes, -bound, bound)
    pairs = zip(root.double().numpy(), wanted[:, :, 0].double().numpy(), strict=True)
    expected = np.array([lsq_linear(*pair, bounds=(-1, 1), method="bvls").x for pair in pairs])
    np.testing.assert_allclose(gains[:, :, -1], expected, atol=2e-3)
    held = np.abs(expected) > 1 - 1e-9
    assert held.any()
    assert gains[:, :, :-1][held].abs().max() < 1e-5
