"""Which way an option moves what is learned, and by how much where that can be worked out."""

import math

import pytest
import torch

import reverie as rv
from reverie.storage.rollout import RolloutRows
from reverie.testing import Constant
from tests.agents.batches import RAW, rollout_of, set_output
from tests.agents.test_layouts import BATCH, deterministic, linear_policy
from tests.agents.test_updates import ppo_rollout

ACTOR_CRITICS = ["ppo", "a2c", "impala", "daac", "ppg", "trpo"]
# Of the action that `ppo_rollout` holds, under `linear_policy`.
CHANCE = 1 / (1 + math.exp(-2))
SEEN = torch.tensor([[2.0]])


def updated(name, reward=1.0, **options):
    """The action's chance and the value, which was 2, after an update on an advantage of 2.5 + `reward`."""
    agent = linear_policy(name, **{"entropy_bonus": 0.0, "normalize_advantage": False} | options)
    rollout = ppo_rollout(CHANCE)
    rollout.steps.reward[1] = reward
    agent.update(rollout)
    return agent.network.policy(SEEN).softmax(1)[0, 0].item(), agent.value(SEEN).item()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_the_policy_and_the_value_follow_the_advantage(name, sign):
    chance, value = updated(name, reward=sign * 10.0)
    assert sign * (chance - CHANCE) > 1e-4
    assert sign * (value - 2) > 1e-4


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_an_entropy_bonus_pulls_towards_even_chances(name):
    assert 0.5 < updated(name, entropy_bonus=100.0)[0] < CHANCE - 1e-4


def two_steps(name, **options):
    """Two rewards of 1, between states that are each worth 4. With gamma 0.5, each step's error is -1."""
    env = rv.make_env(Constant(limit=2))
    agent = rv.make_agent(name, env.spec, gamma=0.5, hidden=(), lr=0.0, **RAW | options)
    if name == "pqn":
        set_output(agent.network.head, [4.0, 4.0])
    else:
        set_output(agent.network.critic, [4.0])
    return agent, rollout_of(agent, env, 2)


@pytest.mark.parametrize("lam", [0.0, 0.5])
@pytest.mark.parametrize("name", ["ppo", "a2c", "impala", "daac", "pqn"])
def test_lambda_carries_the_next_steps_error_back(name, lam):
    option, loss = ("q_lambda", "q_loss") if name == "pqn" else ("gae_lambda", "value_loss")
    agent, rollout = two_steps(name, **{option: lam})
    assert agent.update(rollout)[loss].item() == pytest.approx(((1 + 0.5 * lam) ** 2 + 1) / 2)


@pytest.mark.parametrize(("cap", "errors"), [("max_rho", [0.75, 0.5]), ("max_trace", [1.25, 1.0])])
def test_v_traces_caps_each_hold_their_own_weight(cap, errors):
    agent, rollout = two_steps("impala", gae_lambda=1.0, **{cap: 0.5})
    targets = agent.corrected(RolloutRows(rollout), rollout.decisions.extras)["target"]
    assert (4 - targets[:2]).tolist() == pytest.approx(errors)


@pytest.mark.parametrize("name", ["drac", "drdaac"])
def test_invariance_pulls_the_augmented_policy_towards_the_clean_one(name):
    # The clean logits differ by 2, and those of a zeroed observation by the biases alone.
    agent = linear_policy(name, augment=torch.zeros_like, invariance=100.0, entropy_bonus=0.0)
    rollout = ppo_rollout(CHANCE)
    rollout.steps.reward[1] = -10.0
    agent.train().update(rollout)
    assert agent.network.policy(torch.zeros(1, 1)).softmax(1)[0, 0] > 0.5


def test_daacs_advantage_head_moves_towards_the_advantage():
    agent = linear_policy("daac")
    agent.advantage_head.weight1.data.zero_()
    agent.update(ppo_rollout(CHANCE))
    assert agent.advantage_head.bias1.item() > 0


@pytest.mark.parametrize(("cautious", "sign"), [(False, 1), (True, -1)])
def test_a_cautious_actor_follows_the_lower_critic(cautious, sign):
    options = {"cautious_actor": cautious, "actor_every": 1, "target_noise": 0.0}
    agent = deterministic("td3", [0.0], [1.0, -1.0], [9.0, 4.0], **options)
    agent.update(BATCH)
    assert agent.network.actor.head.bias0.sign().item() == sign


@pytest.mark.parametrize(
    ("name", "option", "optimizer"),
    [
        ("ppo", "epochs", "optimizer"),
        ("pqn", "epochs", "optimizer"),
        ("daac", "epochs", "actor_optimizer"),
        ("daac", "value_epochs", "critic_optimizer"),
    ],
)
def test_each_epoch_takes_a_step_for_each_minibatch(name, option, optimizer):
    env = rv.make_env(Constant, num_envs=4)
    agent = rv.make_agent(name, env.spec, hidden=(), batch_size=4, **{option: 3})
    agent.update(rollout_of(agent, env, 8))
    assert getattr(agent, optimizer).count == 3 * 2


@pytest.mark.parametrize("name", ["dqn", "sac-discrete"])
def test_a_replay_gives_batches_of_batch_size(name):
    env = rv.make_env(Constant, num_envs=4)
    flow = rv.Experiment(env, rv.make_agent(name, env.spec, batch_size=5, n_step=1, capture=False)).flow
    for _ in range(3):
        flow.collect()
    assert len(flow.sample().reward) == 5
