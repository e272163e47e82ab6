"""The env's fast path, held to the bare consoles and to ale-py's vector env."""

import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import reverie as rv
from benchmarks.oracle import ale_console, compare_envs
from reverie.envs.atari import Consoles
from reverie.envs.atari.ale import AleEnv
from reverie.envs.atari.emulator.game import games
from reverie.envs.atari.games import AtariProtocol
from reverie.envs.atari.hardware import CPU, emulating_device
from reverie.envs.atari.native import RenderedNativeGame
from tests.envs.atari.helpers import TINY, column, play
from tests.envs.marks import emulates
from tests.experiment.helpers import assert_same_run, settings, stop_at

GAMES = list(games())


def same(steps, others):
    names = ("obs", "reward", "cont", "first", "last")
    return all(torch.equal(column(steps, name), column(others, name)) for name in names)


@emulates
@pytest.mark.parametrize("game", GAMES)
def test_steps_equal_the_consoles_in_ram_and_ale_pys_vector_env_in_pictures(game):
    result = compare_envs(game, steps=80, seed=0)
    assert result.difference is None
    assert result.frames == 4 * 80


@emulates
@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("breakout", {"life_loss": True, "fire_reset": True}),
        ("skiing", {"full_action_space": True, "fire_reset": True, "max_frames": 202}),
        ("freeway", {"full_action_space": True, "fire_reset": True, "max_frames": 40, "frame_stack": 1}),
        ("pong", {"sticky": 1, "max_frames": 200, "frame_stack": 2}),
    ],
)
def test_each_option_means_what_it_does_on_ale_py(game, options):
    envs = [rv.make_env(f"atari/{game}", noop_max=0, backend=name, **options) for name in ("native", "ale")]
    assert envs[0].spec == envs[1].spec
    ours, theirs = (play(env, 400)[0] for env in envs)
    end = int(column(theirs, "last").nonzero()[0])
    for name in ("reward", "cont", "first", "last"):
        assert torch.equal(column(ours[: end + 2], name), column(theirs[: end + 2], name))
    assert (column(ours[:end], "obs").int() - column(theirs[:end], "obs").int()).abs().max() <= 1


@emulates
def test_first_episodes_start_after_every_number_of_idle_frames_below_noop_max():
    theirs = ale_console("seaquest")
    theirs.reset_game()
    expected = set()
    for _ in range(5):
        expected.add(theirs.getRAM().tobytes())
        theirs.act(0)
    starts = rv.make_env("atari/seaquest", num_envs=100, obs_type="ram", noop_max=5).reset(0).obs
    assert {start.numpy().tobytes() for start in starts} == expected
    assert len(expected) == 5


@emulates
def test_later_episodes_start_from_several_resets():
    steps, _ = play(rv.make_env("atari/assault", num_envs=50, obs_type="ram", noop_max=0, max_frames=4), 2)
    assert steps[2].first.all()
    assert len(steps[0].obs.unique(dim=0)) == 1
    assert len(steps[2].obs.unique(dim=0)) > 1


@emulates
def test_an_action_takes_hold_after_a_geometric_number_of_frames():
    """The paddle turns on each frame that RIGHT is held, so where it ends up counts those frames."""
    env = rv.make_env("atari/breakout", num_envs=2000, obs_type="ram", noop_max=0, sticky=0.5)
    env.reset(0)
    before = env.state_dict()["consoles"]["resistances"][:, 0]
    env.step(torch.full([2000], 2))
    held = (before - env.state_dict()["consoles"]["resistances"][:, 0]) // 23_000
    assert held.bincount() / 2000 == pytest.approx([1 / 16, 1 / 16, 1 / 8, 1 / 4, 1 / 2], abs=0.035)


@emulates
def test_a_state_saved_under_sticky_actions_holds_the_held_action():
    env = rv.make_env("atari/boxing", num_envs=8, obs_type="ram", sticky=0.9, max_frames=160)
    play(env, 20)
    state = env.state_dict()
    assert state["slots"]["held_action"].any()
    actions = torch.randint(18, (50, 8))
    expected = [env.step(action) for action in actions]
    assert column(expected, "first").any()
    env.load_state_dict(state)
    assert same([env.step(action) for action in actions], expected)


@emulates
@pytest.mark.parametrize("game", ["alien", "qbert"])
def test_steps_do_not_depend_on_the_threads_or_the_other_slots(game):
    """These games have frames that end early, and so leave part of a thread's screen unpainted."""
    actions = torch.randint(6, (150, 7))

    def first_slots(slots, threads):
        env = rv.make_env(f"atari/{game}", num_envs=slots, threads=threads, sticky=0.25, max_frames=400)
        steps = [env.reset(3), *(env.step(action[:slots]) for action in actions)]
        return torch.stack([step.obs[:2] for step in steps])

    expected = first_slots(2, 1)
    assert torch.equal(first_slots(7, 1), expected)
    assert torch.equal(first_slots(7, 3), expected)


@emulates
def test_a_seed_repeats_and_another_differs():
    env = rv.make_env("atari/seaquest", num_envs=4, sticky=0.25)
    expected = play(env, 10)[0]
    assert not torch.equal(env.reset(1).obs, expected[0].obs)
    assert same(play(env, 10)[0], expected)


@emulates
def test_an_observation_is_the_callers_to_change():
    env = rv.make_env("atari/pong")
    expected = play(env, 1)[0]
    env.reset(0).obs.zero_()
    assert torch.equal(env.step(torch.tensor([0])).obs[:, 2], expected[0].obs[:, 3])


@emulates
def test_another_games_state_is_refused():
    with pytest.raises(rv.ReverieError, match="state is of pong"):
        rv.make_env("atari/qbert").load_state_dict(rv.make_env("atari/pong").state_dict())


@emulates
def test_a_video_shows_what_flickers():
    """Asteroids draws the ship and the rocks on alternate frames."""
    game = RenderedNativeGame("asteroids", AtariProtocol(noop_max=0), stacked=True)
    game.reset(seed=0)
    for _ in range(20):
        seen = game.step(0)[0]
    shown = game.render().any(2)
    assert seen[40:47, 41:47].any()
    assert shown[200:235, 156:180].any()
    assert shown.mean() > 0.02


def test_a_gpu_without_the_extra_is_fed_from_the_cpu_with_a_warning(monkeypatch):
    gpu = torch.device("cuda", 0)
    assert (emulating_device(gpu, on_cpu=False), emulating_device(gpu, on_cpu=True)) == (gpu, CPU)
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.warns(rv.ReverieWarning, match="atari-cuda"):
        assert emulating_device(gpu, on_cpu=False) == CPU


@emulates
def test_ram_is_one_frame_unless_stacked():
    assert rv.make_env("atari/pong", obs_type="ram").spec.observation_space == Box(0, 255, (128,), np.uint8)
    steps, _ = play(rv.make_env("atari/pong", obs_type="ram", noop_max=0, frame_stack=3), 1)
    consoles = Consoles("pong", 1)
    consoles.reset()
    assert not steps[1].obs[0, 0].any()
    assert torch.equal(steps[1].obs[:, 1], consoles.ram)


@emulates
def test_another_game_falls_back_to_ale_py_and_says_so(recwarn):
    assert isinstance(rv.make_env("atari/adventure", backend="ale"), AleEnv)
    assert not isinstance(rv.make_env("atari/pong"), AleEnv)
    assert not [each for each in recwarn if each.category is rv.ReverieWarning]
    with pytest.warns(rv.ReverieWarning, match="adventure runs on ale-py"):
        assert isinstance(rv.make_env("atari/adventure"), AleEnv)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("atari/adventure", {"backend": "native"}, "57 standard games"),
        ("atari/adventure", {"obs_type": "ram"}, "only screens"),
        ("atari/pong", {"obs_type": "ram", "backend": "ale"}, "only screens"),
        ("atari/pong", {"backend": "cule"}, "native"),
        ("atari/pong", {"num_envs": 2**20, "frame_stack": 256}, "GB of memory"),
    ],
)
def test_bad_options_are_named(name, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_env(name, **options)


@emulates
@pytest.mark.parametrize(
    ("action", "words"), [([0, 6], "0 to 5, not 6"), ([-1, 0], "not -1"), ([0], "2 slots")]
)
def test_a_bad_action_is_named(action, words):
    env = rv.make_env("atari/pong", num_envs=2)
    env.reset(0)
    with pytest.raises(rv.ReverieError, match=words):
        env.step(torch.tensor(action))


@emulates
def test_a_resume_in_mid_game_is_exact(tmp_path):
    options = TINY | {"steps": 140, "env_kwargs": {"max_frames": 120, "sticky": 0.25}}
    whole = rv.train("dqn", "atari/pong", out=tmp_path / "whole", **options)
    rv.train("dqn", "atari/pong", out=tmp_path / "parts", callbacks=[stop_at(88)], **options)
    parts = rv.resume(tmp_path / "parts")
    assert_same_run(parts.path, whole.path)


@emulates
@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_an_agent_trains_on_ram_without_the_pixel_preset_and_is_filmed(agent, tmp_path):
    game = {"obs_type": "ram", "max_frames": 120}
    run = rv.train(agent, "atari/pong", out=tmp_path, steps=1100, eval_episodes=1, env_kwargs=game)
    assert settings(tmp_path)["preset"] == "none"
    assert run.summary["updates"] > 0
    assert rv.evaluate(tmp_path, episodes=1, video=tmp_path / "pong.gif").lengths == [30]
    assert rv.evaluate(tmp_path, "atari/qbert", episodes=1, env_kwargs={"max_frames": 40}).lengths == [10]
