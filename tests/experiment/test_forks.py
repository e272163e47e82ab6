"""Calls in processes that are forked from one server, or started anew where that is not safe."""

import atexit
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import reverie as rv
from reverie.experiment import processes
from reverie.experiment.processes import Stopped, call_apart
from tests.experiment.helpers import checkpoints, summary, tiny
from tests.experiment.processes import PATIENCE


def results(calls, at_once=1):
    return [result for _, result in sorted(call_apart(calls, [{}] * at_once))]


@pytest.mark.long
def test_forks_inherit_nothing_from_earlier_calls_and_end_as_new_processes_do(tmp_path, monkeypatch, capfd):
    def look_and_spoil(name):
        seen = {
            "parent": os.getppid(),
            "draws": (random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()),
            "state": (str(Path.cwd()), os.environ["MARK"], torch.get_default_dtype(), sys.stdin.read()),
            "signals": (signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGCHLD)),
        }
        # A pool of threads that the server had started would hang here.
        torch.set_num_threads(2)
        assert (torch.ones(512, 512) @ torch.ones(512, 512)).mean() == 512
        atexit.register(Path(name).absolute().touch)
        print(f"said {name}")
        os.chdir("/")
        os.environ["MARK"] = "spoiled"
        torch.set_default_dtype(torch.float64)
        return seen

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MARK", "the caller's")
    # NumPy then starts threads as it is imported.
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    first, second = results([partial(look_and_spoil, name) for name in "ab"])
    assert first["parent"] == second["parent"] != os.getpid()
    assert not psutil.pid_exists(first["parent"])
    assert first["state"] == second["state"] == (str(tmp_path), "the caller's", torch.float32, "")
    assert first["signals"] == (set(), signal.SIG_DFL)
    assert len({*first["draws"], *second["draws"]}) == 6
    assert (tmp_path / "a").exists()
    assert (tmp_path / "b").exists()
    assert capfd.readouterr() == ("", "said a\nsaid b\n")


@pytest.mark.long
def test_a_crash_fails_only_its_own_call():
    calls = [
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        lambda: 1 / 0,
        lambda: os.kill(os.getpid(), signal.SIGTERM),
        lambda: bytes(1 << 20),
    ]
    killed, raised, stopped, sound = results(calls, 2)
    assert (type(killed), str(killed)) == (rv.ReverieError, "Its process ended with the status -9.")
    assert (type(raised), str(raised)) == (rv.ReverieError, "Its process ended with the status 1.")
    assert isinstance(stopped, Stopped)
    assert len(sound) == 1 << 20


@pytest.mark.long
def test_calls_go_on_without_a_server_that_was_killed():
    caller = os.getpid()

    def kill_server():
        assert os.getppid() != caller
        os.kill(os.getppid(), signal.SIGKILL)
        return "finished"

    assert results([kill_server, os.getppid]) == ["finished", caller]


@pytest.mark.long
def test_a_caller_that_stops_waits_for_its_forks_to_save(tmp_path):
    def run_until_stopped():
        try:
            (tmp_path / "running").touch()
            time.sleep(PATIENCE)
        finally:
            (tmp_path / "saved").touch()

    def wait_for_the_other():
        while not (tmp_path / "running").exists():
            time.sleep(0.01)

    with closing(call_apart([run_until_stopped, wait_for_the_other], [{}, {}])) as finished:
        assert next(finished) == (1, None)
    assert (tmp_path / "saved").exists()


@pytest.mark.long
def test_a_run_saves_where_terminate_would_kill_it(tmp_path, monkeypatch):
    """As on Windows, which also has no fork and no `pthread_kill`."""
    monkeypatch.setattr(processes, "CAN_FORK", False)
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)
    options = tiny(steps=10**9, capture=False, quiet=True)

    def train_until_stopped():
        del signal.pthread_kill
        begun = [lambda event: (tmp_path / "running").touch()]
        rv.train("ppo", "CartPole-v1", out=tmp_path / "run", callbacks=begun, **options)

    def wait_for_the_other():
        while not (tmp_path / "running").exists():
            time.sleep(0.01)

    with closing(call_apart([train_until_stopped, wait_for_the_other], [{}, {}])) as finished:
        assert next(finished) == (1, None)
    stopped = summary(tmp_path / "run")
    assert stopped["status"] == "interrupted"
    assert checkpoints(tmp_path / "run")[-1].name == f"step-{stopped['steps']:012d}.safetensors"


@pytest.mark.parametrize("obstacle", ["a thread", "a failed import", "another system"])
def test_new_processes_are_started_where_a_fork_is_not_safe(obstacle, tmp_path, monkeypatch):
    (tmp_path / "threaded.py").write_text(
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    modules = {"a thread": ["threaded"], "a failed import": ["no_such_module"], "another system": []}
    monkeypatch.setattr(processes, "_modules_for", lambda call: modules[obstacle])
    monkeypatch.setattr(processes, "CAN_FORK", obstacle != "another system")
    assert results([os.getppid] * 2) == [os.getpid()] * 2


@pytest.mark.long
def test_seeds_import_pytorch_once_and_run_no_script_twice(tmp_path):
    script = """
import reverie as rv
print("script")
rv.train_seeds("ppo", "CartPole-v1", seeds=3, jobs=1, steps=8, eval_episodes=0, out="out", quiet=True)
"""
    (tmp_path / "script.py").write_text(script)
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=variables, capture_output=True, text=True, check=True
    )
    imported = [line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()]
    assert imported.count("torch") == 2, "once in the script, and once in the server"
    assert (ended.stdout, imported.count("script")) == ("script\n", 0)
    assert len(list((tmp_path / "out").glob("seed-*/summary.json"))) == 3
