"""Runs that are old, under way, killed, damaged or a stranger's, and the command."""

import csv
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import reverie as rv
from reverie.cli.main import main
from reverie.doctor.examination import CHECKS, examine
from reverie.experiment.config_file import read_config, write_config
from reverie.experiment.folder import RunFolder
from tests.doctor.runs import BROKEN, UNSCALED, each_run, names, train
from tests.doctor.tasks import Scaled
from tests.experiment.helpers import contents

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests" / "formats"
SAMPLES = sorted(config.parent for config in FORMATS.rglob("config.toml"))
NEWER_COLUMNS = ("reward_min", "reward_max", "reward_scale", "input_size", "action_saturation", "env_seconds")


@pytest.fixture
def copy_of(runs, tmp_path):
    return lambda name: Path(shutil.copytree(runs.get(name), tmp_path / name))


def edit_summary(run, **changes):
    summary = json.loads((run / "summary.json").read_text()) | changes
    (run / "summary.json").write_text(
        json.dumps({name: each for name, each in summary.items() if each != ...})
    )


def as_an_older_run(run):
    with (run / "metrics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    with (run / "metrics.csv").open("w", newline="") as file:
        columns = [name for name in rows[0] if name not in NEWER_COLUMNS]
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    edit_summary(run, action_log_choices=..., action_numbers=...)
    return run


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_sample_is_not_called_healthy(sample, capsys):
    before = contents(sample)
    assert main(["doctor", str(sample)]) == 0
    assert "No fault was found, but not every check could be made." in capsys.readouterr().out
    # These have all that the checks of their metrics need.
    if (sample.parent.name, sample.name) in [("v2", "drq-v2-image"), ("v3", "td3"), ("own", "v1")]:
        assert list(examine(sample).not_checked) == ["needs-memory"]
    if "reward_min" not in (sample / "metrics.csv").read_text():
        assert "has no env_seconds" in examine(sample).not_checked["slow-env"]
    assert contents(sample) == before


@each_run(["zero-reward", "mountain-car", "sure-too-soon", "no-clip", "slipping"])
def test_an_older_run_gets_the_findings_that_its_columns_allow(name, copy_of):
    assert BROKEN[name][0] in names(as_an_older_run(copy_of(name)))


@each_run(["endless", "no-discount", "pinned", "huge", "slow"])
def test_an_older_run_says_which_column_it_lacks(name, copy_of):
    reason = examine(as_an_older_run(copy_of(name))).not_checked[BROKEN[name][0]]
    assert re.match(rf"metrics.csv has no ({'|'.join(NEWER_COLUMNS)})", reason)


def test_a_run_is_examined_while_it_trains(tmp_path):
    seen = {}

    def look(event):
        seen[event.status.steps] = examine(tmp_path)

    _, agent, env, options = BROKEN["sure-too-soon"]
    train(tmp_path, agent, env, callbacks=[look], eval_episodes=0, **options | {"log_every": 200})
    first, *_, last = seen.values()
    assert (first.findings, first.not_checked["no-reward"]) == ([], "metrics.csv has no rows yet.")
    assert last.status == "running"
    assert "collapsed-entropy" in [finding.name for finding in last.findings]
    early = [each for steps, each in seen.items() if steps < 1000]
    assert all("collapsed-entropy" in each.not_checked for each in early)


def test_a_run_with_only_a_time_limit_gets_a_quarter_of_it(tmp_path):
    def stop_early(event):
        event.status.seconds += 1
        if event.status.steps >= 1200:
            event.stop()

    _, agent, env, _ = BROKEN["zero-reward"]
    options = {"seconds": 36_000, "log_every": 100, "eval_episodes": 0}
    train(tmp_path, agent, env, callbacks=[stop_early], **options)
    assert examine(tmp_path).not_checked["no-reward"].startswith("It takes 9,000 seconds to tell")
    write_config(tmp_path / "config.toml", read_config(tmp_path / "config.toml") | {"seconds": 1})
    assert names(tmp_path) == ["no-reward"]


@pytest.mark.parametrize("torn", ["9", "9999,1,1,2.5,1e-"])
def test_a_row_that_a_kill_cut_short_is_left_out(torn, copy_of, capsys):
    run = copy_of("mountain-car")
    edit_summary(run, status="running")
    whole = examine(run)
    with (run / "metrics.csv").open("a") as file:
        file.write(torn)
    assert examine(run) == whole
    assert main(["doctor", str(run)]) == 0
    assert "running or killed" in capsys.readouterr().out


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: f"My run\n\n{text.upper()}".replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]).encode(),
    ],
    ids=["semicolons", "tabs", "title-and-capitals", "sorted"],
)
def test_metrics_that_a_spreadsheet_saved_give_the_same(resave, copy_of):
    run = copy_of("sure-too-soon")
    clean = examine(run)
    (run / "metrics.csv").write_bytes(resave((run / "metrics.csv").read_text()))
    assert examine(run) == clean


def test_lost_files_leave_checks_unmade(copy_of):
    run = copy_of("sure-too-soon")
    (run / "summary.json").write_text("{")
    assert "collapsed-entropy" in names(run)
    (run / "policy.safetensors").write_text("damaged")
    assert "what the actions are" in examine(run).not_checked["collapsed-entropy"]
    (run / "metrics.csv").unlink()
    assert list(examine(run).passed) == ["needs-memory"]
    for checkpoint in RunFolder(run).checkpoint_files():
        checkpoint.write_text("damaged")
    examination = examine(run)
    assert (examination.findings, examination.passed) == ([], {})


@pytest.mark.parametrize("value", ['"many"', "[1]", "-3", "nan", "true", "1e308"])
@pytest.mark.parametrize("name", ["sure-too-soon", "no-discount", "slipping", "slow"])
def test_edited_settings_end_in_no_traceback(name, value, copy_of):
    run = copy_of(name)
    settings = re.sub(r"(?m)^(\w+) = [^\[\n]+$", rf"\1 = {value}", (run / "config.toml").read_text())
    (run / "config.toml").write_text(re.sub(r"^version = .*", "version = 1", settings))
    assert main(["doctor", str(run)]) == 0


def test_nothing_that_a_run_names_is_imported_or_steers_the_terminal(copy_of, tmp_path, monkeypatch, capsys):
    run = copy_of("slow")
    (tmp_path / "stranger.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    named = re.sub(
        r"(?m)^(agent|env|name) = .*$", r'\1 = "stranger:X\\u001b[2J"', (run / "config.toml").read_text()
    )
    (run / "config.toml").write_text(named)
    assert main(["doctor", "slow"]) == 0
    text = capsys.readouterr().out
    assert r"stranger:X\x1b[2J on stranger:X" in text
    assert "\x1b" not in text
    assert "stranger" not in sys.modules


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.csv", "steps,kl\n10,\x1b[2J\n"),
        ("config.toml", r'version = "\u001b[2J"'),
        ("summary.json", r'{"version": "\u001b[2J"}'),
    ],
)
def test_an_error_shows_a_files_control_characters_as_escapes(name, text, copy_of, capsys):
    run = copy_of("huge")
    (run / name).write_text(text)
    assert main(["doctor", str(run)]) == 2
    assert r"'\x1b[2J'" in capsys.readouterr().err


def test_the_command_and_python_agree(runs, capsys):
    run = runs.get("huge")
    capsys.readouterr()
    assert main(["doctor", str(run), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [rv.Finding(**each) for each in report["findings"]] == rv.diagnose(str(run))
    assert (report["agent"], report["status"]) == ("ppo", "finished")
    assert report["not_applicable"]["exploited-model"] == "ppo has no model."


def test_the_printed_command_cures_the_run(runs, tmp_path, capsys):
    assert main(["doctor", str(runs.get("huge"))]) == 0
    text = capsys.readouterr().out
    command = re.search(r"add it to: reverie (.+)", text)[1]
    change = re.search(r"Try `(.+?)`", text)[1]
    assert main([*shlex.split(f"{command} {change}"), "--out", str(tmp_path)]) == 0
    assert names(tmp_path) == []


def test_a_run_with_python_objects_is_offered_no_command_that_would_refuse_it(tmp_path, capsys):
    train(tmp_path / "huge", "ppo", lambda: Scaled(1e4), eval_episodes=0, **UNSCALED)
    assert main(["train", "--config", str(tmp_path / "huge" / "config.toml")]) == 2
    assert main(["doctor", str(tmp_path / "huge")]) == 0
    text = capsys.readouterr().out
    assert "No command can give this run its env" in text
    assert "reverie train" not in text
    edit_summary(tmp_path / "huge", status="failed", error="RuntimeError: it broke")
    assert "`reverie.resume(RUN, env=...)`" in rv.diagnose(tmp_path / "huge")[0].advice


def test_bad_input_gets_one_message(copy_of, tmp_path, capsys):
    run = copy_of("huge")
    (run / "metrics.csv").write_text("steps,kl\n10,0.5\n20,much\n")
    cases = {
        "There is no run folder": [str(tmp_path / "nowhere")],
        "has no config.toml": [str(tmp_path)],
        "is a sweep": [str(FORMATS / "sweeps" / "v1")],
        "line 3: the kl 'much' is not a number": [str(run)],
        "Unexpected 'b'": ["a", "b"],
        "Unknown option 'run'": ["--run", "a"],
    }
    for message, words in cases.items():
        assert main(["doctor", *words]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [["doctor"], ["ask", "why", "--run"], ["eval"], ["resume"], ["export"]])
@pytest.mark.parametrize("inner", ["seed-3", "trials/0000/seed-3"])
def test_a_folder_of_runs_is_answered_with_one_of_them(command, inner, runs, tmp_path, capsys):
    run = shutil.copytree(runs.get("huge"), tmp_path / inner)
    assert main([*command, str(tmp_path)]) == 2
    assert f"is a folder of runs. Name one of them, such as {run}." in capsys.readouterr().err


@pytest.mark.parametrize("name", CHECKS)
def test_the_manual_explains_each_finding(name):
    assert f"`{name}`" in (ROOT / "docs" / "doctor.md").read_text(encoding="utf-8")
