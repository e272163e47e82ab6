"""A run's messages, on the console and in `train.log`."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from reverie.core.state import overriding
from reverie.core.terminal import without_colours


class Logger:
    """Lines wait in memory until `open` names the file, since some come before the folder exists."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._path: Path | None = None
        self._waiting: list[str] = []
        self._catching = False

    def open(self, path: Path) -> None:
        self._path = path
        self._flush()

    def say(self, message: str) -> None:
        self.note(message)
        if not self.quiet:
            # A reader that has left, as `head` does, or a closed terminal must not cost the run.
            with suppress(OSError):
                print(message, flush=True)

    def note(self, message: str) -> None:
        """Write to the log alone."""
        self._waiting.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")
        self._flush()

    def _flush(self) -> None:
        if self._path is None:
            return
        # A full disk must not hide the error that is being logged. The lines wait for the next try.
        with suppress(OSError):
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._waiting)
            self._waiting.clear()

    @contextmanager
    def catching_warnings(self) -> Iterator[None]:
        """Log every warning, whoever gives it, and still show it as usual."""
        if self._catching:
            yield
            return
        with warnings.catch_warnings():
            show = warnings.showwarning

            def log_and_show(
                message: Warning | str, category: type[Warning], *details: Any, **more: Any
            ) -> None:
                text = without_colours(str(message))
                self.note(f"warning: {category.__name__}: {text}")
                show(message if text == str(message) else category(text), category, *details, **more)

            warnings.showwarning = log_and_show
            with overriding(self, "_catching", True):
                yield
