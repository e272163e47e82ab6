"""Typed, validated settings. Python, TOML and the command line all go through here."""

import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from reverie.core.coercion import coerce
from reverie.core.errors import ReverieError, unknown
from reverie.core.schedules import Schedule


@dataclass(frozen=True)
class Option:
    """One setting: its default, a line of help, and its range."""

    default: Any
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    above: float = -math.inf
    kind: Any = Any

    def validate(self, name: str, value: Any) -> Any:
        value = coerce(name, self.kind, value)
        if isinstance(value, Schedule):
            numbers = (value.start, value.end)
        else:
            numbers = value if isinstance(value, tuple) else (value,)
        for number in numbers:
            if isinstance(number, int | float) and not self._allows(number):
                raise ReverieError(f"{name} must be {self._range()}, not {number}.")
        return value

    def record(self, value: Any) -> Any:
        return plain(value)

    def inner_names(self, value: Any) -> list[str]:
        return []

    def _allows(self, number: float) -> bool:
        return self.low <= number <= self.high and number > self.above and math.isfinite(number)

    def _range(self) -> str:
        limits = {"above": self.above, "at least": self.low, "at most": self.high}
        stated = [f"{word} {limit:,}" for word, limit in limits.items() if math.isfinite(limit)]
        return " and ".join(stated) or "finite"


def option(
    default: Any, help: str = "", *, low: float = -math.inf, high: float = math.inf, above: float = -math.inf
) -> Any:
    """Declare a setting. With no help, it only gives an inherited setting a new default."""
    return Option(default, help, low, high, above)


@dataclass(frozen=True)
class TableOption(Option):
    """A table of settings, annotated with their `Options` class. Only those that were named are recorded."""

    def validate(self, name: str, value: Any) -> Any:
        if isinstance(value, self.kind):
            return value
        is_none = value is None or (isinstance(value, str) and value == "none")
        table = (
            {} if is_none else value if isinstance(value, Mapping) else coerce(name, dict[str, Any], value)
        )
        try:
            return self.kind(**table)
        except ReverieError as error:
            raise ReverieError(f"{name}: {error}") from None

    def record(self, value: Any) -> Any:
        return {name: each for name, each in value.plain_values().items() if name in value.given}

    def inner_names(self, value: Any) -> list[str]:
        return list(self.kind.fields)


def plain(value: Any) -> Any:
    """A setting as TOML and JSON can hold it."""
    if value is None:
        return "none"
    if isinstance(value, Schedule):
        return str(value) if value.changes else value.start
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    return value


def nest(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `model.lr` into `model = {lr}`, and `num-envs` into `num_envs`."""
    nested: dict[str, Any] = {}
    for key, value in options.items():
        head, dot, rest = str(key).partition(".")
        head = head.replace("-", "_")
        if dot:
            value = {rest: value}
        if head in nested:
            value = as_table(nested[head]) | as_table(value)
        nested[head] = value
    return nested


def as_table(value: Any) -> dict[str, Any]:
    """A part in its long form, `{"name": ..., **options}`."""
    if isinstance(value, Options):
        return {"name": value.owner(), **value.given}
    if hasattr(value, "as_table"):
        return dict(value.as_table())
    return dict(value) if isinstance(value, Mapping) else {"name": value}


class Options:
    """A frozen set of settings, declared as annotated class attributes."""

    fields: ClassVar[dict[str, Option]] = {}
    builds: ClassVar[Any] = None
    """The class that these settings are for."""
    given: dict[str, Any]
    """The settings that were named, as opposed to left at their defaults."""

    def __init_subclass__(cls) -> None:
        cls.builds = None
        inherited = [getattr(base, "fields", {}) for base in reversed(cls.__bases__)]
        cls.fields = {name: field for fields in inherited for name, field in fields.items()}
        hints = typing.get_type_hints(cls)
        for name, value in vars(cls).items():
            if name not in hints or ClassVar in (hints[name], typing.get_origin(hints[name])):
                continue
            field = value if isinstance(value, Option) else Option(value)
            if not field.help and name in cls.fields:
                field = replace(cls.fields[name], default=field.default)
            cls.fields[name] = replace(field, kind=hints[name])

    def __init__(self, /, **given: Any) -> None:
        given = nest(given)
        for name in given:
            if name not in self.fields:
                raise unknown("option", name, self.names())
        values = vars(self)
        for name, field in self.fields.items():
            values[name] = field.validate(name, given.get(name, field.default))
        values["given"] = {name: values[name] for name in given}
        self.check()

    def check(self) -> None:
        """Refuse settings that are wrong only in combination."""

    @classmethod
    def names(cls) -> list[str]:
        """Every option, those of the default parts included."""
        names = list(cls.fields)
        for name, field in cls.fields.items():
            names += [f"{name}.{inner}" for inner in field.inner_names(field.default)]
        return names

    @classmethod
    def owner(cls) -> Any:
        for base in cls.__mro__:
            if getattr(base, "builds", None) is not None:
                return vars(base)["builds"]
        raise ReverieError(f"No agent or model has `Config = {cls.__name__}`. Pass the class itself.")

    def replace(self, **changes: Any) -> Self:
        """A copy with these settings changed."""
        return type(self)(**self.given | changes)

    def record(self) -> dict[str, Any]:
        """Every setting as a plain value. Passing them back gives equal settings."""
        return self.plain_values()

    def plain_values(self) -> dict[str, Any]:
        """As `record`, also where a setting has taken that name."""
        return {name: field.record(getattr(self, name)) for name, field in self.fields.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Settings are frozen. Use .replace({name}=...) to get changed ones.")

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.plain_values() == self.plain_values()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.plain_values().items())
        return f"{type(self).__name__}({settings})"


class Configurable:
    """A class whose settings are its `Config`. A config object alone then says what to build."""

    Config: ClassVar[Any] = Options

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "Config" in vars(cls) and cls.Config.builds is None:
            cls.Config.builds = cls
