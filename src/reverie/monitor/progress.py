"""A live bar in a terminal or a notebook, and plain lines anywhere else."""

import sys
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from typing import Any, Self

from reverie.core.notebook import in_notebook
from reverie.core.status import Status
from reverie.monitor.logger import Logger
from reverie.monitor.recorder import Recorder

SECONDS_BETWEEN_LINES = 10.0
SECONDS_BETWEEN_FRAMES = 0.2


class TerminalBar:
    def __init__(self) -> None:
        from rich import progress

        # Drawn from the training thread, which a refreshing thread would only slow down.
        text = progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(progress.BarColumn(20), text, auto_refresh=False)
        self._task = self._bar.add_task("", total=1.0)
        self._bar.start()

    def draw(self, fraction: float, words: str) -> None:
        self._bar.update(self._task, completed=fraction, description=words)
        # A terminal closes a moment before its signal comes, or under nohup with none.
        with suppress(OSError):
            self._bar.refresh()

    def close(self) -> None:
        with suppress(OSError):
            self._bar.stop()


class NotebookBar:
    """One output that is replaced, so it needs no widgets."""

    def __init__(self) -> None:
        self._output = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, fraction: float, words: str) -> None:
        html = f'<progress value="{fraction:.3f}"></progress> <code style="white-space: pre">{words}</code>'
        self._output.update({"text/html": html, "text/plain": words}, raw=True)

    def close(self) -> None:
        """It stays as it was last drawn."""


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
        if not self.logger.quiet and (in_notebook() or sys.stdout.isatty()):
            self._bar = NotebookBar() if in_notebook() else TerminalBar()
            self._draw()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._draw()
            self._bar.close()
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
        self._bar.draw(self.status.progress, self.describe())
