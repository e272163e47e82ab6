import math

from reverie.core.status import Status, next_multiple


def test_counters_stay_exact_past_32_bits():
    restored = Status()
    restored.load_state_dict(Status(steps=2**53 + 1, episodes=2**31, updates=7).state_dict())
    assert (restored.steps, restored.episodes, restored.updates) == (2**53 + 1, 2**31, 7)


def test_progress_prefers_steps_and_stops_at_one():
    assert Status(steps=25, total_steps=100, total_seconds=1e-9).progress == 0.25
    assert Status(steps=125, total_steps=100).progress == 1
    assert Status(steps=125).progress == 0


def test_a_pause_comes_from_steps_a_stop_or_the_clock():
    assert not Status(steps=9, pause_at=10).paused
    assert Status(steps=10, pause_at=10).paused
    assert Status(stop_reason="asked").paused
    late = Status(total_seconds=1000)
    late.seconds = 2000
    assert late.paused
    assert late.progress == 1


def test_the_next_multiple_lies_strictly_ahead():
    assert [next_multiple(steps, 10) for steps in (0, 9, 10)] == [10, 10, 20]
    assert next_multiple(5, None) == math.inf
