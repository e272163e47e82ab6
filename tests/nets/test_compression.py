"""Values that are learned to a relative precision."""

import pytest
import torch

from reverie.nets.compression import expanded, relative_errors
from reverie.nets.optim import Adam

KNEE = 0.02


def learned(targets):
    """A value for each row of equally likely targets."""
    outputs = torch.zeros(len(targets), 1, requires_grad=True)
    optimizer = Adam([outputs], 0.05, betas=(0.5, 0.9))
    for update in range(800):
        optimizer.lr.value.fill_(0.05 * 0.99 ** max(update - 300, 0))
        optimizer.minimize(relative_errors(outputs, torch.tensor(targets), KNEE).square().mean())
    return expanded(outputs, KNEE)[:, 0].tolist()


def test_a_gamble_is_worth_its_mean_at_any_size():
    gambles = [[0.0, 0.0, 0.0, 0.004], [-1.0, -1.0, -1.0, 7.0], [0.0, 0.0, -10.0, -3990.0]]
    assert learned(gambles) == pytest.approx([0.001, 1.0, -1000.0], rel=0.03)


def test_large_and_small_values_that_are_a_tenth_off_pull_alike():
    values = torch.tensor([1.0, -1e4])
    errors = relative_errors((values / KNEE).asinh(), 0.9 * values, KNEE)
    assert errors.tolist() == pytest.approx([0.1, -0.1], rel=1e-3)


def test_a_wild_output_is_pulled_back():
    errors = relative_errors(torch.tensor([1e6, -1e6]), torch.zeros(2), KNEE)
    assert errors.tolist() == pytest.approx([1.0, -1.0])
