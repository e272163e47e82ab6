"""The signals by which a scheduler, or a terminal that closes, asks a program to end."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, TypeVar

# Windows has no SIGHUP.
ENDING = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
STOPPING = [signal.SIGINT, *ENDING]
STOPPING_SECONDS = 5.0
"""How long a run that has been told to stop still waits for an env, a worker or a callback."""
Function = TypeVar("Function", bound=Callable[..., Any])
_INTERRUPTIBLE: set[CodeType] = set()


class Stuck(BaseException):
    """Raised into a user's code that keeps a run from stopping. `except Exception` does not catch it."""


def interruptible(function: Function) -> Function:
    """Marks a function that calls a user's code while the learner is whole. Calling it costs nothing more."""
    _INTERRUPTIBLE.add(function.__code__)
    return function


def interruptible_call(frame: FrameType | None) -> FrameType | None:
    """The outermost call of such a function among a frame and its callers."""
    found = None
    while frame is not None:
        found = frame if frame.f_code in _INTERRUPTIBLE else found
        frame = frame.f_back
    return found


def signal_main_thread(number: int) -> None:
    if hasattr(signal, "pthread_kill"):
        # This also wakes a main thread that waits in a system call.
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


@contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    """Python lets only the main thread set handlers, so on any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)


@contextmanager
def handling_the_end(handler: Any) -> Iterator[None]:
    terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def handle(number: int, frame: Any) -> None:
        # Each write to a closed terminal fails, and would cut the env's `close` short.
        for stream in terminals:
            if not os.isatty(stream):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        handler(number, frame)

    with ExitStack() as stack:
        for number in ENDING:
            # Under nohup the hang-up is ignored, and must stay so.
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                stack.enter_context(handling(number, handle))
        yield
