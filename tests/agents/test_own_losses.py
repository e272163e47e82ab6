"""Each loss is a method: it gives its formula's value, and a subclass's takes its place in the update."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from reverie.agents import AGENTS
from reverie.experiment.recipe import choose_agent
from reverie.testing import Match
from tests.agents.batches import RAW, rollout_of, spec_of, transition

BOX = Box(-1, 1, (1,))
BATCH = transition([1.0], [1.0], torch.tensor([0]))


def test_ppos_losses():
    agent = rv.make_agent("ppo", spec_of(), clip=0.2)
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    assert agent.policy_loss(ratios.log(), advantages).item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8) / 4)
    assert agent.value_loss(torch.tensor([1.0, 2.0]), torch.tensor([0.0, 5.0])).item() == (1 + 9) / 2


def test_sacs_losses():
    agent = rv.make_agent("sac", spec_of(BOX), temperature=0.5, target_entropy=-1.0)
    q = torch.tensor([[1.0], [4.0]])
    assert agent.critic_loss(BATCH, q, torch.tensor([2.0])).item() == (1 + 4) / 2
    assert agent.actor_loss(q, torch.tensor([-3.0]), torch.tensor(0.5)).item() == 0.5 * -3 - 1
    assert agent.temperature_loss(torch.tensor(2.0)).item() == pytest.approx(math.log(0.5) * (2 + 1))


def test_dqns_loss():
    assert rv.make_agent("dqn", spec_of()).q_loss(BATCH, torch.tensor([[1.0]]), torch.tensor([4.0])) == 9
    categorical = rv.make_agent("dqn", spec_of(), categorical=True, atoms=2)
    loss = categorical.q_loss(BATCH, torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    assert loss.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("kind", "loss", "trained"),
    [
        (rv.PPO, "policy_loss", "network.actor."),
        (rv.PPO, "value_loss", "network.critic."),
        (rv.SAC, "critic_loss", "network.critics."),
        (rv.SAC, "actor_loss", "network.actor."),
        (rv.SAC, "temperature_loss", "log_temperature"),
        (rv.DQN, "q_loss", "network."),
        (rv.IQN, "q_loss", "network."),
    ],
)
def test_a_loss_of_zero_holds_its_own_weights_still_and_no_others(kind, loss, trained):
    def zero(self, *arguments):
        return 0 * getattr(kind, loss)(self, *arguments)

    def moved(agent_class):
        env = rv.make_env(Match, action_space=BOX if kind is rv.SAC else Discrete(2))
        options = {"entropy_bonus": 0, "epochs": 1} if kind is rv.PPO else {}
        agent = rv.make_agent(agent_class, env.spec, hidden=[4], **RAW | options)
        before = {name: weight.clone() for name, weight in agent.named_parameters()}
        if kind is rv.PPO:
            agent.update(rollout_of(agent, env, 16))
        else:
            collector = rv.Collector(env, agent, rv.Replay(env.spec, capacity=32))
            for _ in range(16):
                collector.tick()
            agent.update(collector.storage.sample(8))
        now = agent.named_parameters()
        return {name for name, weight in now if weight.requires_grad and not weight.equal(before[name])}

    usual = moved(kind)
    assert any(name.startswith(trained) for name in usual)
    assert moved(type("Variant", (kind,), {loss: zero})) == {n for n in usual if not n.startswith(trained)}


@pytest.mark.parametrize("name", AGENTS)
def test_no_config_is_more_than_four_classes_deep(name):
    def depth(config):
        return 0 if config is rv.Options else 1 + max(map(depth, config.__bases__))

    assert depth(choose_agent(name).source.Config) <= 4


@pytest.mark.parametrize("name", AGENTS)
def test_resolved_settings_resolve_to_themselves(name):
    kind = choose_agent(name).source
    spec = spec_of(BOX if kind.can_use(BOX) else Discrete(2))
    resolved = kind.resolve_config(spec, kind.Config())
    assert resolved.precision == "fp32"
    assert kind.resolve_config(spec, resolved) == resolved


def test_dyna_has_its_learners_inputs_and_rewards():
    agent = rv.make_agent("dyna", spec_of(BOX), model="linear", clip_reward=True, **RAW)
    assert agent.inputs(torch.tensor([[3.0]])).tolist() == [[3.0]]
    assert agent.rewards(torch.tensor([7.0])).tolist() == [1.0]
