"""What each `reset` is given as `options`: values that stay, follow a schedule, or are drawn from a range."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from reverie.core.coercion import coerce
from reverie.core.errors import ReverieError
from reverie.core.options import Option
from reverie.core.schedules import SHAPES, Schedule
from reverie.core.status import COUNTERS, Status

RANGES = ("uniform", "log", "int")
PROGRESS = ("progress", *COUNTERS)
# Outside training every schedule has reached its end, so that all of a run's scores are of one task.
AT_THE_END = (math.inf,) * len(PROGRESS)


@dataclass(frozen=True)
class Range:
    """Written as a sweep's is: `uniform:0.8:1.2`. Both ends belong to it."""

    scale: str
    low: float
    high: float

    @classmethod
    def parse(cls, text: str) -> "Range":
        scale, *ends = (word.strip() for word in text.lower().split(":"))
        if len(ends) != 2:
            raise ReverieError(f"'{text}' is no range. Write {scale}:LOW:HIGH.")
        low, high = (coerce(f"Each end of '{text}'", int if scale == "int" else float, end) for end in ends)
        if low > high or (scale == "log" and low <= 0):
            raise ReverieError(f"'{text}' must go from a low end to a high one, and lie above 0 for log.")
        return cls(scale, low, high)

    def draw(self, generator: np.random.Generator) -> float:
        if self.scale == "int":
            return int(generator.integers(int(self.low), int(self.high), endpoint=True))
        if self.scale == "log":
            return math.exp(generator.uniform(math.log(self.low), math.log(self.high)))
        return generator.uniform(self.low, self.high)


class ResetOptions:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._values = {name: _parsed(name, value) for name, value in given.items()}
        self.has_schedules: bool = any(
            isinstance(value, Schedule) or (isinstance(value, ResetOptions) and value.has_schedules)
            for value in self._values.values()
        )

    def __bool__(self) -> bool:
        return bool(self._values)

    def draw(self, seed: int, progress: Sequence[float] = AT_THE_END) -> dict[str, Any]:
        status = SimpleNamespace(**dict(zip(PROGRESS, progress, strict=True)))
        return self._drawn(np.random.default_rng(seed), status)

    def _drawn(self, generator: np.random.Generator, status: Any) -> dict[str, Any]:
        drawn: dict[str, Any] = {}
        for name, value in self._values.items():
            if isinstance(value, ResetOptions):
                drawn[name] = value._drawn(generator, status)
            elif isinstance(value, Range):
                drawn[name] = value.draw(generator)
            else:
                drawn[name] = value(status) if isinstance(value, Schedule) else copy.deepcopy(value)
        return drawn


def progress_of(status: Status) -> list[float]:
    return [getattr(status, name) for name in PROGRESS]


def _parsed(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return ResetOptions(value)
    if not isinstance(value, str) or ":" not in value:
        return value
    kind = value.partition(":")[0].strip().lower()
    try:
        if kind in RANGES:
            return Range.parse(value)
        return Schedule.parse(value) if kind in SHAPES else value
    except ReverieError as error:
        raise ReverieError(f"reset_options.{name}: {error}") from None


class ResetOptionsOption(Option):
    def validate(self, name: str, value: Any) -> dict[str, Any]:
        is_none = value is None or (isinstance(value, str) and value == "none")
        table = {} if is_none else _as_text(coerce(name, dict[str, Any], value))
        ResetOptions(table)
        return table


def _as_text(table: Mapping[str, Any]) -> dict[str, Any]:
    """With each schedule as a run's settings hold it."""
    return {
        name: _as_text(value) if isinstance(value, Mapping) else _schedule_as_text(value)
        for name, value in table.items()
    }


def _schedule_as_text(value: Any) -> Any:
    if isinstance(value, Schedule):
        return str(value) if value.changes else value.start
    return value
