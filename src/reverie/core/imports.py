"""Names of the form `package.module:Name`."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from reverie.core.errors import ReverieError, unknown

OBJECT_PREFIX = "<object "
_permitted: ContextVar[frozenset[str] | None] = ContextVar("permitted", default=None)


class NotImported(ReverieError):
    """A name was met where it may not be imported."""


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and ":" in name and not is_placeholder(name)


def is_placeholder(name: object) -> bool:
    """Whether a stored name stands for an object that no name can rebuild."""
    return isinstance(name, str) and name.startswith(OBJECT_PREFIX)


@contextmanager
def permitting_only(paths: Iterable[str]) -> Iterator[None]:
    """Within it, a part that is chosen as `module:Name` must be one of `paths`."""
    token = _permitted.set(frozenset(paths))
    try:
        yield
    finally:
        _permitted.reset(token)


def check_permitted(kind: str, path: str) -> None:
    permitted = _permitted.get()
    if permitted is not None and path not in permitted:
        raise NotImported(f"The {kind} is '{path}', which loading never imports. Pass it as {kind}=...")


def import_module(name: str) -> ModuleType:
    if not name or name.startswith(".") or "/" in name:
        raise ReverieError(f"'{name}' is not a module. Write package.module:Name, with dots and no '.py'.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = error.name or ""
        if not f"{name}.".startswith(f"{missing}."):
            raise ReverieError(f"The module '{name}' imports '{missing}', which is not installed.") from error
        parent = missing.rpartition(".")[0]
        folders = getattr(sys.modules[parent], "__path__", []) if parent else None
        known = [module.name for module in pkgutil.iter_modules(folders, f"{parent}." if parent else "")]
        hint = "It must be installed, or lie in the current folder."
        raise unknown("module", missing, known, hint) from error


def import_object(path: str) -> Any:
    module, _, attributes = path.partition(":")
    found: Any = import_module(module)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            known = [name for name in dir(found) if not name.startswith("_")]
            raise unknown(f"name in '{module}':", attribute, known)
        found = getattr(found, attribute)
    return found


def name_of(thing: Any) -> str:
    """How a file refers to a class, function or object: by import path if it has one."""
    if isinstance(thing, str):
        return thing
    module = getattr(thing, "__module__", "")
    name = getattr(thing, "__qualname__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is thing:
        return f"{module}:{name}"
    return f"{OBJECT_PREFIX}{name or type(thing).__qualname__}>"


def is_built_in(kind: type) -> bool:
    """Whether a class is Reverie's own, and not a user's."""
    return getattr(kind, "__module__", "").startswith("reverie.")
