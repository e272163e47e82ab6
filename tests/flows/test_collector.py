import copy

import pytest
import torch

from reverie.api import make_env
from reverie.core.errors import NonFiniteError, ReverieWarning
from reverie.core.records import Decision
from reverie.envs.wrappers import FrameStack
from reverie.flows.collector import Collector
from reverie.storage.replay import Replay
from reverie.testing import Pauses
from tests.envs.toy_envs import Announcer, Counter, Scripted, counters, step_of


def collect(env, ticks, policy=None):
    collector = Collector(env, policy or Announcer(), Replay(env.spec, capacity=1000))
    for _ in range(ticks):
        collector.tick()
    return collector


def script(*ticks):
    return Scripted([step_of(kinds, obs=float(tick)) for tick, kinds in enumerate(ticks)])


def test_a_decision_is_held_until_its_slot_answers():
    collector = collect(script("ff", "m-", "m-", "--", "mm"), 5)
    batch = collector.storage.everything()
    assert batch.action.tolist() == [10, 11, 12, 10]
    assert batch.extras["number"].tolist() == [1, 2, 3, 1]
    assert batch.next_obs[:, 0].tolist() == [1, 2, 4, 4]
    assert collector.carry["decisions"].tolist() == [3, 1]
    assert collector.status.steps == 4


def test_idle_ticks_change_nothing_even_straight_after_reset():
    busy = collect(script("ff", "mt", "cf", "fm"), 4)
    ticks = ("--", "--", "ff", "--", "mt", "c-", "--", "-f", "fm")
    values = (0, 0, 0, 0, 1, 2, 0, 2, 3)
    steps = [step_of(kinds, obs=float(value)) for kinds, value in zip(ticks, values, strict=True)]
    idle = collect(Scripted(steps), len(steps))
    torch.testing.assert_close(vars(idle.storage.everything()), vars(busy.storage.everything()))
    assert idle.episodes.finished == busy.episodes.finished
    assert (idle.status.steps, idle.status.episodes) == (busy.status.steps, busy.status.episodes) == (4, 2)


def test_a_crash_drops_the_action_in_flight_and_the_episode():
    collector = collect(script("f", "m", "-", "f", "t"), 5)
    assert collector.storage.everything().action.tolist() == [10, 13]
    assert [(each.total, each.length) for each in collector.episodes.finished] == [(1, 1)]
    assert (collector.status.steps, collector.status.episodes) == (2, 1)


def test_a_lost_life_stops_the_return_but_not_the_episode():
    collector = collect(Scripted([step_of("f"), step_of("m", cont=torch.zeros(1)), step_of("c")]), 3)
    assert collector.storage.everything().cont[:, 0].tolist() == [0, 1]
    assert [(each.total, each.length) for each in collector.episodes.finished] == [(2, 2)]


@pytest.mark.parametrize(("field", "name"), [("obs", "observation"), ("reward", "reward"), ("cont", "cont")])
def test_nan_from_the_env_is_located_and_never_stored(field, name):
    broken = step_of("-m")
    getattr(broken, field)[1] = torch.nan
    collector = collect(Scripted([step_of("ff"), broken]), 1)
    with pytest.raises(NonFiniteError, match=f"nan in its {name} in slot 1"):
        collector.tick()
    assert len(collector.storage) == 0


class Dividing(Announcer):
    def act(self, step, carry, *, explore):
        return Decision(1 / step.obs[:, 0]), carry


def test_an_infinite_action_never_reaches_the_env():
    robot = Counter()
    with pytest.raises(NonFiniteError, match="inf as the action of slot 0"):
        collect(make_env(robot), 2, Dividing())
    assert robot.actions == []


def test_an_infinite_action_for_an_idle_slot_is_dropped():
    collector = collect(Scripted([step_of("f-"), step_of("m-")]), 2, Dividing())
    assert collector.pending.action.tolist() == [1, 0]


@pytest.mark.parametrize("ticks", [0, 1, 3, 4, 5])
def test_a_restored_collector_goes_on_like_the_original(ticks):
    original, restored = (collect(make_env(Counter, num_envs=2, frame_stack=2), n) for n in (ticks, 0))
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    restored.storage.load_state_dict(original.storage.state_dict())
    original.episodes.take_finished()
    for _ in range(7):
        original.tick()
        restored.tick()
    torch.testing.assert_close(vars(restored.storage.everything()), vars(original.storage.everything()))
    assert restored.episodes.finished == original.episodes.finished


def test_an_env_without_state_starts_anew_and_says_so():
    original, restored = (collect(FrameStack(Pauses(counters(3), idle=0), 2), n) for n in (2, 0))
    with pytest.warns(ReverieWarning, match="not exact"):
        restored.load_state_dict(original.state_dict())
    assert restored.stepper.seed != original.stepper.seed
    assert restored.tick().first
    for _ in range(3):
        restored.tick()
    assert [(each.total, each.length) for each in restored.episodes.finished] == [(3, 3)]
