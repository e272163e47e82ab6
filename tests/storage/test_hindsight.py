import dataclasses
from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import reverie as rv
from reverie import testing
from reverie.nets.random_policy import RandomPolicy
from tests.agents.tasks import BitFlip, Walk
from tests.experiment.helpers import assert_same_run, stop_at, train


def filled(env=Walk, ticks=12, frame_stack=1, **options):
    env = rv.make_env(env, frame_stack=frame_stack)
    storage = rv.Hindsight(env.spec, **{"share": 1.0} | options)
    collector = rv.Collector(env, RandomPolicy(env.spec), storage)
    for _ in range(ticks):
        collector.tick()
    return storage


def table(batch):
    """The distinct (place, goal, reward, cont), with places counted from their episode's start."""
    place, goal = (batch.obs[key][:, 0] for key in ("achieved_goal", "desired_goal"))
    assert torch.equal(batch.next_obs["desired_goal"], batch.obs["desired_goal"])
    start = place // 100 * 100
    columns = torch.stack([place - start, goal - start, batch.reward[:, 0], batch.cont[:, 0]], dim=1)
    return Counter(map(tuple, columns.tolist()))


def paused():
    return testing.Pauses([rv.make_env(Walk) for _ in range(3)])


@pytest.mark.parametrize(("ticks", "capacity"), [(4, 100), (40, 6), (40, 7), (44, 9)])
def test_the_final_goal_is_the_last_state_also_after_the_ring_wraps(ticks, capacity):
    batch = filled(ticks=ticks, capacity=capacity, strategy="final").sample(300)
    assert set(table(batch)) == {(0, 3, -2, 1), (1, 3, -1, 1), (2, 3, 0, 0)}


def test_future_goals_are_even_over_what_follows():
    counts = table(filled().sample(18_000))
    expected = {(place, goal): 6000 / (3 - place) for place in range(3) for goal in range(place + 1, 4)}
    assert {key[:2]: count for key, count in counts.items()} == pytest.approx(expected, rel=0.08)
    assert all(
        (reward, cont) == (place + 1 - goal, goal != place + 1) for place, goal, reward, cont in counts
    )


def test_episode_goals_are_even_over_the_episode():
    counts = table(filled(strategy="episode").sample(18_000))
    expected = {(place, goal): 2000 for place in range(3) for goal in (1, 2, 3)}
    assert {key[:2]: count for key, count in counts.items()} == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("env", [partial(Walk, length=20), partial(Walk, length=1), paused])
@pytest.mark.matrix(every=9)
def test_a_goal_is_always_a_held_state_of_the_same_episode(strategy, env):
    for ticks in range(30, 45):
        storage = filled(env, ticks, capacity=12, strategy=strategy)
        batch = storage.sample(100)
        place, goal = (batch.obs[key][:, 0] for key in ("achieved_goal", "desired_goal"))
        assert torch.equal(place // 100, goal // 100)
        assert strategy == "episode" or (goal > place).all()
        assert set(goal.tolist()) <= set(storage.table.columns["obs"]["achieved_goal"].flatten().tolist())


def test_the_share_that_is_not_relabelled_is_as_it_was_stored():
    counts = table(filled(share=0.75).sample(8000))
    real = {key: count for key, count in counts.items() if key[1] == -7}
    assert set(real) == {(0, -7, -8, 1), (1, -7, -9, 1), (2, -7, -10, 1)}
    assert sum(real.values()) == pytest.approx(2000, rel=0.08)


def test_every_reward_of_a_window_is_recomputed_and_the_goal_ends_it():
    batch = filled().sample(500, n_step=3)
    returns, discount = rv.n_step_return(batch.reward, batch.cont, batch.valid, 0.5)
    distance = (batch.obs["desired_goal"] - batch.obs["achieved_goal"])[:, 0]
    assert set(zip(distance.tolist(), returns.tolist(), strict=True)) == {(1, 0), (2, -1), (3, -2.5)}
    assert not discount.any()


def test_an_ending_at_the_real_goal_is_no_ending_under_another():
    counts = table(filled(partial(Walk, length=9, goal=2.0), strategy="episode").sample(500))
    assert {key for key in counts if key[0] == 1} == {(1, 1, -1, 1), (1, 2, 0, 0)}


class Crashing(Walk):
    def step(self, action):
        obs, reward, _, crashed, info = super().step(action)
        return obs, reward - 50 * crashed, crashed, False, info


def test_a_crash_stays_a_crash_under_any_goal():
    counts = table(filled(Crashing, strategy="episode").sample(500))
    assert {key for key in counts if key[0] == 2} == {(2, 1, -52, 0), (2, 2, -51, 0), (2, 3, -50, 0)}


class OneGoalAtATime(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal[0] == desired_goal[0])


@pytest.mark.parametrize(
    "env",
    [OneGoalAtATime, lambda: gymnasium.wrappers.TimeLimit(Walk(), 9), lambda: SyncVectorEnv([Walk] * 2)],
)
def test_the_goal_functions_are_found_and_need_not_take_batches(env):
    assert set(table(filled(env, strategy="final").sample(100))) == {
        (0, 3, -2, 1),
        (1, 3, -1, 1),
        (2, 3, 0, 0),
    }


def test_every_frame_of_a_stack_shows_the_new_goal():
    batch = filled(frame_stack=3, strategy="final").sample(50)
    assert (batch.obs["desired_goal"] % 100 == 3).all()
    assert batch.obs["desired_goal"].shape == (50, 3, 1)


def test_endings_are_kept_with_a_warning_if_they_cannot_be_recomputed():
    env = rv.make_env(Crashing)
    del env.spec.goals.compute_terminated
    with pytest.warns(rv.ReverieWarning, match="no compute_terminated"):
        assert {key[0] for key in table(filled(env).sample(100)) if key[3] == 0} == {2}


class ReadsInfo(Walk):
    def step(self, action):
        self.place += 1
        return self.observe(), 0.0, False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["grip"]


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("CartPole-v1", {}, "'achieved_goal' and 'desired_goal'"),
        (lambda: gymnasium.vector.AsyncVectorEnv([Walk]), {}, "compute_reward"),
        (ReadsInfo, {}, r"info\['grip'\].*log_info"),
        (Walk, {"share": 1.5}, "storage.share"),
        (Walk, {"strategy": "past"}, "future"),
    ],
)
def test_what_hindsight_cannot_use_is_refused(env, options, words, tmp_path):
    with pytest.raises(rv.ReverieError, match=words):
        train(tmp_path, "dqn", env, storage={"name": "her", **options}, capture=False)


@pytest.mark.long
@pytest.mark.parametrize("prioritized", [False, True])
def test_a_run_resumes_exactly(prioritized, tmp_path):
    env = partial(BitFlip, 4)
    options = {"storage": {"name": "her", "strategy": "episode"}, "prioritized": prioritized, "num_envs": 2}
    train(tmp_path / "whole", "dqn", env, **options)
    train(tmp_path / "cut", "dqn", env, callbacks=[stop_at(70)], **options)
    rv.resume(tmp_path / "cut", env=env)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_both_goals_are_standardised_alike():
    env = rv.make_env(Walk)
    agent = rv.make_agent("dqn", env.spec)
    flow = rv.OffPolicy(env, agent)
    for _ in range(4):
        flow.observe(flow.collect())
    inputs = agent.inputs({key: torch.tensor([[2.0]]) for key in env.spec.observation_space})
    assert inputs["achieved_goal"] == inputs["desired_goal"]


@pytest.mark.long
def test_it_solves_15_bits_where_plain_dqn_does_not(tmp_path):
    def success(storage):
        options = {"steps": 30_000, "num_envs": 16, "updates_per_step": 0.1, "log_info": "success"}
        run = rv.train("dqn", BitFlip, storage=storage, out=tmp_path / storage, eval_episodes=0, **options)
        return np.mean(rv.evaluate(run, BitFlip, episodes=200, log_info="success").info["success"])

    assert success("her") >= 0.9
    assert success("replay") <= 0.05


@pytest.mark.parametrize(
    ("storage", "reward", "scale"), [("replay", 0.1, 10), ("her", 0.1, 1), ("her", 10, 0.1)]
)
def test_rewards_may_shrink_but_are_not_magnified(storage, reward, scale):
    env = rv.make_env(BitFlip)
    agent = rv.make_agent("dqn", env.spec, storage=storage)
    step = env.reset(0)
    agent.rewards.observe(
        dataclasses.replace(
            step, reward=torch.full((1, 1), float(reward)), first=~step.first[None], ready=step.ready[None]
        )
    )
    assert agent.rewards(torch.ones(())).item() == pytest.approx(scale)


def test_a_wrapper_that_changes_rewards_behind_compute_reward_is_refused():
    with pytest.raises(rv.ReverieError, match="TransformReward changes rewards"):
        filled(lambda: gymnasium.wrappers.TransformReward(BitFlip(), lambda reward: 10 * reward))
