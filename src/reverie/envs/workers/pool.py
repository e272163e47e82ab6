"""Starting workers, waiting for them, and replacing those that die or hang."""

import math
import multiprocessing
import pickle
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle

from reverie.core.errors import EnvLost, warn
from reverie.core.status import Status
from reverie.core.stop_signals import STOPPING, STOPPING_SECONDS
from reverie.envs.faults import Fault
from reverie.envs.workers import host
from reverie.envs.workers.host import CLOSING_SECONDS, TickFaults

SPAWN = multiprocessing.get_context("spawn")
STARTING_SECONDS = 120.0
"""What a new process gets on top of the timeout, to import and to build."""
SIGNALS = [each.name for each in STOPPING]
LONGEST_WAIT = 0.5
QUICK_REPLY = 0.05


class Worker:
    """The learner's handle on one worker process."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.restarts = 0
        self.request = host.TICK
        """The latest one, which a restart repeats."""
        self.reply: Any = None
        self.faults: list[Fault] = []
        """Those of its envs that the learner has yet to count."""
        self.deadline = 0.0
        self.start()

    def start(self) -> None:
        self.connection, theirs = SPAWN.Pipe()
        name = f"reverie-worker-{self.index}"
        self.process = SPAWN.Process(target=host.serve, args=(self.index, theirs), name=name)
        with _ctrl_c_held_back():
            self.process.start()
        theirs.close()
        # Connection.poll builds a selector on every call. Windows has nothing else.
        self._poller = select.poll() if hasattr(select, "poll") else None
        if self._poller is not None:
            self._poller.register(self.connection, select.POLLIN)
        self.pending = 0
        """Replies that have not been read."""

    def ask(self, request: bytes, seconds: float) -> None:
        self.request = request
        self.pending += 1
        self.deadline = time.monotonic() + seconds
        # A death shows when the reply is read.
        with suppress(ConnectionError):
            self.connection.send_bytes(request)

    def answers_within(self, seconds: float) -> bool:
        if self._poller is None:
            return self.connection.poll(seconds)
        return bool(self._poller.poll(seconds * 1000))

    def receive(self) -> bool:
        """Read one reply. False if the process has died."""
        try:
            message = self.connection.recv_bytes()
        except (EOFError, ConnectionError):
            return False
        self.pending -= 1
        self.reply = None if message == host.TICK else pickle.loads(message)
        if isinstance(self.reply, TickFaults):
            self.faults += self.reply.faults
        elif isinstance(self.reply, Exception):
            raise self.reply
        return True

    def cause_of_death(self) -> str:
        self.process.join(1.0)
        code = self.process.exitcode
        if code is not None and code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def end(self, seconds: float = 0.0) -> None:
        """Give it so long to close its envs, and then kill it and whatever it started."""
        self.connection.close()
        self.process.join(max(seconds, 0.0))
        assert self.process.pid is not None
        host.kill_group(self.process.pid)
        self.process.kill()
        self.process.join()


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A new process inherits this, and so is not interrupted in its imports."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    # Starting it would lift the block.
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def request_for(method: str, *arguments: Any) -> bytes:
    """cloudpickle also carries lambdas, and the classes of a script or a notebook."""
    return bytes(cloudpickle.dumps((method, arguments)))


class Pool:
    def __init__(self, count: int, timeout: float | None, restarts: int) -> None:
        self.timeout = timeout or math.inf
        self.restarts = restarts
        self.workers: list[Worker] = []
        self.restart_requests: Callable[[Worker], list[bytes]] | None = None
        """The requests that bring a new process to where a lost one was. None while they first start."""
        self.status = Status()
        self._stopping_since = math.inf
        # It also runs if the pool is dropped, and before multiprocessing waits for its children at exit.
        self.close = Finalize(self, _end, (self.workers,), exitpriority=10)
        for index in range(count):
            self.workers.append(Worker(index))

    def ask_all(self, requests: list[bytes], extra_seconds: float = 0.0) -> list:
        """Returns each worker's reply to its request."""
        self.wait_for_all()
        for worker, request in zip(self.workers, requests, strict=True):
            worker.ask(request, self.timeout + extra_seconds)
        self.wait_for_all()
        return [worker.reply for worker in self.workers]

    def wait_for_all(self) -> None:
        for worker in self.workers:
            while worker.pending:
                # Watching one pipe is much cheaper. A slow reply is the time to look after the others.
                if worker.answers_within(QUICK_REPLY):
                    self._receive(worker)
                else:
                    self.wait_for_any(math.inf)

    def wait_for_any(self, until: float) -> None:
        """Sleep until some reply has come, and read all that have."""
        busy = {worker.connection: worker for worker in self.workers if worker.pending}
        until = min([until, *(worker.deadline for worker in busy.values())])
        answered = wait(list(busy), min(max(until - time.monotonic(), 0.0), LONGEST_WAIT))
        now = time.monotonic()
        if not answered and self.status.stop_reason in SIGNALS:
            self._give_up_if_due(now)
        for connection, worker in busy.items():
            if connection in answered:
                self._receive(worker)
            elif now >= worker.deadline:
                self._replace(worker, f"gave no answer within worker_timeout ({self.timeout:g} s)")

    def _receive(self, worker: Worker) -> None:
        if not worker.receive():
            self._replace(worker, worker.cause_of_death())

    def _give_up_if_due(self, now: float) -> None:
        """A scheduler's SIGKILL would come before `timeout`, and cost all since the last checkpoint."""
        self._stopping_since = min(self._stopping_since, now)
        if now - self._stopping_since >= STOPPING_SECONDS:
            raise EnvLost("The run was told to stop while a worker gave no answer.")

    def _replace(self, worker: Worker, cause: str) -> None:
        worker.end()
        if self.restart_requests is None:
            raise EnvLost(
                f"Worker {worker.index} {cause} while it started. A script that uses workers must keep its "
                'own work under `if __name__ == "__main__":`, because each worker imports that script.'
            )
        if worker.restarts >= self.restarts:
            raise EnvLost(
                f"Worker {worker.index} {cause}, and has used up its worker_restarts ({self.restarts})."
            )
        worker.restarts += 1
        warn(
            f"Worker {worker.index} {cause}. Its episodes are abandoned, and it starts again "
            f"(restart {worker.restarts} of {self.restarts})."
        )
        interrupted = worker.request
        worker.start()
        for request in [*self.restart_requests(worker), interrupted]:
            worker.ask(request, self.timeout + STARTING_SECONDS)


def _end(workers: list[Worker]) -> None:
    for worker in workers:
        worker.connection.close()
    deadline = time.monotonic() + CLOSING_SECONDS
    for worker in workers:
        worker.end(deadline - time.monotonic())
