import random

import numpy as np
import pytest
import torch

import reverie as rv
from tests.experiment import helpers
from tests.experiment.helpers import assert_same_weights, checkpoint_steps, rows, train
from tests.experiment.own_parts import Walk
from tests.quick import long, train_briefly


def test_training_stops_within_one_tick_of_steps(tmp_path):
    run = train(tmp_path, num_envs=3, steps=100)
    assert 100 <= run.summary["steps"] < 103
    assert (run.summary["status"], run.summary["stopped_by"]) == ("finished", "steps")


def test_seconds_alone_lift_the_step_limit(tmp_path):
    run = rv.train("ppo", "CartPole-v1", out=tmp_path, seconds=0.05, eval_episodes=0, capture=False)
    assert run.summary["stopped_by"] == "seconds"
    assert helpers.settings(tmp_path)["steps"] == "none"


def test_a_target_takes_twenty_episodes_and_the_final_score_takes_fresh_seeds(tmp_path):
    judge = Walk()
    run = train(tmp_path, env=Walk, eval_env=judge, target_return=7, eval_every=40)
    assert (run.summary["stopped_by"], run.summary["steps"]) == ("target_return", 40)
    assert judge.calls.count("step") == (20 + 2) * 7
    assert len(set(judge.seeds) - {None}) == 2


def test_a_target_out_of_reach_stops_nothing(tmp_path):
    assert train(tmp_path, env=Walk, target_return=7.5).summary["stopped_by"] == "steps"


def test_a_callback_sees_cycles_and_evaluations(tmp_path):
    seen = []

    def watch(event):
        seen.append((event.kind, event.status.steps, event.metrics, event.agent))

    run = train(tmp_path, env=Walk, eval_every=50, callbacks=[watch])
    evaluations = [(steps, metrics["eval_return"]) for kind, steps, metrics, _ in seen if kind != "cycle"]
    assert evaluations == [(50, 7), (100, 7)]
    assert [steps for _, steps, metrics, _ in seen if "policy_loss" in metrics] == [32, 64, 96]
    assert seen[-1][2]["return"] == 7
    assert all(agent is run.policy.agent for *_, agent in seen)


def test_a_callback_logs_saves_and_stops(tmp_path):
    def steer(event):
        event.log("mine", torch.tensor(2.5))
        if event.status.steps == 32:
            event.save()
        if event.status.steps == 64:
            event.stop()

    run = train(tmp_path, callbacks=[steer])
    assert (run.summary["status"], run.summary["stopped_by"]) == ("stopped", "callback")
    assert checkpoint_steps(tmp_path) == [32, 64]
    assert {row["mine"] for row in rows(tmp_path)} == {2.5}


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("print", "list of functions"),
        (lambda event: event.log("steps", 1), "own counters"),
        (lambda event: event.log("mine", [1, 2]), "one number"),
        (lambda event: event.log(3, 1), "must be text"),
    ],
)
def test_a_wrong_callback_is_explained(tmp_path, callback, message):
    with pytest.raises(rv.ReverieError, match=message):
        train_briefly(tmp_path, callbacks=[callback])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["cycle", "evaluation"])
def test_a_callback_that_raises_costs_no_step(tmp_path, kind):
    seen = []

    def slip(event):
        if event.kind == kind and event.status.steps >= 50:
            seen.append(event.status.steps)
            raise KeyError("typo")

    train(tmp_path / "whole", eval_every=25)
    with pytest.raises(KeyError, match="typo"):
        train(tmp_path / "cut", eval_every=25, callbacks=[slip])
    assert [rv.resume(tmp_path / "cut").summary["resumed_from"]] == seen
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("agent", ["ppo", long("dqn")])
def test_watching_a_run_draws_none_of_its_randomness(tmp_path, agent):
    def gamble(event):
        return torch.rand(3), np.random.rand(), random.random()

    train(tmp_path / "plain", agent)
    train(tmp_path / "watched", agent, callbacks=[gamble], eval_every=25, log_every=7, checkpoint_every=45)
    helpers.assert_same_weights(tmp_path / "plain", tmp_path / "watched")
    assert checkpoint_steps(tmp_path / "watched") == [90, 120]


def test_checkpoints_fall_due_by_the_clock(tmp_path):
    train(tmp_path, checkpoint_seconds=1e-9)
    assert checkpoint_steps(tmp_path) == [100, 120]


def test_the_best_policy_is_the_one_that_scored_best(tmp_path):
    judge = Walk()

    def grow_stingy(event):
        if event.kind == "evaluation":
            judge.reward -= 1

    run = train(tmp_path / "a", env=Walk, eval_env=judge, eval_every=64, lr=1e-3, callbacks=[grow_stingy])
    assert (run.summary["best_return"], run.summary["eval_return"]) == (7, 0)
    train(tmp_path / "b", env=Walk, steps=64, lr=1e-3)
    best = helpers.weights(tmp_path / "a", "best.safetensors")
    torch.testing.assert_close(best, helpers.weights(tmp_path / "b"), rtol=0, atol=0)
