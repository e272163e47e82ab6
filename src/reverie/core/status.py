"""The counters that a run's parts share."""

import math
import time
from array import array
from typing import Any

COUNTERS = ("steps", "episodes", "updates", "seconds")
IS_STOPPING = 3
SECONDS, PAUSE_AT, TOTAL_STEPS, TOTAL_SECONDS, CYCLE_ENDS = range(5)


class _Count:
    def __init__(self, place: int) -> None:
        self.place = place

    def __get__(self, status: "Status", kind: Any = None) -> int:
        return status.counts[self.place]

    def __set__(self, status: "Status", value: int) -> None:
        status.counts[self.place] = value


class Status:
    """How far a run has come. The counts are Python integers, of up to 63 bits."""

    episodes = _Count(1)
    updates = _Count(2)

    def __init__(self, **values: Any) -> None:
        # Arrays, which compiled code reads and writes through `Counters`.
        self.counts = array("q", [0] * 4)
        self.limits = array("d", [0, math.inf, math.inf, math.inf, 0])
        self._total_steps: int | None = None
        self._stop_reason: str | None = None
        self._started = time.monotonic()
        for name, value in values.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"Status({', '.join(f'{name}={value}' for name, value in self.state_dict().items())})"

    @property
    def steps(self) -> int:
        """Real decisions whose result has arrived, summed over slots."""
        return self.counts[0]

    @steps.setter
    def steps(self, value: int) -> None:
        self.counts[0] = value

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @seconds.setter
    def seconds(self, value: float) -> None:
        self._started = time.monotonic() - value

    @property
    def total_steps(self) -> int | None:
        return self._total_steps

    @total_steps.setter
    def total_steps(self, value: int | None) -> None:
        self._total_steps = value
        self.limits[TOTAL_STEPS] = math.inf if value is None else value

    @property
    def total_seconds(self) -> float | None:
        return None if self.limits[TOTAL_SECONDS] == math.inf else self.limits[TOTAL_SECONDS]

    @total_seconds.setter
    def total_seconds(self, value: float | None) -> None:
        self.limits[TOTAL_SECONDS] = math.inf if value is None else value

    @property
    def pause_at(self) -> float:
        """The step at which the runner next has something to do."""
        return self.limits[PAUSE_AT]

    @pause_at.setter
    def pause_at(self, value: float) -> None:
        self.limits[PAUSE_AT] = value

    @property
    def stop_reason(self) -> str | None:
        return self._stop_reason

    @stop_reason.setter
    def stop_reason(self, value: str | None) -> None:
        self._stop_reason = value
        self.counts[IS_STOPPING] = value is not None

    @property
    def progress(self) -> float:
        """The fraction of the run that is done: of its steps or, if it has no such limit, its seconds."""
        if self.total_steps is not None:
            return min(self.steps / self.total_steps, 1.0)
        return min(self.seconds / self.limits[TOTAL_SECONDS], 1.0)

    @property
    def out_of_time(self) -> bool:
        return self.seconds >= self.limits[TOTAL_SECONDS]

    @property
    def paused(self) -> bool:
        """Whether a flow should stop collecting and return to the runner."""
        return self.steps >= self.pause_at or self.stop_reason is not None or self.out_of_time

    def read_clock(self) -> None:
        self.limits[SECONDS] = self.seconds

    def let_cycle_last(self, seconds: float) -> None:
        """Without this, a built-in flow returns as soon as it has learned something."""
        self.limits[CYCLE_ENDS] = self.seconds + seconds

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COUNTERS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in COUNTERS:
            setattr(self, name, state[name])


def next_multiple(steps: int, every: int | None) -> float:
    """The first multiple of `every` above `steps`."""
    return math.inf if every is None else (steps // every + 1) * every
