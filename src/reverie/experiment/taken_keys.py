"""Refusing stored state that nothing takes, which would otherwise be lost without a word."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.core.state import UnknownKeyError

# The generator of a device that the run has left, and the workers' reason for keeping no episode logs.
LET_GO = re.compile(r"generators/(cuda|mps|xpu)|flow/.*/env/unlogged")
UNKNOWN_FIELD = re.compile(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(.+?)'")


def check_taken(stored: State, restored: State) -> None:
    """Each key of `stored` must be in `restored`: the state that its owner gives once it has loaded it."""
    for path in _lost_paths(stored, restored, ""):
        if not LET_GO.fullmatch(path):
            raise UnknownKeyError(path)


def _lost_paths(stored: Any, restored: Any, prefix: str) -> Iterator[str]:
    if isinstance(stored, list | tuple) and isinstance(restored, list | tuple):
        for index, (before, after) in enumerate(zip(stored, restored, strict=False)):
            yield from _lost_paths(before, after, f"{prefix}{index}/")
    # None stands for what was abandoned with a warning, such as the episodes of a live env.
    elif isinstance(stored, Mapping) and restored is not None:
        for key, value in stored.items():
            if isinstance(restored, Mapping) and key in restored:
                yield from _lost_paths(value, restored[key], f"{prefix}{key}/")
            else:
                yield f"{prefix}{key}"


@contextmanager
def refusing_unknown_keys(file: Path) -> Iterator[None]:
    """Name the file in the refusal. A record that is built from its stored fields raises a TypeError."""
    try:
        try:
            yield
        except TypeError as error:
            if match := UNKNOWN_FIELD.match(str(error)):
                raise UnknownKeyError(match[2], match[1]) from error
            raise
    except UnknownKeyError as error:
        raise ReverieError(f"Cannot load {file}. {error}") from error
