"""Values that are learned to a relative precision."""

import pytest
import torch

import reverie as rv
from reverie.nets.optim import Adam
from reverie.nets.value_rescaling import ValueRange, relative_errors, unscale_values

KNEE = 0.02


def learned(targets):
    """A value for each row of equally likely targets."""
    outputs = torch.zeros(len(targets), 1, requires_grad=True)
    optimizer = Adam([outputs], 0.05, betas=(0.5, 0.9))
    for update in range(800):
        optimizer.lr.value.fill_(0.05 * 0.99 ** max(update - 300, 0))
        optimizer.minimize(relative_errors(outputs, torch.tensor(targets), KNEE).square().mean())
    return unscale_values(outputs, KNEE)[:, 0].tolist()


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


def test_values_are_held_to_the_geometric_sums_of_the_extreme_rewards():
    held = ValueRange(gamma=0.9)
    held.widen(torch.tensor([0.5, 2.0]))
    values = torch.tensor([-1e6, -3.0, 7.0, 1e6])
    torch.testing.assert_close(held(values), torch.tensor([0.0, 0.0, 7.0, 20.0]))
    held.widen(torch.tensor([-1.0, 1.0]))
    torch.testing.assert_close(held(values), torch.tensor([-10.0, -3.0, 7.0, 20.0]))


def test_a_stray_output_of_the_target_network_gives_a_target_in_range():
    env = rv.make_env("Pendulum-v1")
    agent = rv.make_agent(
        "sac", env.spec, value_knee=0.02, gamma=0.9, normalize_reward=False, warmup_steps=20
    )
    flow = rv.Experiment(env, agent).flow
    while not flow.status.updates:
        flow.advance()
    for weight in agent.target.parameters():
        weight.data.fill_(1.0)
    # Pendulum pays from -16.3 to 0.
    targets = agent.target_values(flow.sample(), torch.tensor(0.0))
    assert -163 <= targets.min() <= targets.max() <= 0
