"""Where a variant or a preset follows its authors' code."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import reverie as rv
from reverie.experiment.presets import find_preset
from tests.explore.test_bonuses import explorer_of, moves
from tests.models.plants import transitions


@pytest.mark.parametrize("agent", ["drac", "drdaac"])
def test_dracs_crop_repeats_the_edge(agent):
    assert find_preset(agent, "procgen/starpilot", "auto")[1]["augment"] == {"name": "shift", "pixels": 12}


@pytest.mark.parametrize(
    ("task", "steps"), [("walker-walk", 100_000), ("cheetah-run", 500_000), ("humanoid-run", 2_000_000)]
)
def test_drq_v2s_noise_decays_by_the_tasks_difficulty(task, steps):
    preset = find_preset("drq-v2", f"dmc/{task}", "auto")[1]
    assert preset["noise"]["scale"] == preset["target_noise"] == f"linear:1:0.1:{steps}steps"
    assert preset["hidden"] == [1024, 1024]


def test_drq_v2s_actor_trains_a_trunk_of_its_own_and_not_the_convolutions():
    spec = rv.Spec(observation_space=Box(0, 255, (3, 16, 16), np.uint8), action_space=Box(-1, 1, (1,)))
    agent = rv.make_agent("drq-v2", spec, hidden=[8])
    network = agent.network
    images = torch.randint(256, (2, 4, 3, 16, 16), dtype=torch.uint8)
    network.actor_forward(agent.inputs(images[0])).sum().backward()
    assert all(weight.grad is None for weight in network.critics.parameters())
    before = network.actor.trunk[0].weight.clone()
    agent.update(transitions(images[0], torch.zeros(4, 1), images[1], torch.ones(4), torch.ones(4)))
    assert not torch.equal(network.actor.trunk[0].weight, before)
    assert not torch.equal(network.actor.trunk[0].weight, network.critics.encoder.projection[0].weight)


def test_ride_trains_its_embedding_on_ten_forward_losses_and_a_tenth_of_the_inverse_loss():
    embedding = explorer_of("ride").bonuses[0].embed
    taken = []
    embedding.optimizer.minimize = taken.append
    losses = embedding.learn(moves(torch.randn(8, 2), torch.randn(8, 2)))
    torch.testing.assert_close(taken[0], 10 * losses["forward_loss"] + 0.1 * losses["inverse_loss"])
    assert torch.autograd.grad(losses["forward_loss"], embedding.embed.head.weight0)[0].any()
