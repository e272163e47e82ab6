"""Each suite, on its real simulator."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from PIL import Image

import reverie as rv
from reverie.cli.main import main
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvSource
from reverie.envs.suites import SUITES
from reverie.envs.suites.procgen import ProcgenTask
from reverie.experiment import launch
from reverie.experiment.recipe import Recipe
from reverie.monitor.logger import Logger
from reverie.nets.random_policy import RandomPolicy
from tests.envs.marks import eager_and_compiled
from tests.experiment.helpers import assert_same_run, settings, stop_at

BRIEF = {"steps": 48, "eval_episodes": 1, "eval_max_steps": 4, "batch_size": 8, "hidden": [8], "num_envs": 1}
REPLAY = BRIEF | {"warmup_steps": 16, "updates_per_step": 0.25, "storage.capacity": 100}
ROLLOUT = BRIEF | {"rollout_steps": 16}
PIXELS = {"env_kwargs": {"pixels": True, "size": 32}}
RUNS = {
    "dmc/walker-walk": ("sac", REPLAY),
    "dmc/cartpole-swingup": ("drq-v2", REPLAY | PIXELS),
    "bullet/HopperBulletEnv-v0": ("sac", REPLAY),
    "minigrid/DoorKey-6x6": ("ppo", ROLLOUT),
    "procgen/starpilot": ("ppo", ROLLOUT | {"eval_env": "procgen/starpilot/test"}),
    "robosuite/Lift": ("sac", REPLAY),
    "highway/parking": ("sac", REPLAY),
}
SLOW = ("dmc/walker-walk", "robosuite/Lift")
pytestmark = [pytest.mark.usefixtures("osmesa"), pytest.mark.filterwarnings("ignore:Evaluation stopped")]


def play(env, ticks, seed=0):
    collector = rv.Collector(env, RandomPolicy(env.spec))
    return [collector.reset(seed), *(collector.tick() for _ in range(ticks))]


def test_every_suite_is_run_here():
    assert {name.partition("/")[0] for name in RUNS} | {"atari", "pettingzoo"} == {
        suite.prefix for suite in SUITES
    }


@pytest.mark.parametrize(
    "env", [pytest.param(name, marks=[pytest.mark.long] * (name in SLOW)) for name in RUNS]
)
def test_it_steps_and_renders(env):
    source = EnvSource(env, EnvConfig(device="cpu", env_kwargs=RUNS[env][1].get("env_kwargs")))
    with closing(source.open()) as opened:
        assert play(opened, 3)[-1].reward.isfinite().all()
    with closing(source.build_for_rendering()) as rendered:
        rendered.reset(seed=0)
        rendered.step(rendered.action_space.sample())
        assert rendered.render().std() > 1


@pytest.mark.long
@pytest.mark.parametrize("env", RUNS)
def test_it_trains_with_its_preset_and_is_filmed(env, tmp_path):
    agent, options = RUNS[env]
    run = rv.train(agent, env, out=tmp_path / "run", **options)
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 48)
    assert run.summary["updates"] > 0
    assert settings(run.path)["preset"] != "none"
    score = rv.evaluate(run.path, episodes=1, max_steps=3, video=tmp_path / "film.gif")
    assert np.isfinite(score.mean)
    with Image.open(tmp_path / "film.gif") as film:
        assert np.asarray(film.convert("L")).std() > 1


@pytest.mark.matrix(every=4)
@pytest.mark.parametrize(
    "env", ["dmc/walker-walk", "minigrid/DoorKey-6x6", "robosuite/Lift", "highway/parking"]
)
def test_it_resumes_exactly(env, tmp_path):
    agent, options = RUNS[env]
    options = options | {"eval_episodes": 0, "log_every": 8}
    rv.train(agent, env, out=tmp_path / "whole", **options)
    rv.train(agent, env, out=tmp_path / "cut", callbacks=[stop_at(24)], **options)
    rv.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_the_control_suites_steps_are_the_librarys_own():
    from dm_control import suite

    env = rv.make_env("dmc/Cartpole_swingup", action_repeat=4)
    step = env.reset(0)
    oracle = suite.load("cartpole", "swingup")
    oracle.reset()
    with oracle.physics.reset_context():
        oracle.physics.set_state(env.sub_envs[0].adapter.env.unwrapped.simulator.physics.get_state())
    for decision in range(250):
        assert not step.last
        step = env.step(torch.tensor([[0.5]]))
        results = [oracle.step([0.5]) for _ in range(4)]
        if decision < 10:
            assert step.reward.item() == pytest.approx(sum(result.reward for result in results), abs=1e-5)
            np.testing.assert_allclose(
                step.obs[0], np.hstack(list(results[-1].observation.values())), atol=1e-5
            )
    assert (bool(step.last), step.cont.item(), results[-1].last()) == (True, 1, True)


def test_the_quadruped_steps_and_has_its_own_camera():
    env = rv.make_env("dmc/quadruped-walk")
    assert play(env, 2)[-1].obs.shape == (1, 78)
    assert env.sub_envs[0].adapter.env.unwrapped.config.camera == 2


@pytest.mark.long
def test_pixels_come_three_deep_and_render_in_a_process_that_set_nothing_up():
    program = (
        "import os, reverie as rv\n"
        "env = rv.make_env('dmc/walker-walk', pixels=True)\n"
        "obs = env.reset(0).obs\n"
        "print(tuple(obs.shape), obs.dtype, bool(obs.float().std() > 5), env.spec.max_episode_steps)\n"
        "print(os.environ.get('MUJOCO_GL'))"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], env={}, capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines() == ["(1, 3, 84, 84, 3) torch.uint8 True 500", "None"]


@pytest.mark.long
@pytest.mark.parametrize("env", ["bullet/HopperBulletEnv-v0", "robosuite/Lift"])
def test_a_talkative_simulator_leaves_json_alone(env):
    words = [Path(sys.executable).with_name("reverie"), "check", env, "--steps", "3", "--json"]
    assert json.loads(subprocess.run(words, capture_output=True, text=True, check=True).stdout)["ok"]


def test_minigrid_shows_choices_or_an_image_and_its_mission_only_if_that_varies():
    def space(task, **options):
        env = rv.make_env(f"minigrid/{task}", **options)
        play(env, 5)
        return env.spec.observation_space

    assert isinstance(space("DoorKey-6x6"), MultiDiscrete)
    assert [space("DoorKey-6x6", full_view=full).shape for full in (False, True)] == [(7, 7, 3), (6, 6, 3)]
    assert space("doorkey-6x6-v0", pixels=True) == Box(0, 255, (56, 56, 3), np.uint8)
    assert set(space("Fetch-5x5-N2")) == {"view", "mission"}


def test_procgens_test_levels_are_none_of_its_training_levels():
    def levels(name, seed=0):
        return rv.make_env(name, num_envs=16, levels=3).reset(seed).info["level"].tolist()

    assert set(levels("procgen/starpilot")) == {0, 1, 2}
    unseen = levels("procgen/starpilot/test")
    assert min(unseen) >= 3 and len(set(unseen)) == 16
    assert levels("procgen/starpilot/test") == unseen
    assert not set(levels("procgen/starpilot/test", seed=1)) & set(unseen)


def test_procgen_keeps_the_rules_of_a_step():
    steps = play(rv.make_env("procgen/starpilot", num_envs=4), 300)
    first, last, cont = (
        torch.stack([getattr(step, name) for step in steps]) for name in ("first", "last", "cont")
    )
    assert last.sum() >= 4
    assert torch.equal(first[1:], last[:-1])
    assert torch.equal(cont == 0, last)


def test_a_test_split_keeps_the_training_envs_options(tmp_path):
    options = RUNS["procgen/starpilot"][1] | {
        "env_kwargs": {"difficulty": "hard", "levels": 5},
        "out": tmp_path,
    }
    with ExitStack() as stack:
        recipe = Recipe.resolve("ppo", "procgen/starpilot", options, {})
        experiment = launch._build(recipe, [], Logger(), None, stack)
        assert experiment.eval_env.task.config.record() == {
            "split": "test",
            "levels": 5,
            "difficulty": "hard",
        }


@eager_and_compiled
def test_the_test_levels_stay_unseen_after_a_resume_and_in_a_later_evaluation(capture, tmp_path, monkeypatch):
    options = RUNS["procgen/starpilot"][1] | {
        "env_kwargs": {"levels": 5},
        "steps": 16,
        "capture": capture,
        "eval_max_steps": 2,
        "eval_episodes": 1,
    }
    run = rv.train("ppo", "procgen/starpilot", out=tmp_path, **options)
    opened = []
    open_pool = ProcgenTask.open_pool

    def noting(task, count, seed):
        opened.append((task.config.split, task.config.levels))
        return open_pool(task, count, seed)

    monkeypatch.setattr(ProcgenTask, "open_pool", noting)
    rv.resume(tmp_path, steps=2 * run.summary["steps"])
    assert opened[-1] == ("test", 5)
    opened.clear()
    rv.evaluate(tmp_path, "procgen/starpilot/test", episodes=1, max_steps=2)
    assert opened == [("test", 5)]


def test_a_bad_highway_setting_is_named():
    with pytest.raises(rv.ReverieError, match="Kinematic"):
        rv.make_env("highway/highway-fast", config={"observation": {"type": "Kinematic"}})


def test_parking_tells_hindsight_where_it_ends():
    env = rv.make_env("highway/parking")
    storage = rv.Hindsight(env.spec, share=1.0, strategy="final")
    collector = rv.Collector(env, RandomPolicy(env.spec), storage)
    for _ in range(10):
        collector.tick()
    batch = storage.everything()
    assert (batch.reward[-1].item(), batch.cont[-1].item()) == pytest.approx((0, 0), abs=1e-6)
    assert batch.reward[0] < 0


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("dmc/walker-wlak", {}, "Did you mean 'dmc/walker-walk'"),
        ("dmc/walker-walk", {"pixel": True}, "Did you mean 'pixels'"),
        ("dmc/walker-walk", {"camera": 9}, "camera is 9"),
        ("bullet/Hopper", {}, "HopperBulletEnv-v0"),
        ("minigrid/DoorKey-7x7", {}, "minigrid/DoorKey-"),
        ("procgen/starpilots", {}, "procgen/starpilot"),
        ("robosuite/Lift", {"robot": "Pand"}, "Did you mean 'Panda'"),
        ("highway/parking", {"config": {"vehicle_count": 3}}, "vehicles_count"),
    ],
)
def test_a_wrong_name_or_option_is_refused(env, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_env(env, **options)


@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.prefix)
def test_a_missing_extra_is_named(suite, monkeypatch, capsys):
    for module in [name for name in sys.modules if name.startswith(f"{suite.module}.")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, suite.module, None)
    with pytest.raises(rv.ReverieError, match=rf"pip install '.\[{suite.prefix}\]'"):
        rv.make_env(f"{suite.prefix}/{suite.example}")
    assert main(["list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [name for name, state in listed["extras"].items() if state != "installed"] == [suite.prefix]
    assert "missing" in listed["suites"][suite.prefix]
