"""docs/api.md, from the source's own text, so that it does not depend on the version of Python."""

import re
from pathlib import Path

import griffe
from griffe import ParameterKind

from manual.api_contents import SECTIONS
from manual.text import listed, page, quoted, table
from reverie.agents import AGENTS
from reverie.experiment.recipe import choose_agent

SOURCE = Path(__file__).parent.parent / "src"
INTRODUCTION = """\
These are all the public names, and their public members. Use them as `rv.NAME` after `import reverie as rv`.
Anything else, other than in `reverie.testing` and `reverie.envs.atari`, is internal and may change.
[Options](options.md) has the keywords that `**options` stands for, and the
[glossary](glossary.md) explains slot, tick, flow and carry."""
AGENT_CLASSES = """\
Each is an [`Agent`](#agent), and is built as `PPO(spec, config)` or by [`make_agent`](#make_agent). A config
object, such as `PPOConfig(gamma=0.9)`, may stand wherever an agent's name does."""
STARS = {ParameterKind.var_positional: "*", ParameterKind.var_keyword: "**"}


def api_page() -> str:
    package = griffe.load("reverie", search_paths=[SOURCE], allow_inspection=False)
    blocks = ["# API", INTRODUCTION]
    for section in SECTIONS:
        module = package[section.module.removeprefix("reverie.")]
        blocks += [f"## {section.heading}", section.guide]
        for name, members in section.names.items():
            blocks += _entry(_defined(module[name]), members.split())
    return page([*blocks, "## Built-in agents", AGENT_CLASSES, _agent_table()])


def _defined(thing: griffe.Object | griffe.Alias) -> griffe.Object:
    """What an imported name or an inherited member stands for."""
    return thing.final_target if isinstance(thing, griffe.Alias) else thing


def _entry(thing: griffe.Object, members: list[str]) -> list[str]:
    call = ""
    if isinstance(thing, griffe.Function):
        call = f"`{thing.name}{_signature(thing)}`"
    elif "__init__" in members:
        call = f"`{thing.name}({_parameters(thing['__init__'])})`"
    listed_members = [_defined(thing[name]) for name in members if name != "__init__"]
    self_evident = [member for member in listed_members if member.is_attribute and not member.docstring]
    rows = [_member(member) for member in listed_members if member not in self_evident]
    attributes = ""
    if self_evident:
        attributes = f"It {'also ' if rows else ''}has {listed(quoted(each.name for each in self_evident))}."
    return [f"### {thing.name}", call, _prose(thing), table(["Member", "Is"], rows), attributes]


def _prose(thing: griffe.Object) -> str:
    """Its docstring, with the lines that describe options as a list."""
    if thing.docstring is None:
        raise ValueError(f"{thing.path} is public, so it needs a docstring.")
    return re.sub(r"^(?=`\w+`: )", "- ", thing.docstring.value, flags=re.MULTILINE)


def _member(member: griffe.Object) -> list[str]:
    shown = member.name + _signature(member) if isinstance(member, griffe.Function) else member.name
    return [f"`{shown}`", _prose(member)]


def _signature(function: griffe.Function) -> str:
    returns = str(function.returns)
    # A bar would end a table's cell.
    is_shown = returns not in ("None", "Any") and "|" not in returns
    return f"({_parameters(function)})" + (f" -> {returns}" if is_shown else "")


def _parameters(function: griffe.Function) -> str:
    words: list[str] = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is ParameterKind.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        if parameter.kind in STARS:
            words.append(STARS[parameter.kind] + parameter.name)
        else:
            words.append(parameter.name if parameter.required else f"{parameter.name}={parameter.default}")
    return ", ".join(words)


def _agent_table() -> str:
    rows = []
    for name in AGENTS:
        agent = choose_agent(name).source
        rows.append([f"`{agent.__name__}`", f"`{agent.Config.__name__}`", f"[`{name}`](options.md#{name})"])
    return table(["Class", "Config", "Name and options"], rows)
