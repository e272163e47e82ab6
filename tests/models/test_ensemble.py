import math
from dataclasses import replace

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import reverie as rv
from reverie.core import tree
from reverie.models.ensemble import Ensemble, EnsembleConfig
from reverie.models.validation import row_lists
from tests.models.plants import Plant, transitions


def far_system(rows):
    """Far from 0 and with small changes, so that a scaler in the wrong place shows."""
    obs = 1000 + 50 * torch.randn(rows, 2)
    action = 10 * torch.rand(rows, 1)
    change = torch.cat([0.2 * action, 0.01 * (obs[:, :1] - 1000)], dim=1)
    return transitions(obs, action, obs + change, 100 * action[:, 0], (obs[:, 0] < 1050).float())


@torch.no_grad()
def predicted(model, data):
    prediction = model.predict(model.encode(data.obs), data.action)
    return replace(prediction, state=model.decode(prediction.state))


def fitted(observation_space, action_space, data):
    spec = rv.Spec(observation_space=observation_space, action_space=action_space)
    model = Ensemble(spec, EnsembleConfig(members=3, hidden=(32, 32), fit_updates=500))
    model.fit(data)
    return model


def test_it_learns_dynamics_reward_and_termination_in_the_envs_units():
    model = fitted(Box(0, 2000, (2,)), Box(0, 10, (1,)), far_system(1000))
    fresh = far_system(500)
    prediction = predicted(model, fresh)
    assert (prediction.state - fresh.next_obs)[fresh.cont[:, 0] > 0].abs().mean() < 0.05
    assert (prediction.reward - fresh.reward[:, 0]).abs().mean() < 15
    assert ((prediction.cont > 0.5) == fresh.cont[:, 0].bool()).float().mean() > 0.97


def test_it_learns_the_spread_of_a_noisy_step():
    data = far_system(2000)
    data = replace(data, next_obs=data.next_obs + torch.tensor([0.0, 0.3]) * torch.randn(2000, 2))
    model = fitted(Box(0, 2000, (2,)), Box(0, 10, (1,)), data)
    fresh = far_system(2000)
    spread = (predicted(model, fresh).state - fresh.next_obs)[fresh.cont[:, 0] > 0].std(0)
    assert spread[0] < 0.08
    assert spread[1] == pytest.approx(0.3, rel=0.2)


def test_it_draws_discrete_observations_at_their_true_rates():
    cell = torch.randint(2, 5, (3000,))
    action = torch.randint(-1, 1, (3000,))
    moves = (action == 0) & (torch.rand(3000) < 0.7)
    following = torch.where(moves, (cell - 1) % 3 + 2, cell)
    data = transitions({"cell": cell}, action, {"cell": following}, torch.zeros(3000), torch.ones(3000))
    model = fitted(Dict(cell=Discrete(3, start=2)), Discrete(2, start=-1), data)
    drawn = predicted(model, data).state["cell"]
    assert (drawn == cell)[action == -1].float().mean() > 0.98
    assert (drawn == (cell - 1) % 3 + 2)[action == 0].float().mean() == pytest.approx(0.7, abs=0.06)


def test_a_survivor_is_never_handed_a_terminal_state():
    ends = torch.rand(1000) < 0.7
    start = torch.zeros(1000, dtype=torch.int64)
    data = transitions(start, start, torch.where(ends, 1, 2), torch.zeros(1000), (~ends).float())
    prediction = predicted(fitted(Discrete(3), Discrete(1), data), data)
    assert prediction.cont.mean() == pytest.approx(0.3, abs=0.05)
    assert (prediction.state == 2).float().mean() > 0.99


@pytest.mark.long
def test_the_members_disagree_more_the_farther_from_the_data():
    model = Ensemble(Plant.spec_of(), EnsembleConfig(elites=5))
    data = Plant.data(300)
    model.fit(replace(data, next_obs=data.next_obs + 0.1 * (3 * data.obs).sin()))
    directions = torch.nn.functional.normalize(torch.randn(200, 2))
    spreads = []
    for distance in (0.5, 2, 5):
        with torch.no_grad():
            opinions = model.predict_members(tree.tile(distance * directions, 5), torch.zeros(1000, 1))
        spreads.append(opinions.state.view(5, 200, 2).std(0).mean())
    assert spreads[1] > 2 * spreads[0]
    assert spreads[2] > 2 * spreads[1]


def test_a_transition_keeps_its_place_however_the_data_grows_and_is_shuffled():
    model = Ensemble(Plant.spec_of())
    data = Plant.data(4000)
    held_out, counts = model.split(data)
    earlier = torch.randperm(1000)
    held_out_then, counts_then = model.split(tree.take(data, earlier))
    assert torch.equal(held_out_then, held_out[earlier])
    assert torch.equal(counts_then, counts[:, earlier])
    assert held_out.float().mean() == pytest.approx(0.1, abs=0.015)
    assert not counts[:, held_out].any()
    # A bootstrap leaves out 1 / e of the rows, and each member leaves out others.
    assert (counts[:, ~held_out] == 0).float().mean(1) == pytest.approx([1 / math.e] * 5, abs=0.03)
    assert (counts[:, ~held_out].corrcoef() - torch.eye(5)).abs().max() < 0.06


def test_over_several_fits_members_train_on_their_own_rows_and_never_on_held_out_ones():
    model = Ensemble(Plant.spec_of(), EnsembleConfig(members=3, fit_updates=50))
    data = Plant.data(150)
    held_out, counts = model.split(data)
    trained_on = torch.zeros(3, 150, dtype=torch.bool)

    def note_rows(network, arguments):
        if network is model.network and torch.is_grad_enabled():
            every_row = model.input_scaler(model.examples(data)[0])
            rows = torch.cdist(arguments[0], every_row.expand(3, -1, -1)).argmin(2)
            trained_on.scatter_(1, rows, True)

    model.network.register_forward_pre_hook(note_rows)
    for rows in (50, 100, 150):
        model.fit(tree.take(data, torch.randperm(rows)))
    assert held_out.any()
    assert torch.equal(trained_on, counts > 0)


def test_a_fit_stops_early_on_noise_and_the_elites_are_the_best_members():
    model = Ensemble(Plant.spec_of(), EnsembleConfig(members=3, elites=2, fit_updates=5000, lr=0))
    with torch.no_grad():
        model.network.bias2[0] += 3
    assert model.fit(Plant.data(300))["model_updates"] == 150
    assert model.elites.bias2.abs().max() == 0
    assert len(model.elites.bias2) == 2


def test_a_trend_makes_networks_exact_on_a_linear_plant():
    torch.manual_seed(0)
    data, fresh = Plant.data(200), Plant.data(100)
    errors = {}
    for trend in (True, False):
        model = Ensemble(Plant.spec_of(), EnsembleConfig(trend=trend, fit_updates=100))
        model.fit(data)
        predicted = model.predict(fresh.obs, fresh.action)
        errors[trend] = (predicted.reward - fresh.reward[:, 0]).abs().mean()
    assert errors[True] < min(1e-3, errors[False] / 10)


def test_a_trend_is_dropped_where_it_explains_little():
    torch.manual_seed(0)
    data = Plant.data(400)
    data.next_obs[:, 0] = data.obs[:, 0] + data.obs[:, 0] * data.obs[:, 1]
    model = Ensemble(Plant.spec_of(), EnsembleConfig(fit_updates=1))
    model.fit(data)
    assert model.trend.linear.any(0).tolist() == [False, True]


@pytest.mark.parametrize("field", ["reward", "cont"])
def test_the_only_reward_or_ending_is_never_held_out(field):
    model = Ensemble(Plant.spec_of(), EnsembleConfig(held_out=0.5))
    for row in range(10):
        data = Plant.data(40)
        data.reward.fill_(1.0)
        getattr(data, field)[row] = 0.0
        held_out, _ = model.split(data)
        assert held_out.any()
        assert not held_out[row]


def test_a_members_list_has_each_row_as_often_as_it_counts():
    pool, sizes = row_lists(torch.tensor([[2.0, 0.0, 1.0], [0.0, 1.0, 0.0]]))
    assert sizes.tolist() == [[3], [1]]
    assert pool.tolist() == [[0, 0, 2, 2], [1, 1, 1, 1]]


def test_fresh_noise_is_predicted_by_its_mean_and_a_tightly_held_state_is_not():
    box = Box(-10, 10, (2,))
    model = Ensemble(rv.Spec(observation_space=box, action_space=Box(-10, 10, (1,))))
    obs = torch.randn(600, 2)
    action = -obs[:, 1:] + 0.1 * torch.randn(600, 1)
    following = torch.cat([3 + torch.randn(600, 1), obs[:, 1:] + action + 0.5 * torch.randn(600, 1)], dim=1)
    ones = torch.ones(600, 1)
    model.fit(
        rv.Transitions(obs=obs, action=action, reward=ones, cont=ones, valid=ones > 0, next_obs=following)
    )
    state, pushed = torch.randn(30, 2), torch.randn(30, 1)
    predicted = model.predict_members(state, pushed).state
    assert predicted[:, 0].tolist() == pytest.approx([following[:, 0].mean().item()] * 30, abs=1e-4)
    assert torch.corrcoef(torch.stack([predicted[:, 1], state[:, 1] + pushed[:, 0]]))[0, 1] > 0.8
