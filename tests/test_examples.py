import csv
import json
import runpy
from pathlib import Path

import pytest
import torch

import reverie as rv
from examples import (
    latent_model,
    own_agent,
    own_batched_env,
    own_encoder,
    own_env,
    own_flow,
    own_loss,
    own_model,
    own_model_flow,
    real_plant,
)
from reverie import testing
from reverie.experiment.signals import Aborted


class Killed(Aborted):
    """A run would save itself on any other exception from a callback."""


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_script(example):
    """The folder and the summary of the one run that the script makes."""
    runpy.run_path(example.__file__, run_name="__main__")
    (folder,) = Path("runs").iterdir()
    return folder, json.loads((folder / "summary.json").read_text())


def dying_at(steps):
    def die(event):
        if event.status.steps >= steps:
            raise Killed

    return die


def metrics_of(run):
    with (run.path / "metrics.csv").open(newline="") as file:
        return [row | {"seconds": "", "env_seconds": ""} for row in csv.DictReader(file)]


def assert_same_run(resumed, whole):
    assert resumed.summary["resumed_from"] > 0
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
    assert metrics_of(resumed) == metrics_of(whole)


def test_own_env_passes_the_check_and_is_solved(capsys):
    folder, summary = run_script(own_env)
    assert "is ready for training" in capsys.readouterr().out
    assert summary["eval_info/success"] >= 0.9
    assert rv.load(folder).predict([[1, 6], [6, 1]]).tolist() == [1, 0]


@pytest.mark.long
def test_own_batched_env_passes_the_check_and_is_solved(capsys):
    _, summary = run_script(own_batched_env)
    assert "is ready for training" in capsys.readouterr().out
    # Standing still scores about -15.
    assert summary["eval_return"] > -3


@pytest.mark.long
def test_own_batched_env_resumes_exactly():
    options = {"steps": 2_000, "rollout_steps": 512, "epochs": 1, "checkpoint_every": 700}
    whole = rv.train("ppo", own_batched_env.Homing, **options)
    with pytest.raises(Killed):
        rv.train("ppo", own_batched_env.Homing, out="killed", callbacks=[dying_at(1_200)], **options)
    assert_same_run(rv.resume("killed"), whole)


@pytest.mark.long
def test_own_encoder_learns():
    _, summary = run_script(own_encoder)
    # Random play scores about 22.
    assert summary["eval_return"] > 100


def test_own_encoder_loads_with_its_stored_options():
    encoder = {"name": own_encoder.FourierFeatures, "waves": 8}
    run = rv.train("ppo", "CartPole-v1", encoder=encoder, network="shared", steps=50, eval_episodes=0)
    weights = rv.load(run.path, encoder=own_encoder.FourierFeatures).state_dict()
    assert weights["network.encoder.projection.weight"].shape == (8, 4)
    with pytest.raises(rv.ReverieError, match="encoder="):
        rv.load(run.path)


@pytest.mark.long
def test_own_agent_learns():
    _, summary = run_script(own_agent)
    assert summary["eval_return"] > 100


@pytest.mark.parametrize("check", [testing.check_seeding, testing.check_resume, testing.check_loading])
def test_own_agent_passes_the_suite(check):
    check(own_agent.Reinforce)


def test_own_loss_learns_as_native_code():
    _, summary = run_script(own_loss)
    assert summary["eval_return"] >= 400
    assert not summary["not_compiled"]


@pytest.mark.long
def test_own_flow_learns():
    _, summary = run_script(own_flow)
    assert summary["eval_return"] == 1
    assert summary["updates"] == 500


@pytest.mark.long
def test_own_flow_resumes_exactly_in_the_middle_of_a_round():
    options = {"steps": 600, "checkpoint_every": 270}
    whole = own_flow.build(**options).run()
    with pytest.raises(Killed):
        own_flow.build(out="killed", callbacks=[dying_at(450)], **options).run()
    resumed = own_flow.build(out="killed", resume_if_exists=True, **options).run()
    assert 200 < resumed.summary["resumed_from"] < 400
    assert resumed.summary["updates"] == 150
    assert_same_run(resumed, whole)


@pytest.mark.long
def test_own_model_finds_gymnasiums_constants_and_swings_up():
    folder, summary = run_script(own_model)
    assert summary["eval_return"] > -200
    model = rv.load_model(folder, model=own_model.PendulumPhysics).model
    # 3g / 2l and 3 / ml^2, each times the period.
    assert model.constants.tolist() == pytest.approx([0.75, 0.15], abs=1e-3)


@pytest.mark.long
def test_a_planner_steers_from_pixels_through_a_latent_model():
    folder, summary = run_script(latent_model)
    # Standing still scores about -7.6, and the best about -1.
    assert summary["eval_return"] > -2.5
    assert (folder / "model.png").exists()


@pytest.mark.long
def test_own_model_flow_learns():
    _, summary = run_script(own_model_flow)
    assert summary["eval_return"] == 1


def test_the_real_plant_earns_more_than_its_log_and_keeps_its_limit_from_the_first_episode():
    runpy.run_path(real_plant.__file__, run_name="__main__")
    estimate = json.loads(Path("runs/iql/summary.json").read_text())["estimate"]
    assert estimate["estimated_return"] > estimate["log_return"]
    with Path("runs/online/metrics.csv").open(newline="") as file:
        episodes = [row for row in csv.DictReader(file) if row["cost"]]
    assert len(episodes) == 6
    assert max(float(row["cost"]) for row in episodes) <= 15 * 1.1
    # A steady heat of sqrt(15 / 50) earns 27 at the mean price.
    assert sum(float(row["return"]) for row in episodes) / 6 >= 0.85 * 27
