"""What `record` writes, as Minari itself reads it."""

import signal
import subprocess
import sys
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import reverie as rv
from reverie.cli.main import main
from reverie.testing import Match, Pauses, Spot
from tests.agents.tasks import Gated, Walk
from tests.agents.test_parts import OBSERVATION_SPACES, showing
from tests.agents.test_suite import MIXED
from tests.experiment.helpers import assert_same_weights, contents, stop_at
from tests.quick import tiny, train, train_briefly


def episodes(path):
    return list(minari.MinariDataset(path / "data").iterate_episodes())


def test_a_recording_replays_in_gymnasium(tmp_path):
    run = train(tmp_path / "recorded", num_envs=3, record=True)
    recorded = episodes(run.path / "recording")
    assert sum(map(len, recorded)) == run.summary["steps"]
    assert sum(episode.terminations[-1] for episode in recorded) == run.summary["episodes"]
    env = gymnasium.make("CartPole-v1").unwrapped
    for episode in recorded:
        env.reset()
        assert episode.terminations[-1] != episode.truncations[-1]
        for index, action in enumerate(episode.actions):
            env.state = episode.observations[index].astype(float)
            obs, reward, terminated, *_ = env.step(int(action))
            np.testing.assert_allclose(obs, episode.observations[index + 1], atol=1e-5)
            assert (reward, terminated) == (episode.rewards[index], episode.terminations[index])
    train(tmp_path / "plain", num_envs=3)
    assert_same_weights(tmp_path / "recorded", tmp_path / "plain")


def test_an_evaluation_records_exactly_the_episodes_that_it_scores(tmp_path, monkeypatch):
    run = train_briefly(tmp_path / "run", env="gym/CartPole-v1")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    score = rv.evaluate(run, episodes=7, deterministic=False, record=tmp_path / "wobbly-v0")
    dataset = minari.load_dataset("wobbly-v0")
    assert sorted(episode.rewards.sum() for episode in dataset) == sorted(score.returns)
    assert train(tmp_path / "next", "dqn", demos="wobbly-v0", steps=8).summary["status"] == "finished"


def test_the_command_records_in_the_run_and_never_overwrites(tmp_path, capsys):
    train_briefly(tmp_path)
    assert main(["eval", str(tmp_path), "--episodes", "2", "--record"]) == 0
    before = contents(tmp_path)
    assert main(["eval", str(tmp_path), "--record"]) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert (len(episodes(tmp_path / "eval-recording")), contents(tmp_path)) == (2, before)


@pytest.mark.long
def test_pauses_leave_no_trace(tmp_path):
    run = train(tmp_path, env=lambda: Pauses([rv.make_env(Walk) for _ in range(3)]), num_envs=3, record=True)
    recorded = episodes(run.path / "recording")
    assert sum(map(len, recorded)) == run.summary["steps"]
    for episode in recorded:
        assert (episode.observations["observation"][:, 0] % 100).tolist() == list(range(len(episode) + 1))


def test_images_stay_exact(tmp_path):
    run = train(tmp_path, env=partial(Spot, Discrete(3), (32, 32, 3)), steps=8, record=True)
    assert set(np.unique(episodes(run.path / "recording")[0].observations)) == {0, 255}


@pytest.mark.parametrize("space", OBSERVATION_SPACES, ids=str)
@pytest.mark.matrix(every=3)
def test_any_spaces_make_the_round_trip(space, tmp_path):
    env = partial(showing, space, MIXED)
    run = train(tmp_path / "run", env=env, steps=12, record=True)
    dataset = minari.MinariDataset(run.path / "recording" / "data")
    assert (dataset.observation_space, dataset.action_space) == (space, env().action_space)
    rv.train("bc", env, demos=run.path, steps=2, capture=False, eval_episodes=0, out=tmp_path / "clone")
    assert "Took 12 steps in 3 episodes" in (tmp_path / "clone" / "train.log").read_text()


def test_masks_and_logged_numbers_are_kept(tmp_path):
    run = train(tmp_path, env=partial(Gated, Discrete(3)), steps=8, record=True)
    episode = episodes(run.path / "recording")[0]
    assert episode.infos["action_mask"][:, 0].tolist() == (episode.observations[:, 0] >= 0).tolist()


def test_a_long_episode_is_written_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("reverie.storage.recording.LONGEST_EPISODE", 5)
    train(tmp_path, env=partial(Match, Discrete(2), length=12), steps=12, record=True)
    pieces = episodes(tmp_path / "recording")
    assert list(map(len, pieces)) == [5, 5, 2]
    assert pieces[0].observations[-1] == pieces[1].observations[0]


@pytest.mark.long
def test_a_resumed_run_goes_on_recording_in_mid_episode(tmp_path):
    train(tmp_path, "sac", "Pendulum-v1", record=True, warmup_steps=100, callbacks=[stop_at(60)])
    rv.resume(tmp_path)
    assert list(map(len, episodes(tmp_path / "recording"))) == [120]


@pytest.mark.long
def test_a_kill_in_the_middle_of_a_write_costs_no_finished_episode(tmp_path):
    script = f"""
import os, pathlib, signal
import reverie as rv
rename = pathlib.Path.rename
def die_after_the_fourth(self, target):
    rename(self, target)
    if self.name == "3":
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.rename = die_after_the_fourth
rv.train("ppo", "Pendulum-v1", max_episode_steps=10, record=True, out={str(tmp_path)!r}, **{tiny()!r})
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert list(map(len, episodes(tmp_path / "recording"))) == [10] * 3
    with pytest.warns(rv.ReverieWarning, match="no checkpoint"):
        rv.resume(tmp_path)
    assert list(map(len, episodes(tmp_path / "recording"))) == [10] * 12


def test_a_taken_folder_is_refused_before_anything_is_made(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        train(tmp_path / "run", record=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_resume_never_records_into_a_folder_of_the_users(tmp_path):
    (tmp_path / "project" / "data" / "0").mkdir(parents=True)
    run = train_briefly(tmp_path / "run")
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        rv.resume(run.path, steps=200, record=tmp_path / "project")


def test_a_relative_folder_is_found_again_from_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train_briefly(tmp_path / "run", record="kept")
    monkeypatch.chdir(run.path)
    rv.resume(run.path, steps=20)
    assert minari.MinariDataset(tmp_path / "kept" / "data").total_steps == 20
