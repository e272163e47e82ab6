"""Atari games on both back ends, with `ALEInterface` and Gymnasium's wrappers as the oracles."""

from dataclasses import replace
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from PIL import Image

import reverie as rv
from reverie.core import tree
from reverie.envs.atari.ale import RenderedGame
from reverie.envs.atari.games import AtariProtocol, find_rom, game_of
from tests.envs.atari.helpers import SHORT_GAMES, TINY, column, play
from tests.envs.marks import emulates
from tests.experiment.helpers import rows, settings, stop_at

BACKENDS = [pytest.param("native", marks=emulates), "ale"]
ON_ALE = TINY | {"env_kwargs": SHORT_GAMES | {"backend": "ale"}}


@pytest.fixture(params=BACKENDS)
def make(request):
    return partial(rv.make_env, backend=request.param)


def gymnasiums_pong():
    game = gymnasium.make("PongNoFrameskip-v4", max_num_frames_per_episode=120)
    return AtariPreprocessing(game, noop_max=0)


@pytest.fixture(scope="module")
def iqn_run(tmp_path_factory):
    return rv.train("iqn", "atari/pong", out=tmp_path_factory.mktemp("iqn"), **ON_ALE)


def test_observations_are_gymnasiums_to_within_one_grey_level(make):
    env = make("atari/pong", noop_max=0)
    assert env.spec.observation_space == Box(0, 255, (4, 84, 84), np.uint8)
    assert env.spec.action_space == Discrete(6)
    steps, actions = play(env, 25)
    oracle = FrameStackObservation(gymnasiums_pong(), 4, padding_type="zero")
    expected = [oracle.reset(seed=0)[0]] + [oracle.step(action[0])[0] for action in actions]
    assert np.abs(column(steps, "obs").numpy().astype(int) - np.array(expected)).max() <= 1


def test_lost_lives_and_clipping_leave_one_whole_unclipped_game(make):
    steps, actions = play(make("atari/space_invaders", life_loss=True, noop_max=0), 1500)
    length = int(column(steps, "last").nonzero()[0])
    game = steps[: length + 1]
    oracle = ale_py.ALEInterface()
    oracle.setFloat("repeat_action_probability", 0.0)
    oracle.loadROM(ale_py.roms.get_rom_path("space_invaders"))
    oracle.reset_game()
    choices = oracle.getMinimalActionSet()
    score = sum(oracle.act(choices[action[0]]) for action in actions[:length] for _ in range(4))
    assert oracle.game_over()
    assert column(game, "reward").sum() == score
    assert column(game, "reward").max() > 1
    assert (column(game, "cont") == 0).sum() == 3
    assert column(game, "first").sum() == 1
    assert steps[length + 1].first


@emulates
def test_a_run_that_learns_from_lives_and_clipped_rewards_reports_whole_raw_games(tmp_path):
    one_game = {"steps": 1500, "num_envs": 1, "warmup_steps": 1490, "storage.capacity": 2000}
    options = TINY | one_game | {"eval_episodes": 0, "env_kwargs": {"life_loss": True}, "log_every": 100}
    kept = {}

    class Keeping(rv.Replay):
        def __init__(self, spec, *, capacity: int):
            super().__init__(spec, capacity=capacity)
            kept["replay"] = self

    rv.train("dqn", "atari/space_invaders", out=tmp_path, clip_reward=True, storage=Keeping, **options)
    first = next(row for row in rows(tmp_path) if "return" in row)
    game = tree.take(kept["replay"].everything(), torch.arange(int(first["length"])))
    assert first["episodes"] == 1
    assert (game.cont == 0).sum() == 3
    assert first["return"] == game.reward.sum() > game.reward.clamp(max=1).sum()


def test_without_life_loss_only_the_end_is_terminal(make):
    steps, _ = play(make("atari/breakout"), 400)
    assert column(steps, "last").any()
    assert torch.equal(column(steps, "cont") == 0, column(steps, "last"))


def test_a_frame_cap_on_a_later_life_is_a_truncation(make):
    uncapped, _ = play(make("atari/breakout", life_loss=True), 300)
    cap = int((column(uncapped, "cont") == 0).nonzero()[1]) + 3
    steps, _ = play(make("atari/breakout", life_loss=True, max_frames=4 * cap), cap + 1)
    assert column(steps, "last").nonzero().flatten().tolist() == [cap]
    assert (column(steps, "cont") == 0).sum() == 2
    assert steps[cap].cont == 1
    assert steps[cap + 1].first


def test_frames_stored_once_give_the_stacks_that_the_agent_saw(make):
    env = make("atari/pong", num_envs=2, max_frames=28)
    replay = rv.Replay(env.spec, capacity=24)
    collector = rv.Collector(env, rv.make_agent("dqn", env.spec, encoder=TINY["encoder"]), replay)
    steps = [collector.tick() for _ in range(30)]
    seen = {
        (before.obs[slot].numpy().tobytes(), after.obs[slot].numpy().tobytes())
        for before, after in zip(steps[-12:], steps[-11:], strict=False)
        for slot in range(2)
        if not after.first[slot]
    }
    stored = replay.everything()
    pairs = zip(stored.obs.numpy(), stored.next_obs.numpy(), strict=True)
    assert {(before.tobytes(), after.tobytes()) for before, after in pairs} == seen


def test_a_million_transitions_take_under_7_5_gb():
    spec = replace(rv.make_env("atari/pong", backend="ale").spec, num_envs=16)
    replay = rv.PrioritizedReplay(spec, capacity=10_000)
    columns = [column for column in replay.table.columns.values() if torch.is_tensor(column)]
    assert 100 * sum(each.nbytes for each in [*columns, *replay.tree.levels]) < 7.5e9


@pytest.mark.long
def test_options_change_the_game(make):
    def pictures(**options):
        return column(play(make("atari/breakout", **{"noop_max": 0} | options), 12)[0], "obs")

    assert torch.equal(pictures(), pictures())
    for change in [{"sticky": 0.5}, {"fire_reset": True}, {"full_action_space": True}]:
        assert not torch.equal(pictures(**change), pictures())
    assert make("atari/pong", frame_stack=2).spec.observation_space.shape == (2, 84, 84)


def test_slots_start_after_different_numbers_of_idle_frames(make):
    steps, _ = play(make("atari/seaquest", num_envs=4), 0)
    assert len(steps[0].obs.unique(dim=0)) > 1


@emulates
@pytest.mark.parametrize(
    ("name", "sticky"), [("atari/pong", 0), ("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)]
)
def test_each_id_takes_four_frames_a_decision_and_records_its_protocol(name, sticky, tmp_path):
    run = rv.train("dqn", name, out=tmp_path, **TINY)
    protocol = {"noop_max": 30, "fire_reset": False, "life_loss": False, "full_action_space": False}
    emulator = {
        "backend": "native",
        "obs_type": "screen",
        "threads": "none",
        "consoles_per_block": 1,
        "on_cpu": False,
    }
    assert settings(tmp_path)["env_kwargs"] == protocol | emulator | SHORT_GAMES | {"sticky": sticky}
    assert settings(tmp_path)["preset"] == "atari"
    assert run.summary["eval_length"] == 120 / 4


def test_every_gymnasium_id_finds_its_rom():
    for name, spec in gymnasium.registry.items():
        if game_of(name) and "game" in spec.kwargs:
            assert game_of(name)[0].replace("_", "") == spec.kwargs["game"].replace("_", "")


@pytest.mark.long
@pytest.mark.parametrize("rom", ale_py.roms.get_all_rom_ids())
def test_every_rom_plays_or_is_refused(rom):
    try:
        find_rom(rom)
    except rv.ReverieError:
        assert ale_py.ALEInterface.isSupportedROM(ale_py.roms.get_rom_path(rom)) is None
    else:
        assert play(rv.make_env(f"atari/{rom}"), 3)[0][-1].obs.shape == (1, 4, 84, 84)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("atari/pnog", {}, "atari/pong"),
        ("atari/pong", {"stiky": 0.1}, "sticky"),
        ("atari/pong", {"sticky": 2}, "at most 1"),
        ("atari/pong", {"max_episode_steps": 5}, "max_frames"),
        ("atari/warlords", {}, "cannot play"),
    ],
)
def test_bad_input_is_named(name, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_env(name, **options)


@pytest.mark.long
def test_a_resume_on_ale_py_starts_new_games_and_says_so(tmp_path):
    rv.train("rainbow", "atari/pong", out=tmp_path, callbacks=[stop_at(88)], **ON_ALE)
    with pytest.warns(rv.ReverieWarning, match="Abandoned the unfinished episodes"):
        assert rv.resume(tmp_path).summary["status"] == "finished"


def test_ale_py_shows_grey_frames_and_renders_in_colour():
    game = RenderedGame("pong", AtariProtocol(), stacked=True)
    game.reset(seed=0)
    for _ in range(20):
        frame = game.step(0)[0]
    assert frame.shape == (84, 84)
    red, _, blue = game.render()[200, 100].astype(int)
    assert red > blue + 50


@pytest.mark.long
def test_a_saved_policy_plays_behind_gymnasiums_wrappers(iqn_run):
    policy = rv.load(iqn_run.path)
    stacked = FrameStackObservation(gymnasiums_pong(), 4)
    assert stacked.action_space.contains(policy.predict(stacked.reset(seed=0)[0]))
    for env in (stacked, gymnasiums_pong()):
        assert rv.evaluate(policy, env, episodes=1).lengths == [30]


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_video_is_in_colour_beside_the_returns(iqn_run, backend, tmp_path):
    rv.evaluate(iqn_run.path, episodes=1, video=tmp_path / "pong.gif", env_kwargs={"backend": backend})
    with Image.open(tmp_path / "pong.gif") as video:
        video.seek(video.n_frames - 1)
        frame = np.array(video.convert("RGB")).astype(int)
    assert frame.shape == (420, 640, 3)
    red, _, blue = frame[200, 100]
    assert red > blue + 50
    assert (frame[:, 320:, 2] > frame[:, 320:, 0] + 100).any()
