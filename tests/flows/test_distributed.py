"""IMPALA with real actors. These tests share one Ray."""

import itertools
import threading
import time
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import reverie as rv
from reverie import testing
from reverie.cli.main import main
from reverie.core.cluster import connected
from reverie.core.errors import EnvLost, NonFiniteError
from reverie.flows import actor_pool
from tests.agents.tasks import Gated, Strict
from tests.experiment.helpers import checkpoint_steps, rows, settings, summary
from tests.flows.actor_tasks import SMALL, Failing, Signing, is_alive, steps_by_process, wait_until

SPACES = [Discrete(3, start=-1), Box(1.0, 5.0, (2,))]


@pytest.fixture(scope="module")
def ray():
    pytest.importorskip("ray")
    with connected(None, cpus=2) as module:
        yield module


def train(out, env, **options):
    return rv.train("impala", env, out=out, **SMALL | {"actors": 1} | options)


@pytest.mark.long
def test_two_actors_learn_cartpole_and_the_policy_is_exported(ray, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    words = ["train", "impala", "CartPole-v1", "--actors", "2", "--target-return", "490"]
    assert main([*words, "--out", str(tmp_path)]) == 0
    policy = rv.load(tmp_path)
    assert rv.evaluate(policy, "gym/CartPole-v1", episodes=20).mean >= 400
    assert max(row.get("return", 0) for row in rows(tmp_path)) > 100
    rv.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    obs = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    np.testing.assert_array_equal(
        session.run(None, {session.get_inputs()[0].name: obs})[0], policy.predict(obs)
    )


@pytest.mark.long
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_two_actors_learn_with_the_defaults(ray, space):
    testing.check_learning("impala", space, actors=2)


@pytest.mark.long
def test_a_stalled_learner_stalls_the_actors_and_no_step_is_wasted(ray, tmp_path):
    actors, depth, rollout = 2, 2, SMALL["rollout_steps"]
    cycles = []

    def stall_once(event):
        cycles.append(event.metrics)
        taken = event.status.steps
        ahead = sum(steps_by_process(tmp_path).values()) - taken
        assert ahead <= actors * depth * rollout
        if len(cycles) <= 30 and event.metrics["running_actors"] < actors:
            # So that the first to start does not spend the whole budget alone.
            ray.wait(list(flow._pool.requests), num_returns=len(flow._pool.requests))
        if len(cycles) == 30:
            wait_until(lambda: sum(steps_by_process(tmp_path).values()) == taken + actors * depth * rollout)

    def open_env():
        return rv.make_env(partial(Signing, tmp_path), num_envs=2)

    env = open_env()
    agent = rv.make_agent("impala", env.spec, actors=actors, queue_depth=depth, rollout_steps=rollout)
    flow = rv.Distributed(env, agent, open_env)
    run = rv.Experiment(env, agent, flow, steps=1001, callbacks=[stall_once], out=tmp_path / "run").run()

    stepped = steps_by_process(tmp_path)
    assert len(stepped) == actors
    assert sum(stepped.values()) == run.summary["steps"] == 1002
    assert 1002 // 4 - 2 * actors <= run.summary["episodes"] <= 1002 // 4
    assert cycles[0]["policy_lag"] == 0
    assert cycles[30]["queued_rollouts"] >= 1
    # Each update ages every rollout that is under way by one, and there are at most this many.
    assert 1 < np.mean([cycle["policy_lag"] for cycle in cycles]) <= actors * depth
    assert {int(file.stem) for file in tmp_path.glob("*.closed")} == set(stepped)
    wait_until(lambda: not any(map(is_alive, stepped)))
    assert ray.is_initialized()


@pytest.mark.long
def test_a_run_resumes_with_actors_or_without_and_obeys_masks_on_stacked_frames(ray, tmp_path):
    name = "GatedForActors-v0"
    gymnasium.register(name, lambda: Strict(Gated(Discrete(3, start=-1))))
    try:
        train(tmp_path, name, actors=0, frame_stack=3, steps=100, log_every=20)
        with pytest.warns(rv.ReverieWarning, match="not exact"):
            run = rv.resume(tmp_path, actors=1, steps=300)
        assert (run.summary["resumed_from"], settings(tmp_path)["actors"]) == (100, 1)
        assert 300 <= run.summary["steps"] <= 301
        run = rv.resume(tmp_path, actors=0, steps=400)
    finally:
        del gymnasium.registry[name]
    assert 400 <= run.summary["steps"] <= 401
    assert run.policy.agent.optimizer.count == run.summary["updates"] >= 400 // 16 - 2
    assert {"policy_lag" in row for row in rows(tmp_path) if 120 < row["steps"] <= 300} == {True}


@pytest.mark.long
def test_an_env_that_raises_ends_the_run_with_its_traceback_and_a_checkpoint(ray, tmp_path):
    with pytest.raises(EnvLost, match=r"(?s)In actor 0.*too often.*the arm fell off.*actor_tasks\.py"):
        train(tmp_path, partial(Failing, "raise", 20))
    assert (summary(tmp_path)["status"], checkpoint_steps(tmp_path)) == ("failed", [32])


@pytest.mark.long
def test_an_env_that_kills_every_actor_ends_the_run(ray, tmp_path):
    with (
        pytest.warns(rv.ReverieWarning, match="Actor 0 was lost") as caught,
        pytest.raises(EnvLost, match="used up actor_restarts=1"),
    ):
        train(tmp_path, partial(Failing, "exit", 1), actor_restarts=1)
    assert sum("takes its place" in str(each.message) for each in caught) == 1


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Actor 0 was")
@pytest.mark.parametrize("how", ["hang", "exit"])
def test_actors_that_deliver_between_failures_are_replaced_without_limit(ray, how, tmp_path, monkeypatch):
    receive, delivered, seconds = actor_pool.ActorPool.receive, [], itertools.count()
    clock = SimpleNamespace(monotonic=lambda: 0, perf_counter=time.perf_counter)

    def receive_by_own_clock(pool):
        """Time passes only once an actor has delivered the one rollout that comes before its hang."""
        answer = receive(pool)
        delivered.append(answer is not None)
        if how == "hang" and sum(delivered) > pool.lost:
            clock.monotonic = partial(float, next(seconds))
        return answer

    monkeypatch.setattr(actor_pool, "time", clock)
    monkeypatch.setattr(actor_pool.ActorPool, "receive", receive_by_own_clock)
    steps = 32 if how == "hang" else 64
    run = train(
        tmp_path, partial(Failing, how, 9), steps=steps, actor_restarts=1, actor_timeout=5, log_every=1
    )
    assert run.summary["status"] == "finished"
    assert [row["lost_actors"] for row in rows(tmp_path)] == list(range(steps // 16))


@pytest.mark.long
def test_a_cluster_with_no_room_is_named(ray, tmp_path, monkeypatch):
    monkeypatch.setattr(actor_pool, "STARTING_SECONDS", 0.0)
    with pytest.warns(rv.ReverieWarning, match="Ray has 2 cores"), pytest.raises(EnvLost, match="no room"):
        train(tmp_path, "CartPole-v1", actor_cpus=3, actor_timeout=0.5)


@pytest.mark.long
def test_an_actors_warning_is_logged_and_its_nan_is_named(ray, tmp_path):
    with pytest.warns(rv.ReverieWarning, match="In an actor: the reward is odd"):
        train(tmp_path / "a", partial(Failing, "warn", 3), steps=32)
    assert "the reward is odd" in (tmp_path / "a" / "train.log").read_text()
    with pytest.raises(NonFiniteError, match="In actor 0: The env gave nan in its reward"):
        train(tmp_path / "b", partial(Failing, "nan", 3))


@pytest.mark.long
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_two_actors_learn_a_delayed_reward(ray, space):
    testing.check_delayed_reward("impala", space, actors=2)


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"actors": 8, "actor_cpus": 0.25}, {"actors": 2, "workers": 2, "wait": "any"}], ids=str
)
def test_many_actors_and_actors_with_workers_learn(ray, options):
    testing.check_learning("impala", **options)


@pytest.mark.long
def test_two_actors_learn_from_pixels(ray):
    testing.check_pixels("impala", actors=2)


@pytest.mark.long
def test_two_actors_learn_while_slots_pause(ray, tmp_path):
    def paused():
        return testing.Pauses([rv.make_env(testing.Match(SPACES[0])) for _ in range(4)])

    run = rv.train(
        "impala", paused, actors=2, steps=60_000, target_return=0.97, eval_episodes=100, out=tmp_path
    )
    assert run.summary["eval_return"] >= 0.9


@pytest.mark.gpu
def test_the_learner_is_on_cuda_and_the_actors_are_not(ray, tmp_path):
    testing.check_learning("impala", actors=2, device="cuda")
    run = train(tmp_path, partial(testing.Spot, SPACES[0]), device="cuda", steps=200)
    assert all(weight.is_cuda for weight in run.policy.agent.parameters())
    assert run.summary["updates"] >= 12


def locked(lock):
    return testing.Constant()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (testing.Constant(), {}, "own copies of the env"),
        ("CartPole-v1", {"live": True}, "own copies of the env"),
        (partial(locked, threading.Lock()), {}, "cannot be sent to an actor"),
        ("CartPole-v1", {"record": True}, "record needs the env in the learner's process"),
        ("CartPole-v1", {"control_period": 0.1}, "control_period needs"),
        ("CartPole-v1", {"train_between": "episodes"}, "train_between needs"),
        ("CartPole-v1", {"intrinsic": "rnd"}, "intrinsic needs actors=0"),
        ("CartPole-v1", {"flow": "on-policy"}, "collects in this process"),
        ("CartPole-v1", {"flow": "distributed", "actors": 0}, "needs actors"),
        ("CartPole-v1", {"ray_address": "127.0.0.1:1", "actors": 0}, "Set actors too"),
        ("CartPole-v1", {"actor_cpus": 1.5}, "whole number"),
    ],
)
def test_what_actors_cannot_do_is_refused_before_a_folder_is_made(env, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        train(tmp_path / "run", env, **options)
    assert not (tmp_path / "run").exists()


def test_actors_are_not_silently_dropped_by_another_flow(tmp_path):
    with pytest.raises(rv.ReverieError, match="collects in this process"):
        rv.train("dyna", "CartPole-v1", learner={"name": "impala", "actors": 2}, out=tmp_path)
    env = rv.make_env("CartPole-v1")
    with pytest.raises(rv.ReverieError, match=r"Distributed\(env, agent, open_env\)"):
        rv.Experiment(env, rv.make_agent("impala", env.spec, actors=2))
