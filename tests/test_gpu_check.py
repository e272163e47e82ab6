"""The logic of `make gpu-check`, on the CPU at a tiny size. Nothing here is timed."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.gpu import __main__ as check
from benchmarks.gpu import record
from benchmarks.gpu.size import TINY

ROOT = Path(__file__).parents[1]
REFUSALS = [("sac", "finds no CUDA device"), ("--tiny", "needs --out")]


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["gpu-check", *map(str, words)])
    check.main()


@pytest.mark.long
def test_each_part_is_added_to_the_file(tmp_path, monkeypatch, capfd):
    command(monkeypatch, "--tiny", "--out", tmp_path)
    stored = json.loads((tmp_path / "gpu.json").read_text())
    assert (stored["device"], tuple(stored["parts"])) == ("cpu", check.PARTS)
    arms = record.arms_of(tmp_path)
    assert len(arms["smoke"]) == 5
    counts = arms["tests"][0].trials[0].measures
    assert counts["failed"] == 0 < counts["passed"] + counts["skipped"]
    assert [arm.library for arm in arms["emulator"]] == ["ale-py"] + ["reverie"] * 4
    backends = [(arm.settings["env_kwargs"]["backend"], arm.settings["capture"]) for arm in arms["training"]]
    assert backends == [("native", True), ("native", False)] * 2 + [("ale", True), ("ale", False)] * 2
    # No point falls within a game of 4 steps.
    assert (arms["pong"][0].trials[0].steps, arms["pong"][0].trials[0].score) == (40, 0)
    assert [arm.settings["num_envs"] for arm in arms["scaling"]] == [1, 2, 1, 2]
    assert (tmp_path / "gpu_scaling.png").stat().st_size
    measured = capfd.readouterr().out
    command(monkeypatch, "--show", "--out", tmp_path)
    tables = [line for line in capfd.readouterr().out.splitlines() if line.startswith("|")]
    assert tables == [line for line in measured.splitlines() if line.startswith("|")]


def test_a_part_is_stored_and_shown(tmp_path, monkeypatch, capsys):
    check.run("sac", TINY, tmp_path)
    measured = capsys.readouterr().out
    command(monkeypatch, "--show", "--out", tmp_path)
    assert measured.endswith(capsys.readouterr().out.partition("sac")[2])
    for arm in record.arms_of(tmp_path)["sac"]:
        assert arm.trials[0].measures["updates"] == pytest.approx(arm.trials[0].steps / 2, abs=1)


def marked_test(folder, body):
    file = folder / "test_gpu.py"
    file.write_text(f"import pytest, time\n@pytest.mark.gpu\ndef test_it():\n    {body}\n")
    return replace(TINY, tests=str(folder))


@pytest.mark.long
def test_a_part_that_hangs_is_stopped(tmp_path):
    assert not check.run_apart("tests", marked_test(tmp_path, "time.sleep(999)"), tmp_path, seconds=5)


def test_another_gpus_figures_make_way(tmp_path):
    for device, part in [("first", "sac"), ("second", "pong")]:
        record.add(tmp_path, device, part, "", 0, [])
    assert (record.read(tmp_path)["device"], list(record.arms_of(tmp_path))) == ("second", ["pong"])


@pytest.mark.long
def test_a_failed_test_is_recorded_and_the_other_parts_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "TINY", marked_test(tmp_path, "assert 0"))
    with pytest.raises(SystemExit, match=r"These parts failed: tests\."):
        command(monkeypatch, "tests", "sac", "--tiny", "--out", tmp_path)
    arms = record.arms_of(tmp_path)
    assert arms["tests"][0].trials[0].measures == {"passed": 0, "failed": 1, "skipped": 0}
    assert len(arms["sac"]) == 2


@pytest.mark.parametrize(("words", "cause"), REFUSALS)
def test_what_would_replace_a_gpus_figures_is_refused(words, cause, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, words)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("words", "cause"), REFUSALS)
@pytest.mark.long
def test_make_refuses_what_would_replace_a_gpus_figures(words, cause):
    line = ["make", "gpu-check", f"ARGS={words}", f"PYTHON={sys.executable}", "CUDA_VISIBLE_DEVICES="]
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode
    assert cause in result.stderr
