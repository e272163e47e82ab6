"""Starting workers, waiting for them, and replacing those that die or hang."""

import math
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.util import Finalize

from reverie.core.errors import EnvLost, warn
from reverie.core.status import Status
from reverie.core.stop_signals import STOPPING, STOPPING_SECONDS
from reverie.envs.workers.host import CLOSING_SECONDS
from reverie.envs.workers.worker import Worker

STARTING_SECONDS = 120.0
"""What a new process gets on top of the timeout, to import and to build."""
SIGNALS = [each.name for each in STOPPING]
LONGEST_WAIT = 0.5
QUICK_REPLY = 0.05


class Pool:
    def __init__(self, count: int, timeout: float | None, restarts: int) -> None:
        self.timeout = timeout or math.inf
        self.restarts = restarts
        self.workers: list[Worker] = []
        self.preparation: Callable[[Worker], list[bytes]] | None = None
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
            while worker.owed:
                # Watching one pipe is much cheaper. A slow reply is the time to look after the others.
                if worker.answers_within(QUICK_REPLY):
                    self._receive(worker)
                else:
                    self.wait_for_any(math.inf)

    def wait_for_any(self, until: float) -> None:
        """Sleep until some reply has come, and read all that have."""
        busy = {worker.connection: worker for worker in self.workers if worker.owed}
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
        if self.preparation is None:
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
        for request in [*self.preparation(worker), interrupted]:
            worker.ask(request, self.timeout + STARTING_SECONDS)


def _end(workers: list[Worker]) -> None:
    for worker in workers:
        worker.connection.close()
    deadline = time.monotonic() + CLOSING_SECONDS
    for worker in workers:
        worker.end(deadline - time.monotonic())
