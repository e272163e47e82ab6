"""The composable form: an env, an agent and a flow, put together by hand."""

import pytest
import torch

import reverie as rv
from tests.experiment import helpers
from tests.experiment.own_parts import OwnFlow, Walk
from tests.quick import train_briefly


def parts(env="CartPole-v1"):
    opened = rv.make_env(env, num_envs=1)
    return opened, rv.make_agent("ppo", opened.spec, **helpers.TINY["ppo"])


def experiment(out, **options):
    env, agent = parts()
    options = {"steps": 120, "log_every": 20, "eval_episodes": 2} | options
    return rv.Experiment(env, agent, OwnFlow(env, agent), out=out, **options)


def test_it_trains_what_train_does(tmp_path):
    run = experiment(tmp_path / "composed", eval_env=rv.make_env("CartPole-v1", num_envs=2)).run()
    helpers.train(tmp_path / "direct", flow=OwnFlow)
    helpers.assert_same_run(run.path, tmp_path / "direct")
    assert rv.evaluate(rv.load(run.path), "CartPole-v1").returns == rv.evaluate(run, "CartPole-v1").returns


@pytest.mark.long
def test_it_resumes_in_both_ways(tmp_path):
    experiment(tmp_path / "whole").run()
    for name in "ab":
        experiment(tmp_path / name, callbacks=[helpers.stop_at(60)]).run()
    experiment(tmp_path / "a", resume_if_exists=True).run()
    rv.resume(tmp_path / "b", env=rv.make_env("CartPole-v1", num_envs=1))
    for name in "ab":
        helpers.assert_same_run(tmp_path / "whole", tmp_path / name)


def test_it_runs_once(tmp_path):
    once = experiment(tmp_path, steps=8)
    once.run()
    with pytest.raises(rv.ReverieError, match="runs once"):
        once.run()


def test_a_refused_folder_still_closes_the_env(tmp_path):
    (tmp_path / "notes.txt").touch()
    walk = Walk()
    with pytest.raises(rv.ReverieError, match="not empty"):
        rv.Experiment(*parts(walk), out=tmp_path).run()
    assert walk.calls == ["close"]


def test_parts_that_do_not_belong_together_are_refused():
    env, agent = parts()
    mistakes = {
        "built agent": lambda: rv.Experiment(env, "ppo"),
        "Wrap yours": lambda: rv.Experiment(Walk(), agent),
        "observation": lambda: rv.Experiment(rv.make_env(Walk), agent),
        "1 slots, not 2": lambda: rv.Experiment(rv.make_env("CartPole-v1", num_envs=2), agent),
        "must not be the training env": lambda: rv.Experiment(env, agent, eval_env=env),
        "another env or agent": lambda: rv.Experiment(env, agent, OwnFlow(*parts())),
        "Did you mean 'steps'": lambda: rv.Experiment(env, agent, step=3),
        "already built": lambda: rv.train(agent, "CartPole-v1"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(rv.ReverieError, match=message):
            mistake()


def test_a_run_outlives_a_change_of_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    run = train_briefly("run", callbacks=[lambda event: monkeypatch.chdir(tmp_path / "elsewhere")])
    assert (run.path, run.summary["status"]) == (tmp_path / "run", "finished")


def test_a_change_that_a_finished_run_would_ignore_is_refused(tmp_path):
    train_briefly(tmp_path)
    with pytest.raises(rv.ReverieError, match="eval_episodes"):
        rv.resume(tmp_path, eval_episodes=7)


def test_predict_stays_in_fp32_under_autocast(tmp_path):
    policy = train_briefly(tmp_path, env="Pendulum-v1").policy
    plain = policy.predict([0.3, 0.4, 0.5])
    with torch.autocast("cpu"):
        assert policy.predict([0.3, 0.4, 0.5]) == plain
