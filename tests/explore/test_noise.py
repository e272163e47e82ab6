from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from reverie import testing
from reverie.core.counters import Counters
from tests.agents.batches import set_output, spec_of, step_of
from tests.agents.test_parts import differs, trained

SLOTS = 20_000
NORMALS = ["normal", "ornstein-uhlenbeck", "truncated-normal"]


def actor(noise, space=None, at=0.0):
    """Its action lies `at` half-ranges from the middle of Box(0, 10)."""
    agent = rv.make_agent("ddpg", spec_of(space or Box(0.0, 10.0, (2,))), hidden=(), noise=noise)
    set_output(agent.network.actor.head, [np.arctanh(at)] * 2)
    return agent


@torch.no_grad()
def actions(agent, firsts=(True,)):
    """`[steps, slots, ...]`, where each of `firsts` says which slots start an episode."""
    carry, taken = agent.initial(SLOTS), []
    for first in firsts:
        step = replace(step_of(torch.zeros(SLOTS, 1)), first=torch.as_tensor(first).expand(SLOTS))
        decision, carry = agent.act(step, carry, explore=True)
        taken.append(decision.action)
    return torch.stack(taken)


@pytest.mark.parametrize("name", NORMALS)
def test_noise_has_zero_mean_scales_with_the_half_range_and_is_drawn_for_each_number(name):
    (taken,) = actions(actor({"name": name, "scale": 0.1}))
    assert taken.mean(0).tolist() == pytest.approx([5, 5], abs=0.02)
    assert taken.std(0).tolist() == pytest.approx([0.5, 0.5], rel=0.03)
    assert abs(torch.corrcoef(taken.T)[0, 1]) < 0.03


def test_drifting_noise_is_correlated_within_an_episode_only():
    restarts = torch.arange(SLOTS) % 2 == 0
    agent = actor({"name": "ornstein-uhlenbeck", "scale": 0.1, "theta": 0.2})
    taken = actions(agent, [True, False, False, restarts])[:, :, 0]
    assert torch.corrcoef(taken[:, ~restarts])[0].tolist() == pytest.approx([1, 0.8, 0.64, 0.512], abs=0.03)
    assert abs(torch.corrcoef(taken[:, restarts])[2, 3]) < 0.03
    assert taken.std(1).tolist() == pytest.approx([0.5] * 4, rel=0.03)


def test_drifting_noise_stands_still_in_an_idle_slot():
    env = testing.Pauses([rv.make_env(testing.Constant(Box(0.0, 10.0, (2,)))) for _ in range(4)])
    collector = rv.Collector(env, actor("ornstein-uhlenbeck"))
    step = collector.tick()
    for _ in range(20):
        before, deciding = collector.carry["drift"].clone(), step.ready & ~step.last
        step = collector.tick()
        assert torch.equal((collector.carry["drift"] != before).all(1), deciding)


@pytest.mark.parametrize(("clip", "low"), [(2.0, -1.8), (0.3, -0.3)])
def test_truncated_noise_follows_scipys_distribution(clip, low):
    (taken,) = actions(actor({"name": "truncated-normal", "scale": 0.5, "clip": clip}, at=0.8))
    expected = scipy.stats.truncnorm(low / 0.5, 0.2 / 0.5, loc=9, scale=2.5)
    assert scipy.stats.kstest(taken[:, 0], expected.cdf).pvalue > 0.01


def test_epsilon_greedy_on_a_box_replaces_whole_actions_by_even_ones():
    (taken,) = actions(actor({"name": "epsilon-greedy", "epsilon": 0.3}))
    strays = (taken != 5).all(1)
    assert torch.equal(strays, (taken != 5).any(1))
    assert strays.float().mean().item() == pytest.approx(0.3, abs=0.015)
    assert scipy.stats.kstest(taken[strays, 0], scipy.stats.uniform(0, 10).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("name", "setting"), [*[(name, "scale") for name in NORMALS], ("epsilon-greedy", "epsilon")]
)
def test_noise_follows_its_schedule_and_is_off_in_predict(name, setting):
    agent = actor({"name": name, setting: "linear:0.5:0:100steps"})
    assert actions(agent).std() > 1
    assert rv.TrainedPolicy(agent, {}).predict([0.0]).tolist() == [5, 5]
    agent.step_schedules(Counters(rv.Status(steps=100)))
    assert actions(agent).std() < 1e-5


@pytest.mark.parametrize(
    ("name", "setting"), [*[(name, "scale") for name in NORMALS], ("epsilon-greedy", "epsilon")]
)
@pytest.mark.matrix(every=4)
def test_each_noise_changes_what_is_learned(name, setting):
    assert differs(*(trained("td3", noise={"name": name, setting: size})[0] for size in (0.0, 0.5)))


def test_normal_noise_on_scores_picks_the_worse_choice_as_the_formula_says():
    agent = rv.make_agent("dqn", spec_of(), hidden=(), noise={"name": "normal", "scale": 1.0})
    set_output(agent.network.head, [1.0, 0.0])
    assert actions(agent).float().mean().item() == pytest.approx(scipy.stats.norm.cdf(-(0.5**0.5)), abs=0.01)


def test_the_noises_own_epsilon_comes_before_the_agents_default():
    agent = rv.make_agent("dqn", spec_of(), **{"noise.epsilon": 0.25})
    assert agent.noise.metrics() == {"epsilon": 0.25}


def test_noise_of_ones_own():
    class Contrary(rv.Noise):
        def forward(self, proposal, step, carry):
            return -proposal, carry

    assert actions(actor(Contrary, at=0.5)).unique().tolist() == pytest.approx([2.5])


@pytest.mark.parametrize(
    ("name", "space", "options", "words"),
    [
        ("dqn", Discrete(2), {"noise": "truncated-normal"}, "needs Box"),
        ("td3", Box(0, 1), {"noise": "ou"}, "ornstein-uhlenbeck"),
        ("td3", Box(0, 1), {"noise.scale": -1}, "scale must be at least 0"),
        ("sac", Box(0, 1), {"noise.scale": 0.1}, "noise is none"),
    ],
)
def test_noise_that_does_not_fit_is_refused(name, space, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_agent(name, spec_of(space), **options)
