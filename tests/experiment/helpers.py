"""Tiny runs, and ways to look at what they leave behind."""

import csv
import json
import re
import tomllib
from pathlib import Path

import pytest
import torch

import reverie as rv
from reverie.experiment import tensor_file
from reverie.monitor.recorder import CLOCK_COLUMNS

COMMON = {
    "preset": "none",
    "device": "cpu",
    "steps": 120,
    "log_every": 20,
    "eval_episodes": 2,
    "eval_max_steps": 1000,
}
NETWORK = {"hidden": [8], "batch_size": 16}
REPLAY = {"warmup_steps": 20, "storage.capacity": 500}
OFF_POLICY = NETWORK | REPLAY | {"updates_per_step": 0.25, "train_every": 4}
TINY = {
    "ppo": NETWORK | {"rollout_steps": 32, "epochs": 1},
    "a2c": {"hidden": [2], "rollout_steps": 8},
    "pqn": NETWORK | {"rollout_steps": 32, "epochs": 1},
    "dqn": OFF_POLICY,
    "sac": OFF_POLICY,
    "dyna": OFF_POLICY | {"fit_every": 60, "rollouts": 8, "horizon": 2},
    "mpc": REPLAY | {"fit_every": 20, "horizon": 2, "model": {"hidden": [4], "fit_updates": 2}},
}


def tiny(agent="ppo", **options):
    return COMMON | {"num_envs": 1} | TINY[agent] | options


def train(out, agent="ppo", env="CartPole-v1", **options):
    return rv.train(agent, env, out=out, **tiny(agent, **options))


def train_words(out, agent="ppo", env="CartPole-v1", **options):
    """The command line that does what `train` does."""
    flags = [f"--{name}={value}" for name, value in tiny(agent, out=out, **options).items()]
    return ["train", agent, env, *flags]


def stop_at(steps):
    def callback(event):
        if event.status.steps >= steps:
            event.stop()

    return callback


def rows(out):
    """metrics.csv without its clocks and its empty cells."""
    with (Path(out) / "metrics.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    return [
        {name: float(cell) for name, cell in row.items() if cell and name not in CLOCK_COLUMNS}
        for row in table
    ]


def summary(out):
    return json.loads((Path(out) / "summary.json").read_text())


def settings(out):
    return tomllib.loads((Path(out) / "config.toml").read_text())


def checkpoints(out):
    return sorted((Path(out) / "checkpoints").glob("step-*"))


def checkpoint_steps(out):
    return [int(file.stem.removeprefix("step-")) for file in checkpoints(out)]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


def weights(out, name="policy.safetensors"):
    stored = tensor_file.load(Path(out) / name, "policy")["weights"]
    return {key: value for key, value in stored.items() if isinstance(value, torch.Tensor)}


def assert_same_weights(first, second):
    assert weights(first)
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert rows(first) == rows(second)
    for name in ("status", "steps", "episodes", "updates", "eval_return"):
        assert summary(first)[name] == summary(second)[name], name
    assert best_scores(first, second) == pytest.approx(best_scores(second, first), rel=1e-4)


def best_scores(out, other):
    """Its best score, if it has one, as if it had also been stopped and scored wherever the other was."""
    stops = re.findall(r"at step .* Return (\S+) ±", (Path(other) / "train.log").read_text(encoding="utf-8"))
    scores = [summary(out)["best_return"], *(float(score.replace(",", "")) for score in stops)]
    return sorted(score for score in scores if score is not None)[-1:]
