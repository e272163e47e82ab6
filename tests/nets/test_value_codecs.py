"""Values as a network gives them: to a relative precision, or as two-hot distributions."""

import math

import pytest
import torch

import reverie as rv
from reverie import testing
from reverie.nets.optim import Adam
from reverie.nets.value_codecs import Asinh, TwoHot, ValueRange

KNEE = 0.02
ASINH = Asinh(KNEE, gamma=0.99)
# Its atoms are -3, -1, 0, 1 and 3.
FIVE_ATOMS = TwoHot(5, reach=2 * math.log(2))


def learned(codec, targets):
    """A value for each row of equally likely targets."""
    outputs = torch.zeros(len(targets), 1, codec.width, requires_grad=True)
    optimizer = Adam([outputs], 0.05, betas=(0.5, 0.9))
    for update in range(800):
        optimizer.lr.value.fill_(0.05 * 0.99 ** max(update - 300, 0))
        optimizer.minimize(codec.errors(outputs, torch.tensor(targets)).square().mean())
    return codec.values(outputs)[:, 0].tolist()


@pytest.mark.parametrize("codec", [ASINH, TwoHot()], ids=["asinh", "two-hot"])
def test_a_gamble_is_worth_its_mean_at_any_size(codec):
    gambles = [[0.0, 0.0, 0.0, 0.004], [-1.0, -1.0, -1.0, 7.0], [0.0, 0.0, -10.0, -3990.0]]
    assert learned(codec, gambles) == pytest.approx([0.001, 1.0, -1000.0], rel=0.03)


def test_two_hot_coding_by_a_worked_example():
    torch.testing.assert_close(FIVE_ATOMS.atoms, torch.tensor([-3.0, -1.0, 0.0, 1.0, 3.0]))
    numbers = torch.tensor([1.5, -0.25, 0.0, 1.0, 50.0, -50.0])
    expected = [
        [0, 0, 0, 0.75, 0.25],
        [0, 0.25, 0.75, 0, 0],
        [0, 0, 1, 0, 0],
        [0, 0, 0, 1, 0],
        [0, 0, 0, 0, 1],
        [1, 0, 0, 0, 0],
    ]
    torch.testing.assert_close(FIVE_ATOMS.encode(numbers), torch.tensor(expected))
    logits = torch.tensor([0.1, 0.1, 0.2, 0.4, 0.2]).log()
    assert FIVE_ATOMS.values(logits).item() == pytest.approx(-0.3 - 0.1 + 0.4 + 0.6)
    cross_entropy = -(0.75 * math.log(0.4) + 0.25 * math.log(0.2))
    assert FIVE_ATOMS.losses(logits, torch.tensor(1.5)).item() == pytest.approx(cross_entropy)


def test_any_number_within_reach_comes_back_from_its_code():
    codec = TwoHot(unit=0.01)
    numbers = torch.cat([codec.atoms, torch.randn(500) * torch.logspace(-5, 1, 500)])
    torch.testing.assert_close(codec.mean(codec.encode(numbers)), numbers, rtol=1e-4, atol=1e-7)
    assert codec.values(torch.zeros(codec.width)) == 0
    assert codec.encode(torch.tensor(math.nan)).isnan().all()


def test_a_projection_keeps_mass_and_mean_also_on_an_atom():
    masses = FIVE_ATOMS.project(torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([[1.0, 2.0, -0.5]]))
    torch.testing.assert_close(masses, torch.tensor([[0, 0.1, 0.1, 0.65, 0.15]]))


def test_large_and_small_values_that_are_a_tenth_off_pull_alike():
    values = torch.tensor([1.0, -1e4])
    errors = ASINH.errors((values / KNEE).asinh().unsqueeze(1), 0.9 * values)
    assert errors.tolist() == pytest.approx([0.1, -0.1], rel=1e-3)


def test_a_wild_output_is_pulled_back():
    errors = ASINH.errors(torch.tensor([[1e6], [-1e6]]), torch.zeros(2))
    assert errors.tolist() == pytest.approx([1.0, -1.0])


@pytest.mark.long
@pytest.mark.parametrize("codec", ["scalar", "asinh", "two-hot"])
def test_sac_learns_with_each_codec(codec):
    testing.check_learning("sac", value_codec=codec)


def test_a_knee_is_refused_for_another_codec():
    with pytest.raises(rv.ReverieError, match="value_knee is for the value_codec asinh, not two-hot"):
        rv.SACConfig(value_codec="two-hot", value_knee=1.0)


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
