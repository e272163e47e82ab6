"""Options that an agent and one of its parts both have, such as `epsilon` and `noise.epsilon`.

Either name sets both, and a contradiction is refused.
"""

from collections.abc import Mapping
from typing import Any

from reverie.core.errors import ReverieError
from reverie.core.options import Options, as_table, nest, plain
from reverie.core.parts import Part
from reverie.explore.noise import EpsilonGreedy
from reverie.storage.prioritized import PrioritizedReplay

# Each option's part, and its name there.
IN_PARTS = {
    "epsilon": ("noise", "epsilon"),
    "priority_alpha": ("storage", "alpha"),
    "priority_beta": ("storage", "beta"),
}


def reconcile(config: Any) -> None:
    """While a config is being built, give both names of each option one value."""
    for name, (kind, inner) in config.aliases.items():
        choice = getattr(config, kind, None)
        if name not in config.fields or choice is None or not _shares_options(choice):
            continue
        value = choice.resolved().get(inner, "none")
        if value != "none" and name in config.given and inner not in choice.options:
            # The option that was set holds over a subclass's own default.
            table = choice.as_table() | {inner: plain(config.given[name])}
            vars(config)[kind] = config.fields[kind].validate(kind, table)
        elif value != "none":
            adopt(config, name, f"{kind}.{inner}", value)


def adopt(config: Options, name: str, alias: str, value: Any) -> None:
    """Give an option the value that it has under its `alias`."""
    field = config.fields[name]
    value = field.validate(alias, value)
    if name in config.given and field.record(config.given[name]) != field.record(value):
        raise contradiction(name, field.record(config.given[name]), alias, field.record(value))
    vars(config)[name] = value


def overruled(
    config: type[Options], settings: Mapping[str, Any], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """A preset's or a file's `settings`, without those that `changes` set under their other name."""
    kept = dict(settings)
    for name, (kind, inner) in getattr(config, "aliases", {}).items():
        if nest(as_table(changes.get(kind, {}))).get(inner) not in (None, "none"):
            kept.pop(name, None)
        if name in changes and inner in (table := nest(as_table(kept.get(kind, {})))):
            kept[kind] = {key: value for key, value in table.items() if key != inner}
    return kept


def contradiction(name: str, value: Any, alias: str, other_value: Any) -> ReverieError:
    return ReverieError(
        f"{name} and {alias} are one setting, but one is {value} and the other {other_value}. "
        "Set only one of them."
    )


def _shares_options(choice: Part) -> bool:
    """Another part may mean something else by the same word."""
    return isinstance(choice.source, type) and issubclass(choice.source, EpsilonGreedy | PrioritizedReplay)
