"""Calls in processes of their own, a few at a time. Unlike `multiprocessing`, it runs no script twice."""

import json
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

import cloudpickle

from reverie.core.errors import ReverieError
from reverie.core.stop_signals import STOPPING, signal_main_thread
from reverie.experiment.forks import Fork

# Only a pipe between these two processes carries pickles. What the call prints goes to standard error.
CHILD = """
import os, pickle, sys
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
requests = os.fdopen(os.dup(0), "rb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
sys.path[:], variables, call = pickle.load(requests)
# Before the call's modules are imported, since one may start CUDA.
os.environ.update(variables)
from reverie.experiment.processes import answer
with answers:
    answers.write(answer(call, requests))
"""
SERVER = f"""
import json, sys
sys.path[:], modules = json.loads(sys.argv.pop())
from reverie.experiment.forks import serve
serve(modules)
{CHILD}"""
# macOS's own libraries do not survive a fork, and Windows has none.
CAN_FORK = sys.platform == "linux"
# For a process whose caller has died. A large replay takes minutes to write.
SECONDS_TO_SAVE = 600
# On Windows, Ctrl-C does not end a wait that has no timeout.
POLL_SECONDS = 0.1
STOP = b"!"
STOP_STATUSES = [status for number in STOPPING for status in (-number, 128 + number)]
Process = subprocess.Popen[bytes] | Fork


class Stopped(ReverieError):
    """A process was asked to stop, which is no fault of its call."""


def answer(call: bytes, requests: IO[bytes]) -> bytes:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=_stop_with_caller, args=(requests,), daemon=True).start()
    try:
        return pickle.dumps(pickle.loads(call)())
    except ReverieError as error:
        return pickle.dumps(ReverieError(str(error)))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _stop_with_caller(requests: IO[bytes]) -> None:
    """The caller asks for a stop through the pipe, since on Windows `terminate` and `os.kill` kill outright.

    It holds the pipe open, so the pipe's end means that it has died, even by SIGKILL.
    """
    requests.read(1)
    signal_main_thread(signal.SIGTERM)
    requests.read()
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


def pack(call: Callable[[], Any], variables: Mapping[str, str] | None = None) -> bytes:
    try:
        return pickle.dumps((sys.path, dict(variables or {}), cloudpickle.dumps(call)))
    except (TypeError, pickle.PicklingError) as error:
        raise ReverieError(
            f"The settings cannot be sent to another process ({error}). Pass names or functions."
        ) from error


def call_packed(message: bytes, folder: str) -> Any:
    """The result of a packed call, from a process whose working folder is `folder`."""
    process = _start(folder)
    _send(process, message)
    done: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(_receive, process).add_done_callback(done.put)
            return _next(done).result()
        finally:
            _send(process, STOP)


def call_apart(
    calls: Sequence[Callable[[], Any]], lanes: Sequence[Mapping[str, str]]
) -> Generator[tuple[int, Any], None, None]:
    """Each call's number and result, as they finish. A failure's result is a `ReverieError`.

    One call at a time runs in each lane, with that lane's environment variables.
    If the caller is stopped, the processes are asked to stop too, and waited for.
    """
    free = list(reversed(lanes))
    started: list[Process] = []
    lock = threading.Lock()
    stopping = False
    done: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

    def run(call: Callable[[], Any]) -> Any:
        with lock:
            if stopping:
                return None
            message = pack(call, free[-1])
            process = _fork_or_start(server)
            lane = free.pop()
            started.append(process)
            # Within the lock, so that a stop cannot come before it.
            _send(process, message)
        result = _receive(process)
        with lock:
            free.append(lane)
        return result

    with _server_for(calls) as server, ThreadPoolExecutor(len(lanes)) as threads:
        try:
            futures = {threads.submit(run, call): number for number, call in enumerate(calls)}
            for future in futures:
                future.add_done_callback(done.put)
            for _ in futures:
                future = _next(done)
                yield futures[future], future.result()
        finally:
            with lock:
                stopping = True
                for process in started:
                    _send(process, STOP)


def _next(done: queue.SimpleQueue[Future[Any]]) -> Future[Any]:
    while True:
        with suppress(queue.Empty):
            return done.get(timeout=POLL_SECONDS)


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


def _send(process: Process, message: bytes) -> None:
    requests = cast(IO[bytes], process.stdin)
    # The process may have ended, and its pipe been closed.
    with suppress(OSError, ValueError):
        requests.write(message)
        requests.flush()


def _receive(process: Process) -> Any:
    reply = b""
    with suppress(OSError), process:
        reply = cast(IO[bytes], process.stdout).read()
        process.wait()
    if reply:
        return pickle.loads(reply)
    status = process.wait()
    if status is None:
        return Stopped("Its process ended, and the one that forked it was killed.")
    kind = Stopped if status in STOP_STATUSES else ReverieError
    return kind(f"Its process ended with the status {status}.")
