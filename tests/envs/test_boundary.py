"""The boundary around a user's env: its seed, its state, the process that it shares, and its masks."""

import os
import random
import tempfile
import threading
import warnings
from collections import deque
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FlattenObservation, NormalizeObservation, NormalizeReward, TransformAction

import reverie as rv
from reverie.envs.generators import Generators, SeededGenerators
from reverie.experiment import tensor_file
from tests.envs.toy_envs import Counter
from tests.envs.unruly import (
    DRAWS,
    MEDDLINGS,
    PRICES,
    SEEN,
    Cached,
    Cue,
    Curriculum,
    Days,
    Doors,
    Global,
    HandsOnItsSeed,
    Meddler,
    Portfolio,
    Shuffled,
    Workdir,
    process_state,
    seed_everything,
)
from tests.experiment.helpers import assert_same_weights, checkpoints, rows, stop_at, train

exact = pytest.mark.filterwarnings("error:.*not exact")
MASK_PLACES = ["method", "singular method", "attribute", "obs", "plural obs", "plural info"]


def play(env, ticks, seed=None):
    """Each tick's observations and rewards."""
    steps = [] if seed is None else [env.reset(seed)]
    steps += [env.step(torch.zeros(env.spec.num_envs, dtype=torch.int64)) for _ in range(ticks)]
    return [(step.obs.flatten().tolist(), step.reward.tolist()) for step in steps]


def normalized():
    return NormalizeReward(NormalizeObservation(Cue()))


@exact
def test_the_days_advance_and_a_resume_is_exact(tmp_path):
    options = {"env": Days, "log_info": ["day"], "log_every": 10}
    train(tmp_path / "whole", **options)
    assert [row["info/day"] for row in rows(tmp_path / "whole")] == list(range(12))
    train(tmp_path / "cut", callbacks=[stop_at(55)], **options)
    rv.resume(tmp_path / "cut")
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert rows(tmp_path / "whole") == rows(tmp_path / "cut")


@pytest.mark.matrix(every=3)
@exact
@pytest.mark.filterwarnings("ignore:Gymnasium's Normalize")
@pytest.mark.parametrize(
    "source", [Days, Curriculum, Global, HandsOnItsSeed, normalized, "Taxi-v4", Workdir, Cached, Portfolio]
)
@pytest.mark.parametrize("ticks", [4, 10, 11, 49])
def test_plain_state_comes_back(source, ticks):
    env, between, restored = (rv.make_env(source, num_envs=2) for _ in range(3))
    play(env, ticks, seed=3)
    between.load_state_dict(env.state_dict())
    restored.load_state_dict(between.state_dict())
    assert play(restored, 60) == play(env, 60)


@pytest.mark.parametrize("source", [Days, Curriculum, Global, Workdir, Cached, Portfolio])
def test_state_comes_back_without_a_replay_and_under_another_seed(source):
    env, restored = rv.make_env(source), rv.make_env(source)
    play(env, 76, seed=3)
    restored.load_own_state(env.own_state(), seeds_anew=False)
    assert play(restored, 29, seed=4) == play(env, 30)
    assert [prices[0] for prices in PRICES] == [1, 20, 300]


def test_state_that_breaks_a_replay_is_dropped_and_named():
    class Licensed(Cue):
        ticket = 0

        def reset(self, **options):
            assert self.ticket in SEEN["tickets"] or not self.ticket
            self.ticket += 1
            SEEN["tickets"].append(self.ticket)
            return super().reset(**options)

    env, restored = rv.make_env(Licensed), rv.make_env(Licensed)
    play(env, 47, seed=0)
    SEEN.clear()
    with pytest.warns(rv.ReverieWarning, match="do not come back: .*Licensed.ticket"):
        restored.load_state_dict(env.state_dict())
    play(restored, 30)
    assert restored.faults.count == 0


def test_a_count_on_the_class_comes_back_and_a_huge_table_is_named(monkeypatch):
    class Counting(Cue):
        episodes = 0

        def __init__(self):
            self.visits = np.zeros((2000, 2000))

        def reset(self, **options):
            Counting.episodes += 1
            self.visits[5, 7] += 1
            return super().reset(**options)

    env = rv.make_env(Counting)
    play(env, 47, seed=0)
    state, Counting.episodes = env.state_dict(), 0
    with pytest.warns(rv.ReverieWarning, match="do not come back: Counting.visits.$"):
        rv.make_env(Counting).load_state_dict(state)
    assert Counting.episodes == 5


def test_a_thread_may_change_an_attribute_during_a_save():
    class Listening(Cue):
        def __init__(self):
            self.readings = deque((np.zeros(3) for _ in range(5000)), maxlen=5000)
            self.thread = threading.Thread(target=self.listen)
            self.thread.start()

        def listen(self):
            while not done.wait(0.0001):
                self.readings.append(np.ones(3))

    done = threading.Event()
    try:
        env = rv.make_env(Listening, live=True)
        play(env, 25, seed=0)
        assert all(b"Listening.readings" in env.own_state()[0] for _ in range(3))
    finally:
        done.set()


def test_an_evaluation_plays_each_day_once(tmp_path):
    score = rv.evaluate(train(tmp_path, env=Days, steps=8).policy, Days, episodes=10, log_info=["day"])
    assert score.info["day"] == list(range(10))


def test_an_env_may_remove_the_folder_that_it_works_in(tmp_path):
    class Scratch(Cue):
        def __init__(self):
            self.folder = tempfile.TemporaryDirectory()
            os.chdir(self.folder.name)

        def close(self):
            self.folder.cleanup()

    before = process_state()
    assert train(tmp_path, env=Scratch).summary["status"] == "finished"
    assert process_state() == before


@exact
def test_what_the_copies_share_comes_back():
    def sharing():
        tally = {"episodes": 0}

        class Shared(Cue):
            def __init__(self):
                self.tally = tally

            def reset(self, **options):
                self.tally["episodes"] += 1
                return super().reset(**options)

        return rv.make_env(Shared, num_envs=3), tally

    (env, _), (restored, tally) = sharing(), sharing()
    play(env, 37, seed=0)
    restored.load_state_dict(env.state_dict())
    assert tally == {"episodes": 12}


@exact
def test_an_evaluation_env_keeps_its_state_too(tmp_path):
    options = {"env": Curriculum, "eval_every": 30}
    train(tmp_path / "whole", **options)
    train(tmp_path / "cut", callbacks=[stop_at(70)], **options)
    rv.resume(tmp_path / "cut")
    assert rows(tmp_path / "whole") == rows(tmp_path / "cut")


def test_what_cannot_come_back_is_named(tmp_path):
    train(tmp_path, env=Shuffled, callbacks=[stop_at(55)])
    with pytest.warns(rv.ReverieWarning, match="do not come back: Shuffled.days"):
        rv.resume(tmp_path)
    assert "Shuffled.days" in " ".join(rv.check_env(Shuffled, steps=30).warnings)


def test_data_and_handles_stay_out_of_a_checkpoint(tmp_path):
    handles = iter(range(100))

    class Connected(Cue):
        def __init__(self):
            self.prices = np.arange(10**6)
            self.handle = None

        def reset(self, **options):
            if self.handle is None:
                self.handle = next(handles)
            SEEN["handle"] = self.handle
            return super().reset(**options)

    train(tmp_path, env=Connected, eval_episodes=0, callbacks=[stop_at(55)])
    assert checkpoints(tmp_path)[-1].stat().st_size < 200_000
    rv.resume(tmp_path, env=Connected)
    assert SEEN["handle"] == 1


@pytest.mark.parametrize("vector", [False, True])
def test_an_instance_gets_its_count_back(tmp_path, vector):
    first, second = Curriculum(), Curriculum()
    given = (lambda env: SyncVectorEnv([lambda: env])) if vector else (lambda env: env)
    train(tmp_path, env=given(first), steps=55)
    with pytest.warns(rv.ReverieWarning, match="not exact"):
        rv.resume(tmp_path, env=given(second), steps=60)
    assert (first.episodes, second.episodes, second.stage) == (6, 7, second.stages[2])


def test_hardware_does_not_get_back_what_its_steps_changed(tmp_path):
    train(tmp_path, env=Curriculum, live=True, steps=55)
    robot = Curriculum()
    with pytest.warns(rv.ReverieWarning, match="do not come back: .*Curriculum.state"):
        rv.resume(tmp_path, env=lambda: robot, steps=56)
    assert (robot.episodes, sum(robot.counts.values())) == (7, 1)


def test_a_stepper_is_not_moved_by_where_it_once_was(tmp_path):
    class Stepper(Cue):
        position, has_torque = 0, False

        def reset(self, **options):
            SEEN["homing"].append((self.position, self.has_torque))
            self.position = 0
            return super().reset(**options)

        def step(self, action):
            self.position, self.has_torque = self.position + 10, True
            return super().step(action)

    train(tmp_path, env=Stepper, live=True, steps=54)
    SEEN.clear()
    with pytest.warns(rv.ReverieWarning, match="Stepper.position.*Stepper.has_torque"):
        rv.resume(tmp_path, env=Stepper, steps=56)
    assert SEEN["homing"] == [(0, False)]


@pytest.mark.parametrize("name", DRAWS)
def test_generators_are_swapped_whole(name):
    draw = DRAWS[name]
    seed_everything(5)
    expected = [draw() for _ in range(1500)]
    seed_everything(5)
    ours, theirs, drawn, others = Generators(), SeededGenerators(1), [], []
    for _ in expected:
        drawn.append(draw())
        ours.take()
        theirs.install()
        others.append(draw())
        theirs.take()
        ours.install()
    assert drawn == expected
    assert len(set(others) | set(drawn)) > 2990


def test_each_copy_draws_as_it_would_alone():
    alone = Global(fixed=42)
    expected = [alone.reset()[0].item() - alone.cue]
    expected += [alone.step(0)[0].item() - alone.cue for _ in range(10)]
    env = rv.make_env(Global, fixed=42, num_envs=2)
    shown = [env.reset(0).obs]
    for _ in range(21):
        shown.append(env.step(torch.tensor([random.randrange(2), int(torch.randint(2, ()))])).obs)
    noise = (torch.cat(shown, dim=1) - torch.tensor(expected * 2)).flatten()
    np.testing.assert_allclose(noise, noise.round().clamp(0, 1), atol=1e-5)


@pytest.mark.parametrize("source", [Global, HandsOnItsSeed])
def test_a_seed_decides_what_an_env_draws_and_no_two_episodes_are_alike(source):
    first, again, other = (play(rv.make_env(source, num_envs=2), 43, seed) for seed in (0, 0, 1))
    assert first == again
    readings = [value for obs, _ in first + other for value in obs]
    assert len(set(readings)) == len(readings)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), env=Meddler, num_envs=2).path


QUICK_MEDDLINGS = {("seeds", "step"), ("backward", "step"), ("folder", "constructor")}


def meddlings():
    for how in MEDDLINGS:
        for where in ("constructor", "reset", "step"):
            is_quick = (how, where) in QUICK_MEDDLINGS
            yield pytest.param(how, where, marks=[] if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("how", "where"), list(meddlings()))
def test_what_an_env_does_to_the_process_stays_with_it(how, where, undisturbed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = partial(Meddler, how, where)
    before = process_state()
    assert rv.check_env(env, steps=30).ok
    seen = []
    train("run", env=env, num_envs=2, callbacks=[lambda _: seen.append(process_state()[:4])])
    assert_same_weights(undisturbed, tmp_path / "run")
    assert process_state() == before
    assert seen == [before[:4]] * len(seen) or torch.get_num_threads() != 1


@pytest.mark.parametrize("how", MEDDLINGS)
@pytest.mark.parametrize("where", ["constructor", "reset", "step"])
def test_it_stays_with_an_env_that_is_only_stepped(how, where):
    before = process_state()
    play(rv.make_env(partial(Meddler, how, where)), 12, seed=0)
    assert process_state() == before


def test_an_env_keeps_its_own_settings():
    class Precise(Cue):
        def __init__(self):
            torch.set_default_dtype(torch.float64)

        def show(self):
            assert torch.zeros(()).dtype == torch.float64
            return super().show()

    assert len(play(rv.make_env(Precise), 150, seed=0)) == 151
    assert torch.get_default_dtype() == torch.float32


def test_a_run_is_in_float32_whatever_an_import_has_set(undisturbed, tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        train(tmp_path, env=Meddler, num_envs=2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_weights(undisturbed, tmp_path)


@pytest.mark.matrix(every=2)
@pytest.mark.parametrize("how", ["seeds", "backward"])
def test_a_vector_env_is_kept_apart_too(how, tmp_path):
    for name in (None, how):
        factory = partial(SyncVectorEnv, [partial(Meddler, name, name and "step")] * 2)
        train(tmp_path / str(name), env=lambda factory=factory: factory(), num_envs=2)
    assert_same_weights(tmp_path / "None", tmp_path / how)


@pytest.mark.matrix(every=6)
@pytest.mark.parametrize("where", MASK_PLACES)
def test_a_mask_is_obeyed_wherever_it_is(where, tmp_path):
    SEEN.clear()
    run = train(tmp_path / "run", env=Doors, env_kwargs={"where": where}, num_envs=2)
    assert rv.check_env(Doors, env_kwargs={"where": where}, steps=30).ok
    rv.evaluate(run.policy, Doors, env_kwargs={"where": where}, episodes=1, video=tmp_path / "a.gif")
    assert len(SEEN["legal"]) > 150
    assert all(SEEN["legal"])


@pytest.mark.parametrize("where", MASK_PLACES)
def test_random_play_finds_a_mask_wherever_it_is(where):
    SEEN.clear()
    assert rv.check_env(Doors, env_kwargs={"where": where}, steps=30).ok
    assert set(SEEN["legal"]) == {True}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("where", ["method", "obs", "plural info"])
def test_a_vector_envs_mask_is_obeyed(where, mode):
    SEEN.clear()
    assert rv.check_env(SyncVectorEnv([partial(Doors, where)] * 3, autoreset_mode=mode), steps=30).ok
    assert len(SEEN["legal"]) > 60
    assert all(SEEN["legal"])


def test_a_mask_gets_past_observation_wrappers_and_not_past_action_wrappers():
    SEEN.clear()
    assert rv.check_env(lambda: FlattenObservation(Doors("obs")), steps=30).ok
    assert set(SEEN["legal"]) == {True}
    report = rv.check_env(lambda: TransformAction(Doors(), lambda action: 3 - action, None), steps=30)
    assert "a wrapper changes its actions" in " ".join(report.warnings)


def test_check_refuses_what_would_stop_a_run():
    class DeadEnd(Doors):
        def show(self):
            shown = super().show()
            self.open *= self.age != 3
            return shown

    class OffByOne(Cue):
        def step(self, action):
            return super().step(action) if self.age < 251 else [][0]

        length = 252

    assert "allows no action" in " ".join(rv.check_env(DeadEnd, steps=30).errors)
    assert "ended no episode" in " ".join(rv.check_env(OffByOne, steps=600).errors)


def test_masks_can_be_turned_off(tmp_path):
    SEEN.clear()
    train(tmp_path, env=Doors, action_masks=False)
    assert np.mean(SEEN["legal"]) < 0.5


class Undeclared(gymnasium.vector.VectorEnv):
    """Five steps of one reward each."""

    num_envs = 2
    single_observation_space = Counter.observation_space
    single_action_space = Counter.action_space

    def __init__(self, same_step, final_key=None, reward=1.0):
        self.metadata = {}
        self.same_step, self.final_key, self.reward = same_step, final_key, reward

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros((2, 1), np.float32), None

    def step(self, action):
        self.age = (self.age + 1) % 6
        over, info = np.full(2, self.age == 5), {"success": np.array([None, None])}
        reward = np.full(2, self.reward * (self.age > 0))
        if self.same_step and over.all():
            info |= {self.final_key: np.full((2, 1), 5.0)} if self.final_key else {}
            self.age = 0
        return np.full((2, 1), self.age, np.float32), reward, over, np.zeros(2, bool), info


@pytest.mark.matrix(every=2)
@pytest.mark.parametrize("way", [(False,), (True, "final_obs"), (True, "final_observation")])
def test_a_vector_envs_way_of_resetting_is_told_from_what_it_does(way, tmp_path):
    assert rv.check_env(Undeclared(*way), steps=30).ok
    with pytest.warns(rv.ReverieWarning, match="no episode's info"):
        run = train(tmp_path, env=Undeclared(*way), num_envs=2, log_info=["success"])
    assert (run.summary["train_return"], run.summary["eval_length"]) == (5, 5)


@pytest.mark.matrix(every=2)
@pytest.mark.parametrize("way", [(True,), (True, None, 0.0), (False, None, 0.0)])
def test_where_it_cannot_be_told_the_fix_is_named(way, tmp_path):
    assert "autoreset_mode" in " ".join(rv.check_env(Undeclared(*way), steps=30).errors)
    with pytest.raises(rv.ReverieError, match="autoreset_mode"):
        train(tmp_path, env=lambda: Undeclared(*way), num_envs=2)


def test_a_mode_that_another_env_left_in_the_base_class_is_not_believed(monkeypatch):
    monkeypatch.setitem(gymnasium.vector.VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    env = Undeclared(same_step=True)
    del env.metadata
    assert "autoreset_mode" in " ".join(rv.check_env(env, steps=30).errors)


class Sloppy(Cue):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, **options):
        return super().reset(**options)[0], None

    def step(self, action):
        obs, reward, over, _, _ = super().step(action)
        return obs * 1.002, reward, int(over), 0, {"success": over or None} if self.age % 2 == 0 else None


def test_none_in_an_info_and_a_reading_just_out_of_bounds_are_taken(tmp_path):
    report = rv.check_env(Sloppy, steps=30)
    assert report.ok
    assert "holds 1.002" in " ".join(report.warnings)
    with warnings.catch_warnings(action="error"):
        run = train(tmp_path, env=Sloppy, log_info=["success"])
    assert run.summary["eval_info/success"] == 1
    assert tensor_file.load(checkpoints(tmp_path)[-1], "checkpoint")["flow"]["status"]["episodes"] == 12
