"""Values that change as a run goes on."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from reverie.core.errors import ReverieError, unknown
from reverie.core.status import COUNTERS, Status

if TYPE_CHECKING:
    from reverie.core.counters import Counters

SHAPES = ("constant", "linear", "cosine", "exponential")
UNITS = ("%", *COUNTERS)
SYNTAX = "Write a number, or SHAPE:START:END[:UNTIL] such as linear:1:0.05:20% or cosine:1e-3:0:5000steps."


@dataclass(frozen=True)
class Schedule:
    """Goes from `start` to `end`, and stays there once `until` of `unit` have passed.

    As text: `linear:1:0.05:20%`. The unit is `%` of the run, or one of the status's counters.
    """

    shape: str
    start: float
    end: float
    until: float = 100.0
    unit: str = "%"

    def __post_init__(self) -> None:
        if self.shape not in SHAPES:
            raise unknown("schedule", self.shape, SHAPES, SYNTAX)
        if self.unit not in UNITS:
            raise unknown("schedule unit", self.unit, UNITS)
        if not 0 < self.until < math.inf:
            raise ReverieError(f"A schedule must last longer than 0, not {self.until}.")
        if self.shape == "exponential" and min(self.start, self.end) <= 0:
            raise ReverieError("An exponential schedule needs a start and an end above 0.")

    @classmethod
    def constant(cls, value: float) -> "Schedule":
        return cls("constant", value, value)

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        """Read the text form."""
        shape, *numbers = [word.strip() for word in text.lower().split(":")]
        try:
            if not numbers:
                return cls.constant(float(shape))
            if len(numbers) == 2:
                numbers.append("100%")
            start, end, length = numbers
            until, unit, _ = re.split(r"\s*(%|[a-z]*)$", length, maxsplit=1)
            return cls(shape, float(start), float(end), float(until), unit or "steps")
        except ValueError:
            raise ReverieError(f"'{text}' is neither a number nor a schedule. {SYNTAX}") from None

    @property
    def changes(self) -> bool:
        return self.shape != "constant"

    @property
    def is_zero(self) -> bool:
        return self.start == self.end == 0

    def __call__(self, status: Status) -> float:
        """The value at this point of the run."""
        if not self.changes:
            return self.start
        return self._after(min(self._passed(status), 1.0), math.cos)

    def as_tensor(self, counters: "Counters") -> Any:
        """The same value, from the run's counters as tensors."""
        if not self.changes:
            return self.start
        return self._after(self._passed(counters).clamp(max=1.0), lambda angle: angle.cos())

    def _passed(self, status: Any) -> Any:
        return (100 * status.progress if self.unit == "%" else getattr(status, self.unit)) / self.until

    def _after(self, share: Any, cos: Callable[[Any], Any]) -> Any:
        if self.shape == "exponential":
            return self.start * (self.end / self.start) ** share
        if self.shape == "cosine":
            share = (1 - cos(math.pi * share)) / 2
        return self.start * (1 - share) + self.end * share

    def __str__(self) -> str:
        if not self.changes:
            return repr(self.start)
        numbers = [repr(float(number)).removesuffix(".0") for number in (self.start, self.end, self.until)]
        return ":".join([self.shape, *numbers]) + self.unit
