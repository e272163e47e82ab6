"""Calls in processes of their own, a few at a time. Unlike `multiprocessing`, it runs no script twice."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

import cloudpickle

from reverie.core.errors import ReverieError
from reverie.core.stop_signals import STOPPING
from reverie.experiment.forks import Fork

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
SERVER = f"""
import json, sys
sys.path[:], modules = json.loads(sys.argv.pop())
from reverie.experiment.forks import serve
serve(modules)
{CHILD}"""
# macOS's own libraries do not survive a fork, and Windows has none.
CAN_FORK = sys.platform == "linux"
SECONDS_TO_SAVE = 60
STOP_STATUSES = [status for number in STOPPING for status in (-number, 128 + number)]
Process = subprocess.Popen[bytes] | Fork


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
    started: list[Process] = []
    lock = threading.Lock()
    stopping = False

    def run(call: Callable[[], Any]) -> Any:
        with lock:
            if stopping:
                return None
            message = pack(call)
            process = _fork_or_start(server)
            started.append(process)
        return _converse(process, message)

    with _server_for(calls) as server, ThreadPoolExecutor(at_once) as threads:
        try:
            futures = {threads.submit(run, call): number for number, call in enumerate(calls)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            with lock:
                stopping = True
                for process in started:
                    process.terminate()


@contextmanager
def _server_for(calls: Sequence[Callable[[], Any]]) -> Iterator[socket.socket | None]:
    """It lasts for these calls only, so it has the caller's present folder, variables and output."""
    if not CAN_FORK or len(calls) < 2:
        yield None
        return
    setup = json.dumps([[str(folder) for folder in sys.path], _modules_for(calls[0])])
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            server = subprocess.Popen([sys.executable, "-c", SERVER, setup], stdin=theirs.fileno(), stdout=2)
        try:
            # A default timeout that the user has set must not cut the imports short.
            ours.settimeout(None)
            yield ours if ours.recv(1) else None
        finally:
            server.kill()
            server.wait()


def _modules_for(call: Callable[[], Any]) -> list[str]:
    """Only our own: a user's module may open a file or a connection, which forks would share."""
    module = getattr(getattr(call, "func", call), "__module__", None) or ""
    return ["reverie.public", "reverie.compile.program", *([module] if module.startswith("reverie.") else [])]


def _fork_or_start(server: socket.socket | None) -> Process:
    if server:
        with suppress(OSError):
            return Fork(server)
    return _start()


def _start(folder: str | None = None) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", CHILD]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder)


def _converse(process: Process, message: bytes) -> Any:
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
    if status is None:
        return Stopped("Its process ended, and the one that forked it was killed.")
    kind = Stopped if status in STOP_STATUSES else ReverieError
    return kind(f"Its process ended with the status {status}.")
