"""Changes to a run's options, as the command line spells them. Only those that the run has are offered."""

from dataclasses import replace
from typing import Any

from reverie.core.errors import ReverieError
from reverie.core.schedules import Schedule
from reverie.doctor.records import Records

# Only a file that was edited holds more than float32 does.
LARGEST_SETTING = 1e38


class Advice:
    def __init__(self, run: Records) -> None:
        self.run = run
        self._changes: list[str] = []

    def set(self, option: str, value: Any, effect: str) -> None:
        """Offer a value, unless the run lacks the option or has that value already."""
        name = self.run.name_of(option)
        if name is None or self.run.setting(option) == value:
            return
        flag = f"--{name.replace('_', '-')}"
        words = flag if value is True else f"{flag} {value}"
        self._changes.append(f"`{words}` to {effect}")

    def scale(self, option: str, factor: float, effect: str, *, least: float = 0.0) -> None:
        """Offer a multiple of a rate, or of each end of its schedule."""
        schedule = self._schedule(option)
        if schedule is not None:
            start = _rounded(max(schedule.start * factor, least))
            end = _rounded(schedule.end * factor) if schedule.changes else start
            self._offer(option, schedule, start, end, effect)

    def scale_count(self, option: str, factor: float, effect: str, *, least: int = 1) -> None:
        """As `scale`, for whole numbers."""
        schedule = self._schedule(option)
        if schedule is not None:
            start, end = (max(round(each * factor), least) for each in (schedule.start, schedule.end))
            self._offer(option, schedule, start, end, effect)

    def text(self, otherwise: str = "") -> str:
        """The changes in the order in which they were offered, and then what no option can do."""
        tries = f"Try {'; or '.join(self._changes)}." if self._changes else ""
        return f"{tries} {otherwise}".strip()

    def _offer(self, option: str, old: Schedule, start: float, end: float, effect: str) -> None:
        if (start, end) != (old.start, old.end):
            self.set(option, replace(old, start=start, end=end), effect)

    def _schedule(self, option: str) -> Schedule | None:
        try:
            schedule = Schedule.parse(str(self.run.setting(option)))
        except ReverieError:
            return None
        is_valid = all(0 <= each < LARGEST_SETTING for each in (schedule.start, schedule.end))
        return schedule if is_valid else None


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
