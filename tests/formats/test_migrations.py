"""The table of migrations, filled as a later release would fill it."""

import shutil
from pathlib import Path

import pytest

import reverie as rv
from reverie.core.options import option
from reverie.experiment import migrations, tensor_file
from reverie.experiment.config_file import read_config, write_config
from reverie.experiment.migrations import MIGRATIONS, OldDefault, migrate, newest_version
from tests.agents.test_one_value import flow_of, in_effect
from tests.experiment.helpers import checkpoints, settings, stop_at
from tests.formats.test_samples import version_of
from tests.quick import tiny, train

SAMPLES = Path(__file__).parent / "v1"


def add_migration(monkeypatch, kind, function):
    monkeypatch.setitem(MIGRATIONS[kind], newest_version(kind), function)


def test_no_version_lacks_its_migration():
    for kind, table in MIGRATIONS.items():
        assert list(table) == list(range(1, newest_version(kind)))


def test_a_renamed_attribute_resumes_once_the_checkpoints_version_is_raised(tmp_path, monkeypatch):
    train(tmp_path, callbacks=[stop_at(70)])
    file = checkpoints(tmp_path)[-1]
    state = tensor_file.load(file, "checkpoint")
    del state["flow"]["actors_started"]
    state["flow"]["shown"] = 7
    tensor_file.save(file, "checkpoint", state)
    with pytest.raises(rv.ReverieError, match="'shown'"):
        rv.resume(tmp_path)

    def rename(state):
        state["flow"]["actors_started"] = state["flow"].pop("shown")

    before = {kind: newest_version(kind) for kind in MIGRATIONS}
    add_migration(monkeypatch, "checkpoint", rename)
    rv.resume(tmp_path)
    assert tensor_file.load(checkpoints(tmp_path)[-1], "checkpoint")["flow"]["actors_started"] == 7
    assert version_of(checkpoints(tmp_path)[-1]) == before["checkpoint"] + 1
    assert version_of(tmp_path / "policy.safetensors") == before["policy"]
    assert settings(tmp_path)["version"] == before["config"]


@pytest.mark.parametrize("kind", MIGRATIONS)
def test_a_file_takes_each_migration_since_its_version_in_turn(kind, tmp_path, monkeypatch):
    def write(file):
        return (
            write_config(file, {"by": []}) if kind == "config" else tensor_file.save(file, kind, {"by": []})
        )

    def read(file):
        return (read_config(file) if kind == "config" else tensor_file.load(file, kind))["by"]

    for name in "ab":
        write(tmp_path / name)
        add_migration(monkeypatch, kind, lambda state, name=name: state["by"].append(name))
    write(tmp_path / "c")
    assert [read(tmp_path / name) for name in "abc"] == [["a", "b"], ["b"], []]


def test_a_migration_that_fails_does_not_pass_for_damage(monkeypatch):
    add_migration(monkeypatch, "checkpoint", lambda state: state["missing"])
    with pytest.raises(KeyError, match="missing"):
        tensor_file.load(checkpoints(SAMPLES / "ppo")[-1], "checkpoint")


class LaterConfig(rv.PPOConfig):
    patience: int = option(9, "An option that a later release adds.")


@pytest.fixture
def later_release(monkeypatch):
    monkeypatch.setattr(rv.PPO, "Config", LaterConfig)
    added = OldDefault("patience", 2, lambda stored: "clip" in stored)
    monkeypatch.setattr(migrations, "OLD_DEFAULTS", [*migrations.OLD_DEFAULTS, added])


@pytest.mark.usefixtures("later_release")
def test_a_stored_run_keeps_the_old_value_of_an_added_option(tmp_path):
    sample = SAMPLES / "ppo"
    copy = shutil.copytree(sample, tmp_path / "copy")
    assert rv.load(sample).agent.config.patience == 2
    assert rv.resume(copy).policy.agent.config.patience == settings(copy)["patience"] == 2
    assert rv.train(config=sample / "config.toml", out=tmp_path / "again").policy.agent.config.patience == 2
    assert "patience" not in read_config(SAMPLES / "dqn" / "config.toml")


@pytest.mark.usefixtures("later_release")
def test_a_new_run_and_a_users_file_take_the_new_default(tmp_path):
    (tmp_path / "mine.toml").write_text("clip = 0.1")
    rv.train("ppo", "CartPole-v1", config=tmp_path / "mine.toml", out=tmp_path / "run", **tiny(steps=8))
    assert rv.load(tmp_path / "run").agent.config.patience == 9
    assert read_config(tmp_path / "run" / "config.toml")["patience"] == 9


def test_old_defaults_of_parts_and_of_the_run(monkeypatch):
    defaults = [
        OldDefault("model.shuffle", False, lambda stored: "members" in stored["model"]),
        OldDefault("planner.warm", True, lambda stored: True),
        OldDefault("save_best", True, lambda stored: True, of_agent=False),
    ]
    monkeypatch.setattr(migrations, "OLD_DEFAULTS", defaults)
    state = {"settings": {"model": {"members": 2}}, "agent_options": ["model"]}
    migrate("policy", newest_version("policy"), state)
    assert state["settings"] == {"model": {"members": 2, "shuffle": False}, "save_best": True}
    assert state["agent_options"] == ["model"]


def test_stored_settings_keep_the_value_that_took_effect():
    stored = {
        "center_images": False,
        "gamma": 0.99,
        "prioritized": True,
        "priority_alpha": 0.9,
        "priority_beta": "linear:0.4:1:100%",
        "storage": {"name": "reverie.storage.prioritized:PrioritizedReplay", "alpha": 0.5, "beta": 0.7},
        "learner": {"name": "dqn", "gamma": 0.5, "epsilon": 1.0, "noise": {"epsilon": 0.25}},
    }
    migrate("config", 1, stored)
    flow = flow_of("dyna", stored | {"capture": False})
    found = [in_effect(flow, name) for name in ("gamma", "epsilon", "priority_alpha", "priority_beta")]
    assert found == pytest.approx([0.5, 0.25, 0.9, 0.4])
