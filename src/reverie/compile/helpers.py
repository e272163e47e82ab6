"""Threads that take a share of large kernels. A job is the same arithmetic whoever runs it."""

import ctypes
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from reverie.compile.machine import Machine

# How long a helper waits for a job before it goes to sleep.
SECONDS_OF_PATIENCE = 0.002
TIMED_LOOKS = 20_000
IS_RESTING = 4


class Helpers:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        """It owns the code that the threads run."""
        self._board = np.zeros(5, np.int64)
        self._help = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(machine.routine("help"))
        # One look at the board takes from 3 to 50 ns, by the processor.
        began = time.perf_counter()
        self._help(self._board.ctypes.data, TIMED_LOOKS)
        self._patience = math.ceil(TIMED_LOOKS * SECONDS_OF_PATIENCE / (time.perf_counter() - began))
        self._alarms: list[threading.Event] = []
        self._in_use = threading.Lock()

    @contextmanager
    def board(self) -> Iterator[int]:
        """The board's address, or 0 while a program on another thread has it."""
        if not self._in_use.acquire(blocking=False):
            yield 0
            return
        try:
            yield self._board.ctypes.data
        finally:
            self._in_use.release()

    def wake(self, count: int) -> None:
        while len(self._alarms) < count:
            self._alarms.append(threading.Event())
            threading.Thread(target=self._serve, args=(self._alarms[-1],), daemon=True).start()
        self._board[IS_RESTING] = False
        for alarm in self._alarms[:count]:
            if not alarm.is_set():
                alarm.set()

    def rest(self) -> None:
        """Send them to sleep at once."""
        self._board[IS_RESTING] = True

    def _serve(self, alarm: threading.Event) -> None:
        while alarm.wait():
            # Before the work, so that a call to wake up is never lost.
            alarm.clear()
            self._help(self._board.ctypes.data, self._patience)


def helpers_of(machine: Machine) -> Helpers:
    """One set for each process, since a forked one has none of its parent's threads."""
    if os.getpid() not in _HELPERS:
        _HELPERS[os.getpid()] = Helpers(machine)
    return _HELPERS[os.getpid()]


_HELPERS: dict[int, Helpers] = {}
