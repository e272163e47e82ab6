import math

import pytest
import torch

from reverie.core.losses import categorical_projection, quantile_loss, spread_atoms
from reverie.core.returns import lambda_returns

ATOMS = torch.tensor([-1.0, 0.0, 1.0])


@pytest.mark.parametrize(
    ("kappa", "expected"),
    [
        # The quantile 0 at level 0.25 errs by 0.5 and 3; the quantile 2 at level 0.75 by -1.5 and 1.
        (1.0, (0.25 * 0.125 + 0.25 * 2.5) / 2 + (0.25 * 1.0 + 0.75 * 0.5) / 2),
        (0.0, (0.25 * 0.5 + 0.25 * 3) / 2 + (0.25 * 1.5 + 0.75 * 1) / 2),
    ],
)
def test_quantile_loss_on_a_worked_example(kappa, expected):
    quantiles, levels, targets = torch.tensor([[[0.0, 2.0]], [[0.25, 0.75]], [[0.5, 3.0]]])
    assert quantile_loss(quantiles, levels, targets, kappa).tolist() == pytest.approx([expected])


@pytest.mark.parametrize(
    ("probabilities", "reward", "discount", "expected"),
    [
        ([0.2, 0.3, 0.5], 0.0, 0.0, [0, 1, 0]),
        ([math.nan] * 3, 0.25, 0.0, [0, 0.75, 0.25]),
        ([0.2, 0.3, 0.5], 0.0, 1.0, [0.2, 0.3, 0.5]),
        # The atoms move to 0, 0.5 and 1.
        ([0.2, 0.3, 0.5], 0.5, 0.5, [0, 0.35, 0.65]),
        ([0.2, 0.3, 0.5], -9.0, 0.9, [1, 0, 0]),
    ],
)
def test_categorical_projection_on_worked_examples(probabilities, reward, discount, expected):
    arguments = torch.tensor([probabilities]), ATOMS, torch.tensor([reward]), torch.tensor([discount])
    assert categorical_projection(*arguments)[0].tolist() == pytest.approx(expected)


def test_the_projection_keeps_the_mass_and_the_mean():
    atoms = torch.linspace(-10, 10, 51)
    probabilities = torch.randn(100, 51).softmax(1)
    reward, discount = torch.rand(100), 0.9 * torch.rand(100)
    projected = categorical_projection(probabilities, atoms, reward, discount)
    torch.testing.assert_close(projected.sum(1), torch.ones(100))
    torch.testing.assert_close(
        projected @ atoms, reward + discount * (probabilities @ atoms), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("final_cont", "last"), [(1.0, 2 + 0.9 * 5), (0.0, 2.0)])
def test_q_lambda_on_a_worked_example(final_cont, last):
    """Two decisions of one episode, then one of the next."""
    reward = torch.tensor([0.0, 1.0, 2.0, 0.0, 7.0])
    cont = torch.tensor([1.0, 1.0, final_cont, 1.0, 1.0])
    best = torch.tensor([9.0, 3.0, 5.0, 9.0, 10.0])
    valid = torch.tensor([False, True, True, False, True])
    expected = [0, 1 + 0.9 * (0.35 * 3 + 0.65 * last), last, 0, 7 + 0.9 * 10]
    assert lambda_returns(reward, cont, best, valid, 0.9, 0.65).tolist() == pytest.approx(expected)


def test_uneven_atoms_reach_their_bounds_and_keep_the_mean():
    atoms = spread_atoms(-100, 100, 51, even=False)
    assert atoms[[0, 25, 50]].tolist() == pytest.approx([-100, 0, 100], abs=1e-3)
    reward = 30 * torch.rand(100) - 15
    projected = categorical_projection(torch.full((100, 51), 1 / 51), atoms, reward, torch.zeros(100))
    assert ((projected > 1e-6).sum(1) <= 2).all()
    torch.testing.assert_close(projected @ atoms, reward, atol=1e-4, rtol=0)
