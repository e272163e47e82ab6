"""Ctrl-C, SIGTERM and SIGHUP ask a run to save and stop; SIGUSR1 asks it to save."""

import signal
from contextlib import ExitStack
from types import FrameType
from typing import Self

from reverie.core.status import Status
from reverie.core.stop_signals import handling, handling_the_end


class Signals:
    """Handlers only set flags, so that a save never catches an update half done."""

    def __init__(self, status: Status) -> None:
        self.status = status
        self.received: signal.Signals | None = None
        self.save_requested = False
        self._restoring = ExitStack()

    def __enter__(self) -> Self:
        self._restoring.enter_context(handling_the_end(self._stop))
        self._restoring.enter_context(handling(signal.SIGINT, self._stop))
        if hasattr(signal, "SIGUSR1"):
            self._restoring.enter_context(handling(signal.SIGUSR1, self.request_save))
        return self

    def __exit__(self, *_: object) -> None:
        self._restoring.close()

    def pass_on(self) -> None:
        """End the program as the signal would have, so that a loop over runs stops too."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _stop(self, number: int, _: FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
        self.status.stop_reason = self.status.stop_reason or self.received.name

    def request_save(self, *_: object) -> None:
        self.save_requested = True
        self.status.pause_at = 0
