"""Where a run's settings come from."""

import numpy as np
import pytest
import torch

import reverie as rv
from reverie.agents import AGENTS
from reverie.cli.main import main
from reverie.experiment import presets
from reverie.experiment.config_file import read_config
from reverie.experiment.presets import presets_of
from reverie.experiment.recipe import Recipe
from tests.experiment import helpers
from tests.experiment.helpers import settings
from tests.experiment.own_parts import Encoder, Walk
from tests.quick import long, train, train_briefly

PRESETS = [(agent, env) for agent in AGENTS for env in presets_of(agent)]
TEXT = 'agent = "ppo"\nenv = "CartPole-v1"\nlr = 1e-4 # café\n\n[encoder]\nname = "mlp"\n'


def test_options_beat_the_file_which_beats_the_preset(tmp_path, capsys):
    preset = presets_of("ppo")["CartPole-v1"]
    file = tmp_path / "mine.toml"
    file.write_text("steps = 5000\ngamma = 0.51\ncapture = false\nlr = 0.0123\n")
    rv.train("ppo", "CartPole-v1", config=file, out=tmp_path / "a", steps=16, gamma=0.52, eval_episodes=0)
    stored = settings(tmp_path / "a")
    assert (stored["steps"], stored["gamma"], stored["lr"]) == (16, 0.52, 0.0123)
    announcement = capsys.readouterr().out.splitlines()[0]
    untouched = set(preset) - {"steps", "gamma", "lr", "eval_every"}
    assert untouched
    spelt_out = preset | {"steps": 16, "gamma": 0.52, "lr": 0.0123, "eval_episodes": 0, "eval_every": None}
    rv.train("ppo", "CartPole-v1", preset="none", out=tmp_path / "b", capture=False, **spelt_out)
    assert settings(tmp_path / "b") == stored | {"preset": "none"}
    assert all(name in announcement for name in untouched)
    assert "gamma" not in announcement


def test_preset_none_leaves_the_defaults():
    recipe = Recipe.resolve("ppo", "CartPole-v1", {"preset": "none"}, {})
    assert (recipe.agent.options, recipe.preset_changes) == ({}, {})


def test_every_preset_is_valid_and_leaves_the_task_alone():
    assert PRESETS
    for agent, env in PRESETS:
        recipe = Recipe.resolve(agent, env, {}, {})
        assert recipe.preset == env
        assert (recipe.env_config.env_kwargs, recipe.env_config.max_episode_steps) == ({}, None)


@pytest.mark.parametrize("agent", ["ppo", "pqn", "dqn", "rainbow", "iqn"])
def test_the_presets_for_a_card_go_with_the_emulator_on_one(agent, monkeypatch):
    def preset(**options):
        return Recipe.resolve(agent, "atari/breakout", options, {}).preset

    monkeypatch.setattr(presets, "resolve_device", torch.device)
    assert preset(device="cuda") == "atari-gpu"
    assert preset(device="cpu") == "atari"
    on_pong = Recipe.resolve(agent, "atari/pong", {"device": "cuda"}, {})
    assert on_pong.preset == ("atari/pong-gpu" if agent == "iqn" else "atari-gpu")
    assert preset(device="cuda", env_kwargs={"backend": "ale"}) == "atari"
    assert preset(device="cuda", env_kwargs={"on_cpu": True}) == "atari"


@pytest.mark.parametrize(
    ("in_file", "given", "merged"),
    [
        ({"hidden": [3]}, "mlp", {"name": "mlp", "hidden": [3]}),
        ({"name": "mlp", "hidden": [3]}, "identity", {"name": "identity"}),
        ({"name": "mlp", "hidden": [3]}, {"hidden": [4]}, {"name": "mlp", "hidden": [4]}),
        ({"name": "tests.experiment.own_parts:Encoder", "width": 3}, Encoder, {"name": Encoder, "width": 3}),
    ],
)
def test_a_part_keeps_the_options_of_the_file_unless_it_is_swapped(in_file, given, merged):
    recipe = Recipe.resolve("ppo", Walk, {"encoder": given}, {"encoder": in_file})
    assert recipe.agent.options["encoder"] == merged


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        ("ppo", "CartPole-v1"),
        long("dqn", "gym/CartPole-v1"),
        long("sac", "Pendulum-v1"),
        long("dyna", "Pendulum-v1"),
    ],
)
def test_a_stored_config_gives_the_same_run(tmp_path, agent, env):
    train(tmp_path / "a", agent, env, seed=3, preset="auto", steps=48, max_episode_steps=20)
    assert main(["train", "--config", str(tmp_path / "a/config.toml"), "--out", str(tmp_path / "b")]) == 0
    assert settings(tmp_path / "a") == settings(tmp_path / "b")
    helpers.assert_same_run(tmp_path / "a", tmp_path / "b")


def test_an_env_option_of_none_comes_back_as_none(tmp_path):
    assert train(tmp_path / "a", env=Walk, env_kwargs={"extra": None}, steps=8).summary["eval_return"] == -7
    assert rv.train(config=tmp_path / "a/config.toml", out=tmp_path / "b").summary["eval_return"] == -7
    assert rv.resume(tmp_path / "a", steps=16).summary["eval_return"] == -7


def test_an_env_option_that_is_an_object_must_be_given_again(tmp_path):
    env_kwargs = {"extra": np.zeros(2)}
    train_briefly(tmp_path / "a", env=Walk, env_kwargs=env_kwargs)
    with pytest.raises(rv.ReverieError, match=r"env_kwargs\.extra was a Python object"):
        rv.train(config=tmp_path / "a/config.toml", out=tmp_path / "b")
    with pytest.raises(rv.ReverieError, match="env_kwargs="):
        rv.resume(tmp_path / "a", steps=16)
    assert main(["eval", str(tmp_path / "a")]) == 2
    assert rv.resume(tmp_path / "a", steps=16, env_kwargs=env_kwargs).summary["steps"] == 16


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_byte_order_mark_and_crlf_read_as_a_clean_file(tmp_path, mark, line_end):
    file = tmp_path / "mine.toml"
    file.write_bytes((mark + TEXT.replace("\n", line_end)).encode())
    assert read_config(file) == {"agent": "ppo", "env": "CartPole-v1", "lr": 1e-4, "encoder": {"name": "mlp"}}


def test_another_encoding_is_refused_with_the_fix(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text(TEXT, encoding="utf-16")
    with pytest.raises(rv.ReverieError, match="Save it as UTF-8"):
        read_config(file)
