"""A mistake gets one message and exit status 2, and leaves the disk as it was."""

import shlex
import shutil
import subprocess
import sys

import pytest

from reverie.cli.main import main
from tests.experiment import helpers
from tests.quick import train

MISTAKES = {
    "trian": "Did you mean 'train'",
    "train": "Name an agent and an env",
    "train pop CartPole-v1": "Did you mean 'ppo'",
    "train ppo CartPol-v1": "Did you mean 'CartPole-v1'",
    "train ppo gymnasim:make": "Did you mean 'gymnasium'",
    "train ppo os:getcwd": "returned a str",
    "train os:getcwd CartPole-v1": "not a subclass of reverie.Agent",
    "train sac CartPole-v1": "needs Box actions",
    "train dqn Pendulum-v1": "needs Discrete actions",
    "train dqn CartPole-v1 --storage.capacity 1e13": "Lower storage.capacity",
    "train dyna Pendulum-v1 --model.lrr 1": "Did you mean 'lr'",
    "train ppo Pendulum-v1 --env-kwargs.gg 1": "Did you mean 'g'",
    "train ppo CartPole-v1 --live --eval-env CartPole-v1": "must not be the training env",
    "resume": "Missing RUN",
    "resume nowhere": "no run folder",
    "resume ~nobody-here/run": "no run folder",
    f"resume {'long' * 100}": "too long",
    "resume notes": "not a run folder",
    "resume run --gamma 0.5": "gamma cannot be changed",
    "resume run --steps 10": "already done 120",
    "resume run --device cuda:99": "not available",
    "resume run --eval-env Pendulum-v1": "observation",
    "eval nowhere": "no run folder",
    "eval notes": "not a run folder",
    "eval notes/mine.txt": "is damaged",
    "eval run --episodes 0": "at least 1",
    "eval run --bets": "Did you mean 'best'",
    "eval run --policy best": "Unknown option 'policy'",
    "eval run --env Pendulum-v1": "observation",
    "eval run --video out.avi": ".mp4 or .gif",
    "eval run --video": "video must be text",
    "list agnts": "Did you mean 'agents'",
    "list --all": "Unknown option",
    "check": "Missing ENV",
    "check CartPol-v1": "Did you mean 'CartPole-v1'",
    "check CartPole-v1 --env other": "Unknown option 'env'",
}
TRAINING_MISTAKES = {
    "extra": "Unexpected 'extra'",
    "--gama 0.9": "Did you mean 'gamma'",
    "--gamma 1.5": "at most 1",
    "--steps": "steps must be",
    "--steps 0": "at least 1",
    "--steps 10k": "100_000",
    "--steps.total 5": "steps must be",
    "--seed -1": "at least 0",
    "--lr linear:1": "neither a number nor a schedule",
    "--device cuda:99": "not available",
    "--device gpu": "Unknown device",
    "--encoder mpl": "Did you mean 'mlp'",
    "--encoder": "encoder must be",
    "--flow off-policy": "cannot train PPO",
    "--preset CartPole": "Did you mean 'CartPole-v1'",
    "--config": "config must be text",
    "--config nowhere.toml": "No such file",
    "--config notes": "Is a directory",
    "--config notes/mine.txt": "not valid TOML",
    "--env-kwargs 3": "table",
    "--eval-env": "An env is an id",
    "--resume-if-exists": "needs `out`",
    "--out run": "reverie resume",
    "--out notes": "never overwritten",
    "--out notes --resume-if-exists": "never overwritten",
    "--out notes/mine.txt": "is a file",
    "--out notes/mine.txt/run": "Cannot create",
}
MISTAKES |= {f"train ppo CartPole-v1 {words}": cause for words, cause in TRAINING_MISTAKES.items()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    train(folder / "run")
    (folder / "notes").mkdir()
    (folder / "notes/mine.txt").write_text("Do not lose this.")
    return folder


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_message(line, original, tmp_path, monkeypatch, capsys):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = helpers.contents(tmp_path)
    capsys.readouterr()
    assert main(shlex.split(line)) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    assert MISTAKES[line] in message
    assert helpers.contents(tmp_path) == before
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["notes", "run"]


def test_the_exit_status_reaches_the_shell():
    result = subprocess.run([sys.executable, "-m", "reverie", "trian"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Traceback" not in result.stderr
