"""A server that imports PyTorch once, and forks a process for each call.

It runs no call itself, so every process starts from the same state, whatever ran before it.
"""

import gc
import importlib
import os
import selectors
import signal
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from reverie.core.stop_signals import STOPPING

READY = b"!"


class Fork:
    """The caller's side of a forked process, with the members of `Popen` that a call needs."""

    def __init__(self, server: socket.socket) -> None:
        """Raises `OSError` if the server has gone."""
        stdin, requests = os.pipe()
        answers, stdout = os.pipe()
        reports, reporter = os.pipe()
        self.stdin = os.fdopen(requests, "wb")
        self.stdout = os.fdopen(answers, "rb")
        self._reports = os.fdopen(reports, "rb")
        self._status = b""
        with suppress(OSError):
            socket.send_fds(server, [READY], [stdin, stdout, reporter])
        for end in (stdin, stdout, reporter):
            os.close(end)
        if not self._reports.readline():
            self.__exit__()
            raise OSError("The server forked no process.")

    def wait(self) -> int | None:
        """The exit status, which is lost if the server was killed."""
        if not self._reports.closed:
            with self._reports:
                self._status = self._reports.readline()
        return int(self._status) if self._status else None

    def __enter__(self) -> "Fork":
        return self

    def __exit__(self, *_: object) -> None:
        self.stdout.close()
        with suppress(BrokenPipeError):
            self.stdin.close()
        self.wait()


def serve(modules: Iterable[str]) -> None:
    """Returns only in each forked process, with its pipes as standard input and output.

    The server's own standard input is a socket to the caller, with whose end it ends.
    """
    # It outlasts a signal to the whole group, to report how each process ended.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    for name in modules:
        importlib.import_module(name)
    sys.stdout.flush()
    if not _can_fork():
        os._exit(0)
    # A collection would write to every object, and so copy the pages that the processes share.
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as caller:
        caller.setblocking(True)
        pipes = _fork_on_request(caller)
    for stream, pipe in enumerate(pipes):
        os.dup2(pipe, stream)
        os.close(pipe)
    _reseed()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _can_fork() -> bool:
    """A fork loses other threads, such as CUDA's or OpenMP's, and would wait for them for ever."""
    # OpenBLAS ends its own threads at a fork, so they are counted after one.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return len(list(Path("/proc/self/task").iterdir())) == 1


def _fork_on_request(caller: socket.socket) -> list[int]:
    reporters: dict[int, int] = {}
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    with woken, wake, selectors.PollSelector() as selector:
        for source in (caller, woken):
            selector.register(source, selectors.EVENT_READ)
        with suppress(ConnectionError):
            caller.send(READY)
        while True:
            if any(key.fileobj is woken for key, _ in selector.select()):
                woken.recv(4096)
                _report_endings(reporters)
                continue
            *pipes, reporter = _next_request(caller)
            if not (pid := os.fork()):
                break
            reporters[pid] = reporter
            _report(reporter, pid)
            for pipe in pipes:
                os.close(pipe)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for each in (reporter, *reporters.values()):
        os.close(each)
    return pipes


def _next_request(caller: socket.socket) -> list[int]:
    with suppress(ConnectionError):
        if pipes := socket.recv_fds(caller, 1, 3)[1]:
            return pipes
    os._exit(0)


def _report_endings(reporters: dict[int, int]) -> None:
    for pid in list(reporters):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _report(reporters[pid], os.waitstatus_to_exitcode(status))
            os.close(reporters.pop(pid))


def _report(reporter: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(reporter, b"%d\n" % number)


def _reseed() -> None:
    """Unseeded draws must differ between forks, as between new processes. `random` sees to that itself."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
