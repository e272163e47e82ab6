"""The counters that a run's parts share."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

COUNTERS = ("steps", "episodes", "updates", "seconds")


@dataclass
class Status:
    """How far a run has come. The counts are Python integers, so they never overflow."""

    steps: int = 0
    """Real decisions whose result has arrived, summed over slots."""
    episodes: int = 0
    updates: int = 0
    total_steps: int | None = None
    total_seconds: float | None = None
    pause_at: float = math.inf
    """The step at which the runner next has something to do."""
    stop_reason: str | None = None
    _started: float = field(default_factory=time.monotonic, repr=False, compare=False)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @seconds.setter
    def seconds(self, value: float) -> None:
        self._started = time.monotonic() - value

    @property
    def progress(self) -> float:
        """The share of the run that is done: of its steps or, if it has no such limit, its seconds."""
        if self.total_steps is not None:
            return min(self.steps / self.total_steps, 1.0)
        if self.total_seconds is not None:
            return min(self.seconds / self.total_seconds, 1.0)
        return 0.0

    @property
    def out_of_time(self) -> bool:
        return self.total_seconds is not None and self.seconds >= self.total_seconds

    @property
    def paused(self) -> bool:
        """Whether a flow should stop collecting and return to the runner."""
        return self.steps >= self.pause_at or self.stop_reason is not None or self.out_of_time

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COUNTERS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in COUNTERS:
            setattr(self, name, state[name])


def next_multiple(steps: int, every: int | None) -> float:
    """The first multiple of `every` above `steps`."""
    return math.inf if every is None else (steps // every + 1) * every
