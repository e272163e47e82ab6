"""Runs stored in every format version still load, resume and serve as a config file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import reverie as rv
from reverie.experiment import config_file, folder, tensor_file
from tests.experiment.helpers import rows, summary

HERE = Path(__file__).parent
samples = pytest.mark.parametrize(
    "sample", sorted(HERE.glob("v*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)


def test_the_newest_version_has_samples():
    newest = max(config_file.VERSION, folder.SUMMARY_VERSION, *tensor_file.VERSIONS.values())
    assert list(HERE.glob(f"v{newest}/*/config.toml"))


@samples
def test_a_stored_policy_acts_as_it_did(sample):
    expected = json.loads((sample / "expected.json").read_text())
    np.testing.assert_allclose(
        rv.load(sample).predict(expected["observations"]), expected["actions"], atol=1e-5
    )


@samples
def test_a_stored_run_resumes(sample, tmp_path):
    copy = shutil.copytree(sample, tmp_path / "run")
    run = rv.resume(copy)
    assert run.summary["resumed_from"] == summary(sample)["steps"]
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 120)
    assert rows(copy)[:3] == rows(sample)[:3]


def test_a_stored_entry_of_a_hub_is_pulled(tmp_path):
    expected = json.loads((HERE / "v1" / "pqn" / "expected.json").read_text())
    pulled = rv.pull(HERE / "products" / "v1" / "entry", tmp_path / "pulled")
    assert rv.load(pulled).predict(expected["observations"]).tolist() == expected["actions"]


@samples
def test_stored_settings_train(sample, tmp_path):
    run = rv.train(config=sample / "config.toml", out=tmp_path)
    assert (run.summary["agent"], run.summary["steps"]) == (sample.name, 120)
