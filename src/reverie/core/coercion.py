"""Turning what a user typed, wrote in a file or passed from Python into a value of a declared type."""

import inspect
import json
import math
import numbers
import os
import re
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from reverie.core.errors import ReverieError, unknown
from reverie.core.schedules import Schedule

TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}
TEXT_KINDS = {"str", "Path", "PathLike", "None"}


class Typed(str):
    """Text from the command line. Where no type is declared, it may stand for a number or a list."""


def coerce(name: str, kind: Any, value: Any) -> Any:
    """`value` as a `kind`. The text "none" is None where the type allows that, as TOML has no null."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if types.NoneType in arguments and _means_none(value):
            return None
        others = [argument for argument in arguments if argument is not types.NoneType]
        return coerce(name, others[0] if len(others) == 1 else Any, value)
    if origin is Literal:
        word = _word(value).replace("_", "-")
        if word not in arguments:
            raise unknown(f"value of {name}:", value, arguments)
        return word
    if origin is tuple:
        return tuple(coerce(name, arguments[0], item) for item in _items(value))
    if origin is dict:
        return _table(name, value)
    converter = CONVERTERS.get(kind)
    return converter(name, value) if converter else literal(value)


def literal(value: Any) -> Any:
    """Read command-line text as TOML would: 3, 0.5, true, [1, 2]. Anything else stays text."""
    if not isinstance(value, Typed):
        return value
    if _means_none(value):
        return None
    text = value.lower() if value in ("True", "False") else value
    try:
        parsed = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return str(value)
    return parsed if isinstance(parsed, str | int | float | list | dict) else str(value)


def as_declared(value: Any, parameter: inspect.Parameter | None) -> Any:
    """A typed word as plain text, if that is what `parameter` takes. Anything else is left as it is."""
    if not isinstance(value, Typed) or parameter is None:
        return value
    read = literal(value)
    if isinstance(read, str):
        return read
    kind = parameter.annotation
    if kind is parameter.empty or kind is Any:
        # A default is a weaker sign than an annotation, so none, lists and tables keep their meaning.
        is_text = isinstance(parameter.default, str) and isinstance(read, int | float)
        return str(value) if is_text else value
    kinds = _names_of_kinds(kind)
    if read is None and ("None" in kinds or parameter.default is None):
        return value
    return str(value) if kinds - {"None"} and kinds <= TEXT_KINDS else value


def _names_of_kinds(kind: Any) -> set[str]:
    """The members of a union. Annotations may be text, and name what is imported only for type checkers."""
    if typing.get_origin(kind) is Literal:
        return {type(each).__name__.removesuffix("Type") for each in typing.get_args(kind)}
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return set().union(*map(_names_of_kinds, typing.get_args(kind)))
    if not isinstance(kind, str):
        return {getattr(kind, "__name__", "").removesuffix("Type")}
    text = re.sub(r"""Literal\[\s*['"][^]]*\]""", "str", kind).replace("Optional", "None")
    return set(re.findall(r"\b(\w+)\b(?!\.)", text)) - {"Union"}


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _means_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and _word(value) == "none")


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [word.strip("'\"") for word in value.strip("[]() ").replace(",", " ").split()]
    return list(value) if isinstance(value, Iterable) else [value]


def _table(name: str, value: Any) -> dict[str, Any]:
    table = value
    if isinstance(value, Typed):
        with suppress(json.JSONDecodeError):
            table = json.loads(value)
        if not isinstance(table, Mapping):
            table = literal(Typed("{" + value.strip().removeprefix("{").removesuffix("}") + "}"))
    if not isinstance(table, Mapping):
        raise ReverieError(f"{name} must be a table of names and values ({name}.NAME), not {value!r}.")
    return {key: literal(item) for key, item in table.items()}


def _boolean(name: str, value: Any) -> bool:
    if _word(value) not in TRUTH:
        raise ReverieError(f"{name} must be true or false, not {value!r}.")
    return TRUTH[_word(value)]


def _real(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ReverieError(f"{name} must be a finite number, such as 0.5, 1e-4 or 100_000, not {value!r}.")
    return number


def _whole(name: str, value: Any) -> int:
    number = _real(name, value)
    if not number.is_integer():
        raise ReverieError(f"{name} must be a whole number, not {value!r}.")
    exact = isinstance(value, numbers.Integral) or (isinstance(value, str) and value.isdecimal())
    whole = int(value) if exact else int(number)
    if abs(whole) >= 2**63:
        raise ReverieError(f"{name} must be below 2^63, not {value!r}.")
    return whole


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ReverieError(f"{name} must be text, not {value!r}.")
    return str(value)


def _schedule(name: str, value: Any) -> Schedule:
    if isinstance(value, Schedule):
        return value
    if not isinstance(value, str):
        return Schedule.constant(_real(name, value))
    try:
        return Schedule.parse(value)
    except ReverieError as error:
        raise ReverieError(f"{name}: {error}") from None


CONVERTERS = {bool: _boolean, int: _whole, float: _real, str: _text, Schedule: _schedule}
