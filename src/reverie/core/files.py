"""Writing a file so that a kill or a full disk leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reverie.core.errors import ReverieError, warn

PARTIAL_PREFIX = ".partial-"


class WriteError(ReverieError):
    """The disk is full, or another program holds the file."""


def user_path(path: str | Path) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` raises on a name such as `~old`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file when the disk refuses it."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Could not write {path}: {str(error.strerror or error).rstrip('.')}.") from error


@contextmanager
def warning_if_unwritable(outcome: str) -> Iterator[None]:
    """For a file that a run can go on without."""
    try:
        yield
    except WriteError as error:
        warn(f"{error} {outcome}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(PARTIAL_PREFIX + path.name)
    with writing(path):
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def usual_mode(path: Path) -> int:
    """The mode of a new file at `path`, which is left empty. Reading the umask would mean setting it."""
    path.unlink(missing_ok=True)
    path.touch()
    return path.stat().st_mode & 0o777


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def is_taken(folder: Path) -> bool:
    """Whether there is a file at that path, or a folder with something in it."""
    with writing(folder):
        return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def check_replaceable(path: Path, start: bytes) -> None:
    """A slip of the hand must not cost a file that Reverie did not write. Its own begin with `start`."""
    with writing(path):
        if not path.is_file() or not path.stat().st_size:
            return
        with path.open("rb") as file:
            found = file.read(len(start))
    if found != start:
        raise ReverieError(f"{path} is another kind of file, and is never overwritten. Name another out.")
