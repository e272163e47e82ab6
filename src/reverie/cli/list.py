"""reverie list"""

import importlib.util
from typing import Any

from reverie.agents import AGENTS
from reverie.cli.arguments import Outcome, expect, split
from reverie.core.errors import install_hint, unknown
from reverie.core.parts import PartOption
from reverie.doctor.installation import MODULES_OF_EXTRA
from reverie.envs.control_tasks import TASKS
from reverie.envs.suites import SUITES
from reverie.experiment.features import features_of
from reverie.experiment.presets import presets_of
from reverie.experiment.recipe import choose_agent
from reverie.flows import FLOWS
from reverie.monitor.trackers import WRITERS


def run(words: list[str]) -> Outcome:
    shown = _select(words)
    return Outcome(shown, "\n\n".join(_as_text(name, entries) for name, entries in shown.items()))


def _select(words: list[str]) -> dict[str, dict[str, Any]]:
    operands, options = split(words)
    (section,) = expect(operands, "SECTION", 0)
    for name in options:
        raise unknown("option", name, ["json"])
    data = _catalog()
    if section is not None and section not in data:
        raise unknown("section", section, data)
    return data if section is None else {section: data[section]}


def validate(words: list[str]) -> None:
    _select(words)


def describe(words: list[str]) -> str:
    return f"\nName a section to see it alone: {', '.join(_catalog())}."


def _catalog() -> dict[str, dict[str, Any]]:
    agents = {name: choose_agent(name).source for name in AGENTS}
    parts: dict[str, dict[str, None]] = {"flow": dict.fromkeys(FLOWS), "log_to": dict.fromkeys(WRITERS)}
    for agent in agents.values():
        for kind, field in agent.Config.fields.items():
            if isinstance(field, PartOption):
                parts.setdefault(kind, {}).update(dict.fromkeys(field.catalog))
    return {
        "agents": {name: agent.__doc__.splitlines()[0] for name, agent in agents.items()},
        "features": {name: features_of(agent) for name, agent in agents.items()},
        "parts": {
            kind: [name for name in names if name not in ("auto", "none")] for kind, names in parts.items()
        },
        "envs": {
            "native": list(TASKS),
            "other": ["any Gymnasium id", "gym/ID", "package.module:factory", "bridge/PORT"],
        },
        "suites": {suite.prefix: _describe_suite(suite) for suite in SUITES},
        "presets": {name: list(presets_of(name)) for name in agents},
        "extras": {extra: _state_of(extra, modules) for extra, modules in sorted(MODULES_OF_EXTRA.items())},
    }


def _describe_suite(suite: Any) -> str:
    options = f"; options: {', '.join(suite.Config.fields)}" if suite.Config.fields else ""
    missing = "" if importlib.util.find_spec(suite.module) else " (its extra is missing)"
    return f"such as {suite.prefix}/{suite.example}{options}{missing}"


def _state_of(extra: str, modules: tuple[str, ...]) -> str:
    return "installed" if all(map(importlib.util.find_spec, modules)) else f"missing. {install_hint(extra)}"


def _as_text(title: str, entries: dict[str, Any]) -> str:
    lines = [title.capitalize()]
    for name, entry in entries.items():
        text = entry if isinstance(entry, str) else ", ".join(entry)
        lines.append(f"  {name:<14}{text}")
    return "\n".join(lines)
