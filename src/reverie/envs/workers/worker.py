"""The learner's handle on one worker process."""

import multiprocessing
import pickle
import select
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any

import cloudpickle

from reverie.core.errors import EnvLost
from reverie.envs.faults import Fault
from reverie.envs.workers import host
from reverie.envs.workers.host import Failure, Mishaps

SPAWN = multiprocessing.get_context("spawn")


class Worker:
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
        self.process = SPAWN.Process(target=host.serve, args=(theirs,), name=f"reverie-worker-{self.index}")
        with _ctrl_c_held_back():
            self.process.start()
        theirs.close()
        # Connection.poll builds a selector on every call. Windows has nothing else.
        self._poller = select.poll() if hasattr(select, "poll") else None
        if self._poller is not None:
            self._poller.register(self.connection, select.POLLIN)
        self.owed = 0
        """Replies that have not been read."""

    def ask(self, request: bytes, seconds: float) -> None:
        self.request = request
        self.owed += 1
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
        self.owed -= 1
        self.reply = None if message == host.TICK else pickle.loads(message)
        if isinstance(self.reply, Mishaps):
            self.faults += self.reply.faults
        elif isinstance(self.reply, Failure):
            heading = "" if self.reply.is_reveries else f"The env in worker {self.index} raised an error.\n"
            raise EnvLost(heading + self.reply.text)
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
