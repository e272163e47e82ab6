"""Options as rows of a table."""

import inspect
import json
import math
import types
import typing
from collections.abc import Mapping
from typing import Any

from manual.text import listed, quoted, table
from reverie.core.options import Option, Options, plain
from reverie.core.parts import Part, PartOption
from reverie.core.schedules import Schedule

KINDS = {
    bool: "`true` or `false`",
    int: "A whole number",
    float: "A number",
    str: "Text",
    Schedule: "A number or a schedule",
}
PLURALS = {int: "Whole numbers", str: "Names"}
# They take only what is the user's own, so the page has no section for them.
FUNCTIONS = ("warmup_policy", "reward_fn", "termination_fn", "dynamics")


def option_table(options: Mapping[str, Option | str], prefix: str = "") -> str:
    """Text in place of an option is the help of one that has no declaration."""
    rows = []
    for name, option in options.items():
        if isinstance(option, str):
            rows.append([f"`{prefix}{name}`", "", "", option])
        else:
            rows.append([f"`{prefix}{name}`", _default(option), _values(name, option), option.help])
    return table(["Option", "Default", "Values", "Meaning"], rows)


def declarations(config: type[Options]) -> dict[str, Option]:
    """Every option: those that the class declares itself, then those of each base in turn."""
    names = [name for base in config.__mro__ for name in vars(base) if name in config.fields]
    return {name: config.fields[name] for name in [*names, *config.fields]}


def options_of(part: Part) -> dict[str, Option]:
    if part.config_class is not None:
        return declarations(part.config_class)
    for name in [name for name, option in part.declared().items() if not option.help]:
        raise ValueError(f"The docstring of {part.source.__name__} needs a line '`{name}`: what it does'.")
    return dict(part.declared())


def own_docstring(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _default(option: Option) -> str:
    value = option.default
    if isinstance(value, Mapping) and "name" in value:
        others = [f"`{key}` at `{plain(item)}`" for key, item in value.items() if key != "name"]
        return f"`{value['name']}`" + (f" with {listed(others)}" if others else "")
    if value == {}:
        return ""
    value = plain(value)
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _values(name: str, option: Option) -> str:
    if isinstance(option, PartOption):
        own = "a function" if name in FUNCTIONS else "your own"
        return listed([*quoted(option.catalog), own], "or")
    can_be_turned_off = types.NoneType in typing.get_args(option.kind) and option.default is not None
    return ", ".join(filter(None, [_kind(option.kind), _range(option), "or `none`" * can_be_turned_off]))


def _kind(kind: Any) -> str:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _kind(arguments[0])
    if origin is typing.Literal:
        return listed(quoted(arguments), "or")
    if origin is tuple:
        return PLURALS.get(arguments[0]) or f"Any of {_kind(arguments[0])}"
    return "A table" if origin is dict else KINDS.get(kind, "")


def _range(option: Option) -> str:
    if math.isfinite(option.low) and math.isfinite(option.high):
        return f"{option.low:,} to {option.high:,}"
    limits = {"above": option.above, "at least": option.low, "at most": option.high}
    return " and ".join(f"{word} {limit:,}" for word, limit in limits.items() if math.isfinite(limit))
