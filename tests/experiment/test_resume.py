import shutil

import gymnasium
import numpy as np
import pytest

import reverie as rv
from reverie.experiment import tensor_file
from tests.experiment import helpers
from tests.experiment.helpers import assert_same_run, checkpoints, rows, stop_at, train
from tests.experiment.own_parts import Walk
from tests.quick import long, train_briefly


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "whole", checkpoint_every=30)
    train(folder / "cut", checkpoint_every=30, callbacks=[stop_at(80)])
    return folder


@pytest.fixture
def cut(originals, tmp_path):
    return shutil.copytree(originals / "cut", tmp_path / "cut")


@pytest.fixture
def whole(originals, tmp_path):
    return shutil.copytree(originals / "whole", tmp_path / "whole")


def test_more_steps_stretch_the_schedules(tmp_path):
    train(tmp_path, "dqn", epsilon="linear:1:0")
    seen = {}

    def watch(event):
        seen[event.status.steps] = float(event.agent.noise.epsilon.value)

    run = rv.resume(tmp_path, steps=240, callbacks=[watch])
    assert (run.summary["steps"], run.summary["resumed_from"]) == (240, 120)
    assert helpers.settings(tmp_path)["steps"] == 240
    assert seen[180] == pytest.approx(0.25, abs=0.01)
    assert [row["steps"] for row in rows(tmp_path)] == list(range(20, 241, 20))


@pytest.mark.long
def test_an_extended_run_with_constant_rates_equals_a_longer_one(tmp_path):
    train(tmp_path / "long", steps=200, lr=1e-3)
    train(tmp_path / "short", steps=110, lr=1e-3)
    rv.resume(tmp_path / "short", steps=200)
    helpers.assert_same_weights(tmp_path / "long", tmp_path / "short")
    assert rows(tmp_path / "long") == rows(tmp_path / "short")


def test_a_changed_setting_takes_effect(cut):
    run = rv.resume(cut, eval_every=100, eval_episodes=3, log_every=10)
    assert run.summary["eval_episodes"] == 3
    assert [row["steps"] for row in rows(cut) if "eval_return" in row] == [100]
    assert [row["steps"] for row in rows(cut)][-3:] == [100, 110, 120]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 0.5}, "gamma cannot be changed"),
        ({"seed": 1}, "seed cannot be changed"),
        ({"env": "Acrobot-v1"}, "env cannot be changed"),
        ({"env": lambda: gymnasium.make("CartPole-v1")}, "another kind of env"),
        ({"env": Walk}, "observation"),
        ({"encoder.hidden": 3}, "encoder.hidden cannot be changed"),
        ({"stepz": 500}, "Did you mean 'steps'"),
        ({"steps": 50}, "already done 80"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_by_name(cut, change, message):
    before = helpers.contents(cut)
    with pytest.raises(rv.ReverieError, match=message):
        rv.resume(cut, **change)
    assert helpers.contents(cut) == before


def test_a_spent_limit_that_would_void_an_extension_is_named(tmp_path, whole):
    with pytest.raises(rv.ReverieError, match="also raise steps"):
        rv.resume(whole, seconds=1000)
    train(tmp_path / "timed", steps=None, seconds=1e-6, capture=False)
    with pytest.raises(rv.ReverieError, match="also raise seconds"):
        rv.resume(tmp_path / "timed", steps=50)
    assert rv.resume(tmp_path / "timed", steps=50, seconds=None).summary["steps"] == 50


def test_an_edited_config_is_refused(cut):
    config = cut / "config.toml"
    config.write_text(config.read_text().replace("epochs = 1", "epochs = 2"))
    with pytest.raises(rv.ReverieError, match="epochs was 1 and is now 2"):
        rv.resume(cut)


@pytest.mark.long
def test_ten_saves_and_loads_change_no_setting(tmp_path):
    options = {"lr": "cosine:1e-3:1e-5:70%", "encoder": {"name": "mlp", "hidden": [5]}, "steps": 240}
    options |= {"env": Walk, "env_kwargs": {"reward": 0.1, "extra": [1, "none"]}, "max_grad_norm": None}
    train(tmp_path / "whole", **options)
    train(tmp_path / "cut", callbacks=[stop_at(1)], **options)
    for _ in range(9):
        rv.resume(tmp_path / "cut", callbacks=[stop_at(1)])
    rv.resume(tmp_path / "cut")
    assert helpers.settings(tmp_path / "cut") == helpers.settings(tmp_path / "whole")
    assert rv.load(tmp_path / "cut").settings == rv.load(tmp_path / "whole").settings
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def cut_short(data):
    return data[: len(data) // 2]


def flip_a_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("damage", [long(cut_short), flip_a_bit, long(lambda _: b"")])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(cut, whole, damage):
    newest = checkpoints(cut)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(rv.ReverieWarning, match="is damaged"):
        assert rv.resume(cut).summary["resumed_from"] == 60
    assert_same_run(whole, cut)


def test_a_run_with_no_whole_checkpoint_is_refused(cut):
    for file in checkpoints(cut):
        file.write_bytes(b"rubbish")
    with pytest.raises(rv.ReverieError, match="is damaged"):
        rv.resume(cut)
    shutil.rmtree(cut / "checkpoints")
    with pytest.raises(rv.ReverieError, match="no checkpoint"):
        rv.resume(cut)


def test_lost_records_are_rebuilt_from_the_checkpoint(cut, whole):
    (cut / "metrics.csv").unlink()
    (cut / "summary.json").write_text("{")
    (cut / "policy.safetensors").write_text("")
    rv.resume(cut)
    assert_same_run(whole, cut)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "names no agent"), ("agent = ", "not valid TOML"), ("version = 99", "Upgrade Reverie")],
)
def test_a_damaged_config_is_refused(cut, text, message):
    (cut / "config.toml").write_text(text)
    with pytest.raises(rv.ReverieError, match=message):
        rv.resume(cut)


def test_a_step_counter_past_two_to_the_31_stays_exact(tmp_path):
    train(tmp_path, steps=40)
    (file,) = checkpoints(tmp_path)
    state = tensor_file.load(file, "checkpoint")
    state["flow"]["status"]["steps"] = 2**31 - 9
    tensor_file.save(file, "checkpoint", state)

    total = 2**31 + 33
    assert rv.resume(tmp_path, steps=total).summary["steps"] == total
    assert (tmp_path / "metrics.csv").read_text().splitlines()[-1].startswith(f"{total},")
    assert f"{total:,}" in (tmp_path / "train.log").read_text()
    assert tensor_file.load(checkpoints(tmp_path)[-1], "checkpoint")["flow"]["status"]["steps"] == total


class Unseeded(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(np.random.default_rng().integers(2**31)))


def test_an_episode_that_replays_differently_is_abandoned(tmp_path):
    train(tmp_path, env=Unseeded, callbacks=[stop_at(60)])
    with pytest.warns(rv.ReverieWarning, match="Abandoned.*other results"):
        rv.resume(tmp_path, env=Unseeded)
    assert "Abandoned" in (tmp_path / "train.log").read_text()
    assert {row["length"] for row in rows(tmp_path)} == {7}


def test_a_normalising_wrapper_is_named_in_the_log(tmp_path):
    with pytest.warns(rv.ReverieWarning, match="NormalizeObservation"):
        train_briefly(tmp_path, env=lambda: gymnasium.wrappers.NormalizeObservation(Walk()))
    assert "NormalizeObservation" in (tmp_path / "train.log").read_text()


def test_what_an_own_agent_keeps_and_no_checkpoint_holds_is_named(tmp_path):
    class Hoarder(rv.PPO):
        def __init__(self, spec, config=None):
            super().__init__(spec, config)
            self.weights = list(self.parameters())
            self.hoard = []

        def update(self, batch):
            self.hoard.append(batch)
            return super().update(batch)

    rv.train(Hoarder, Walk, out=tmp_path, callbacks=[stop_at(60)], **helpers.tiny())
    with pytest.warns(rv.ReverieWarning, match=r"not exact: Hoarder\.hoard held"):
        rv.resume(tmp_path, agent=Hoarder)
