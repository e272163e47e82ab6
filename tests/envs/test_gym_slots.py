import copy

import pytest
import torch

from reverie.api import make_env
from reverie.core.errors import ReverieWarning
from reverie.nets.random_policy import RandomPolicy
from tests.core.example_spaces import SPACES
from tests.envs.toy_envs import Counter, Echo

ACTION = torch.zeros(1, dtype=torch.int64)


def saved_after_one_step(env):
    env.reset(0)
    env.step(ACTION)
    return env.state_dict()


@pytest.mark.filterwarnings("error::reverie.core.errors.ReverieWarning")
@pytest.mark.parametrize(
    "source",
    ["gym/Pendulum-v1", "FrozenLake-v1", lambda: Echo(copy.deepcopy(SPACES["nested"]))],
    ids=["box", "random-moves", "nested"],
)
@pytest.mark.parametrize("ticks", [0, 3, 5, 8])
def test_a_restore_replays_episodes_exactly(source, ticks):
    env, between, restored = (
        make_env(source, num_envs=2, max_episode_steps=5, frame_stack=2) for _ in range(3)
    )
    policy = RandomPolicy(env.spec)
    step = env.reset(7)
    for _ in range(ticks):
        env.step(policy.act(step, {}, explore=True)[0].action)
    # Twice over, because a resumed run must be as resumable as the first.
    between.load_state_dict(env.state_dict())
    restored.load_state_dict(between.state_dict())
    for _ in range(8):
        action = policy.act(step, {}, explore=True)[0].action
        torch.testing.assert_close(vars(restored.step(action)), vars(env.step(action)), rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"reward": 2.0}, {"length": 1}])
def test_a_replay_that_differs_abandons_the_episode(change):
    state = saved_after_one_step(make_env(Counter))
    restored = make_env(Counter, **change)
    with pytest.warns(ReverieWarning, match="Abandoned 1 .* other results"):
        restored.load_state_dict(state)
    step = restored.step(ACTION)
    assert (step.first, step.last, step.obs) == (True, False, 0)


@pytest.mark.parametrize(("was_live", "is_live"), [(True, True), (True, False), (False, True)])
def test_a_live_env_is_not_moved_by_a_restore(was_live, is_live):
    state = saved_after_one_step(make_env(Counter, live=was_live))
    robot = Counter()
    restored = make_env(lambda: robot, live=is_live)
    with pytest.warns(ReverieWarning, match="never replayed"):
        restored.load_state_dict(state)
    assert robot.seeds == []
    robot.step = pytest.fail
    assert restored.step(ACTION).first


def test_every_env_is_closed_once_even_if_one_fails():
    class Stuck(Counter):
        def close(self):
            super().close()
            raise OSError("stuck")

    built = [Counter(), Stuck(), Counter()]
    waiting = list(built)
    env = make_env(lambda: waiting.pop(), num_envs=3)
    with pytest.raises(OSError, match="stuck"):
        env.close()
    env.close()
    assert [each.closed for each in built] == [1, 1, 1]
