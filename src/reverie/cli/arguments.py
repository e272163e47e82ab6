"""A command's words as operands and options.

Which options exist depends on the agent and its parts, so the words are only split here. The
settings classes then check them, exactly as they check keywords and TOML.
"""

import shutil
import textwrap
import typing
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from reverie.core.coercion import TRUTH, Typed
from reverie.core.errors import ReverieError, unknown
from reverie.core.options import Option, Options, plain

# Their values may follow as several words: --hidden 64 64
LISTS = ("hidden", "log_info", "init_parts")


@dataclass
class Outcome:
    """What a command has to say: `data` for --json, else `text`."""

    data: Any
    text: str = ""
    status: int = 0


def split(words: list[str], switches: Container[str] = ()) -> tuple[list[str], dict[str, Any]]:
    """`--name value`, `--name=value`, `--name` for true and `--no-name` for false.

    One of the `switches` takes the next word only if that is true or false.
    """
    operands: list[str] = []
    options: dict[str, Any] = {}
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        if not word.startswith("--"):
            operands.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        has_value = bool(waiting) and not waiting[0].startswith("--")
        prefix, _, last = name.rpartition(".")
        is_varied = name.startswith("vary.")
        if equals:
            options[name] = Typed(value)
        elif last.startswith("no_") and prefix not in ("env_kwargs", "reset_options") and not is_varied:
            options[f"{prefix}.{last[3:]}".lstrip(".")] = False
        elif not has_value or (name in switches and waiting[0].lower() not in TRUTH):
            options[name] = True
        else:
            values = [waiting.pop(0)]
            are_names = name in ("columns.obs", "columns.action")
            takes_several = is_varied or (
                (last in LISTS or are_names or prefix == "action_bounds") and operands
            )
            while takes_several and waiting and not waiting[0].startswith("--"):
                values.append(waiting.pop(0))
            # Choices that were quoted to hold a space must stay apart.
            are_quoted = is_varied and len(values) > 1 and any(len(each.split()) != 1 for each in values)
            are_apart = are_quoted or (are_names and len(values) > 1)
            options[name] = list(map(Typed, values)) if are_apart else Typed(" ".join(values))
    return operands, options


def switches_of(*kinds: type[Options]) -> set[str]:
    return {name for kind in kinds for name, field in kind.fields.items() if field.kind is bool}


def expect(operands: list[str], names: str, fewest: int) -> list[Any]:
    """The operands, with None for those that were left out."""
    most = len(names.split())
    if len(operands) > most:
        raise ReverieError(f"Unexpected '{operands[most]}'. Options are written as --name value.")
    if len(operands) < fewest:
        raise ReverieError(f"Missing {names.split()[len(operands)]}. See --help.")
    return [*operands, *[None] * (most - len(operands))]


def with_agent_and_env(words: list[str], *kinds: type[Options]) -> dict[str, Any]:
    """The options of `train` or `sweep`, with those of the operands AGENT and ENV that were given."""
    operands, options = split(words, switches_of(*kinds))
    expect(operands, "AGENT ENV", 0)
    return options | dict(zip(("agent", "env"), operands, strict=False))


def refuse_unknown(options: Iterable[str], known: Collection[str], hint: str = "") -> None:
    for name in options:
        if name not in known:
            raise unknown("option", name, known, hint)


def describe_options(title: str, fields: Mapping[str, Option | str]) -> str:
    width = max(shutil.get_terminal_size().columns, 80)
    lines = [f"\n{title}:"]
    for name, field in fields.items():
        head = f"  --{name.replace('_', '-')}"
        text = field if isinstance(field, str) else _explain(field)
        wrapped = textwrap.wrap(text, width, initial_indent=f"{head:<27} ", subsequent_indent=" " * 28)
        lines += wrapped or [head]
    return "\n".join(lines)


def _explain(field: Option) -> str:
    choices = getattr(field, "catalog", None)
    if typing.get_origin(field.kind) is typing.Literal:
        choices = typing.get_args(field.kind)
    words = [field.help, f"One of: {', '.join(choices)}." if choices else ""]
    if field.default not in (None, (), {}):
        default = str(field.default).lower() if isinstance(field.default, bool) else plain(field.default)
        words.append(f"[{default}]".replace("[[", "[").replace("]]", "]"))
    return " ".join(filter(None, words))
