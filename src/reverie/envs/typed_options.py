"""An env's options from the command line: where its constructor wants text, 1.10 stays "1.10"."""

import inspect
from collections.abc import Mapping
from typing import Any

from reverie.core.coercion import Typed, as_declared
from reverie.core.errors import ReverieError
from reverie.core.imports import check_permitted, is_import_path
from reverie.envs import registry
from reverie.envs.suites import suite_of


def keeping_text(env: Any, kwargs: Any) -> Any:
    """`kwargs`, with plain text for each typed word that the env declares as text."""
    if not isinstance(kwargs, Mapping) or not any(isinstance(value, Typed) for value in kwargs.values()):
        return kwargs
    declared = declared_options(env)
    return {name: as_declared(value, declared.get(name)) for name, value in kwargs.items()}


def declared_options(env: Any) -> dict[str, inspect.Parameter]:
    """Nothing if the env cannot be found: opening it says why."""
    if (suite := suite_of(env)) is not None:
        return {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=field.kind)
            for name, field in suite.Config.fields.items()
        }
    try:
        if is_import_path(env):
            check_permitted("env", env)
        return _parameters(registry.find_constructor(env) if isinstance(env, str) else env)
    except (ReverieError, TypeError, ValueError):
        return {}


def _parameters(factory: Any) -> dict[str, inspect.Parameter]:
    """A class that takes any keyword is taken to pass it on to its base."""
    bases = factory.__mro__ if inspect.isclass(factory) else [factory]
    found: dict[str, inspect.Parameter] = {}
    for base in bases:
        own = inspect.signature(base).parameters
        found = dict(own) | found
        if not any(each.kind is each.VAR_KEYWORD for each in own.values()):
            break
    return found
