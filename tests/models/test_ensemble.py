from dataclasses import replace

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import reverie as rv
from reverie.models.ensemble import Ensemble, EnsembleConfig


def transitions(obs, action, next_obs, reward, cont):
    valid = torch.ones(len(reward), 1, dtype=torch.bool)
    return rv.Transitions(
        obs=obs, action=action, next_obs=next_obs, reward=reward[:, None], cont=cont[:, None], valid=valid
    )


def far_system(rows):
    """Far from 0 and with small changes, so that a scaler in the wrong place shows."""
    obs = 1000 + 50 * torch.randn(rows, 2)
    action = 10 * torch.rand(rows, 1)
    change = torch.cat([0.2 * action, 0.01 * (obs[:, :1] - 1000)], dim=1)
    return transitions(obs, action, obs + change, 100 * action[:, 0], (obs[:, 0] < 1050).float())


@torch.no_grad()
def predicted(model, data):
    return model.predict(data.obs, data.action)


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
