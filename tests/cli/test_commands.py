import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import reverie as rv
from reverie.cli.main import COMMANDS, main
from tests.experiment import helpers
from tests.experiment.own_parts import write_module
from tests.manual.brevity import _call_here
from tests.quick import train, train_words


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def json_of(words, capsys):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_help_imports_no_heavy_package():
    program = Path(sys.executable).with_name("reverie")
    result = subprocess.run(
        [sys.executable, "-X", "importtime", program, "--help"], capture_output=True, text=True, check=True
    )
    assert all(name in result.stdout for name in ("train", "resume", "eval", "list", "check"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "reverie.cli.main" in imported
    assert not imported & {"torch", "numpy", "gymnasium"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    assert main([command, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: reverie {command}")


@pytest.mark.parametrize("config", [rv.PPOConfig, rv.DQNConfig, rv.SACConfig, rv.DynaConfig])
def test_an_agents_help_has_every_option(config, capsys):
    assert main(["train", config.owner().__name__, "--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"--{name.replace('_', '-')} " in text for name in config.names())


def test_help_describes_the_parts_that_are_named(capsys):
    assert main(["help", "train", "sac", "--encoder", "impala", "--intrinsic", "rnd,e3b"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "--encoder.channels The width of each stage. [16, 32, 32]" in text
    assert "--intrinsic.e3b.weight" in text


def test_commands_take_one_anothers_names(capsys, monkeypatch):
    monkeypatch.setattr("reverie.experiment.seeds.call_apart", _call_here)
    endless = "check reverie.testing:Constant --env-kwargs.limit 100_000 --steps 20"
    assert any("max_episode_steps" in each for each in json_of(endless.split(), capsys)["warnings"])
    limited = json_of([*endless.split(), "--max-episode-steps", "5"], capsys)
    assert not any("max_episode_steps" in each for each in limited["warnings"])

    score = json_of(["eval", "hub://cartpole", "--eval-episodes", "3", "--eval-max-steps", "7"], capsys)
    assert score["lengths"] == [7, 7, 7]

    assert main([*train_words("a", steps=8), "--seeds", "2", "--jobs", "1"]) == 0
    assert "a, 1 at a time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--learning-rate 0.1", "It is 'lr' here"),
        ("--target-kl 0.01", "'desired_kl' adapts the learning rate"),
        ("--buffer-size 100", "Unknown option of ppo: 'buffer_size'"),
        ("--jobs 2", "needs seeds"),
        ("--seeds 2 --jobs 0", "jobs must be at least 1"),
    ],
)
def test_a_name_from_elsewhere_is_explained(words, message, capsys):
    assert main(["train", "ppo", "CartPole-v1", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("agent", "ours"), [("ppo", "entropy_bonus"), ("sac", "temperature")])
def test_a_name_from_elsewhere_follows_the_agent(agent, ours, capsys):
    assert main(["train", agent, "Pendulum-v1", "--ent-coef", "0.1"]) == 2
    assert f"It is '{ours}' here" in capsys.readouterr().err


def test_train_reads_options_as_they_were_meant(capsys):
    line = (
        "train --quiet ppo Pendulum-v1 --preset none --steps 1e2 --num-envs=2 --log-every 1_000 --out 2024 "
        "--hidden 8 4 --lr linear:1e-3:0 --clip cosine:0.3:0.1:50steps --target-return -1e-3 --no-capture "
        "--no-normalize-obs --encoder mlp --encoder.hidden 5,6 --env-kwargs.g 9 --max-episode-steps 10"
    )
    assert main(line.split()) == 0
    assert capsys.readouterr().out == ""
    meant = {"steps": 100, "num_envs": 2, "log_every": 1000, "hidden": [8, 4], "target_return": -0.001}
    meant |= {"lr": "linear:0.001:0:100%", "clip": "cosine:0.3:0.1:50steps", "normalize_obs": False}
    meant |= {"encoder": {"name": "mlp", "hidden": [5, 6]}, "env_kwargs": {"g": 9}}
    assert {name: helpers.settings("2024")[name] for name in meant} == meant


def test_train_resume_and_eval_agree_with_python_and_print_only_json(capsys):
    assert json_of(train_words("a"), capsys) == helpers.summary("a")
    helpers.assert_same_run("a", train("b").path)
    assert json_of(["resume", "a", "--steps", "1.5e2", "--seed", "0"], capsys)["steps"] == 150
    score = json_of(["eval", "a", "--episodes", "3", "--seed", "4"], capsys)
    assert score["returns"] == rv.evaluate("a", episodes=3, seed=4).returns
    best = json_of(["eval", "--best", "a", "--env", "gym/CartPole-v1"], capsys)
    assert best["returns"] == rv.evaluate("a/best.safetensors", "gym/CartPole-v1").returns


def test_a_module_in_the_current_folder_is_found(tmp_path, capsys):
    write_module(tmp_path, "beside")
    assert main([*train_words("a", env="beside:Walk"), "--log-info", "success"]) == 0
    assert helpers.rows("a")[-1]["info/success"] == 1
    score = json_of(["eval", "a", "--env-kwargs.reward", "3", "--episodes", "2"], capsys)
    assert (score["returns"], score["eval_info/success"]) == ([21, 21], 1)


def test_a_console_without_unicode_does_not_end_a_run(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(train_words("a", eval_every=50)) == 0
    assert b"Finished at step 120" in sys.stdout.buffer.getvalue()


def test_list_shows_agents_parts_and_presets(capsys):
    listed = json_of(["list"], capsys)
    assert set(listed["agents"]) >= {"ppo", "dqn", "sac", "dyna"}
    assert "mlp" in listed["parts"]["encoder"]
    assert "CartPole-v1" in listed["presets"]["ppo"]
    assert main(["list", "envs"]) == 0
    assert "Pendulum-v1" in capsys.readouterr().out


def test_check_says_what_is_wrong_and_moves_no_live_env(capsys):
    assert json_of(["check", "CartPole-v1", "--steps", "50"], capsys)["ok"]
    broken = "check tests.experiment.own_parts:Walk --env-kwargs.fault reward --env-kwargs.fault-at 1"
    assert main(broken.split()) == 2
    assert "reward" in capsys.readouterr().out
    assert json_of([*broken.split(), "--live"], capsys)["ok"]
