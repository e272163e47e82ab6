"""What is typed or written in a file becomes the trials that were meant, or is refused at once."""

import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import reverie as rv
from reverie.cli.arguments import split
from reverie.cli.main import main
from reverie.experiment.config_file import read_config
from reverie.sweep.plan import Plan
from tests.sweep.helpers import HILL, plan_of, sweep, words

FILE = """\
agent = "ppo"
env = "CartPole-v1"
steps = 5000
seeds = [0, 3]
trials = 12

[vary]
lr = "log:1e-4:1e-2"
gamma = [0.9, 0.99]
hidden = [[64, 64], [256]]
env_kwargs.sutton_barto_reward = [true, false]
"""
LINE = (
    "ppo CartPole-v1 --steps 5e3 --seeds 0,3 --trials 12 --vary.lr log:0.0001:0.01 --vary.gamma 0.9 0.99 "
    "--vary.hidden 64,64 [256] --vary.env-kwargs.sutton_barto_reward true false"
)


def typed(line):
    (agent, env), options = split(shlex.split(line))
    return Plan.resolve(agent, env, options, {})


def from_file(text, **options):
    Path("sweep.toml").write_bytes(text.encode())
    return Plan.resolve(None, None, options, read_config("sweep.toml"))


def values(plan):
    return [plan.values(point) for point in plan.grid()]


def refusal(command, capsys):
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_a_grid_has_each_setting_on_each_seed_once():
    plan = plan_of(vary={"lr": [0.1, 0.2, 0.3], "gamma": np.array([0.5, 0.9])}, seeds=[4, 7])
    runs = [(plan.recipe(plan.grid_point(index)), plan.seeds_of(index)) for index in range(plan.size)]
    found = [(run.agent.options["gamma"], run.agent.options["lr"], seed) for run, (seed,) in runs]
    assert found == list(itertools.product([0.5, 0.9], [0.1, 0.2, 0.3], [4, 7]))


@pytest.mark.parametrize(
    ("line", "name", "meant"),
    [
        ("--vary.lr 1e-3 3e-4", "lr", [0.001, 0.0003]),
        ("--vary.lr=1e-3,3e-4", "lr", [0.001, 0.0003]),
        ("--vary.lr [1e-3, 3e-4]", "lr", [0.001, 0.0003]),
        ("--vary.lr linear:1e-3:0 1e-3", "lr", ["linear:1e-3:0", 0.001]),
        ("--vary.target-return -1 -2", "target_return", [-1, -2]),
        ("--vary.hidden 64,64 256", "hidden", [[64, 64], 256]),
        ("--vary.hidden '[64, 64]' '[256]'", "hidden", [[64, 64], [256]]),
        ("--vary.env-kwargs.map 'two rooms' 7", "env_kwargs.map", ["two rooms", 7]),
        ("--vary.clip uniform:0.1:0.4:0.1 --sampler grid", "clip", [0.1, 0.2, 0.3, 0.4]),
        ("--vary.epochs int:2:8:3 --sampler grid", "epochs", [2, 5, 8]),
    ],
)
def test_choices_are_read_as_they_were_meant(line, name, meant):
    assert values(typed(f"ppo CartPole-v1 {line}")) == [{name: each} for each in meant]


def test_parts_and_their_options_can_be_varied():
    plan = typed("ppo CartPole-v1 --vary.intrinsic none re3 --vary.encoder.hidden 4,4 8,8 --encoder mlp")
    configs = [rv.PPOConfig(**plan.recipe(point).agent.options).record() for point in plan.grid()]
    found = [(each["encoder"]["hidden"], each["intrinsic"]["name"]) for each in configs]
    assert found == list(itertools.product([[4, 4], [8, 8]], ["none", "re3"]))


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        re.sub(r"\n(lr|gamma|hidden|env_kwargs)", r"\nvary.\1", FILE.replace("[vary]", "")),
        FILE.replace("env_kwargs.", "[vary.env-kwargs]\n"),
        FILE.replace('"log:1e-4:1e-2"', "' Log: 1e-4 : 1e-2 '  # wide"),
        FILE.replace("[0.9, 0.99]", '"0.9, 0.99"').replace("[0, 3]", '"0,3"'),
    ],
    ids=["plain", "notepad", "dotted", "table", "spaces", "quoted"],
)
def test_a_file_gives_the_sweep_that_the_command_line_does(text):
    record = from_file(text).record()
    assert record == typed(LINE).record()
    assert (record["sampler"], record["pruner"], record["seeds"]) == ("tpe", "median", [0, 3])


def test_the_command_line_overrides_the_file():
    plan = from_file(FILE, lr=0.5, trials=3, vary={"steps": [10, 20]})
    recipe = plan.recipe(plan.first_point)
    assert "lr" not in plan.axes
    assert (plan.size, recipe.agent.options["lr"], recipe.run_config.steps) == (3, 0.5, 10)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[vary]", "[sweep]", "Unknown option of a sweep of ppo: 'sweep'"),
        ("[vary]", "[Vary]", "Did you mean 'vary'"),
        ("[vary]", "[[vary]]", "Say what to vary"),
        ("[vary]", "", "under [vary]"),
        ("trials", "n_trials", "Did you mean 'trials'"),
        ("gamma", "steps = 100\ngamma", "steps is both set and varied"),
        ("gamma", "epochs = 3\ngamma", "A fixed option goes above [vary]"),
        ("gamma", "jobs = 3\ngamma", "write the rest above [vary]"),
        ('"log:1e-4:1e-2"', "{low = 1e-4, high = 1e-2}", "log:LOW:HIGH"),
        ('"log:1e-4:1e-2"', "{values = [1e-4, 1e-2]}", "lr must be a finite number"),
        ('"log:1e-4:1e-2"', "log:1e-4:1e-2", "not valid TOML"),
        ('"log:1e-4:1e-2"', '"loguniform(1e-4, 1e-2)"', "lr"),
        ("[0.9, 0.99]", "[0,9, 0,99]", "0 is there twice"),
    ],
)
def test_a_slip_in_a_file_is_named(old, new, message, capsys):
    Path("sweep.toml").write_text(FILE.replace(old, new))
    assert message in refusal(["sweep", "--config", "sweep.toml"], capsys)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "nothing to sweep"),
        ("--vary lr", "Say what to vary"),
        ("--vary.lr", "neither a list nor a range"),
        ("--vary.lr 0.1", "leaves nothing to choose"),
        ("--vary.lr 0.1 1e-1", "0.1 is there twice"),
        ("--vary.gama 0.1 0.2", "Did you mean 'gamma'"),
        ("--vary.gamma 0.9 1.5", "(With gamma=1.5.)"),
        ("--vary.gamma uniform:0.9:1.5", "(With gamma=1.5.)"),
        ("--vary.max-episode-steps uniform:1:5", "must be a whole number"),
        ("--vary.lr log:0:1", "must start above 0"),
        ("--vary.lr log:1:0.1", "LOW must be below HIGH"),
        ("--vary.lr log:0.1", "is not a range"),
        ("--vary.lr uniform:0.1:0.2:0.03", "STEP must"),
        ("--vary.lr log:0.1:1 --sampler grid", "A grid cannot try all"),
        ("--vary.lr 0.1 0.2 --pruner median", "A grid trains every run to its end"),
        ("--vary.lr 0.1 0.2 --lr 0.3", "both set and varied"),
        ("--vary.seed 1 2", "Use seeds for seeds"),
        ("--vary.encoder.hidden 4,8 --encoder mlp", "Put spaces between those"),
        ("--vary.env-kwargs.z 1 2", "'z'"),
        ("--vary.env-kwargs.x int:1:1e15 --sampler grid", "at most 5,000"),
        ("--vary.lr log:0.1:1 --trials 1e9", "at most 5,000"),
        ("--seeds 2 --trials 5", "needs something to vary"),
        ("--seeds 2 --index 2", "index must be from 0 to 1"),
        ("--seeds 2 --eval-episodes 0", "eval_episodes must not be 0"),
        ("--seeds 2 --init-from absent", "no run folder or policy file at"),
        ("--vary.lr log:0.1:1 --prune-after 1e6", "none would be pruned"),
        ("--seeds 2 --live", "need copies of the env"),
        ("--seeds 2 --gpus 1", "Add --ray"),
        ("--seeds 2 --study study.db", "study must be a URL"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(line, message, capsys):
    assert message in refusal(words("out", line), capsys)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ppo --seeds 2", "as in: reverie sweep"),
        ("CartPole-v1 --vary.agent ppo a2c", "name the env with --env"),
        ("impala CartPole-v1 --seeds 2 --actors 2 --record", "record needs the env in the learner's process"),
        ("ppo CartPole-v1 --seeds 2 --eval-env CartPol-v1", "CartPol-v1"),
    ],
)
def test_a_slip_in_the_agent_or_an_env_is_refused_before_any_trial(line, message, capsys):
    assert message in refusal(["sweep", *line.split(), "--dry-run"], capsys)


def test_an_agent_that_does_not_fit_the_env_is_refused():
    with pytest.raises(rv.ReverieError, match=r"With agent=sac"):
        rv.run_sweep(env=HILL, vary={"agent": ["ppo", "sac"]}, out="out")
    assert not Path("out").exists()


def test_a_dry_run_counts_the_trials(capsys):
    assert main(words("out", "--vary.lr 0.1 0.2 0.3 --seeds 4 --dry-run --json", fresh_seeds=5)) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"sampler": "grid", "trials": 12, "runs": 12, "fresh_runs": 5}
    assert "indices 0-11" in printed.err
    assert not Path("out").exists()


def test_a_folder_with_other_things_is_left_alone():
    Path("out").mkdir()
    Path("out/summary.json").write_text("mine")
    with pytest.raises(rv.ReverieError, match="not empty, and holds no sweep"):
        sweep("out", seeds=2)
    assert [file.read_text() for file in Path("out").iterdir()] == ["mine"]


@pytest.mark.parametrize(("module", "extra"), [("optuna", "sweep"), ("sklearn", "sweep"), ("ray", "ray")])
def test_a_missing_extra_is_named_before_training(module, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in refusal(words("out", "--vary.lr 0.1 0.2 --ray"), capsys)
    assert not Path("out").exists()
