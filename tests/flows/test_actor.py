"""An actor's own work, with no Ray around it."""

from contextlib import closing
from functools import partial

import pytest
import torch
from gymnasium.spaces import Box

import reverie as rv
from reverie.core.status import Status
from reverie.flows.actor import Actor, Setup, Weights, pack, unpack
from reverie.storage.rollout import RolloutRows
from reverie.testing import Match
from tests.agents.batches import rollout_of

OPEN_ENV = partial(rv.make_env, partial(Match, Box(-1, 1, (2,)), length=5, offset=40.0), num_envs=2)


@pytest.fixture(autouse=True)
def threads_kept():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def agent():
    return rv.make_agent("impala", OPEN_ENV().spec, rollout_steps=16)


def opened(agent, seed=0, open_env=OPEN_ENV):
    actor = Actor()
    actor.open(
        [], pack(Setup(open_env=open_env, agent=rv.IMPALA, config=agent.config, spec=agent.spec)), seed
    )
    return closing(actor)


def collect(actor, agent, version=0, steps=16):
    return unpack(actor.collect(pack(Weights.of(agent, Status(updates=version))), steps))


def test_an_actor_acts_with_the_weights_and_normalisers_that_it_was_sent(agent):
    with opened(agent) as actor:
        first = collect(actor, agent)
        agent.update_normalizers(rollout_of(agent, OPEN_ENV(), 100).steps)
        for weight in agent.parameters():
            weight.data.normal_(std=0.3)
        second = collect(actor, agent, version=7)
    stale, fresh = (
        agent.corrected(RolloutRows(each.rollout), each.rollout.decisions.extras)["log_ratio"].abs().max()
        for each in (first, second)
    )
    assert stale > 0.1
    assert fresh < 1e-4
    assert (second.version, second.steps, second.is_whole) == (7, 16, True)
    assert torch.equal(second.rollout.steps.obs[0], first.rollout.steps.obs[-1])
    # Each of two slots has taken 16 steps, in episodes of 5.
    assert [episode.length for episode in first.episodes + second.episodes] == [5] * 6


def test_a_rollout_stops_within_a_tick_of_its_quota(agent):
    with opened(agent) as actor:
        result = collect(actor, agent, steps=5)
    assert (result.steps, int(result.rollout.valid.sum()), result.is_whole) == (6, 6, False)


def test_an_actors_env_follows_the_whole_runs_progress(agent):
    def open_following():
        env = OPEN_ENV()
        env.follow = partial(setattr, env, "followed")
        return env

    run = Status(steps=484, episodes=90, updates=30, total_steps=1000, total_seconds=900.0)
    run.seconds = 60.0
    with opened(agent, open_env=open_following) as actor:
        actor.collect(pack(Weights.of(agent, run)), 16)
    status = actor.env.followed
    # Each of two slots has taken 8 steps, in episodes of 5.
    assert (status.progress, status.episodes, status.updates, status.total_seconds) == (0.5, 92, 30, 900.0)
    assert status.seconds >= 60.0


def test_the_seed_decides_an_actors_episodes_and_actions(agent):
    rollouts = []
    for seed in (1, 1, 2):
        with opened(agent, seed) as actor:
            rollouts.append(collect(actor, agent).rollout)
    for column in ([each.steps.obs for each in rollouts], [each.decisions.action for each in rollouts]):
        assert torch.equal(column[0], column[1])
        assert not torch.equal(column[0], column[2])


@pytest.mark.parametrize(
    ("open_env", "message"),
    [
        (partial(OPEN_ENV, num_envs=3), "learner's 2 slots"),
        (rv.testing.Constant, "must return a reverie.Env"),
    ],
)
def test_an_env_unlike_the_learners_is_refused(agent, open_env, message):
    with pytest.raises(rv.ReverieError, match=message):
        opened(agent, open_env=open_env)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float64, torch.bfloat16])
def test_a_tensor_arrives_as_it_was_sent(dtype):
    sent = {"strided": torch.arange(12).reshape(3, 4).to(dtype).T[1:], "scalar": torch.ones((), dtype=dtype)}
    torch.testing.assert_close(unpack(pack(sent)), sent, rtol=0, atol=0)
