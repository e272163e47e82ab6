"""Calls in processes of their own, a few at a time. Unlike `multiprocessing`, it runs no script twice."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import IO, Any, cast

import cloudpickle

from reverie.core.errors import ReverieError
from reverie.core.stop_signals import STOPPING

# Only a pipe between these two processes carries pickles. What the call prints goes to standard error.
CHILD = """
import os, pickle, sys
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:], call = pickle.load(sys.stdin.buffer)
from reverie.experiment.processes import answer
with answers:
    answers.write(answer(call))
"""
SECONDS_TO_SAVE = 60
STOP_STATUSES = [status for number in STOPPING for status in (-number, 128 + number)]


class Stopped(ReverieError):
    """A process was asked to stop, which is no fault of its call."""


def answer(call: bytes) -> bytes:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=_stop_with_caller, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        return pickle.dumps(pickle.loads(call)())
    except ReverieError as error:
        return pickle.dumps(ReverieError(str(error)))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _stop_with_caller(pipe: int) -> None:
    """The caller holds the pipe open, so its end means that the caller has died, even by SIGKILL."""
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


def pack(call: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps((sys.path, cloudpickle.dumps(call)))
    except (TypeError, pickle.PicklingError) as error:
        raise ReverieError(
            f"The settings cannot be sent to another process ({error}). Pass names or functions."
        ) from error


def call_packed(message: bytes, folder: str) -> Any:
    """The result of a packed call, from a process whose working folder is `folder`."""
    return _converse(_start(folder), message)


def call_apart(calls: Sequence[Callable[[], Any]], at_once: int) -> Generator[tuple[int, Any], None, None]:
    """Each call's number and result, as they finish. A failure's result is a `ReverieError`.

    If the caller is stopped, the processes are asked to stop too, and waited for.
    """
    started: list[subprocess.Popen[bytes]] = []
    lock = threading.Lock()
    stopping = False

    def run(call: Callable[[], Any]) -> Any:
        with lock:
            if stopping:
                return None
            message = pack(call)
            process = _start()
            started.append(process)
        return _converse(process, message)

    with ThreadPoolExecutor(at_once) as threads:
        try:
            futures = {threads.submit(run, call): number for number, call in enumerate(calls)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            with lock:
                stopping = True
                for process in started:
                    process.terminate()


def _start(folder: str | None = None) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", CHILD]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder)


def _converse(process: subprocess.Popen[bytes], message: bytes) -> Any:
    requests, answers = cast(tuple[IO[bytes], IO[bytes]], (process.stdin, process.stdout))
    reply = b""
    with suppress(BrokenPipeError), process:
        requests.write(message)
        requests.flush()
        reply = answers.read()
        process.wait()
    if reply:
        return pickle.loads(reply)
    status = process.wait()
    kind = Stopped if status in STOP_STATUSES else ReverieError
    return kind(f"Its process ended with the status {status}.")
