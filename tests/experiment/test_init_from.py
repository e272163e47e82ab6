"""`init_from` loads what fits, says what it left, and lets every changed setting take effect."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from reverie.agents import ONLINE
from reverie.experiment.transfer import start_from
from reverie.testing import Match, Spot
from reverie.testing.checks import usable_spaces
from tests.agents.test_parts import BASE
from tests.experiment.helpers import assert_same_run, stop_at, weights
from tests.experiment.test_demos import expert_demos
from tests.quick import long_except, train, train_briefly

PIXELS = partial(Spot, Discrete(3), (12, 12, 3))
# A run that ends before anything is learned or observed.
UNTOUCHED = {"callbacks": [stop_at(0)], "log_every": 1, "eval_episodes": 0}


def said(run):
    return next(line for line in (run.path / "train.log").read_text().splitlines() if "Loaded from" in line)


def equal(first, second, part):
    ours, theirs = weights(first.path), weights(second.path)
    names = [name for name in ours if part in name]
    assert names
    return all(torch.equal(ours[name], theirs[name]) for name in names)


@pytest.mark.parametrize("agent", long_except(["ppo", "dyna"], ONLINE))
def test_every_agent_starts_as_its_source_ended(agent, tmp_path, cheaply):
    env = partial(Match, usable_spaces(agent)[0])
    options = BASE[agent] | {"num_envs": 1, "eval_episodes": 0} | cheaply
    source = rv.train(agent, env, steps=70, out=tmp_path / "source", **options)
    run = rv.train(agent, env, seed=1, init_from=source.path, out=tmp_path / "run", **options | UNTOUCHED)
    observations = np.random.default_rng(0).normal(size=(16, *env().observation_space.shape))
    # The run's first step has moved its normalisers, so the actions are those of an agent that took none.
    fresh = type(run.policy.agent)(run.policy.spec, run.policy.agent.config)
    start_from(str(source.path), (), fresh, run.policy.settings)
    actions = rv.TrainedPolicy(fresh, {}).player().predict(observations)
    np.testing.assert_array_equal(actions, source.policy.player().predict(observations))
    assert equal(run, source, "weight")
    assert "Left" not in said(run)


def test_another_agent_takes_the_encoder_and_is_told_of_the_rest(tmp_path):
    source = train_briefly(tmp_path / "source", "dqn", PIXELS)
    with pytest.warns(rv.ReverieWarning, match="agent was dqn and is now ppo"):
        run = train(tmp_path / "run", env=PIXELS, network="separate", init_from=source.path, **UNTOUCHED)
    assert "encoder. Left the policy: " in said(run)
    theirs = source.policy.agent.network.encoder.state_dict()
    for encoder in (run.policy.agent.network.encoder, run.policy.agent.network.critic_encoder):
        torch.testing.assert_close(encoder.state_dict(), theirs)


def test_init_parts_takes_no_more_than_it_names(tmp_path):
    source = train_briefly(tmp_path / "source", env=PIXELS)
    run = train(
        tmp_path / "run", env=PIXELS, seed=1, init_from=source.path, init_parts="encoder", **UNTOUCHED
    )
    assert equal(run, source, "encoder")
    assert not equal(run, source, "actor")
    assert "Left the policy: init_parts does not name it" in said(run)


def test_the_critic_of_a_reward_free_run_is_left(tmp_path):
    source = train_briefly(
        tmp_path / "source", "sac", "Pendulum-v1", steps=28, intrinsic="rnd", reward_free=True
    )
    run = train(tmp_path / "run", "sac", "Pendulum-v1", seed=1, init_from=source.path, **UNTOUCHED)
    assert equal(run, source, "actor")
    assert not equal(run, source, "critics")
    assert "Left the critic: that run was reward-free" in said(run)


@pytest.mark.long
def test_a_planner_takes_dynas_model_and_steers_with_it_from_the_first_step(tmp_path):
    env = partial(Match, Box(-1.0, 1.0, (1,)))
    source = train(tmp_path / "source", "dyna", env, steps=300, model="mlp", fit_every=280)
    run = rv.train(
        "mpc", env, steps=20, horizon=1, init_from=source.path, eval_episodes=0, out=tmp_path / "run"
    )
    assert said(run).endswith(": model.")
    assert run.summary["train_return"] > 0.85


@pytest.mark.long
def test_ppo_starts_from_a_clone(tmp_path):
    env = partial(Match, Discrete(3))
    clone = rv.train("bc", env, demos=expert_demos(Discrete(3)), steps=300, out=tmp_path / "clone")
    run = rv.train("ppo", env, steps=400, init_from=clone.path, lr=1e-5, out=tmp_path / "run")
    assert run.summary["train_return"] > 0.85
    assert "policy. Left the critic: that run has no critic" in said(run)


@pytest.mark.long
def test_a_loaded_policy_takes_the_place_of_the_random_warm_up(tmp_path):
    env = partial(Match, Discrete(3))
    source = rv.train("dqn", env, steps=3000, out=tmp_path / "source")
    run = rv.train("dqn", env, steps=100, epsilon=0, init_from=source.path, out=tmp_path / "run")
    assert run.summary["train_return"] > 0.85


def test_changed_settings_take_effect(tmp_path):
    source = train_briefly(tmp_path / "source", env="Pendulum-v1", clip=0.3)
    changed = {"lr": 0.5, "clip": 0.1, "distribution.log_std": -2.0, "num_envs": 2}
    agent = train(
        tmp_path / "run", env="Pendulum-v1", init_from=source.path, **changed | UNTOUCHED
    ).policy.agent
    values = [agent.optimizer.lr.value, agent.clip.value, agent.distribution.log_std, agent.optimizer.count]
    assert [value.item() for value in values] == pytest.approx([0.5, 0.1, -2, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": [9]}, r"is \[4, 8\] there and \[4, 9\] here \(hidden was \[8\] and is now \[9\]\)"),
        ({"activation": "relu"}, "activation was tanh and is now relu"),
        ({"env": "Acrobot-v1"}, "env was CartPole-v1 and is now Acrobot-v1"),
        ({"init_parts": "model"}, "this agent has no model"),
        ({"init_parts": "critic"}, "of no use without its policy"),
        ({"init_from": "nowhere"}, "no run folder or policy file"),
    ],
)
def test_a_mismatch_is_named(options, message, unbroken, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        train(tmp_path / "run", **{"init_from": unbroken} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_a_resume_is_exact_and_needs_the_source_no_more(tmp_path):
    source = train_briefly(tmp_path / "source", "dqn", steps=28).path
    train(tmp_path / "whole", "dqn", init_from=source, steps=40)
    train(tmp_path / "cut", "dqn", init_from=source, steps=40, callbacks=[stop_at(10)], checkpoint_every=10)
    shutil.rmtree(source)
    with pytest.raises(rv.ReverieError, match="init_from cannot be changed on resume"):
        rv.resume(tmp_path / "cut", init_from=tmp_path / "whole")
    rv.resume(tmp_path / "cut", checkpoint_every=None)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
