"""Each agent's targets and losses, on worked examples."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import reverie as rv
from reverie.agents.modes import train_mode
from reverie.testing import Match
from tests.agents.batches import RAW, rollout_of, set_output, spec_of, step_of, transition

CHOICE = torch.tensor([0])


def dqn_with_values(online, target, **options):
    agent = rv.make_agent("dqn", spec_of(), gamma=0.9, hidden=(), **RAW | options)
    set_output(agent.network.head, online)
    set_output(agent.target.network.head, target)
    return agent


@pytest.mark.parametrize(("network", "expected"), [("double-q", 1 + 0.9 * 2), ("single-q", 1 + 0.9 * 10)])
def test_double_q_takes_the_target_value_of_the_online_choice(network, expected):
    agent = dqn_with_values([0.0, 1.0], [10.0, 2.0], network=network)
    assert agent.target_values(transition([1.0], [1.0], CHOICE)).item() == pytest.approx(expected)


@pytest.mark.parametrize(("cont", "expected"), [(1.0, 5.95), (0.0, 1.9)])
def test_dqn_bootstraps_from_a_truncation_only(cont, expected):
    agent = dqn_with_values([5.0, 5.0], [5.0, 5.0])
    assert agent.target_values(transition([1.0, 1.0], [1.0, cont], CHOICE)).item() == pytest.approx(expected)


def test_a_terminal_value_may_be_nan():
    agent = dqn_with_values([0.0, 0.0], [math.nan, math.nan])
    assert agent.target_values(transition([1.0], [0.0], CHOICE)).item() == 1


def test_rewards_are_clipped_before_they_are_summed():
    agent = dqn_with_values([0.0, 0.0], [0.0, 0.0], clip_reward=True)
    assert agent.target_values(transition([7.0, 7.0], [1.0, 0.0], CHOICE)).item() == pytest.approx(1.9)


def test_target_is_copied_on_each_crossing(tmp_path):
    copies = []

    class Watched(rv.DQN):
        def step_schedules(self, counters):
            before = self.target.network.head.bias0.clone()
            super().step_schedules(counters)
            if not torch.equal(before, self.target.network.head.bias0):
                assert torch.equal(self.target.network.head.bias0, self.network.head.bias0)
                copies.append(int(counters.steps))

    options = {"target_every": 501, "train_every": 10, "num_envs": 16, "updates_per_step": 0.02}
    rv.train(Watched, "CartPole-v1", preset="none", steps=2100, eval_episodes=0, out=tmp_path, **options)
    assert [steps // 501 for steps in copies] == [1, 2, 3, 4]
    assert all(steps % 501 < 16 for steps in copies)


def test_epsilon_is_the_share_of_random_actions():
    agent = rv.make_agent("dqn", spec_of(Discrete(3, start=-1)), hidden=(), epsilon=0.3)
    set_output(agent.network.head, [1.0, 0.0, 0.0])
    actions = agent.act(step_of(torch.zeros(20_000, 1)), {}, explore=True)[0].action
    shares = [(actions == choice).float().mean().item() for choice in (-1, 0, 1)]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.01)


def test_sac_target_takes_the_lower_critic_and_adds_entropy():
    agent = rv.make_agent("sac", spec_of(Box(-1, 1, (1,))), gamma=0.9, hidden=(), **RAW)
    set_output(agent.target.network.head, [7.0, 5.0])
    set_output(agent.network.actor.head, [0.0, -5.0])
    batch = transition([1.0], [1.0], torch.zeros(1, 1))
    assert agent.target_values(batch, torch.tensor(0.0)).item() == pytest.approx(5.5)
    # So narrow a normal is barely squashed, and has a normal's entropy.
    entropy = -5 + 0.5 * math.log(2 * math.pi * math.e)
    targets = torch.cat([agent.target_values(batch, torch.tensor(0.5)) for _ in range(2000)])
    assert targets.mean().item() == pytest.approx(1 + 0.9 * (5 + 0.5 * entropy), abs=0.03)


@pytest.mark.parametrize(("target_entropy", "rises"), [(5.0, True), (-5.0, False)])
def test_temperature_moves_entropy_towards_its_target(target_entropy, rises):
    agent = rv.make_agent("sac", spec_of(Box(-1, 1, (1,))), temperature=0.1, target_entropy=target_entropy)
    agent.update(transition([1.0], [1.0], torch.zeros(1, 1)))
    assert (agent.log_temperature.exp().item() > 0.1) == rises


def test_sac_targets_follow_by_tau():
    agent = rv.make_agent("sac", spec_of(Box(-1, 1, (1,))), tau=0.25, hidden=())
    before = agent.target.network.head.bias0.clone()
    agent.update(transition([1.0], [1.0], torch.zeros(1, 1)))
    expected = 0.75 * before + 0.25 * agent.network.critics.head.bias0
    assert not torch.equal(expected, before)
    torch.testing.assert_close(agent.target.network.head.bias0, expected)


def ppo_rollout(old_probability):
    """One truncated transition with reward 1, from observation 2 to the final observation 5."""
    steps = rv.Step(
        obs=torch.tensor([[[2.0]], [[5.0]]]),
        reward=torch.tensor([[0.0], [1.0]]),
        cont=torch.ones(2, 1),
        first=torch.tensor([[True], [False]]),
        last=torch.tensor([[False], [True]]),
        ready=torch.ones(2, 1, dtype=torch.bool),
    )
    extras = {"sample": torch.zeros(2, 1, 1), "log_prob": torch.full((2, 1), math.log(old_probability))}
    decisions = rv.Decision(torch.zeros(2, 1, dtype=torch.int64), extras)
    return rv.Rollout(steps=steps, decisions=decisions, valid=~steps.first)


@pytest.mark.parametrize(("old_probability", "ratio"), [(0.5, 1.0), (0.25, 1.2), (1.0, 0.5)])
def test_ppo_losses_on_a_worked_example(old_probability, ratio):
    agent = rv.make_agent("ppo", spec_of(), gamma=0.9, hidden=(), epochs=1, clip=0.2, **RAW)
    set_output(agent.network.actor, [0.0, 0.0])
    agent.network.critic.weight0.data.fill_(1.0)
    metrics = agent.update(ppo_rollout(old_probability))
    advantage = 1 + 0.9 * 5 - 2
    assert metrics["value_loss"].item() == pytest.approx(advantage**2)
    assert metrics["policy_loss"].item() == pytest.approx(-ratio * advantage)
    assert metrics["entropy"].item() == pytest.approx(math.log(2))
    assert metrics["clip_fraction"] == (abs(0.5 / old_probability - 1) > 0.2)


def test_ppo_logs_means_over_its_whole_update():
    env = rv.make_env(Match(Discrete(2)))
    agent = rv.make_agent("ppo", env.spec, lr=0, epochs=2, batch_size=8, gamma=0, **RAW)
    rollout = rollout_of(agent, env, 32)
    # Every fourth decision is now twice as likely as it was.
    doubled = rollout.valid & (rollout.valid.cumsum(0) % 4 == 0)
    rollout.decisions.extras["log_prob"] -= math.log(2) * doubled
    metrics = agent.update(rollout)
    assert metrics["clip_fraction"].item() == pytest.approx(1 / 4)
    assert metrics["kl"].item() == pytest.approx((2 - 1 - math.log(2)) / 4, abs=1e-6)
    reward = rollout.steps.reward[rollout.valid]
    value = agent.value(rollout.steps.obs[rollout.valid.roll(-1, 0)])
    expected = 1 - (reward - value).var() / reward.var()
    assert metrics["explained_variance"].item() == pytest.approx(expected.item(), abs=1e-5)


def test_ppo_takes_no_step_on_an_empty_rollout():
    agent = rv.make_agent("ppo", spec_of())
    rollout = ppo_rollout(0.5)
    rollout.valid[:] = False
    assert agent.update(rollout) == {}
    assert agent.optimizer.count == 0


def test_a_rollout_one_row_longer_than_the_minibatch():
    env = rv.make_env(Match(Discrete(2)))
    agent = rv.make_agent("ppo", env.spec, batch_size=32, encoder=lambda space: nn.BatchNorm1d(1))
    with train_mode(agent):
        metrics = agent.update(rollout_of(rv.make_agent("ppo", env.spec), env, 33))
    assert all(value.isfinite() for value in metrics.values())
    assert all(weight.isfinite().all() for weight in agent.parameters())


@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_noise_is_centred_independent_and_scales_with_the_range(name):
    spread = {}
    for high in (2.0, 10.0):
        agent = rv.make_agent(name, spec_of(Box(0.0, high, (2,))))
        actions = agent.act(step_of(torch.zeros(20_000, 1)), {}, explore=True)[0].action
        assert actions.mean(0).tolist() == pytest.approx([high / 2] * 2, rel=0.02)
        assert abs(torch.corrcoef(actions.T)[0, 1]) < 0.03
        spread[high] = actions.std().item()
    assert spread[10.0] == pytest.approx(5 * spread[2.0], rel=0.03)


@pytest.mark.parametrize(
    ("name", "space", "words"),
    [
        ("sac", Box(-1.0, math.inf, (2,)), "high=inf"),
        ("dyna", Box(-math.inf, 1.0, (2,)), "low=-inf"),
        ("td3", Box(-1.0, math.inf, (2,)), "TD3 needs finite action bounds.*high=inf"),
        ("sac", Discrete(2), "needs Box actions"),
        ("dqn", Box(-1, 1, (1,)), "needs Discrete actions"),
    ],
)
def test_an_action_space_that_does_not_fit_is_refused(name, space, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_agent(name, spec_of(space))
