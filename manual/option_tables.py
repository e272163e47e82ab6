"""Options as rows of a table, and families of them with what they share said once."""

import inspect
import json
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from manual.text import link_to, listed, quoted, table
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


@dataclass(frozen=True)
class Declared:
    option: Option
    owner: Any
    """The class that gave the option its help. Those that inherit it may change only its default."""


@dataclass(frozen=True)
class Member:
    """An agent, a part or a suite."""

    heading: str
    about: str
    options: dict[str, Declared]
    config: type | None
    prefix: str = ""


def option_table(options: Mapping[str, Option | str], prefix: str = "") -> str:
    """Text in place of an option is the help of one that has no declaration."""
    rows = []
    for name, option in options.items():
        if isinstance(option, str):
            rows.append([f"`{prefix}{name}`", "", "", option])
        else:
            rows.append([f"`{prefix}{name}`", _default(option), _values(name, option), option.help])
    return table(["Option", "Default", "Takes", "Does"], rows)


def family(members: list[Member], titles: Mapping[str, str]) -> list[str]:
    """The sections of what several members inherit, then one for each member. `titles` go by class name."""
    users: dict[type, list[Member]] = {}
    for member in members:
        for owner in _owners(member):
            users.setdefault(owner, []).append(member)
    headings = {member.config: member.heading for member in reversed(members)}
    blocks = []
    for owner, sharing in users.items():
        if owner in headings:
            continue
        if len(sharing) == 1:
            headings[owner] = sharing[0].heading
            continue
        names = [member.heading.split()[0] for member in sharing]
        headings[owner] = titles.get(owner.__name__, f"Shared by {listed(names)}")
        taken = {name for member in sharing for name, each in member.options.items() if each.owner is owner}
        shared = {name: each.option for name, each in declarations(owner).items() if name in taken}
        whose = f"Of {listed(quoted(names))}." if owner.__name__ in titles else ""
        blocks += [f"### {headings[owner]}", whose, option_table(shared, sharing[0].prefix)]
    for member in members:
        blocks += _section(member, headings)
    return blocks


def declarations(config: type[Options]) -> dict[str, Declared]:
    return {name: Declared(option, _declarer(config, name)) for name, option in config.fields.items()}


def options_of(part: Part) -> dict[str, Declared]:
    if part.config_class is not None:
        return declarations(part.config_class)
    for name in [name for name, option in part.declared().items() if not option.help]:
        raise ValueError(f"The docstring of {part.source.__name__} needs a line '`{name}`: what it does'.")
    return {name: Declared(option, part.source) for name, option in part.declared().items()}


def own_docstring(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _section(member: Member, headings: Mapping[Any, str]) -> list[str]:
    own = {}
    changed = []
    for name, each in member.options.items():
        if headings[each.owner] == member.heading:
            own[name] = each.option
        elif _default(each.option) != _default(each.owner.fields[name]):
            changed.append(f"`{member.prefix}{name}` is {_default(each.option)}")
    others = [headings[owner] for owner in _owners(member) if headings[owner] != member.heading]
    sentences = []
    if others:
        sentences.append(f"It takes the options under {listed([link_to(each) for each in others])}.")
    if changed:
        sentences.append(f"Its own defaults: {', '.join(changed)}.")
    return [f"### {member.heading}", member.about, "\n".join(sentences), option_table(own, member.prefix)]


def _owners(member: Member) -> list[type]:
    return list(dict.fromkeys(each.owner for each in member.options.values()))


def _declarer(config: type, name: str) -> type:
    declaring = [base for base in config.__mro__ if name in vars(base)]
    return next(base for base in declaring if getattr(vars(base)[name], "help", ""))


def _default(option: Option) -> str:
    value = option.default
    if isinstance(value, Mapping) and "name" in value:
        others = [f"`{key}` at `{plain(item)}`" for key, item in value.items() if key != "name"]
        return f"`{value['name']}`" + (f" with {listed(others)}" if others else "")
    if value in ((), {}):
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
