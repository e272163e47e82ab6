"""A live bar in a terminal, and plain lines anywhere else."""

import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

from reverie.core.status import Status
from reverie.monitor.logger import Logger
from reverie.monitor.recorder import Recorder

SECONDS_BETWEEN_LINES = 10.0
SECONDS_BETWEEN_FRAMES = 0.2


class Progress:
    def __init__(self, status: Status, recorder: Recorder, logger: Logger) -> None:
        self.status = status
        self.recorder = recorder
        self.logger = logger
        self._began = (status.steps, status.seconds)
        self._next_line = status.seconds + SECONDS_BETWEEN_LINES
        self._next_frame = 0.0
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stdout.isatty() and not self.logger.quiet:
            from rich import progress

            # Drawn from the training thread, which a refreshing thread would only slow down.
            text = progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(progress.BarColumn(20), text, auto_refresh=False)
            self._task = self._bar.add_task(self.describe(), total=1.0)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._draw()
            with suppress(OSError):
                self._bar.stop()
        else:
            self.logger.say(self.describe())

    def refresh(self) -> None:
        now = self.status.seconds
        if self._bar is not None and now >= self._next_frame:
            self._next_frame = now + SECONDS_BETWEEN_FRAMES
            self._draw()
        if now >= self._next_line:
            self._next_line = now + SECONDS_BETWEEN_LINES
            write = self.logger.say if self._bar is None else self.logger.note
            write(self.describe())

    def describe(self) -> str:
        status = self.status
        speed = (status.steps - self._began[0]) / max(status.seconds - self._began[1], 1e-9)
        total = f"/{status.total_steps:,}" if status.total_steps else ""
        recent = self.recorder.recent_return
        parts = [f"step {status.steps:,}{total}", "return -" if recent is None else f"return {recent:,.5g}"]
        parts.append(f"{speed:,.0f} steps/s")
        estimates = []
        if status.total_steps and speed > 0:
            estimates.append((status.total_steps - status.steps) / speed)
        if status.total_seconds:
            estimates.append(status.total_seconds - status.seconds)
        if estimates:
            left = min(max(min(estimates), 0), timedelta.max.days)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)

    def _draw(self) -> None:
        self._bar.update(self._task, completed=self.status.progress, description=self.describe())
        # A terminal closes a moment before its signal comes, or under nohup with none.
        with suppress(OSError):
            self._bar.refresh()
