import math

import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv

SPEC = rv.Spec(observation_space=Box(-100, 100, (1,)), action_space=Discrete(2))


class Counting(rv.Model):
    """Counts up. It terminates at 10, and breaks down at 20."""

    def predict(self, state, action):
        state = torch.where(state == 19, math.nan, state + 1)
        return rv.Prediction(state=state, reward=torch.ones(len(state)), cont=(state[:, 0] != 10).float())


class Noisy(rv.Model):
    def predict(self, state, action):
        return rv.Prediction(state=torch.randn_like(state), reward=state[:, 0], cont=torch.ones(len(state)))


def imagine(starts, ticks):
    env = rv.ModelEnv(Counting(SPEC), lambda: torch.tensor(starts)[:, None], horizon=3)
    storage = rv.Replay(env.spec, capacity=100)
    collector = rv.Collector(env, rv.make_agent("dqn", SPEC), storage)
    steps = [collector.tick() for _ in range(ticks)]
    return env, steps, storage.everything()


def test_the_horizon_is_a_truncation_and_all_slots_restart_together():
    _, steps, stored = imagine([0.0, 8.0], ticks=5)
    assert [step.ready.tolist() for step in steps] == [[True, True]] * 3 + [[True, False], [True, True]]
    assert steps[2].last.tolist() == [False, True]
    assert steps[3].last.tolist() == [True, False]
    assert steps[4].first.all()
    assert stored.next_obs.flatten().tolist() == [1, 2, 3, 9, 10]
    assert stored.cont.flatten().tolist() == [1, 1, 1, 1, 0]


def test_a_prediction_that_is_not_finite_is_counted_and_never_stored():
    env, _, stored = imagine([0.0, 18.0], ticks=5)
    assert stored.next_obs.flatten().tolist() == [1, 2, 3, 19]
    assert env.diverged == 1


def test_the_seed_alone_decides_the_noise():
    env = rv.ModelEnv(Noisy(SPEC), lambda: torch.randn(4, 1), horizon=2)

    def play(seed):
        before = torch.get_rng_state()
        first = env.reset(seed).obs
        assert torch.equal(before, torch.get_rng_state())
        torch.rand(3)
        return torch.cat([first, env.step(torch.zeros(4, dtype=torch.int64)).obs])

    assert torch.equal(play(1), play(1))
    assert not torch.equal(play(1), play(2))
