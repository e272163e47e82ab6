import copy

import pytest
import torch

from reverie.flows.collector import Collector
from reverie.storage.rollout import RolloutStorage
from reverie.testing import Pauses
from tests.envs.toy_envs import Announcer, counters
from tests.storage.streams import Stream


def transitions(rollout):
    """Each transition's stack before, action, and stack after."""
    frames = rollout.steps.obs["frames"]
    return [
        (frames[k - 1, slot].tolist(), rollout.decisions.action[k, slot].item(), frames[k, slot].tolist())
        for k, slot in rollout.valid.nonzero().tolist()
    ]


@pytest.mark.parametrize("paces", [(1.0,), (1.0, 0.1), (0.7, 0.0, 0.3, 0.05)])
@pytest.mark.parametrize("decisions", [1, 12])
def test_every_completed_decision_is_in_exactly_one_rollout(paces, decisions):
    stream = Stream(0, paces, depth=3)
    storage = RolloutStorage(stream.spec, decisions)
    rollouts = []
    for _ in range(150):
        stream.feed(storage)
        if storage.full:
            rollouts.append(storage.drain())
    rollouts.append(storage.drain())
    expected = [(start.frames, end.number, end.frames) for start, (end,) in stream.windows(held=150)]
    assert sorted(each for rollout in rollouts for each in transitions(rollout)) == sorted(expected)
    assert sum(rollout.steps.ready.sum() for rollout in rollouts) == stream.count


@pytest.mark.parametrize("length", [1, 3, 100])
def test_slots_that_never_pause_fill_the_whole_rollout(length):
    env = Pauses(counters(length, length), idle=0)
    storage = RolloutStorage(env.spec, 10)
    collector = Collector(env, Announcer(), storage)
    for _ in range(3):
        while not storage.full:
            collector.tick()
        assert storage.drain().valid.sum() == 10


def test_a_half_filled_rollout_is_restored():
    stream = Stream(0, depth=2)
    storage = RolloutStorage(stream.spec, 30)
    for _ in range(6):
        stream.feed(storage)
    restored = RolloutStorage(stream.spec, 30)
    restored.load_state_dict(copy.deepcopy(storage.state_dict()))
    stream.feed(storage, restored)
    assert len(restored) == len(stream.windows(held=7))
    expected = storage.drain()
    found = restored.drain()
    assert transitions(found) == transitions(expected)
    assert torch.equal(found.decisions.extras["negated"], expected.decisions.extras["negated"])
