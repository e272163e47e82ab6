"""Ending a run that was told to stop while its env or a callback hangs."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from reverie.core.stop_signals import (
    ENDING,
    STOPPING,
    STOPPING_SECONDS,
    interruptible_call,
    signal_main_thread,
)

LOOKING_SECONDS = 0.1
# How long an interrupted call has to unwind.
UNWINDING_SECONDS = 2.0
_watching: list["Watchdog"] = []


class Watchdog:
    """Python runs a handler only once the main thread is back from C. A thread can hear of a signal sooner.

    It interrupts a call that hangs. If that does not end the call, it saves the run itself, and exits.
    """

    def __init__(self, note: Callable[[int], object], rescue: Callable[[], object]) -> None:
        self.patience = STOPPING_SECONDS
        self._note = note
        self._rescue = rescue
        self._is_done = threading.Event()
        self._is_interrupting = False
        self._rescuing = threading.Lock()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        thread = threading.Thread(target=self._watch, args=(reader,), daemon=True)
        thread.start()
        _watching.append(self)
        try:
            yield
        finally:
            _watching.remove(self)
            signal.set_wakeup_fd(before)
            self._is_done.set()
            # A forked child may hold a copy, so closing alone would not wake the reader.
            writer.shutdown(socket.SHUT_RDWR)
            thread.join()
            writer.close()
            reader.close()

    def wants_to_interrupt(self) -> bool:
        """For the handler. It never returns once the run is being saved from the other thread."""
        with self._rescuing:
            wanted, self._is_interrupting = self._is_interrupting, False
        return wanted

    def _watch(self, reader: socket.socket) -> None:
        while heard := reader.recv(1):
            if heard[0] in STOPPING:
                self._see_it_through(heard[0])
                return

    def _see_it_through(self, number: int) -> None:
        call, since, was_interrupted = None, 0.0, False
        while not self._is_done.wait(LOOKING_SECONDS):
            now = time.monotonic()
            current = interruptible_call(sys._current_frames().get(threading.main_thread().ident or 0))
            if current is None or current is not call:
                call, since, was_interrupted = current, now, False
            elif not was_interrupted and now - since >= self.patience:
                self._is_interrupting = was_interrupted = True
                signal_main_thread(number)
            elif now - since >= self.patience + UNWINDING_SECONDS:
                self._rescue_and_exit(number)

    def _rescue_and_exit(self, number: int) -> None:
        self._rescuing.acquire()
        try:
            # Should the main thread wake up, its handler then stops it at the lock.
            signal_main_thread(number)
            self._note(number)
            self._rescue()
        finally:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(128 + number)


def _leave_signals_to_the_child() -> None:
    """An env's own pool of processes must be able to terminate them, and that must not stop the run."""
    if _watching and threading.current_thread() is threading.main_thread():
        signal.set_wakeup_fd(-1)
        for number in ENDING:
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_signals_to_the_child)
