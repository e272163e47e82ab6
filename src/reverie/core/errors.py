"""Reverie's errors and warnings, and the messages that many parts share."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class ReverieError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


class NonFiniteError(ReverieError):
    """NaN or infinity turned up in an observation, a reward, an action or a loss."""


class EnvLost(ReverieError):
    """An env has failed for good: too often, or in another process."""


class BrokenContract(ReverieError):
    """An env does not follow its interface, so trying another episode would not help."""


class ReverieWarning(UserWarning):
    """The work goes on, but not quite as the user may expect."""


def warn(message: str) -> None:
    warnings.warn(message, ReverieWarning, stacklevel=2)


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` most likely means. The end of a dotted name counts too."""
    spellings = {candidate.lower(): candidate for candidate in known}
    for candidate in list(spellings.values()):
        spellings.setdefault(candidate.rpartition(".")[2].lower(), candidate)
    matches = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.5)
    return spellings[matches[0]] if matches else None


def unknown(kind: str, name: object, known: Iterable[str], hint: str = "") -> ReverieError:
    """The error for a name that is not among `known`."""
    choices = sorted(known)
    sentences = [f"Unknown {kind} '{name}'."]
    match = nearest(str(name), choices)
    if match is not None:
        sentences.append(f"Did you mean '{match}'?")
    if 0 < len(choices) <= 12:
        sentences.append(f"Choices: {', '.join(choices)}.")
    return ReverieError(" ".join([*sentences, hint]).strip())


def install_hint(extra: str) -> str:
    return f"In Reverie's folder, run: pip install '.[{extra}]'"


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ReverieError(f"This needs the '{extra}' extra ({error}). {install_hint(extra)}") from error


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")
