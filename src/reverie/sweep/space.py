"""A sweep's search space: for each hyperparameter, a list of choices or a range."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from reverie.core.coercion import Typed, as_declared, coerce, literal
from reverie.core.errors import ReverieError
from reverie.core.imports import name_of
from reverie.experiment.config_file import flatten, storable

MOST_CHOICES = 200
SCALES = ("uniform", "log", "int", "int-log")
SYNTAX = (
    "Give two or more choices, as 0.9 0.99 or [0.9, 0.99], or a range: "
    "uniform:LOW:HIGH[:STEP], log:LOW:HIGH, int:LOW:HIGH[:STEP] or int-log:LOW:HIGH."
)


@dataclass(frozen=True)
class ChoiceAxis:
    """The study holds each choice as its label, so that a choice may be a list, a table or a class."""

    by_label: dict[str, Any]
    was_one_word: bool = False

    @property
    def size(self) -> int:
        return len(self.by_label)

    def points(self) -> list[Any]:
        return list(self.by_label)

    def probes(self) -> list[Any]:
        return self.points()

    def value(self, point: Any) -> Any:
        return self.by_label[point]

    def position(self, point: Any) -> float:
        """Where a point lies, from 0 to 1."""
        return (self.points().index(point) + 0.5) / self.size

    def __str__(self) -> str:
        return " ".join(self.by_label)


@dataclass(frozen=True)
class RangeAxis:
    """Both ends belong to it."""

    scale: str
    low: Any
    high: Any
    step: Any

    @property
    def is_whole(self) -> bool:
        return self.scale.startswith("int")

    @property
    def is_log(self) -> bool:
        return self.scale.endswith("log")

    @property
    def size(self) -> int | None:
        return None if self.step is None else round((self.high - self.low) / self.step) + 1

    def points(self) -> list[Any]:
        return [self.value(self.low + count * self.step) for count in range(self.size or 0)]

    def probes(self) -> list[Any]:
        """The ends, and a point between them that is a fraction if the range has any."""
        inside = self.low + (self.step or (self.high - self.low) / math.pi)
        if self.is_whole:
            inside = math.ceil(inside)
        return list(dict.fromkeys([self.low, self.high, self.value(inside)]))

    def value(self, point: Any) -> Any:
        # Three steps of 0.1 are 0.3.
        return point if self.is_whole else float(f"{point:.12g}")

    def position(self, point: Any) -> float:
        low, here, high = (math.log(each) if self.is_log else each for each in (self.low, point, self.high))
        return min(max((here - low) / (high - low), 0.0), 1.0)

    def __str__(self) -> str:
        numbers = [self.low, self.high] if self.step is None else [self.low, self.high, self.step]
        return ":".join([self.scale, *map(str, numbers)])


Axis = ChoiceAxis | RangeAxis


def dotted(table: Any) -> dict[str, Any]:
    """A table of options under the one dotted name that each has, however it was nested or spelt."""
    named = {}
    for name, value in flatten(table).items():
        head, dot, rest = name.partition(".")
        head = head.replace("-", "_")
        if head == "env_kwargs":
            named[head + dot + rest] = value
        else:
            named[name.replace("-", "_").removesuffix(".name")] = value
    return named


def parse_axis(name: str, given: Any, declared: Parameter | None = None) -> Axis:
    """`declared` is the env's parameter, where one is varied."""
    try:
        if isinstance(given, str):
            return _from_text(given.strip(), declared)
        if not isinstance(given, Iterable) or isinstance(given, set | frozenset):
            raise ReverieError(
                f"{given!r} is neither a list nor a range. {SYNTAX} A fixed option goes above [vary]."
            )
        values = given.tolist() if hasattr(given, "tolist") else given
        return _choices(_from_word(each, declared) if isinstance(each, Typed) else each for each in values)
    except ReverieError as error:
        raise ReverieError(f"vary.{name}: {error}") from None


def label(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}={label(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(label, value)) + "]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return name_of(value) if callable(value) else str(storable(value))


def _from_text(text: str, declared: Parameter | None) -> Axis:
    scale, colon, numbers = text.partition(":")
    scale = scale.strip().lower().replace("_", "-")
    if colon and scale in SCALES:
        return _range(scale, numbers.split(":"))
    whole = literal(Typed(text))
    if isinstance(whole, list):
        return _choices(whole)
    words = [word.strip(",") for word in text.split() if word.strip(",")]
    was_one_word = len(words) == 1
    if was_one_word:
        words = [word for word in words[0].split(",") if word]
    return _choices((_from_word(word, declared) for word in words), was_one_word)


def _from_word(word: str, declared: Parameter | None) -> Any:
    as_list = literal(Typed(f"[{word}]"))
    if isinstance(as_list, list) and len(as_list) > 1:
        return as_list
    value = literal(as_declared(Typed(word), declared))
    # As typed, "none" is None to an option and a name to a part.
    return Typed("none") if value is None else value


def _choices(values: Iterable[Any], was_one_word: bool = False) -> ChoiceAxis:
    by_label: dict[str, Any] = {}
    for value in values:
        if label(value) in by_label:
            raise ReverieError(f"{label(value)} is there twice. {SYNTAX}")
        if len(by_label) == MOST_CHOICES:
            raise ReverieError(f"There are over {MOST_CHOICES} choices. Give fewer, or a range.")
        by_label[label(value)] = value
    if len(by_label) < 2:
        raise ReverieError(f"'{''.join(by_label)}' leaves nothing to choose. {SYNTAX}")
    return ChoiceAxis(by_label, was_one_word)


def _range(scale: str, words: list[str]) -> RangeAxis:
    is_log = scale.endswith("log")
    if len(words) not in ((2,) if is_log else (2, 3)):
        raise ReverieError(f"'{':'.join([scale, *words])}' is not a range. {SYNTAX}")
    kind = int if scale.startswith("int") else float
    names = ("LOW", "HIGH", "STEP")
    low, high, *steps = (coerce(name, kind, word.strip()) for name, word in zip(names, words, strict=False))
    if not 0 < high - low < math.inf:
        raise ReverieError(f"LOW must be below HIGH, but they are {low} and {high}.")
    if is_log and low <= 0:
        raise ReverieError(f"A {scale} range must start above 0, not at {low}.")
    if not steps:
        return RangeAxis(scale, low, high, 1 if scale == "int" else None)
    count = (high - low) / steps[0] if steps[0] > 0 else 0
    if not 0.5 < count < 2**53 or abs(count - round(count)) > 1e-9:
        raise ReverieError(f"STEP must be above 0 and lead from {low} to exactly {high}, unlike {steps[0]}.")
    return RangeAxis(scale, low, high, steps[0])
