"""Swappable parts, chosen by name, by `module:Name` or by object."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from reverie.core.coercion import as_declared, coerce, literal
from reverie.core.errors import ReverieError, unknown
from reverie.core.imports import (
    OBJECT_PREFIX,
    check_permitted,
    import_object,
    is_import_path,
    is_placeholder,
    name_of,
)
from reverie.core.options import Option, Options, as_table, nest, plain

# Name -> class or function. A `module:Name` is imported on first use; None leaves the choice to the owner.
Catalog = Mapping[str, Any]
Built = TypeVar("Built")
OPTION_HELP = re.compile(r"^ *`(\w+)`: (.+)$", re.MULTILINE)


@dataclass(frozen=True)
class Part:
    """A choice of part, with its options.

    A class with a `Config` is built as `cls(*arguments, config)`. Any other class or function is
    called with its options as keywords. An object is used as it is.
    """

    kind: str
    name: str
    source: Any
    options: dict[str, Any]

    @classmethod
    def choose(cls, kind: str, catalog: Catalog, value: Any, default: str | None = None) -> "Part":
        options = nest(as_table(value))
        choice = options.pop("name", default)
        name, source = _find(kind, catalog, choice)
        part = cls(kind, name, source, options)
        part.resolved()
        return part

    @property
    def short_name(self) -> str:
        return _short_name(self.name)

    @property
    def is_factory(self) -> bool:
        return inspect.isclass(self.source) or inspect.isroutine(self.source) or hasattr(self.source, "func")

    @property
    def config_class(self) -> type[Options] | None:
        """None also for a subclass that declares no `Config` of its own: its keywords are its options."""
        config = getattr(self.source, "Config", None) if self.is_factory else None
        return None if config is Options else config

    @property
    def members(self) -> tuple["Part", ...]:
        """What was chosen, where that may be nothing or several."""
        return () if self.source is None else (self,)

    def build(self, *arguments: Any) -> Any:
        if not self.is_factory:
            return self.source
        if self.config_class is not None:
            return self.source(*arguments, self.config_class(**self.options))
        keywords = self.keywords()
        try:
            inspect.signature(self.source).bind(*arguments, **keywords)
        except TypeError as error:
            passed = ", ".join(type(argument).__name__ for argument in arguments)
            raise ReverieError(f"The {self.kind} {self.name} is called with ({passed}): {error}.") from error
        return self.source(*arguments, **keywords)

    def build_a(self, base: type[Built], *arguments: Any) -> Built:
        """As `build`, for a part that has to be a `base`."""
        built = self.build(*arguments)
        if not isinstance(built, base):
            raise ReverieError(f"The {self.kind} {self.name} is not a subclass of reverie.{base.__name__}.")
        return built

    def keywords(self) -> dict[str, Any]:
        """The options that were given to a plain factory, in the types that it declares."""
        return {name: value for name, value in self._keywords().items() if name in self.options}

    def declared(self) -> dict[str, Option]:
        """Its options. A plain factory's help for each is the line "`name`: ..." of a docstring."""
        if self.config_class is not None:
            return self.config_class.fields
        if not (names := self._keywords()):
            return {}
        parameters = inspect.signature(self.source).parameters
        owners = reversed(getattr(self.source, "__mro__", [self.source]))
        helps = dict(line for owner in owners for line in OPTION_HELP.findall(owner.__doc__ or ""))
        return {
            name: Option(each.default, helps.get(name, ""), kind=each.annotation)
            for name, each in parameters.items()
            if name in names and each.default is not each.empty
        }

    def resolved(self) -> dict[str, Any]:
        """Every option as a plain value, defaults included."""
        try:
            if self.source is None:
                return {name: plain(value) for name, value in self.options.items()}
            if self.config_class is not None:
                return self.config_class(**self.options).record()
            return {name: plain(value) for name, value in self._keywords().items()}
        except ReverieError as error:
            raise type(error)(f"In the {self.kind} '{self.name}': {error}") from None

    def as_table(self) -> dict[str, Any]:
        by_name = self.source is None or not is_placeholder(self.name)
        return {"name": self.name if by_name else self.source, **self.options}

    def _keywords(self) -> dict[str, Any]:
        """The options of a plain factory: its parameters that have a default or take only a keyword."""
        has_signature = self.is_factory and not inspect.isbuiltin(self.source)
        signature = inspect.signature(self.source).parameters.values() if has_signature else []
        declared = {p.name: p for p in signature if p.default is not p.empty or p.kind is p.KEYWORD_ONLY}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature)
        keywords = {name: p.default for name, p in declared.items() if _is_simple(p)}
        for name, value in self.options.items():
            if name in declared:
                keywords[name] = coerce(name, declared[name].annotation, as_declared(value, declared[name]))
            elif takes_any:
                keywords[name] = literal(value)
            else:
                raise unknown("option", name, declared)
        return keywords


class Several(Part):
    """Two or more parts of a kind, as `a,b` or a list. Each one's options lie under its short name."""

    @classmethod
    def choose(cls, kind: str, catalog: Catalog, value: Any, default: str | None = None) -> Part:
        options = nest(as_table(value))
        choice = options.pop("name", default)
        items = [as_table(item) for item in _listed(choice)] or [{"name": "none"}]
        keys = [_short_name(name_of(item.get("name"))) for item in items]
        if len(items) == 1:
            own = as_table(options.pop(keys[0])) if isinstance(options.get(keys[0]), Mapping) else {}
            return Part.choose(kind, catalog, items[0] | own | options)
        if len(set(keys)) < len(keys):
            raise ReverieError(f"{kind} names a part twice: {', '.join(keys)}.")
        for name in set(options) - set(keys):
            raise ReverieError(f"With several parts, say whose option it is: {kind}.{keys[0]}.{name}.")
        tables = [item | as_table(options.get(key, {})) for key, item in zip(keys, items, strict=True)]
        members = tuple(Part.choose(kind, catalog, table) for table in tables)
        for member in members:
            if member.source is None:
                raise ReverieError(f"{kind} cannot have '{member.name}' among several parts.")
        name = ",".join(member.name for member in members)
        if any(is_placeholder(member.name) for member in members):
            name = f"{OBJECT_PREFIX}{name}>"
        return cls(kind, name, members, {})

    @property
    def members(self) -> tuple[Part, ...]:
        return tuple(self.source)

    def resolved(self) -> dict[str, Any]:
        return {member.short_name: member.resolved() for member in self.members}

    def as_table(self) -> dict[str, Any]:
        return {"name": [member.as_table() for member in self.members]}


def _listed(choice: Any) -> list[Any]:
    if isinstance(choice, str) and not is_placeholder(choice):
        return list(coerce("names", tuple[str, ...], choice))
    return list(choice) if isinstance(choice, list | tuple) else [choice]


def _short_name(name: str) -> str:
    """`gaussian_noise` for gaussian-noise, and `blur` for package.module:Blur."""
    return re.sub(r"\W", "", re.split(r"[:. ]", name.strip())[-1].replace("-", "_")).lower()


def _is_simple(parameter: inspect.Parameter) -> bool:
    """Whether a default comes back unchanged from a file."""
    if parameter.default is None:
        return parameter.annotation in (int | None, float | None)
    return isinstance(parameter.default, bool | int | float | str) or parameter.annotation == tuple[int, ...]


def _find(kind: str, catalog: Catalog, choice: Any) -> tuple[str, Any]:
    if is_placeholder(choice):
        raise ReverieError(f"The {kind} was the Python {choice}. Pass it again from Python, as {kind}=.")
    if is_import_path(choice):
        check_permitted(kind, choice)
        return str(choice), import_object(choice)
    if isinstance(choice, str):
        name = choice.strip().lower().replace("_", "-")
        if name not in catalog:
            raise unknown(kind, choice, catalog, "Your own is named as package.module:Name.")
        source = catalog[name]
        return name, import_object(source) if isinstance(source, str) else source
    if choice is None or isinstance(choice, int | float | list):
        raise ReverieError(f"{kind} must be a name, a module:Name or an object, not {choice!r}.")
    for name, source in catalog.items():
        if source is choice or source == name_of(choice):
            return name, choice
    return name_of(choice), choice


@dataclass(frozen=True)
class PartOption(Option):
    catalog: Catalog = field(default_factory=dict)
    several: bool = False

    def validate(self, name: str, value: Any) -> Part:
        choose = Several.choose if self.several else Part.choose
        value = "none" if value is None and "none" in self.catalog else value
        chosen = choose(name, self.catalog, value, as_table(self.default)["name"])
        if chosen.name == "none" and chosen.options:
            raise ReverieError(
                f"{name} is none, so it has no option '{next(iter(chosen.options))}'. Name one."
            )
        return chosen

    def record(self, value: Part) -> dict[str, Any]:
        return {"name": value.name, **value.resolved()}

    def inner_names(self, value: Any) -> list[str]:
        return list(self.validate("part", value).resolved())


def part(default: Any, catalog: Catalog, help: str, *, several: bool = False) -> Any:
    """Declare a setting that chooses a part."""
    return PartOption(default, help, catalog=catalog, several=several)


def if_auto(config: Options, **names: str) -> dict[str, Any]:
    """The changes to `config` that choose these names for those of its parts that were left at `auto`."""
    parts = {kind: getattr(config, kind) for kind in names}
    return {
        kind: {"name": names[kind], **each.options} for kind, each in parts.items() if each.name == "auto"
    }
