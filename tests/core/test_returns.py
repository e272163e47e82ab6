import math

import pytest
import torch

from reverie.core.returns import bootstrap, discounted_sums, gae, n_step_return, vtrace


def slow_gae(reward, cont, value, valid, gamma, lam):
    advantages = [0.0] * (len(reward) + 1)
    for k in reversed(range(len(reward))):
        if valid[k]:
            discount = gamma * cont[k]
            future = discount * (value[k] + lam * advantages[k + 1]) if discount else 0.0
            advantages[k] = reward[k] + future - value[k - 1]
    return advantages[:-1]


def test_a_truncation_bootstraps_and_no_advantage_crosses_it():
    reward = torch.tensor([0.0, 1, 0, 100])
    value = torch.tensor([2.0, 5, 7, 9])
    valid = torch.tensor([False, True, False, True])
    advantages = gae(reward, torch.ones(4), value, valid, gamma=0.9, lam=1.0)
    assert advantages.tolist() == pytest.approx([0, 5.5 - 2, 0, 100 + 8.1 - 7])


@pytest.mark.parametrize("terminal_value", [math.nan, -math.inf])
def test_a_terminal_value_is_never_read(terminal_value):
    value = torch.tensor([2.0, 3, terminal_value])
    valid = torch.tensor([False, True, True])
    advantages = gae(torch.ones(3), torch.tensor([1.0, 1, 0]), value, valid, gamma=0.5, lam=1.0)
    assert advantages.tolist() == [0, 1.5 - 2, 1 - 3]


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 9, 67])
@pytest.mark.parametrize(("gamma", "lam"), [(0.99, 0.95), (1.0, 1.0), (0.9, 0.0), (0.0, 0.5)])
def test_gae_equals_the_recurrence(rows, gamma, lam):
    valid = torch.rand(rows, 6) < torch.linspace(0.5, 1, 6)
    valid[0] = False
    cont = torch.tensor([0.0, 0.5, 1, 1, 1, 1])[torch.randint(6, (rows, 6))]
    needed = valid | valid.roll(-1, dims=0)
    columns = [
        torch.randn(rows, 6).where(valid, torch.nan),
        cont.where(valid, torch.nan),
        torch.randn(rows, 6).where(needed, torch.nan),
        valid,
    ]
    advantages = gae(*columns, gamma, lam)
    for slot in range(6):
        expected = slow_gae(*[column[:, slot].tolist() for column in columns], gamma, lam)
        assert advantages[:, slot].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("final_cont", "expected"), [(1.0, 5.95), (0.0, 1.9)])
def test_a_three_step_return_stops_at_the_end_of_the_episode(final_cont, expected):
    reward = torch.tensor([[1, 1, torch.nan]])
    cont = torch.tensor([[1, final_cont, torch.nan]])
    total, discount = n_step_return(reward, cont, torch.tensor([[True, True, False]]), 0.9)
    assert bootstrap(total, discount, torch.tensor([5.0])).item() == pytest.approx(expected)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_n_step_returns_equal_a_walk_through_the_window(n):
    lengths = torch.randint(1, n + 1, (50,))
    valid = torch.arange(n) < lengths.unsqueeze(1)
    reward = torch.randn(50, n).where(valid, torch.nan)
    cont = torch.tensor([0.0, 0.5, 1, 1])[torch.randint(4, (50, n))].where(valid, torch.nan)
    totals, discounts = n_step_return(reward, cont, valid, 0.9)
    for row, length in enumerate(lengths.tolist()):
        total = 0.0
        discount = 1.0
        for k in range(length):
            total += discount * reward[row, k].item()
            discount *= 0.9 * cont[row, k].item()
        assert (totals[row].item(), discounts[row].item()) == pytest.approx((total, discount), abs=1e-5)


def test_discounted_sums_leave_their_inputs_alone():
    terms = torch.ones(3)
    discounts = torch.full((3,), 0.5)
    assert discounted_sums(terms, discounts).tolist() == [1.75, 1.5, 1]
    assert terms.tolist() == [1, 1, 1]
    assert discounts.tolist() == [0.5, 0.5, 0.5]


def test_vtrace_matches_a_worked_example():
    # Three decisions with the ratios 2, 0.5 and 0.8, the last into a terminal state. Then a new episode,
    # whose one decision, with the ratio 0.25, meets a time limit. gamma is 0.9.
    reward = torch.tensor([math.nan, 1, 2, 3, 0, 4])
    cont = torch.tensor([1.0, 1, 1, 0, 1, 1])
    value = torch.tensor([1.0, 2, 4, math.nan, 6, 10])
    valid = torch.tensor([False, True, True, True, False, True])
    ratio = torch.tensor([math.nan, 2, 0.5, 0.8, math.nan, 0.25])
    target, advantage = vtrace(reward, cont, value, valid, ratio.log(), gamma=0.9)
    # v2 = 4 + 0.8 (3 - 4) = 3.2
    # v1 = 2 + 0.5 (2 + 0.9 * 4 - 2) + 0.9 * 0.5 (3.2 - 4) = 3.44
    # v0 = 1 + 1 (1 + 0.9 * 2 - 1) + 0.9 * 1 (3.44 - 2) = 4.096
    # v4 = 6 + 0.25 (4 + 0.9 * 10 - 6) = 7.75
    assert target.tolist() == pytest.approx([0, 4.096, 3.44, 3.2, 0, 7.75])
    assert advantage.tolist() == pytest.approx(
        [0, 1 + 0.9 * 3.44 - 1, 0.5 * (2 + 0.9 * 3.2 - 2), 0.8 * (3 - 4), 0, 0.25 * (4 + 0.9 * 10 - 6)]
    )


def test_vtrace_caps_its_two_weights_apart():
    valid = torch.tensor([False, True, True])
    log_ratio = torch.tensor([0.0, 3, 1.5]).log()
    rows = (torch.ones(3), torch.ones(3), torch.tensor([1.0, 2, 4]), valid, log_ratio)
    target, advantage = vtrace(*rows, gamma=0.5, lam=0.8, max_rho=2.0, max_trace=0.5)
    # v1 = 2 + 1.5 (1 + 0.5 * 4 - 2) = 3.5
    # v0 = 1 + 2 (1 + 0.5 * 2 - 1) + 0.5 * 0.8 * 0.5 (3.5 - 2) = 3.3
    assert target.tolist() == pytest.approx([0, 3.3, 3.5])
    assert advantage.tolist() == pytest.approx([0, 2 * (1 + 0.5 * (0.2 * 2 + 0.8 * 3.5) - 1), 1.5])


@pytest.mark.parametrize("rows", [2, 3, 9, 40])
def test_vtrace_on_policy_is_the_n_step_return(rows):
    valid = torch.rand(rows, 6) < torch.linspace(0.5, 1, 6)
    valid[0] = False
    cont = torch.tensor([0.0, 0.5, 1, 1, 1, 1])[torch.randint(6, (rows, 6))].where(valid, torch.nan)
    reward = torch.randn(rows, 6).where(valid, torch.nan)
    value = torch.randn(rows, 6).where((valid & (cont > 0)) | valid.roll(-1, dims=0), torch.nan)
    log_ratio = torch.zeros(rows, 6).where(valid, torch.nan)
    target, advantage = vtrace(reward, cont, value, valid, log_ratio, gamma=0.9)
    expected = torch.zeros(rows, 6)
    for row, slot in valid.nonzero().tolist():
        window = valid[row:, slot].cummin(0).values
        total, discount = n_step_return(reward[None, row:, slot], cont[None, row:, slot], window[None], 0.9)
        expected[row, slot] = bootstrap(total, discount, value[row + window.sum() - 1, slot])
    torch.testing.assert_close(target, expected)
    torch.testing.assert_close(advantage, (expected - value.roll(1, dims=0)).where(valid, 0.0))
