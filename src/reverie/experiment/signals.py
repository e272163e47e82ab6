"""Ctrl-C, SIGTERM and SIGHUP ask a run to save and stop; SIGUSR1 asks it to save."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Self

from reverie.core.status import Status
from reverie.core.stop_signals import Stuck, handling, handling_the_end, interruptible_call
from reverie.experiment.watchdog import Watchdog


class Signals:
    """Handlers only set flags, so that a save never catches an update half done.

    The exception is a user's env or callback that does not return. The learner is whole there.
    """

    def __init__(self, status: Status, rescue: Callable[[], object]) -> None:
        self.status = status
        self.received: signal.Signals | None = None
        self.save_requested = False
        self.watchdog = Watchdog(self._note, rescue)
        self._has_handled = False
        self._restoring = ExitStack()

    def __enter__(self) -> Self:
        self._restoring.enter_context(handling_the_end(self._stop))
        self._restoring.enter_context(handling(signal.SIGINT, self._stop))
        if hasattr(signal, "SIGUSR1"):
            self._restoring.enter_context(handling(signal.SIGUSR1, self.request_save))
        self._restoring.enter_context(self.watchdog.watching())
        return self

    def __exit__(self, *_: object) -> None:
        self._restoring.close()

    def pass_on(self) -> None:
        """End the program as the signal would have, so that a loop over runs stops too."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _note(self, number: int) -> None:
        self.received = self.received or signal.Signals(number)
        self.status.stop_reason = self.status.stop_reason or self.received.name

    def _stop(self, number: int, frame: FrameType | None) -> None:
        is_overdue = self.watchdog.wants_to_interrupt()
        is_second_ctrl_c = self._has_handled and number == signal.SIGINT and not is_overdue
        self._has_handled = True
        self._note(number)
        if (is_overdue or is_second_ctrl_c) and interruptible_call(frame) is not None:
            raise Stuck
        if is_second_ctrl_c:
            raise Aborted

    def request_save(self, *_: object) -> None:
        self.save_requested = True
        self.status.pause_at = 0


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C, which may fall in mid-update. So nothing is saved after it."""
