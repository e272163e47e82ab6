"""`event.env`, `reset_options` and `action_bounds`."""

import os
import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from mpe2 import simple_spread_v4

import reverie as rv
from examples.own_batched_env import Homing
from reverie.cli.main import main
from reverie.envs.commands import EnvHandle
from tests.experiment.helpers import assert_same_run, rows, settings, stop_at, summary, train_words
from tests.quick import long, train


class Slope(gymnasium.Env):
    """Its rewards and infos show what it has been told. No attribute shows its `gravity`."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self):
        self.level = 0
        hidden = {"gravity": 1.0}
        self._simulator = hidden.get, hidden.update

    def set_gravity(self, value):
        self._simulator[1](gravity=value)

    def gravity(self):
        return self._simulator[0]("gravity")

    def level_up(self, by=1):
        self.level += by
        return self.level

    def pid(self):
        return os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = options or {}
        self.steps = 0
        self.x = self.options.get("start", 0.0) + self.options.get("mass", 0.0)
        return np.array([self.x], np.float32), {}

    def step(self, action):
        self.steps += 1
        self.x += 0.1 * float(action[0]) - 0.01 * self.gravity() + 0.01 * self.level
        info = {"level": self.level, "gravity": self.gravity(), "start": self.options.get("start")}
        return np.array([self.x], np.float32), -abs(self.x), False, self.steps == 7, info


def wrapped():
    return gymnasium.wrappers.TimeLimit(Slope(), 100)


def vector(kind):
    return lambda: getattr(gymnasium.vector, kind)([wrapped] * 2)


@pytest.mark.parametrize(
    ("env", "workers"),
    [(wrapped, 0), (wrapped, 2), (vector("SyncVectorEnv"), 0), long(vector("AsyncVectorEnv"), 0)],
)
def test_a_callback_reaches_every_copy(env, workers, tmp_path):
    seen = []

    def steer(event):
        if not seen:
            with pytest.raises(rv.ReverieError, match="'levle'"):
                event.env.set("levle", 3)
            event.env.set("level", 3)
            seen.extend([event.env.call("level_up", by=2), event.env.get("level")])

    options = {"num_envs": 2, "workers": workers, "log_info": ["level"], "eval_episodes": 0}
    train(tmp_path, "ppo", env, callbacks=[steer], **options)
    assert seen == [[5, 5], [5, 5]]
    assert rows(tmp_path)[-1]["info/level"] == 5


def test_the_evaluation_env_has_a_handle_of_its_own(tmp_path):
    def steer(event):
        if event.status.steps < 30:
            event.env.set("level", 3)
            event.eval_env.call("set_gravity", 9.0)
        if event.status.steps >= 50:
            event.stop()

    train(
        tmp_path,
        "ppo",
        Slope,
        callbacks=[steer],
        log_info=["level", "gravity"],
        eval_episodes=0,
        target_return=1,
    )
    final = rv.resume(tmp_path, eval_episodes=1).summary
    assert (final["eval_info/level"], final["eval_info/gravity"]) == (0, 9)


def curriculum(event):
    """In mid-episode, as a rule."""
    steps = event.status.steps
    if steps in (20, 40, 100):
        event.env.call("set_gravity", steps / 10)
        event.env.call("level_up")
        event.env.call("level_up", 2)
    if steps == 60:
        event.env.set("level", 0)


@pytest.mark.parametrize("stop", [20, 40, long(60), long(80)])
@pytest.mark.parametrize("workers", [0, long(2)])
def test_a_steered_run_resumes_exactly(stop, workers, tmp_path, recwarn):
    reset_options = {"start": "linear:0:1", "mass": "uniform:0:1"}
    options = {
        "num_envs": 2,
        "workers": workers,
        "log_info": ["level", "gravity"],
        "reset_options": reset_options,
    }
    train(tmp_path / "whole", "ppo", Slope, callbacks=[curriculum], **options)
    train(tmp_path / "cut", "ppo", Slope, callbacks=[curriculum, stop_at(stop)], **options)
    rv.resume(tmp_path / "cut", callbacks=[curriculum])
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert (rows(tmp_path / "cut")[-1]["info/level"], rows(tmp_path / "cut")[-1]["info/gravity"]) == (3, 10)
    assert not [each for each in recwarn if "not exact" in str(each.message)]


def test_a_restarted_worker_keeps_what_it_was_told(tmp_path):
    def steer_and_kill(event):
        curriculum(event)
        if event.status.steps == 40:
            os.kill(event.env.call("pid")[0], signal.SIGKILL)
        if event.status.steps == 50:
            seen.extend([event.env.get("level"), event.env.call("gravity"), event.env.get("options")])

    seen = []
    options = {
        "num_envs": 2,
        "workers": 2,
        "log_every": 10,
        "eval_episodes": 0,
        "reset_options": {"start": 2.0},
    }
    with pytest.warns(rv.ReverieWarning, match="it starts again"):
        train(tmp_path, "ppo", Slope, callbacks=[steer_and_kill], steps=60, **options)
    assert seen == [[6, 6], [4.0, 4.0], [{"start": 2.0}] * 2]


def test_hardware_gets_back_what_was_set_but_no_call_is_repeated(tmp_path):
    def steer(event):
        event.env.set("level", 1000)
        event.env.call("set_gravity", 5.0)
        event.stop()

    train(tmp_path, "ppo", Slope(), live=True, callbacks=[steer])
    plant = Slope()
    rv.resume(tmp_path, env=plant)
    assert (plant.level, plant.gravity()) == (1000, 1.0)


def test_a_vector_env_gets_its_settings_back(tmp_path):
    def steer(event):
        event.env.call("set_gravity", 5.0)
        event.stop()

    env = vector("SyncVectorEnv")
    train(tmp_path, "ppo", env, num_envs=2, callbacks=[steer], log_info=["gravity"])
    with pytest.warns(rv.ReverieWarning, match="not exact"):
        rv.resume(tmp_path, env=env)
    assert rows(tmp_path)[-1]["info/gravity"] == 5


def test_other_kinds_of_env_are_reached():
    game = simple_spread_v4.parallel_env()
    EnvHandle(rv.make_env(game)).set("world.dt", 0.5)
    assert game.unwrapped.world.dt == 0.5
    batched = Homing(num_envs=3)
    assert EnvHandle(rv.make_env(batched)).get("spec.num_envs") == [3]
    with pytest.raises(rv.ReverieError, match=r"steps it natively.*gym/"):
        EnvHandle(rv.make_env("CartPole-v1")).get("gravity")
    assert EnvHandle(rv.make_env("gym/CartPole-v1")).get("gravity") == [9.8]


def test_copies_share_nothing_and_an_object_is_warned_of():
    handle = EnvHandle(rv.make_env(Slope, num_envs=2))
    handle.set("level", [1])
    first, second = handle.get("level")
    assert first == second
    assert first is not second
    with pytest.warns(rv.ReverieWarning, match="a resume will not give it again"):
        handle.set("level", lambda: 1)


def options_of_resets(count, **reset_options):
    env = rv.make_env(Slope, num_envs=count, reset_options=reset_options)
    env.reset(0)
    return EnvHandle(env).get("options")


def test_each_reset_draws_from_its_ranges():
    drawn = options_of_resets(
        400, mass="uniform:2:4", lr="log:0.01:1", cell={"row": "int:1:3"}, map="a:b", goal=[1, 2]
    )
    masses, rates = (np.array([each[name] for each in drawn]) for name in ("mass", "lr"))
    assert 2 <= masses.min() < 2.05
    assert (masses.mean(), masses.max()) == pytest.approx((3, 4), abs=0.1)
    assert np.log10(rates).mean() == pytest.approx(-1, abs=0.1)
    assert {each["cell"]["row"] for each in drawn} == {1, 2, 3}
    assert (drawn[0]["map"], drawn[0]["goal"]) == ("a:b", [1, 2])


@pytest.mark.parametrize("workers", [0, long(1)])
def test_a_schedule_follows_the_run_and_evaluations_have_its_end(workers, tmp_path):
    words = train_words(
        tmp_path, "ppo", f"{__name__}:Slope", capture=False, log_every=7, steps=70, workers=workers
    )
    assert main([*words, "--reset-options.start", "linear:0:10", "--log-info", "start"]) == 0
    assert [row["info/start"] for row in rows(tmp_path)] == pytest.approx(range(10))
    assert settings(tmp_path)["reset_options"] == {"start": "linear:0:10"}
    assert summary(tmp_path)["eval_info/start"] == 10


def test_a_native_task_becomes_gymnasiums_own_for_its_options():
    env = rv.make_env("CartPole-v1", reset_options={"low": 0.1, "high": 0.1})
    assert env.reset(0).obs.tolist() == [pytest.approx([0.1] * 4)]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Slope, {"reset_options": {"mass": "uniform:2"}}, "reset_options.mass: 'uniform:2' is no range"),
        (Slope, {"reset_options": {"mass": "log:0:1"}}, "above 0 for log"),
        (Slope, {"reset_options": {"mass": "linear:0:x"}}, "neither a number nor a schedule"),
        (vector("SyncVectorEnv"), {"reset_options": {"mass": 1}}, "cannot reach a batched env"),
        (Slope, {"action_bounds": {"high": 2}}, "not within the env's"),
        (Slope, {"action_bounds": {"high": [0, 0]}}, "one for each number"),
        ("CartPole-v1", {"action_bounds": {"high": 0}}, "needs a Box"),
    ],
)
def test_bad_options_are_refused(env, options, message):
    with pytest.raises(rv.ReverieError, match=message):
        rv.make_env(env, **options)


def test_no_action_passes_the_action_bounds():
    env = rv.make_env(Slope, action_bounds={"high": 0.25})
    assert env.spec.action_space == Box(-1, 0.25, (1,))
    env.reset(0)
    assert env.step(torch.ones(1, 1)).obs.item() == pytest.approx(0.025 - 0.01)
