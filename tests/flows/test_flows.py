"""When the flows update an agent, and on what."""

import math

import pytest

from reverie.agents.base import Agent, OffPolicyConfig, OnPolicyConfig
from reverie.core.errors import NonFiniteError, ReverieError
from reverie.flows.off_policy import OffPolicy
from reverie.flows.on_policy import OnPolicy
from reverie.storage.replay import Replay
from reverie.testing import Pauses
from tests.envs.toy_envs import Announcer, counters


class Bookkeeper(Announcer, Agent):
    """Keeps its batches, and reports each one as its metrics if it is a dict."""

    def __init__(self, spec, config):
        super().__init__(spec, config)
        self.batches = []

    def update(self, batch):
        self.batches.append(batch)
        return batch if isinstance(batch, dict) else {}


def off_policy(lengths=(3,), idle=0.0, **options):
    env = Pauses(counters(*lengths), idle)
    settings = {"batch_size": 4, "n_step": 1, "train_every": 1, "updates_per_step": 1, "warmup_steps": 10}
    config = OffPolicyConfig(**settings | options, normalize_reward=True)
    return OffPolicy(env, Bookkeeper(env.spec, config), Replay(env.spec, capacity=1000))


def on_policy(lengths, idle):
    env = Pauses(counters(*lengths), idle)
    return OnPolicy(env, Bookkeeper(env.spec, OnPolicyConfig(rollout_steps=16, normalize_reward=True)))


def run_to(flow, steps):
    flow.status.pause_at = steps
    while not flow.status.paused:
        flow.advance()
    assert steps <= flow.status.steps < steps + flow.env.spec.num_envs
    return flow.status.steps


@pytest.mark.parametrize(("lengths", "idle"), [((1,), 0.0), ((3,), 0.7), ((2, 5, 9), 0.5)])
@pytest.mark.parametrize(("tenths", "every"), [(10, 1), (1, 1), (25, 1), (5, 10), (0, 1)])
@pytest.mark.matrix(every=8)
def test_updates_are_owed_for_real_decisions_only(lengths, idle, tenths, every):
    flow = off_policy(lengths, idle, updates_per_step=tenths / 10, train_every=every)
    for pause in (7, 23, 40):
        steps = run_to(flow, pause)
        expected = max(steps // every * every - 10, 0) * tenths // 10
        assert flow.status.updates == len(flow.agent.batches) == expected
        flow.finish()
    assert flow.agent.rewards.count == len(flow.storage) == steps


def test_the_agent_takes_over_when_the_warm_up_ends():
    flow = off_policy(n_step=2)
    run_to(flow, 20)
    batch = flow.storage.everything()
    assert batch.extras["number"][10:].tolist() == list(range(1, 11))
    assert flow.agent.batches[0].reward.shape == (4, 2)


@pytest.mark.parametrize(("lengths", "idle"), [((1,), 0.0), ((2, 5, 9), 0.6)])
def test_on_policy_learns_from_each_decision_once(lengths, idle):
    flow = on_policy(lengths, idle)
    steps = run_to(flow, 70)
    learned = sum(int(batch.valid.sum()) for batch in flow.agent.batches)
    assert learned == flow.agent.rewards.count == steps - len(flow.storage)
    assert len(flow.storage) < 16


@pytest.mark.parametrize(("steps", "rollouts"), [(2, [2]), (16, [16]), (18, [16]), (24, [16, 8])])
def test_a_last_rollout_is_used_unless_it_is_a_scrap(steps, rollouts):
    flow = on_policy((3,), 0.0)
    run_to(flow, steps)
    flow.finish()
    assert [batch.valid.sum() for batch in flow.agent.batches] == rollouts


def test_a_metric_is_averaged_over_the_updates_that_report_it():
    assert off_policy().learn([{"critic": 1.0}, {"critic": 3.0, "actor": 8.0}]) == {"critic": 2, "actor": 8}


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(NonFiniteError, match="'critic' became nan"):
        off_policy().learn([{"critic": math.nan}, {"critic": 1.0}])


def test_a_flow_refuses_an_agent_of_the_other_kind():
    flow = off_policy()
    with pytest.raises(ReverieError, match="on-policy flow cannot train Bookkeeper"):
        OnPolicy(flow.env, flow.agent)
