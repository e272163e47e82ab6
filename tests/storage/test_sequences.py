"""Histories, against a plain record of what each slot was shown."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.sequences import ReplayedSequences
from tests.storage.streams import Stream


def filled(kind=Replay, ticks=200, capacity=90, seed=0, **options):
    stream = Stream(seed, **options)
    # An unbounded action is its own feature.
    stream.spec = replace(stream.spec, action_space=Box(-np.inf, np.inf, ()))
    replay = kind(stream.spec, capacity=capacity)
    for _ in range(ticks):
        stream.feed(replay)
    return stream, replay


def pasts(history):
    """For each row that it stands for: the frames and previous actions that reach it through the memory."""
    frames = history.obs["frames"].reshape(len(history.previous_action), -1).long().tolist()
    steps = list(zip(frames, history.previous_action[:, 0].long().tolist(), strict=True))
    restarts = history.restarts.flatten().tolist()
    found = []
    for row in history.rows.tolist():
        start = max(each for each in range(row + 1) if restarts[each])
        found.append(steps[start : row + 1])
    return found


def true_pasts(stream, held):
    """By a row's number: all of its episode up to it, as far as that is held."""
    found = {}
    for rows in stream.rows:
        past = []
        for row in rows[-held:]:
            past = [(row.frames, 0)] if row.kind == "f" else [*past, (row.frames, row.number)]
            found[row.number] = past
    return found


@pytest.mark.parametrize("kind", [Replay, PrioritizedReplay])
@pytest.mark.parametrize(("ticks", "depth"), [(3, 1), (40, 1), (200, 1), (200, 3)])
@pytest.mark.parametrize(("length", "burn_in", "n_step"), [(4, 0, 1), (5, 3, 3)])
def test_each_transition_comes_with_its_own_episodes_past(kind, ticks, depth, length, burn_in, n_step):
    stream, replay = filled(kind, ticks, depth=depth)
    batch = ReplayedSequences(stream.spec, length, burn_in).sample(replay=replay, n=203, n_step=n_step)
    windows = {window[0].number: (start, window) for start, window in stream.windows(replay.held, n_step)}
    truth = true_pasts(stream, replay.held)
    actions = batch.action.long().tolist()
    assert len(actions) == 203
    for action, valid, *given in zip(
        actions, batch.valid, pasts(batch.obs), pasts(batch.next_obs), strict=True
    ):
        start, window = windows[action]
        assert valid.sum() == len(window)
        for past, row in zip(given, (start, window[-1]), strict=True):
            whole = truth[row.number]
            assert past == whole[-len(past) :]
            assert len(past) >= min(len(whole), burn_in + 1)


def test_every_transition_is_learned_from_about_as_often_and_an_episodes_first_too():
    stream, replay = filled(ticks=600, capacity=600, paces=(1.0, 0.6))
    batch = ReplayedSequences(stream.spec, 8, 8).sample(replay=replay, n=100_000)
    counts = Counter(batch.action.long().tolist())
    windows = stream.windows(replay.held)
    assert counts.keys() == {window[0].number for _, window in windows}
    even = 100_000 / len(windows)
    assert 0.35 * even < min(counts.values()) <= max(counts.values()) < 1.5 * even
    firsts = [counts[window[0].number] for start, window in windows if start.kind == "f"]
    assert np.mean(firsts) == pytest.approx(even, rel=0.1)


def test_priorities_favour_a_transitions_sequences_and_the_weights_undo_that():
    stream, replay = filled(PrioritizedReplay, ticks=300, capacity=300, paces=(1.0,))
    sequences = ReplayedSequences(stream.spec, 4, 2)
    replay.alpha = 1.0
    replay.beta.fill_(1.0)
    even = sequences.sample(replay=replay, n=200_000)
    assert (even.weight == 1).all()
    favourite = stream.windows(replay.held)[100][1][0].number
    replay.reprioritize(even.index, torch.where(even.action == favourite, 25.0, 1.0))
    batch = sequences.sample(replay=replay, n=200_000)
    usual_share = (even.action == favourite).float().mean().item()
    is_favourite = batch.action == favourite
    assert is_favourite.float().mean() > 4 * usual_share
    assert batch.weight[is_favourite].sum() / batch.weight.sum() == pytest.approx(usual_share, rel=0.15)
