"""A fault at each point of a run's life. Whatever ends the run, its work is saved."""

import ctypes
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation

import reverie as rv
from reverie.core import stop_signals
from reverie.experiment import tensor_file, watchdog
from tests.envs.unruly import SEEN, Cue, Days, Flaky
from tests.experiment import helpers, processes
from tests.experiment.helpers import checkpoint_steps, rows, stop_at, summary, train
from tests.experiment.own_parts import OwnAgent
from tests.experiment.processes import in_process
from tests.quick import long, long_except, train_briefly

pytestmark = pytest.mark.filterwarnings("ignore::reverie.ReverieWarning")


def fail(*_):
    raise OSError("the cable came loose")


def leave(*_):
    sys.exit(3)


def hang_in_python():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1000)


def hang_and_swallow_everything():
    while True:
        try:
            hang_in_python()
        except BaseException:
            continue


def hang_in_c():
    """Taking a mutex twice. No signal ends that wait, so Python's handlers never run."""
    mutex, library = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    library.pthread_mutex_lock(mutex)
    held = mutex.raw

    def signal_once_it_waits():
        # A mutex notes that a thread waits for it.
        while mutex.raw == held:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=signal_once_it_waits, daemon=True).start()
    library.pthread_mutex_lock(mutex)


class Breaks(Days):
    """From its step `at` on, until the switch is turned off."""

    def __init__(self, how, at=76):
        self.how, self.at, self.steps = how, at, 0

    def step(self, action):
        obs, *rest = super().step(action)
        self.steps += 1
        if self.steps >= self.at and not SEEN["mended"]:
            obs = self.how() if callable(self.how) else self.how
        return obs, *rest


def after(steps, action):
    return lambda event: action() if event.status.steps >= steps else None


class FailingWriter(rv.Writer):
    def write(self, row):
        if row["steps"] >= 80:
            leave()


def assert_saved(out, steps):
    assert checkpoint_steps(out)[-1] == steps
    assert tensor_file.load(out / "policy.safetensors", "policy")["steps"] == steps
    assert all(weight.isfinite().all() for weight in helpers.weights(out).values())
    assert summary(out)["status"] in ("failed", "interrupted")


@pytest.fixture(autouse=True)
def unmended():
    SEEN.clear()


FAULTS = {
    "raises": (fail, rv.ReverieError, "10 times within 2,000 steps.*cable"),
    "nan": (np.float32([np.nan]), rv.ReverieError, "10 times within 2,000 steps.*nan"),
    "shape": (np.zeros(3), rv.ReverieError, "10 times within 2,000 steps.*shape"),
    "exits": (leave, SystemExit, "3"),
}


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.matrix(every=7)
def test_an_env_that_breaks_costs_no_work(fault, agent, tmp_path, capsys):
    how, kind, message = FAULTS[fault]
    env = partial(Breaks, how)
    with pytest.raises(kind, match=message):
        train(tmp_path, agent, env, log_info=["day"])
    assert_saved(tmp_path, 75)
    assert "The last checkpoint is of step 75. To go on: " in capsys.readouterr().out
    SEEN["mended"].append(True)
    with pytest.warns(rv.ReverieWarning, match="not exact"):
        assert rv.resume(tmp_path, env=env).summary["status"] == "finished"
    days = [row["info/day"] for row in rows(tmp_path)]
    assert days == sorted(days)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        (fail, OSError, "cable"),
        long(np.float32([np.inf]), rv.ReverieError, "inf"),
        long(leave, SystemExit, "3"),
    ],
)
def test_an_evaluation_that_breaks_costs_no_work(how, kind, message, tmp_path):
    options = {"env": Cue, "eval_env": partial(Breaks, how, at=1), "eval_every": 70}
    with pytest.raises(kind, match=message):
        train(tmp_path / "cut", **options)
    assert_saved(tmp_path / "cut", 70)
    SEEN["mended"].append(True)
    rv.resume(tmp_path / "cut", eval_env=options["eval_env"])
    train(tmp_path / "whole", **options)
    helpers.assert_same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"callbacks": [after(80, fail)]}, OSError, "cable"),
        long({"callbacks": [after(80, leave)]}, SystemExit, "3"),
        long({"log_to": FailingWriter}, SystemExit, "3"),
    ],
)
def test_a_callback_or_a_writer_that_ends_the_run_costs_no_work(options, kind, message, unbroken, tmp_path):
    with pytest.raises(kind, match=message):
        train(tmp_path / "cut", **options)
    assert_saved(tmp_path / "cut", 80)
    rv.resume(tmp_path / "cut", log_to="none")
    helpers.assert_same_weights(unbroken, tmp_path / "cut")


def test_a_bug_in_an_update_costs_no_work(tmp_path):
    class Buggy(OwnAgent):
        def update(self, batch):
            return fail() if self.lessons == 2 else super().update(batch)

    with pytest.raises(OSError, match="cable"):
        rv.train(Buggy, Cue, out=tmp_path, **helpers.tiny())
    assert_saved(tmp_path, 96)


def train_into_a_hang(out, place, hang):
    watchdog.STOPPING_SECONDS = watchdog.UNWINDING_SECONDS = 0.3
    options = {
        "env": {"env": partial(Breaks, hang, at=81)},
        "evaluation": {"env": Cue, "eval_env": partial(Breaks, hang, at=1), "eval_every": 80},
        "callback": {"env": Cue, "callbacks": [after(80, hang)]},
    }
    train(out, **options[place])


@pytest.mark.parametrize(
    ("place", "hang"),
    [
        ("env", hang_in_python),
        *(long(place, hang_in_python) for place in ("evaluation", "callback")),
        long("env", hang_and_swallow_everything),
        long("env", hang_in_c),
    ],
)
def test_a_signal_ends_a_hang_and_saves(place, hang, tmp_path):
    ending = in_process(train_into_a_hang, tmp_path, place, hang)
    assert ending.status == 143, ending.output
    assert "Traceback" not in ending.output
    assert_saved(tmp_path, 80)
    assert summary(tmp_path)["stopped_by"] == "SIGTERM"
    assert rv.resume(tmp_path, env=Cue, eval_env=Cue).summary["status"] == "finished"


def test_a_second_ctrl_c_in_the_env_saves(tmp_path):
    def impatient():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The env went on.")

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, env=partial(Breaks, impatient))
    assert_saved(tmp_path, 75)


def test_slow_hardware_is_left_to_come_to_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "STOPPING_SECONDS", 0.0)

    class Parks(Cue):
        def close(self):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.5)
            SEEN["parked"].append(True)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, env=Parks, live=True)
    assert SEEN["parked"]
    assert stop_signals.STOPPING_SECONDS == 5


@pytest.mark.parametrize("how", ["raise", "nan", "reward", "shape"])
@pytest.mark.matrix(every=4)
def test_rare_faults_cost_only_their_episodes(how, tmp_path, capsys):
    options = {"env": Flaky, "env_kwargs": {"how": how, "chance": 0.002}, "num_envs": 2, "steps": 2000}
    options |= {"rollout_steps": 500, "log_every": 500, "eval_episodes": 0}
    with pytest.warns(rv.ReverieWarning, match="episode is abandoned"):
        outcome = train(tmp_path / "whole", **options).summary
    assert outcome["env_faults"] == len(SEEN["faults"]) == rows(tmp_path / "whole")[-1]["env_faults"] > 0
    assert f"failed {outcome['env_faults']} times" in capsys.readouterr().out
    assert {row["length"] for row in rows(tmp_path / "whole")} == {10}
    train(tmp_path / "cut", callbacks=[stop_at(1000)], **options)
    rv.resume(tmp_path / "cut")
    helpers.assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert rows(tmp_path / "whole") == rows(tmp_path / "cut")


@pytest.mark.filterwarnings("error:.*not exact")
def test_a_restore_just_after_a_fault_is_exact():
    env, restored = (rv.make_env(Flaky, chance=0.05) for _ in range(2))
    action = env.reset(0).last.long()
    while env.step(action).ready:
        pass
    restored.load_state_dict(env.state_dict())
    restored.faults.load_state_dict(env.faults.state_dict())
    assert [restored.step(action).obs.item() for _ in range(30)] == [
        env.step(action).obs.item() for _ in range(30)
    ]


@pytest.mark.parametrize("how", [long("raise"), "nan"])
@pytest.mark.parametrize("kind", long_except(["batched"], ["vector", "batched", "workers", "normalized"]))
def test_rare_faults_are_contained_in_every_kind_of_env(kind, how, tmp_path):
    flaky = partial(Flaky, how, 0.001)
    options = {
        "vector": {"env": lambda: SyncVectorEnv([flaky] * 2)},
        "batched": {"env": partial(Batched, how)},
        "workers": {"env": flaky, "workers": 1},
        "normalized": {"env": lambda: NormalizeObservation(flaky())},
    }[kind]
    run = train(tmp_path, num_envs=2, steps=2500, rollout_steps=500, eval_episodes=0, **options)
    assert run.summary["status"] == "finished"
    assert 0 < run.summary["env_faults"] < 10


class Batched:
    """A `reverie.Env` of a user's."""

    def __init__(self, how):
        self.env = rv.make_env(Cue, num_envs=2)
        self.spec = self.env.spec
        self.close = self.env.close
        self.how = how

    def reset(self, seed):
        self.generator = np.random.default_rng(seed)
        return self.env.reset(seed)

    def step(self, action):
        step = self.env.step(action)
        if self.generator.random() < 0.002:
            step.obs *= np.nan if self.how == "nan" else fail()
        return step


@pytest.mark.long
def test_an_evaluation_plays_others_in_place_of_abandoned_episodes(tmp_path):
    score = rv.evaluate(train_briefly(tmp_path, env=Cue).policy, Flaky, episodes=100)
    assert (score.lengths, score.faults) == ([10] * 100, len(SEEN["faults"]))
    assert score.faults


@pytest.mark.long
def test_a_bug_at_every_ending_stops_the_run(tmp_path):
    class Long(Cue):
        length = 300

        def step(self, action):
            return fail() if self.age == self.length - 1 else super().step(action)

    with pytest.raises(rv.ReverieError, match="20 times with no episode ending"):
        train(tmp_path, env=Long, steps=10_000, rollout_steps=4000, log_every=5000)


def test_every_copy_may_meet_one_bad_row_and_a_window_may_take_in_its_nan():
    class Smoothed(Cue):
        def __init__(self):
            self.window = [0.0]

        def step(self, action):
            obs, reward, *rest = super().step(action)
            self.window.append(np.nan if SEEN["tick"] == 15 else reward)
            return obs, float(np.mean(self.window)), *rest

    env = rv.make_env(Smoothed, num_envs=16)
    action = env.reset(0).last.long()
    for SEEN["tick"] in range(40):
        env.step(action)
    assert env.faults.count == 16


def test_an_env_whose_state_cannot_be_taken_does_not_cost_the_agent(tmp_path):
    class Secretive(Batched):
        state_dict = load_state_dict = fail

    with pytest.warns(rv.ReverieWarning, match="lacks the env's state.*cable"):
        train(tmp_path, env=partial(Secretive, "nan"), num_envs=2, steps=40, eval_episodes=0)
    assert checkpoint_steps(tmp_path) == [40]


def test_a_live_env_stops_at_its_first_fault(tmp_path):
    with pytest.raises(FloatingPointError, match="solver diverged"):
        train(tmp_path, env=Flaky, live=True, steps=5000)
    assert len(SEEN["faults"]) == 1
    assert_saved(tmp_path, summary(tmp_path)["steps"])


@pytest.fixture
def locked(monkeypatch):
    """As on Windows, where a file that a spreadsheet has open can be neither written nor replaced."""
    names = set()
    opening, replacing = Path.open, Path.replace

    def refuse(path):
        if any(Path(path).match(name) for name in names):
            raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "replace", lambda path, target: refuse(target) or replacing(path, target))
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", *rest, **more: (
            (mode[0] != "r" and refuse(path)) or opening(path, mode, *rest, **more)
        ),
    )
    return names


@pytest.mark.parametrize(
    "name",
    long_except(["step-*"], ["metrics.csv", "events.out.*", "summary.json", "step-*", "policy.*", "best.*"]),
)
def test_a_file_that_cannot_be_written_is_tried_again(name, locked, tmp_path):
    options = {"checkpoint_every": 20, "eval_every": 20}
    callbacks = [after(10, lambda: locked.add(name)), after(90, locked.clear)]
    with pytest.warns(rv.ReverieWarning, match="Could not write"):
        train(tmp_path / "held", callbacks=callbacks, **options)
    train(tmp_path / "free", **options)
    helpers.assert_same_weights(tmp_path / "free", tmp_path / "held")
    assert rows(tmp_path / "free") == rows(tmp_path / "held")
    assert checkpoint_steps(tmp_path / "held") == [100, 120]


def test_logs_that_stay_locked_cost_nothing_else(locked, tmp_path):
    locked |= {"metrics.csv", "curve.png"}
    with pytest.warns(rv.ReverieWarning, match="lacks the latest rows"):
        assert train(tmp_path).summary["status"] == "finished"
    assert checkpoint_steps(tmp_path) == [120]


@pytest.mark.parametrize(("every", "words"), [long(None, "No checkpoint is saved"), (40, "is of step 40")])
def test_a_last_save_that_fails_says_what_is_on_the_disk(every, words, locked, tmp_path):
    with pytest.raises(rv.ReverieError, match=f"Could not write.*{words}. The policy of step 120 is saved"):
        train(tmp_path, checkpoint_every=every, callbacks=[after(50, lambda: locked.add("step-*"))])
    assert tensor_file.load(tmp_path / "policy.safetensors", "policy")["steps"] == 120


class Paying(Cue):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, SEEN["pay"], *rest


def test_the_best_never_gets_worse(tmp_path, capsys):
    SEEN["pay"] = 3.0
    train(tmp_path, env=Paying, steps=40)
    best = (tmp_path / "best.safetensors").read_bytes()
    for steps, SEEN["pay"] in ((80, 2.0), (120, 1.0)):
        assert rv.resume(tmp_path, steps=steps).summary["best_return"] == 30
        assert (tmp_path / "best.safetensors").read_bytes() == best
    closing = capsys.readouterr().out.splitlines()[-1]
    assert "Return 10 " in closing
    assert f"scored 30: reverie.load('{tmp_path / 'best.safetensors'}')" in closing
    SEEN["pay"] = 4.0
    assert rv.resume(tmp_path, steps=160).summary["best_return"] == 40


def train_well_and_die(out):
    SEEN["pay"] = 3.0
    train(out, env=Paying, eval_every=40, callbacks=[after(60, lambda: os.kill(os.getpid(), signal.SIGKILL))])


def test_the_best_survives_a_kill_before_any_checkpoint(tmp_path):
    in_process(train_well_and_die, tmp_path)
    SEEN["pay"] = 1.0
    assert rv.resume(tmp_path).summary["best_return"] == 30


def recorded(path):
    episodes = minari.MinariDataset(path / "data").iterate_episodes()
    return [(each.observations.tolist(), each.actions.tolist()) for each in episodes]


@pytest.mark.parametrize("number", [signal.SIGKILL, long(signal.SIGTERM)])
def test_a_recording_holds_each_step_once(number, tmp_path):
    options = {"num_envs": 2, "checkpoint_every": 50, "steps": 200}
    train(tmp_path / "whole", record=True, **options)
    record = tmp_path / "data"
    in_process(
        processes.train_until_signal,
        tmp_path / "cut",
        "ppo",
        "CartPole-v1",
        number,
        140,
        record=record,
        **options,
    )
    rv.resume(tmp_path / "cut")
    assert recorded(record) == recorded(tmp_path / "whole" / "recording")


@pytest.mark.long
def test_what_hardware_recorded_after_the_checkpoint_is_kept(tmp_path):
    options = {"record": True, "live": True, "checkpoint_every": 50}
    in_process(processes.train_until_signal, tmp_path, "ppo", Cue, signal.SIGKILL, 80, **options)
    before = recorded(tmp_path / "recording")
    rv.resume(tmp_path)
    assert len(before) == 8
    assert recorded(tmp_path / "recording")[:8] == before
