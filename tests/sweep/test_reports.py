"""What a sweep reports holds no secret, and its interval is Student's."""

import pytest
from scipy import stats

import reverie as rv
from reverie.analysis.text import number
from reverie.sweep import executors
from tests.manual.brevity import _call_here
from tests.sweep.helpers import TINY
from tests.sweep.hill import Hill


def remote_hill(url: str):
    if "down" in url:
        raise ConnectionError(f"No answer from {url}")
    return Hill(luck=0.1)


@pytest.mark.filterwarnings("ignore::reverie.ReverieWarning")
def test_the_reports_of_a_sweep_over_addresses(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(executors, "call_apart", _call_here)
    urls = ["sim://me:FAKE0a@up", "sim://me:FAKE0b@up", "sim://me:FAKE0c@down"]
    options = TINY | {"vary": {"env_kwargs.url": urls}, "seeds": 1, "fresh_seeds": 3}
    best = rv.run_sweep("a2c", remote_hill, out=tmp_path, **options)["best"]
    comparison = rv.compare(tmp_path, out=tmp_path / "report.csv")
    assert len(comparison.agents) == 2
    for name in ("summary.json", "trials.csv", "report.csv"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert "<secret>" in text
        assert "FAKE0" not in text
    low, high = stats.ttest_1samp(best["fresh_returns"], 0).confidence_interval()
    assert f"The 95% interval is {number(low)} to {number(high)}." in capsys.readouterr().out
