"""The real clients, offline and with their telemetry off."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch

import reverie as rv
from reverie.monitor.recorder import CLOCK_COLUMNS
from tests.experiment.helpers import assert_same_run, rows, stop_at
from tests.quick import train, train_words


class Kept(rv.Writer):
    def __init__(self, fails_after=None):
        self.calls = []
        self.fails_after = fails_after

    def open(self, folder, settings):
        self.calls.append(settings["storage.name"])

    def write(self, row):
        torch.rand(1), random.random()
        if len(self.calls) == self.fails_after:
            raise ConnectionError("gone")
        self.calls.append(row)

    def close(self, summary):
        self.calls.append(summary["status"])


def test_a_writer_gets_every_row_and_changes_nothing(tmp_path):
    writer = Kept()
    train(tmp_path / "logged", log_to=writer)
    opened, *sent, closed = writer.calls
    by_step = {row["steps"]: {name: row[name] for name in row if name not in CLOCK_COLUMNS} for row in sent}
    assert (opened, list(by_step.values()), closed) == ("rollout", rows(tmp_path / "logged"), "finished")
    assert_same_run(tmp_path / "logged", train(tmp_path / "plain").path)


def test_a_writer_that_fails_does_not_cost_the_run(tmp_path):
    with pytest.warns(rv.ReverieWarning, match="the run goes on without it.*gone"):
        assert train(tmp_path, log_to=Kept(fails_after=2)).summary["status"] == "finished"


def test_a_resume_may_change_the_writer(tmp_path):
    train(tmp_path, log_to=Kept(), callbacks=[stop_at(50)])
    assert rv.resume(tmp_path, log_to="none").summary["status"] == "finished"


def test_mlflow_keeps_one_run_across_a_resume(tmp_path, monkeypatch, only_loopback):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    train(tmp_path / "run", callbacks=[stop_at(50)], log_to="mlflow", **{"log_to.experiment": "trial"})
    run = rv.resume(tmp_path / "run")
    client = sys.modules["mlflow"].MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert (logged.info.status, logged.data.params["rollout_steps"]) == ("FINISHED", "32")
    assert logged.data.metrics["final/eval_return"] == run.summary["eval_return"]
    history = {each.step: each.value for each in client.get_metric_history(logged.info.run_id, "return")}
    assert (
        history.items() >= {row["steps"]: row["return"] for row in rows(run.path) if "return" in row}.items()
    )


@pytest.mark.long
def test_wandb_logs_offline(tmp_path):
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    homes = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    command = [sys.executable, "-m", "reverie", *train_words(tmp_path / "run", log_to="wandb"), "--json"]
    done = subprocess.run(command, env=os.environ | quiet | homes, capture_output=True, text=True, check=True)
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/run-*.wandb")
    logged = record.read_bytes()
    assert (tmp_path / "run" / "wandb-run.txt").read_text() in record.name
    assert repr(rows(tmp_path / "run")[-1]["value_loss"]).encode() in logged
    assert b"rollout_steps" in logged
    assert b"final/eval_return" in logged
    assert json.loads(done.stdout)["status"] == "finished"
