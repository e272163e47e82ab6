"""IQN, Rainbow and the switches that they share."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from reverie.core.devices import has_bf16
from reverie.nets.action_values import NoisyMLP, QNetwork
from reverie.testing import Spot
from tests.agents.batches import set_output, spec_of, step_of
from tests.quick import long_except

GAMBLE = {"steps": 5000, "epsilon": 1.0, "hidden": (64,), "lr": "linear:5e-3:0", "eval_episodes": 0}


class Gamble(gymnasium.Env):
    """Action 0 pays 1. Action 1 pays 0 three times in ten, and else 3."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = 3.0 * (self.np_random.random() > 0.3) if action else 1.0
        return np.zeros(1, np.float32), reward, True, False, {}


def expected_returns(policy):
    player = policy.player()
    assert player.predict([0.0]) == 1
    return player.return_distribution()


@pytest.mark.long
def test_iqn_recovers_the_quantiles_of_a_two_outcome_reward_and_can_avoid_the_risk(tmp_path):
    run = rv.train("iqn", Gamble, out=tmp_path, **GAMBLE)
    quantiles, _ = expected_returns(run.policy)
    levels = (np.arange(len(quantiles)) + 0.5) / len(quantiles)
    np.testing.assert_allclose(quantiles[levels < 0.2], 0, atol=0.2)
    np.testing.assert_allclose(quantiles[levels > 0.4], 3, atol=0.2)
    assert rv.load(run.path).predict([0.0]) == 1
    assert rv.load(run.path, cvar=0.25).predict([0.0]) == 0


@pytest.mark.long
def test_the_categorical_head_recovers_the_two_outcomes(tmp_path):
    run = rv.train("dqn", Gamble, categorical=True, out=tmp_path, **GAMBLE | {"steps": 3000})
    returns, probabilities = expected_returns(run.policy)
    # A return is shared out between the two atoms around it, and near 3 those lie far apart.
    for outcome, chance in ((0, 0.3), (3, 0.7)):
        around = np.argsort(abs(returns - outcome))[:2] if outcome else abs(returns) < 0.5
        assert probabilities[around].sum() == pytest.approx(chance, abs=0.05)
        assert np.average(returns[around], weights=probabilities[around]) == pytest.approx(outcome, abs=0.1)


def test_dueling_adds_the_value_to_the_centred_advantages():
    network = QNetwork(torch.nn.Identity(), 1, (), 2, 1, dueling=True, noise_scale=None, layer_norm=False)
    set_output(network.head, [10.0, 1.0, 3.0])
    assert network(torch.zeros(1, 1)).flatten().tolist() == [9, 11]


def test_noise_has_the_variance_of_factorised_weights():
    layer = NoisyMLP(4, (), 1, scale=0.5)
    inputs = torch.ones(100_000, 4)
    noise = layer.noisy(inputs, len(inputs)) - layer(inputs)
    # Each factor is the signed root of a unit normal, whose variance is sqrt(2 / pi).
    factor = np.sqrt(2 / np.pi)
    assert noise.mean().item() == pytest.approx(0, abs=0.01)
    assert noise.var().item() == pytest.approx(0.25**2 * (4 * factor + 1) * factor, rel=0.03)


@pytest.mark.parametrize(("name", "options"), [("rainbow", {}), ("iqn", {"noisy": True, "epsilon": 0})])
def test_noisy_slots_explore_independently_and_only_when_asked(name, options):
    agent = rv.make_agent(name, spec_of(Discrete(3)), **options)
    step = step_of(torch.ones(200, 1))
    assert agent.act(step, {}, explore=True)[0].action.unique().tolist() == [0, 1, 2]
    assert len(agent.act(step, {}, explore=False)[0].action.unique()) == 1


def test_auto_precision_takes_bf16_for_images_where_the_processor_has_it():
    images = rv.make_env(Spot(Discrete(2))).spec
    assert rv.make_agent("dqn", images).config.precision == ("bf16" if has_bf16(images.device) else "fp32")
    assert rv.make_agent("dqn", spec_of()).config.precision == "fp32"


def test_bf16_on_a_processor_without_it_is_warned_of(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    with pytest.warns(rv.ReverieWarning, match="no bf16"):
        rv.make_agent("dqn", spec_of(), precision="bf16")


@pytest.mark.parametrize("encoder", ["nature", "impala", "tassa", "pathak"])
def test_pqn_normalises_its_features_whatever_the_encoder(encoder):
    agent = rv.make_agent("pqn", rv.make_env(Spot(Discrete(2))).spec, encoder=encoder, hidden=[])
    assert sum(isinstance(layer, torch.nn.LayerNorm) for layer in agent.modules()) == 1


@pytest.mark.parametrize("name", long_except(["iqn"], ["ppo", "rainbow", "iqn", "pqn", "sac"]))
def test_bf16_is_used_for_updates_only_and_is_recorded(name, tmp_path):
    seen = set()

    class Watching(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.layer = torch.nn.Conv2d(3, 2, 8, 8)

        def forward(self, image):
            features = self.layer(image).flatten(1)
            seen.add(features.dtype)
            return features

    env = Spot(Box(-1, 1, (1,)) if name == "sac" else Discrete(2))
    run = rv.train(name, env, encoder=Watching, precision="bf16", hidden=(8,), steps=208, out=tmp_path)
    assert torch.bfloat16 in seen
    assert run.summary["precision"] == "bf16"
    seen.clear()
    run.policy.predict(env.observation_space.sample())
    assert seen == {torch.float32}
