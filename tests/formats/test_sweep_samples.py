"""Sweeps stored in every format version are still compared and finished."""

import json
import shutil

import pytest

import reverie as rv
from reverie.analysis.sweeps import VERSION
from tests.experiment.helpers import contents, settings, summary
from tests.formats.make_sweep_sample import SAMPLES, SETTINGS

samples = pytest.mark.parametrize("sample", sorted(SAMPLES.glob("v*")), ids=lambda path: path.name)


def stored_rates(sample):
    entries = [json.loads(line) for line in (sample / "study.journal").read_text().splitlines()]
    return [entry["param_value_internal"] for entry in entries if entry.get("param_name") == "lr"]


def test_the_newest_version_has_a_sample():
    assert json.loads((SAMPLES / f"v{VERSION}" / "sweep.json").read_text())["version"] == VERSION


@samples
def test_a_stored_sweep_is_compared(sample):
    ((name, scores),) = rv.compare(sample, resamples=100).per_task.items()
    assert name.endswith(f"lr={stored_rates(sample)[0]:.6g}")
    assert scores == {"CartPole-v1": [summary(sample / "trials/0000/seed-0")["eval_return"]]}


@samples
def test_a_stored_sweep_goes_on(sample, tmp_path):
    copy = shutil.copytree(sample, tmp_path / "sweep")
    before = contents(copy / "trials/0000")
    assert rv.run_sweep("a2c", "CartPole-v1", out=copy, **SETTINGS)["counts"] == {"finished": 2}
    assert contents(copy / "trials/0000") == before
    assert settings(copy / "trials/0001/seed-0")["lr"] == pytest.approx(stored_rates(sample)[1])


@pytest.mark.parametrize(("text", "message"), [('{"version": 99}', "Upgrade Reverie"), ("{", "is damaged")])
def test_a_record_that_cannot_be_read_is_refused(text, message, tmp_path):
    copy = shutil.copytree(SAMPLES / f"v{VERSION}", tmp_path / "sweep")
    (copy / "sweep.json").write_text(text)
    with pytest.raises(rv.ReverieError, match=message):
        rv.run_sweep("a2c", "CartPole-v1", out=copy, **SETTINGS)
    with pytest.raises(rv.ReverieError, match=message):
        rv.compare(copy)
