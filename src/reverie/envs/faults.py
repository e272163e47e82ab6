"""Which of an env's faults cost only an episode, and which end the run."""

import traceback
from dataclasses import dataclass
from typing import Any

from reverie.core.errors import BrokenContract, EnvLost, NonFiniteError, ReverieError, warn
from reverie.core.protocols import State

# Before so many good steps, a fault is a bug that the user wants to see at once.
STEPS_TO_PROVE = 20
# One fault in this many steps is too often. All copies may meet one bad row, and a few more faults come.
STEPS_PER_FAULT, SPARE_FAULTS = 200, 9
# A bug in the code that ends an episode may strike seldom, and yet spoil every episode.
FEWEST_WITHOUT_ENDING, WITHOUT_ENDING_PER_COPY = 20, 3
WARNINGS = 3


@dataclass
class Fault:
    error: Exception
    """What to raise, if the run cannot go on."""
    cause: str

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        return cls(error, str(error) if isinstance(error, ReverieError) else describe_exception(error))

    def for_another_process(self, heading: str) -> "Fault":
        """Another library's error may not unpickle there, so it goes as text."""
        if isinstance(self.error, ReverieError):
            kind = NonFiniteError if isinstance(self.error, NonFiniteError) else EnvLost
            return Fault(kind(self.cause), self.cause)
        details = "".join(traceback.format_exception(self.error)).strip()
        return Fault(EnvLost(f"{heading}\n{details}"), self.cause)


class FaultTracker:
    """Counts an env's faults, and raises unless they are rare."""

    def __init__(self, copies: int, live: bool = False, unit: str = "steps") -> None:
        self.live = live
        self.unit = unit
        self._most = copies + SPARE_FAULTS
        self._most_without_ending = max(FEWEST_WITHOUT_ENDING, WITHOUT_ENDING_PER_COPY * copies)
        self.count = 0
        self.steps = 0
        self._recent: list[int] = []
        self._since_ending = 0

    def note_tick(self, faults: list[Fault], step: Any, steps: int | None = None) -> None:
        """`step` has the tick's `ready` and `last`. It counts as so many `steps`, or one a slot."""
        if self._since_ending and (step.ready & step.last).any():
            self._since_ending = 0
        if faults:
            self.judge(faults)
        self.steps += len(step.ready) if steps is None else steps

    def judge(self, faults: list[Fault]) -> None:
        for fault in faults:
            self.count += 1
            if self.live or self.steps < STEPS_TO_PROVE or isinstance(fault.error, BrokenContract):
                raise fault.error
            window = self._most * STEPS_PER_FAULT
            self._recent = [at for at in self._recent if at > self.steps - window] + [self.steps]
            self._since_ending += 1
            if len(self._recent) >= self._most:
                self._stop(fault, f"{self._most:,} times within {window:,} {self.unit}")
            if self._since_ending >= self._most_without_ending:
                self._stop(fault, f"{self._since_ending:,} times with no episode ending in between")
            if self.count <= WARNINGS:
                more = " Further faults are only counted, as env_faults." * (self.count == WARNINGS)
                warn(f"The env failed, so its episode is abandoned: {fault.cause.rstrip('.')}.{more}")

    def _stop(self, fault: Fault, rate: str) -> None:
        # Whoever mends the env and resumes starts with a clean record.
        self._recent, self._since_ending = [], 0
        kind = NonFiniteError if isinstance(fault.error, NonFiniteError) else EnvLost
        raise kind(
            f"The env failed {rate}, which is too often. The last time: {fault.cause}"
        ) from fault.error

    def state_dict(self) -> State:
        return {
            "count": self.count,
            "steps": self.steps,
            "recent": self._recent,
            "since_ending": self._since_ending,
        }

    def load_state_dict(self, state: State) -> None:
        self.count, self.steps = state["count"], state["steps"]
        self._recent, self._since_ending = list(state["recent"]), state["since_ending"]


def describe_exception(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{place.name} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
