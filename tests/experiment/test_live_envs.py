"""Envs that cannot be copied, and the ways out of a run."""

import signal

import gymnasium
import numpy as np
import pytest

import reverie as rv
from reverie.core.graphs import Graphs
from tests.experiment import helpers
from tests.experiment.helpers import checkpoint_steps, stop_at, summary, train
from tests.experiment.own_parts import OwnAgent, Walk
from tests.quick import long


class Factory:
    def __init__(self, **options):
        self.options = options
        self.made = []

    def __call__(self):
        self.made.append(Walk(**self.options))
        return self.made[-1]


def fail(*_):
    raise OSError("the motor stalled")


def test_a_live_env_is_opened_once_and_scored_by_its_training_episodes(tmp_path):
    factory = Factory()
    run = train(tmp_path, env=factory, live=True, num_envs=None, steps=175, eval_every=50)
    (env,) = factory.made
    assert env.calls == ["reset", *["step"] * 7] * 25 + ["close"]
    assert run.summary["eval_source"] == "last 20 training episodes"
    assert (run.summary["eval_return"], run.summary["eval_episodes"]) == (7, 20)


def test_an_instance_meets_its_target_after_twenty_episodes(tmp_path):
    run = train(tmp_path, env=Walk(), target_return=7, steps=1000)
    assert (run.summary["stopped_by"], run.summary["episodes"]) == ("target_return", 20)


def test_an_eval_env_scores_an_instance(tmp_path):
    judge = Walk(reward=2.0)
    run = train(tmp_path, env=Walk(), eval_env=judge)
    assert (run.summary["eval_return"], run.summary["eval_source"]) == (14, "evaluation episodes")
    assert judge.calls.count("close") == 1


def test_a_live_env_is_closed_before_the_save_and_never_replayed(tmp_path, capsys):
    saved_when_closed = []
    env = Walk(
        fault=lambda: signal.raise_signal(signal.SIGINT),
        fault_at=45,
        on_close=lambda: saved_when_closed.append(checkpoint_steps(tmp_path)),
    )
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, env=env)
    assert saved_when_closed == [[]]
    assert checkpoint_steps(tmp_path) == [45]
    assert "env=...)" in capsys.readouterr().out

    with pytest.raises(rv.ReverieError, match="as env="):
        rv.resume(tmp_path)
    again = Walk()
    with pytest.warns(rv.ReverieWarning, match="Abandoned"):
        rv.resume(tmp_path, env=again)
    assert again.calls.count("step") == 120 - 45
    assert {row["length"] for row in helpers.rows(tmp_path)} == {7}


def test_an_env_that_fails_to_close_does_not_cost_the_checkpoint(tmp_path):
    with pytest.raises(OSError, match="motor"):
        train(tmp_path, env=Walk(on_close=fail))
    assert checkpoint_steps(tmp_path) == [120]


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
@pytest.mark.matrix(every=3)
def test_a_vector_env_abandons_its_episodes_on_resume(tmp_path, mode):
    first, second = (gymnasium.vector.SyncVectorEnv([Walk] * 2, autoreset_mode=mode) for _ in range(2))
    train(tmp_path, env=first, num_envs=None, callbacks=[stop_at(60)])
    with pytest.warns(rv.ReverieWarning, match="Abandoned"):
        run = rv.resume(tmp_path, env=second)
    assert first.closed and second.closed
    assert (run.summary["eval_return"], run.summary["eval_source"]) == (7, "last 20 training episodes")


def test_a_taken_folder_is_refused_before_the_env_is_opened(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    factory = Factory()
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        train(tmp_path, env=factory, live=True)
    assert factory.made == []
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("env_options", "options", "error", "message"),
    [
        ({"fault": fail, "fault_at": 3}, {}, OSError, "motor"),
        ({}, {"callbacks": [fail]}, OSError, "motor"),
        ({}, {"agent": "sac"}, rv.ReverieError, "needs Box actions"),
        ({}, {"agent": "dqn", "storage.capacity": 10**13}, rv.ReverieError, "storage.capacity"),
        ({}, {"eval_env": "Pendulum-v1"}, rv.ReverieError, "observation"),
        ({}, {"eval_env": "Nothing-v0"}, rv.ReverieError, "Nothing"),
    ],
)
def test_every_way_out_closes_every_env(tmp_path, env_options, options, error, message):
    factory = Factory(**env_options)
    with pytest.raises(error, match=message):
        train(tmp_path, env=factory, num_envs=2, **options)
    assert len(factory.made) >= 2
    assert all(env.calls.count("close") == 1 for env in factory.made)


@pytest.mark.parametrize("source", ["observation", "reward"])
@pytest.mark.matrix(every=2)
def test_nan_from_the_env_stops_the_run_and_saves_the_last_good_step(tmp_path, source):
    env = Walk(fault=source, fault_at=70)
    with pytest.raises(rv.ReverieError, match=f"env gave nan in its {source}"):
        train(tmp_path, env=env, checkpoint_every=50)
    assert env.calls[-1] == "close"
    assert env.calls.count("step") == 70
    assert checkpoint_steps(tmp_path) == [50, 69]
    assert summary(tmp_path)["status"] == "failed"
    assert "env gave nan" in (tmp_path / "train.log").read_text()


def test_nan_in_a_loss_stops_the_run_and_keeps_the_checkpoint(tmp_path):
    env = Walk()
    with pytest.raises(rv.ReverieError, match="'own_loss' became nan"):
        rv.train(OwnAgent, env, out=tmp_path, **helpers.tiny(break_at=3, checkpoint_every=50))
    assert env.calls[-1] == "close"
    assert checkpoint_steps(tmp_path) == [50]
    assert all(weight.isfinite().all() for weight in helpers.weights(tmp_path).values())


@pytest.mark.parametrize(
    ("agent", "options"), [("ppo", {}), long("dqn", {}), long("mpc", {"train_between": "episodes"})]
)
def test_nothing_is_compiled_while_a_robot_holds_a_command(agent, options, tmp_path, monkeypatch):
    robot, compile_step, compiled = Walk(), Graphs._compile, []

    def noting(graphs, function, *rest):
        steps = robot.calls.count("step")
        compiled.append((steps > 0 and steps % 7 == 0, robot.calls[-1]))
        compile_step(graphs, function, *rest)

    monkeypatch.setattr(Graphs, "_compile", noting)
    outcome = train(tmp_path, agent, robot, live=True, steps=119, **options).summary
    assert set(compiled) - {(True, "close")} == {(True, "step")}
    assert outcome["compiled"]
    assert agent != "mpc" or "MPC._plan" in outcome["compiled"]


class Arm(gymnasium.Env):
    """Notes its commands, and how far into an episode it was whenever the run saved or learned."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(np.float32([-2, 0, 10]), np.float32([2, 4, 14]))

    def __init__(self, length=25):
        self.length = length
        self.commands = []

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.commands.append(action)
        self.age += 1
        return np.zeros(1, np.float32), 0.0, False, self.age == self.length, {}


def ages_at_work(arm, out, agent, **options):
    """How far into its episode the arm was at each update and each checkpoint."""
    ages, before = set(), [(0, [])]

    def watch(event):
        before.append((event.status.updates, checkpoint_steps(out)))
        if before[-1][0] != before[-2][0]:
            ages.add(arm.age)
        ages.update(steps % arm.length for steps in before[-1][1])

    train(out, agent, lambda: arm, live=True, checkpoint_every=30, callbacks=[watch], **options)
    return ages - {0}


@pytest.mark.parametrize("agent", [long("ppo"), "sac", long("mpc")])
def test_a_robot_waits_for_nothing_in_mid_episode(agent, tmp_path):
    assert ages_at_work(Arm(), tmp_path, agent, steps=100) == {25}


def test_a_robot_whose_episode_never_ends_still_learns_and_saves(tmp_path):
    ages = ages_at_work(Arm(length=10**6), tmp_path, "sac", steps=120)
    assert (min(ages), checkpoint_steps(tmp_path)) == (60, [90, 120])


@pytest.mark.parametrize(
    ("agent", "rest"), [("sac", [0, 0, 12]), long("mpc", [0, 0, 12]), ("ppo", [0, 2, 12])]
)
def test_a_robots_first_actions_are_gentle(agent, rest, tmp_path):
    arm = Arm()
    train(tmp_path, agent, lambda: arm, live=True, steps=60, capture=False)
    # In half-ranges. Uniform noise has a size of 0.5, and jumps by 0.67.
    commands = (np.array(arm.commands[:25]) - rest) / 2
    assert np.abs(commands).max() <= 0.5
    assert 0 < np.abs(np.diff(commands, axis=0)).mean() < 0.2


def test_a_user_may_ask_for_the_harsh_way(tmp_path):
    arm = Arm()
    options = {"warmup_policy": "random", "train_between": "steps", "steps": 50}
    assert len(ages_at_work(arm, tmp_path, "sac", **options)) > 3
    assert np.abs(np.diff(arm.commands[:20], axis=0)).mean() > 1


@pytest.mark.long
def test_gentle_choices_are_held(tmp_path):
    chosen = []

    class Switch(Walk):
        def step(self, action):
            chosen.append(action)
            return self.place, 0.0, False, False, {}

    train(tmp_path, "dqn", Switch, live=True, warmup_steps=400, steps=400)
    # A tenth are drawn anew, and half of those differ.
    assert np.mean(np.diff(chosen) != 0) == pytest.approx(0.05, abs=0.03)
