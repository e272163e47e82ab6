"""Sweeps whose trials run in real processes, some of which are killed."""

import atexit
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import reverie as rv
from reverie.cli.main import main
from reverie.core.cluster import loopback_only
from reverie.experiment.recipe import Recipe
from reverie.sweep.config import SweepConfig
from reverie.sweep.executors import executor_for
from reverie.sweep.study import Study
from tests.experiment.helpers import assert_same_run, settings, summary
from tests.experiment.processes import PATIENCE
from tests.manual.brevity import _call_here
from tests.sweep.helpers import HILL, column, job_of, stamps, sweep, table, words
from tests.sweep.hill import height

ROOT = Path(__file__).parents[2]
X = "env_kwargs.x"
FAULT = "env_kwargs.fault"
STALLING = "--vary.env-kwargs.fault sound slow --jobs 1 --steps 400 --checkpoint-every 16"


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(command):
    path = os.pathsep.join([str(ROOT), *sys.path])
    line = [sys.executable, "-m", "reverie", *command]
    with subprocess.Popen(line, env=os.environ | {"PYTHONPATH": path}, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def stop_in_second_trial(stop, line=STALLING):
    """The sweep's exit status. It and all that it started have ended."""
    Path("broken").touch()
    with started(words("out", line)) as process:
        wait_for(lambda: Path("slowed").exists() or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        assert children
        stop(process)
        process.wait(PATIENCE)
        wait_for(lambda: not any(map(is_alive, children)))
    Path("broken").unlink()
    return process.returncode


def terminate_trial(process):
    (server,) = psutil.Process(process.pid).children()
    (trial,) = server.children()
    trial.terminate()


def assert_goes_on(capsys, line=STALLING):
    """The step from which the second trial went on."""
    before = stamps("out/trials/0000")
    assert main([*words("out", line), "--json"]) == 0
    printed = capsys.readouterr()
    assert "1 of the 2 trials" in printed.err
    assert json.loads(printed.out)["counts"] == {"finished": 2}
    assert stamps("out/trials/0000") == before
    unbroken = rv.train(config="out/trials/0001/seed-0/config.toml", out="unbroken")
    assert_same_run("out/trials/0001/seed-0", unbroken.path)
    return summary("out/trials/0001/seed-0")["resumed_from"]


@pytest.mark.long
def test_a_killed_sweep_repeats_no_finished_trial(capsys):
    assert stop_in_second_trial(lambda process: os.killpg(process.pid, signal.SIGKILL)) == -signal.SIGKILL
    assert summary("out/trials/0001/seed-0")["status"] == "running"
    assert assert_goes_on(capsys) == 16


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        pytest.param(lambda process: process.kill(), -signal.SIGKILL, id="only the sweep is killed"),
        pytest.param(lambda process: process.terminate(), 143, id="SIGTERM"),
        pytest.param(lambda process: os.killpg(process.pid, signal.SIGINT), 130, id="Ctrl-C"),
        pytest.param(terminate_trial, 2, id="only the trial is stopped"),
    ],
)
@pytest.mark.long
def test_trials_save_and_end_with_their_sweep(stop, status, capsys):
    assert stop_in_second_trial(stop) == status
    stopped = summary("out/trials/0001/seed-0")
    assert stopped["status"] == "interrupted"
    assert assert_goes_on(capsys) == stopped["steps"] > 20


def test_an_interrupted_sweep_repeats_no_finished_trial(monkeypatch, capsys):
    def interrupt(event):
        if Path("out/trials/0001").exists() and event.status.steps > 20:
            raise KeyboardInterrupt

    monkeypatch.setattr("reverie.sweep.executors.call_apart", _call_here)
    with pytest.raises(KeyboardInterrupt):
        sweep("out", vary={X: [1, 2]}, callbacks=[interrupt])
    assert "To go on, start the same sweep again" in capsys.readouterr().out
    stopped = summary("out/trials/0001/seed-0")
    assert assert_goes_on(capsys, "--vary.env-kwargs.x 1 2") == stopped["steps"] > 20


def test_an_index_runs_its_own_trial_once(monkeypatch, capsys):
    monkeypatch.setattr("reverie.sweep.executors.call_apart", _call_here)
    command = words("out", "--vary.env-kwargs.x 1 0.25 --index 1")
    assert main(command) == 0
    assert [settings(run)["env_kwargs"]["x"] for run in Path("out/trials").glob("*/seed-0")] == [0.25]
    before = stamps("out/trials")
    assert main(command) == 0
    assert "Already done" in capsys.readouterr().out
    assert stamps("out/trials") == before


def test_a_trial_that_raised_is_retried_on_request(monkeypatch):
    monkeypatch.setattr("reverie.sweep.executors.call_apart", _call_here)
    Path("broken").touch()
    options = {"vary": {FAULT: ["raise", "sound"]}, "steps": 24}
    assert column(sweep("out", **options), "state") == ["failed", "finished"]
    Path("broken").unlink()
    assert sweep("out", **options, retry_failed=True)["counts"] == {"finished": 2}


@pytest.mark.long
def test_failed_trials_are_recorded_and_retried_only_on_request():
    Path("broken").touch()
    options = {"vary": {FAULT: ["raise", "die", "sound"]}, "jobs": 2}
    found = sweep("out", **options)
    assert (
        column(found, "state") == [row["state"] for row in table("out")] == ["failed", "failed", "finished"]
    )
    raised, died, _ = column(found, "error")
    assert "ZeroDivisionError: the hill gave way" in raised
    assert "hill.py" in Path("out/trials/0000/error.txt").read_text()
    assert "status -9" in died

    Path("broken").unlink()
    before = stamps("out/trials")
    assert sweep("out", **options) == found
    assert stamps("out/trials") == before
    before = stamps("out/trials/0002")
    assert sweep("out", **options, retry_failed=True)["counts"] == {"finished": 3}
    assert stamps("out/trials/0002") == before


def test_a_study_that_is_out_of_reach_for_a_moment_fails_no_trial():
    options = {"vary": {X: "uniform:0:1"}, "trials": 1}
    job = job_of("out", **options)
    journal = job.folder.journal

    def hide_journal(event):
        if event.kind == "evaluation" and journal.exists():
            atexit.register(journal.rename("hidden").replace, journal)

    with pytest.raises(rv.ReverieError, match="Cannot use the study"):
        sweep("out", **options, callbacks=[hide_journal])
    study = Study(job.plan, job.folder, job.study_name)
    assert study.is_pending(study.trials()[0])


@pytest.mark.long
def test_the_tasks_of_an_array_make_one_sweep_whose_best_is_tried_on_fresh_seeds(capsys):
    command = words("out", "--vary.env-kwargs.x 1 0.25 --env-kwargs.luck 0.01 --seeds 3,", fresh_seeds=2)
    with started([*command, "--index", "1"]) as first, started([*command, "--index", "0"]) as second:
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)
    assert [settings(f"out/trials/000{index}/seed-3")["env_kwargs"]["x"] for index in (0, 1)] == [1, 0.25]
    before = stamps("out/trials")
    assert main([*command, "--index", "1"]) == 0
    assert "Already done" in capsys.readouterr().out

    assert main([*command, "--json"]) == 0
    best = json.loads(capsys.readouterr().out)["best"]
    assert stamps("out/trials") == before
    assert (best["trial"], best["fresh_seeds"]) == (1, [4, 5])
    assert best["fresh_returns"] == pytest.approx([height(0.25)] * 2, abs=0.05)
    assert len({best["score"], *best["fresh_returns"]}) == 3
    assert best["fresh_score"] == statistics.fmean(best["fresh_returns"])
    again = rv.train(config=best["config"], seed=5, out="again", capture=False)
    assert_same_run("out/fresh/0001/seed-5", again.path)
    assert rv.compare(best["fresh_path"], resamples=100).per_task["a2c"][HILL] == best["fresh_returns"]

    before = stamps("out/fresh")
    assert main(command) == 0
    assert stamps("out/fresh") == before


@pytest.mark.parametrize(
    ("jobs", "threads", "calls", "at_once", "cores"),
    [(None, 1, 100, 8, 1), (None, 3, 100, 2, 4), (None, 1, 2, 2, 4), (16, 1, 100, 16, 1), (None, 9, 5, 1, 8)],
)
def test_trials_share_out_eight_cores(jobs, threads, calls, at_once, cores, monkeypatch):
    monkeypatch.setattr("reverie.sweep.executors.usable_cores", lambda: 8)
    recipe = Recipe.resolve("ppo", "CartPole-v1", {"threads": threads, "device": "cpu"}, {})
    with executor_for(SweepConfig(jobs=jobs), [recipe]) as local:
        assert (local.at_once(calls), local.cores_each(calls)) == (at_once, cores)


@pytest.mark.long
def test_trials_run_on_a_local_ray_that_ends_with_the_sweep():
    def note_parent(event):
        Path("parent").write_text(" ".join(psutil.Process().parent().cmdline()))

    Path("broken").touch()
    others = set(psutil.Process().children(recursive=True))
    found = sweep("out", vary={FAULT: ["die", "sound"]}, ray=True, jobs=1, callbacks=[note_parent])
    assert column(found, "state") == ["failed", "finished"]
    assert found["best"]["score"] == pytest.approx(height(0))
    assert Path("parent").read_text().startswith("ray::")
    assert not list(filter(is_alive, set(psutil.Process().children(recursive=True)) - others))


def test_a_sweep_that_cannot_join_ray_fails_no_trial():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(rv.ReverieError, match="Cannot join a Ray cluster"):
            sweep("out", seeds=2, ray_address=f"127.0.0.1:{reserved.getsockname()[1]}")
    assert not Path("out/trials").exists()


@pytest.mark.long
def test_more_gpus_than_ray_finds_are_refused():
    with pytest.raises(rv.ReverieError, match="gpus is 999, but Ray finds"):
        sweep("out", seeds=2, ray=True, jobs=1, gpus=999)


@pytest.mark.long
def test_a_sweep_on_ray_is_stopped_and_goes_on(capsys):
    line = f"{STALLING} --ray"
    assert stop_in_second_trial(lambda process: process.terminate(), line) == 143
    stopped = summary("out/trials/0001/seed-0")
    assert stopped["status"] == "interrupted"
    assert assert_goes_on(capsys, line) == stopped["steps"] > 20


@pytest.fixture
def cluster():
    from ray.cluster_utils import Cluster

    with loopback_only():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=2, resources={"TPU": 0}, include_dashboard=False)
            yield cluster
        finally:
            cluster.shutdown()


@pytest.mark.long
def test_a_trial_whose_worker_ray_keeps_losing_stays_owed(cluster):
    def kill_worker(event):
        if Path("broken").exists():
            psutil.Process().parent().kill()
            os.kill(os.getpid(), signal.SIGKILL)

    Path("broken").touch()
    options = {"seeds": 1, "ray_address": cluster.address, "callbacks": [kill_worker]}
    with pytest.raises(rv.ReverieError, match=r"Trial 0 was stopped from outside\. Ray could not run it"):
        sweep("out", **options)
    Path("broken").unlink()
    assert sweep("out", **options)["counts"] == {"finished": 1}


@pytest.mark.long
def test_a_search_runs_on_a_cluster_that_it_joins(cluster):
    found = sweep("out", vary={X: "uniform:0:1"}, trials=3, fresh_seeds=1, ray_address=cluster.address)
    assert cluster.remaining_processes_alive()
    expected = [height(each[X]) for each in column(found, "settings")]
    assert column(found, "score") == pytest.approx(expected, rel=1e-5)
    assert found["best"]["fresh_score"] == pytest.approx(max(expected), rel=1e-5)


@pytest.mark.long
def test_a_search_finds_a_rate_that_learns_cartpole():
    options = {"steps": 30_000, "trials": 8, "startup_trials": 3, "fresh_seeds": 2}
    found = rv.run_sweep("ppo", "CartPole-v1", vary={"lr": "log:1e-7:1e-2"}, out="out", **options)
    assert found["best"]["settings"]["lr"] > 1e-4
    # A random policy scores 22.
    assert found["best"]["fresh_score"] > 150
