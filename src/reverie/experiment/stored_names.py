"""Stored settings name parts that may be code to import, or objects that are gone."""

from collections.abc import Mapping
from typing import Any

from reverie.core.coercion import coerce
from reverie.core.errors import ReverieError
from reverie.core.imports import is_import_path, is_placeholder
from reverie.core.options import as_table
from reverie.core.sharing import is_hidden
from reverie.envs.opponents import names_function
from reverie.experiment.config_file import flatten, revived

NAMED_AT_TOP = ("agent", "env", "eval_env")
OPPONENTS = ("opponent", "eval_opponent")


def supply(
    stored: Mapping[str, Any], given: dict[str, Any], *, may_import: bool, prefix: str = ""
) -> tuple[dict[str, Any], list[str]]:
    """Put what the caller gave in place of what no built-in name can rebuild.

    Takes what it uses out of `given`. Returns the settings, and the stored names that will be imported.
    """
    settings = dict(stored)
    imports: list[str] = []
    for key, value in stored.items():
        argument = prefix + key
        if prefix and key == "name":
            # A part's name is dealt with under the part's own argument.
            continue
        if f"learner.{argument}" in given and key not in stored.get("learner", {key}):
            # Dyna and its learner share this part, and it goes by either name.
            given[argument] = given.pop(f"learner.{argument}")
        if key == "env_kwargs":
            settings[key] = revived(value)
            if is_hidden(value):
                settings[key] |= coerce(key, dict[str, Any], given.pop(key, {}))
                refuse_hidden({key: settings[key]})
                refuse_placeholders(settings[key])
            elif _has_placeholder(value):
                settings[key] |= _required(given, argument, "an env option that a file cannot hold")
                refuse_placeholders(settings[key])
            continue
        if key == "reset_options":
            settings[key] = revived(value)
            if _has_placeholder(value) or is_hidden(value):
                settings[key] |= _required(given, argument, "a value that a file cannot hold")
            continue
        is_part = isinstance(value, Mapping)
        is_function = argument in OPPONENTS and (names_function(value) or is_placeholder(value))
        name = value if argument in NAMED_AT_TOP or is_function else None
        if is_part:
            name = value.get("name")
            settings[key], inner = supply(value, given, may_import=may_import, prefix=f"{argument}.")
            imports += inner
        elif is_hidden(value):
            settings[key] = _required(given, argument, "a secret, which a shared file does not hold")
        elif name is None and _has_placeholder(value):
            settings[key] = _required(given, argument, f"the Python {value}")
        if not is_placeholder(name) and not is_import_path(name):
            continue
        if argument in given or is_placeholder(name) or not may_import:
            what = f"the Python {name}" if is_placeholder(name) else f"'{name}', which loading never imports"
            thing = _required(given, argument, what)
            settings[key] = _in_table(settings[key], thing) if is_part else thing
        else:
            imports.append(str(name))
    return settings, imports


def given_as_objects(settings: Mapping[str, Any]) -> list[str]:
    """The options that a run got from Python, and that no command can give it again."""
    return [name for name, value in settings.items() if _has_placeholder(value)]


def refuse_placeholders(env_kwargs: Mapping[str, Any]) -> None:
    """An env would take the placeholder's text for the value itself."""
    for name, value in env_kwargs.items():
        if _has_placeholder(value):
            raise ReverieError(
                f"env_kwargs.{name} was a Python object, which a file cannot hold. "
                f"Pass it again from Python, as env_kwargs={{'{name}': ...}}"
            )


def refuse_hidden(settings: Mapping[str, Any]) -> None:
    for name, value in flatten(settings).items():
        if is_hidden(value):
            raise ReverieError(
                f"{name} is a secret, which a shared file does not hold. "
                f"Give your own, as --{name} VALUE or under that name from Python."
            )


def _in_table(table: dict[str, Any], thing: Any) -> dict[str, Any]:
    """A class or function gets the stored options. An object that is already built has its own."""
    supplied = as_table(thing)
    source = supplied.get("name")
    takes_options = isinstance(source, str | type) or hasattr(source, "__name__")
    return table | supplied if takes_options else supplied


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(flatten(value).values())
    return any(map(_has_placeholder, value)) if isinstance(value, list) else is_placeholder(value)


def _required(given: dict[str, Any], argument: str, what: str) -> Any:
    if argument not in given:
        keyword = f"{argument}=..." if argument.isidentifier() else f"**{{'{argument}': ...}}"
        raise ReverieError(f"This run's {argument} is {what}. Pass it from Python, as {keyword}")
    return given.pop(argument)
