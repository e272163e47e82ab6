"""Calls in processes of their own, a few at a time. Unlike `multiprocessing`, it runs no script twice."""

import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import cloudpickle

from reverie.core.errors import ReverieError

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


def answer(call: bytes) -> bytes:
    try:
        return pickle.dumps(pickle.loads(call)())
    except ReverieError as error:
        return pickle.dumps(ReverieError(str(error)))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def call_apart(calls: Sequence[Callable[[], Any]], at_once: int) -> Iterator[tuple[int, Any]]:
    """Each call's number and result, as they finish. A failure's result is a `ReverieError`.

    If the caller is stopped, the processes are asked to stop too, and waited for.
    """
    try:
        packed = [pickle.dumps((sys.path, cloudpickle.dumps(call))) for call in calls]
    except (TypeError, pickle.PicklingError) as error:
        raise ReverieError(
            f"The settings cannot be sent to another process ({error}). Pass names or functions."
        ) from error
    started: list[subprocess.Popen[bytes]] = []
    lock = threading.Lock()
    stopping = False

    def call(message: bytes) -> Any:
        with lock:
            if stopping:
                return None
            process = subprocess.Popen(
                [sys.executable, "-c", CHILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            started.append(process)
        reply, _ = process.communicate(message)
        return (
            pickle.loads(reply)
            if reply
            else ReverieError(f"Its process ended with the status {process.returncode}.")
        )

    with ThreadPoolExecutor(at_once) as threads:
        futures = {threads.submit(call, message): number for number, message in enumerate(packed)}
        try:
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            with lock:
                stopping = True
                for process in started:
                    process.terminate()
