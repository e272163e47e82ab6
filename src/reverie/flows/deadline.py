"""Timing the decisions of a control loop."""

import time

from reverie.compile.control import on_host
from reverie.core.errors import warn
from reverie.core.records import Metrics
from reverie.core.status import Status
from reverie.flows.hooks import Hook


class Deadline(Hook):
    """A decision's time runs from an observation's arrival to the action's dispatch.

    Whatever the run does in between counts: acting, storing, learning, logging and saving.
    """

    def __init__(self, period: float, status: Status) -> None:
        self.period = period
        self.status = status
        self.late = 0
        self._slowest = 0.0
        self._observed_at: float | None = None

    def on_arrival(self) -> None:
        on_host(self._start_clock)

    def on_decision(self) -> None:
        on_host(self._stop_clock)

    def _start_clock(self) -> None:
        self._observed_at = time.perf_counter()

    def _stop_clock(self) -> None:
        if self._observed_at is None:
            return
        took = time.perf_counter() - self._observed_at
        self._slowest = max(self._slowest, took)
        if took <= self.period:
            return
        self.late += 1
        if self.late == 1:
            warn(
                f"The decision after step {self.status.steps:,} took {1000 * took:,.1f} ms, and "
                f"control_period is {1000 * self.period:,g} ms. The metric late_decisions counts them. "
                "With train_between='episodes', no decision waits for learning."
            )

    def take_metrics(self) -> Metrics:
        """The late decisions of the whole run, and the slowest one since the last call."""
        slowest, self._slowest = self._slowest, 0.0
        return {"late_decisions": self.late, "slowest_decision_ms": 1000 * slowest}
