import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from scipy import stats

from reverie.api import make_env
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.core.returns import bootstrap, n_step_return
from reverie.flows.collector import Collector
from reverie.nets.random_policy import RandomPolicy
from reverie.storage.replay import Replay
from tests.envs.toy_envs import Announcer, Counter, Echo
from tests.storage.streams import Stream


def filled(ticks, held=8, **options):
    stream = Stream(0, **options)
    replay = Replay(stream.spec, capacity=held * stream.spec.num_envs)
    for _ in range(ticks):
        stream.feed(replay)
    return stream, replay


def assert_same(one, other):
    torch.testing.assert_close(vars(one), vars(other), rtol=0, atol=0)


@pytest.mark.parametrize(("depth", "padding"), [(1, "repeat"), (2, "zero"), (4, "repeat"), (4, "zero")])
@pytest.mark.parametrize(("held", "n_step"), [(3, 5), (7, 1), (7, 3)])
def test_every_window_equals_a_plain_record_after_every_tick(depth, padding, held, n_step):
    stream = Stream(held + n_step, depth=depth, padding=padding)
    replay = Replay(stream.spec, capacity=3 * held)
    for _ in range(60):
        stream.feed(replay)
        expected = stream.windows(held, n_step)
        batch = replay.everything(n_step)
        assert len(replay) == len(expected)
        assert batch.obs["frames"].reshape(-1, depth).tolist() == [start.frames for start, _ in expected]
        assert batch.next_obs["frames"].reshape(-1, depth).tolist() == [w[-1].frames for _, w in expected]
        for column in (batch.action, -batch.extras["negated"], batch.info["number"]):
            assert column.tolist() == [window[0].number for _, window in expected]
        assert batch.valid.tolist() == [[k < len(window) for k in range(n_step)] for _, window in expected]
        rows = [row for _, window in expected for row in window]
        assert batch.reward[batch.valid].tolist() == [row.number for row in rows]
        assert batch.cont[batch.valid].tolist() == [row.kind != "t" for row in rows]


@pytest.mark.parametrize("padding", ["repeat", "zero"])
def test_frames_stored_once_sample_like_plain_storage(padding):
    stream = Stream(1, depth=4, padding=padding)
    once = Replay(stream.spec, capacity=30)
    plain = Replay(replace(stream.spec, frame_stack=1), capacity=30)
    for _ in range(150):
        stream.feed(once, plain)
    samples = []
    for replay in (once, plain):
        torch.manual_seed(0)
        samples.append(replay.sample(300))
    assert_same(*samples)
    assert once.table.columns["obs"]["frames"].nbytes < plain.table.columns["obs"]["frames"].nbytes / 3


@pytest.mark.parametrize("ticks", [25, 70])
def test_sampling_is_uniform_over_transitions_whatever_a_slots_pace(ticks):
    stream, replay = filled(ticks, held=30, paces=(0.15, 0.0, 1.0, 0.5))
    drawn, counts = np.unique(replay.sample(30_000).action, return_counts=True)
    assert drawn.tolist() == sorted(window[0].number for _, window in stream.windows(30))
    assert stats.chisquare(counts).pvalue > 0.001


def test_a_window_stops_at_the_newest_row_and_bootstraps():
    env = make_env(Counter(100))
    replay = Replay(env.spec, capacity=4)
    collector = Collector(env, Announcer(), replay)
    for _ in range(11):
        collector.tick()
    batch = replay.everything(n_step=3)
    total, discount = n_step_return(batch.reward, batch.cont, batch.valid, 0.5)
    assert bootstrap(total, discount, batch.next_obs[:, 0]).tolist() == [1.75 + 1.25, 1.5 + 2.5, 1 + 5]


@pytest.mark.parametrize("depth", [1, 3])
def test_sequences_follow_one_slot_and_stop_at_its_newest_row(depth):
    stream, replay = filled(50, depth=depth)
    following = {row.number: rows[k : k + 6] for rows in stream.rows for k, row in enumerate(rows)}
    batch = replay.sample_sequences(300, length=5)
    starts = batch.decisions.action[0].tolist()
    assert set(starts) == {start.number for start, _ in stream.windows(8)}
    for column, start in enumerate(starts):
        rows = following[start]
        padding = [False] * (6 - len(rows))
        frames = batch.steps.obs["frames"][: len(rows), column].reshape(-1, depth)
        assert frames.tolist() == [row.frames for row in rows]
        assert batch.steps.ready[:, column].tolist() == [True] * len(rows) + padding
        assert batch.valid[:, column].tolist() == [False, *[row.kind != "f" for row in rows[1:]], *padding]


@pytest.mark.parametrize("ticks", [0, 4, 40])
@pytest.mark.parametrize("earlier_ticks", [0, 90])
def test_a_restored_replay_goes_on_like_the_original(ticks, earlier_ticks):
    stream, replay = filled(ticks, depth=3)
    _, restored = filled(earlier_ticks, depth=3)
    restored.load_state_dict(copy.deepcopy(replay.state_dict()))
    assert len(restored) == len(replay)
    for _ in range(5):
        stream.feed(replay, restored)
    assert_same(restored.everything(), replay.everything())


def test_images_stay_bytes():
    echo = Echo(Box(0, 255, (8, 8, 3), np.uint8))
    env = make_env(echo)
    replay = Replay(env.spec, capacity=10)
    collector = Collector(env, RandomPolicy(env.spec), replay)
    for _ in range(4):
        collector.tick()
    np.testing.assert_array_equal(replay.everything().next_obs.numpy(), np.stack(echo.shown[1:]), strict=True)


@pytest.mark.parametrize(("capacity", "message"), [(0, "at least 1"), (10**14, "Lower storage.capacity")])
def test_an_impossible_capacity_is_refused(capacity, message):
    with pytest.raises(ReverieError, match=message):
        Replay(Spec(observation_space=Discrete(2), action_space=Discrete(2)), capacity=capacity)
