"""The signals by which a scheduler, or a terminal that closes, asks a program to end."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Windows has no SIGHUP.
ENDING = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
STOPPING = [signal.SIGINT, *ENDING]


@contextmanager
def handling_the_end(handler: Any) -> Iterator[None]:
    """Only the main thread may call this."""
    terminals = [stream for stream in (1, 2) if os.isatty(stream)]

    def handle(number: int, frame: Any) -> None:
        # Each write to a closed terminal fails, and would cut the env's `close` short.
        for stream in terminals:
            if not os.isatty(stream):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        handler(number, frame)

    # Under nohup the hang-up is ignored, and must stay so.
    heard = [each for each in ENDING if each == signal.SIGTERM or signal.getsignal(each) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in heard}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
