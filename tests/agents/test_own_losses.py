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
    assert agent.compute_policy_loss(ratios.log(), advantages).item() == pytest.approx(
        -(1.2 - 1.5 + 0.5 - 0.8) / 4
    )
    value, target = torch.tensor([1.0, 2.0]), torch.tensor([0.0, 5.0])
    assert agent.compute_value_loss(value, target, value).item() == (1 + 9) / 2


def test_sacs_losses():
    agent = rv.make_agent("sac", spec_of(BOX), temperature=0.5, target_entropy=-1.0)
    q = torch.tensor([[1.0], [4.0]])
    assert agent.compute_critic_loss(BATCH, q - 2).item() == (1 + 4) / 2
    assert agent.compute_next_value(q, torch.tensor([-3.0]), torch.tensor(0.5)).item() == 1 + 0.5 * 3
    assert agent.compute_actor_loss(q, torch.tensor([-3.0]), torch.tensor(0.5)).item() == 0.5 * -3 - 1
    assert agent.compute_temperature_loss(torch.tensor(2.0)).item() == pytest.approx(math.log(0.5) * (2 + 1))


def test_dqns_loss():
    assert rv.make_agent("dqn", spec_of()).compute_q_loss(BATCH, torch.tensor([-3.0])) == 9
    categorical = rv.make_agent("dqn", spec_of(), categorical=True, atoms=2)
    loss = categorical.compute_categorical_loss(BATCH, torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
    assert loss.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("kind", "loss", "trained"),
    [
        (rv.PPO, "compute_policy_loss", "network.actor."),
        (rv.PPO, "compute_value_loss", "network.critic."),
        (rv.SAC, "compute_critic_loss", "network.critics."),
        (rv.SAC, "compute_actor_loss", "network.actor."),
        (rv.SAC, "compute_temperature_loss", "log_temperature"),
        (rv.DQN, "compute_q_loss", "network."),
        (rv.IQN, "compute_q_loss", "network."),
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


class Plain(rv.SAC):
    """SAC as the manual describes its methods, with no word of value rescaling."""

    def compute_next_value(self, next_q, log_prob, temperature):
        return next_q.min(0).values - temperature * log_prob

    def compute_critic_loss(self, batch, td_errors):
        return td_errors.square().mean()


@pytest.mark.parametrize("knee", [None, 0.02])
def test_a_replaced_method_need_not_know_of_value_rescaling(knee):
    def critics_after_updates(kind):
        agent = rv.make_agent(kind, spec_of(BOX), hidden=[4], value_knee=knee, **RAW)
        torch.manual_seed(0)
        for _ in range(3):
            agent.update(transition([5.0], [1.0], torch.zeros(1, 1), next_obs=1.0))
        return agent.network.critics.state_dict()

    torch.testing.assert_close(critics_after_updates(Plain), critics_after_updates(rv.SAC))


def test_errors_of_another_shape_are_refused_as_priorities():
    class PerCritic(rv.SAC):
        def compute_critic_loss(self, batch, td_errors):
            return batch.weighted_mean(td_errors.square(), td_errors)

    env = rv.make_env(Match, action_space=BOX)
    options = {"hidden": [4], "warmup_steps": 4, "batch_size": 8, "storage.capacity": 64}
    flow = rv.OffPolicy(env, rv.make_agent(PerCritic, env.spec, prioritized=True, capture=False, **options))
    with pytest.raises(rv.ReverieError, match=r"each of the 8 transitions, but PerCritic .* \[2, 8\]"):
        flow.advance()
