"""Settings as TOML: a user's `--config` file, and a run's `config.toml`."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from reverie.core.coercion import coerce
from reverie.core.errors import ReverieError
from reverie.core.files import user_path, write_text
from reverie.core.imports import OBJECT_PREFIX
from reverie.experiment.migrations import migrate, newest_version

MAX_BYTES = 2**20
# TOML has no null, and to an env the word "none" may be a value of its own.
NONE = "<none>"
# Their names are the env's, and no options of ours.
USERS_TABLES = ("env_kwargs", "reset_options")


def read_config(path: str | Path) -> dict[str, Any]:
    path = user_path(coerce("config", str, path))
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ReverieError(f"{path} is over 1 MiB, which is too large for a settings file.")
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ReverieError(f"Could not read the settings file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ReverieError(f"{path} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ReverieError(f"{path} is not valid TOML: {error}. Write lines such as lr = 1e-4.") from error
    # A file that a user wrote has no version, and takes today's defaults.
    if (version := settings.pop("version", None)) is not None:
        check_version(version, newest_version("config"), path)
        migrate("config", version, settings)
    return settings


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    write_text(path, tomli_w.dumps({"version": newest_version("config"), **settings}))


def check_version(found: object, supported: int, path: Path) -> None:
    if not isinstance(found, int) or not 1 <= found <= supported:
        raise ReverieError(
            f"{path} has format version {found!r}, and this Reverie reads up to {supported}. Upgrade Reverie."
        )


def storable(value: Any) -> Any:
    """`value` as TOML holds it. What it cannot hold becomes a placeholder that names its type."""
    if value is None:
        return NONE
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    if isinstance(value, str):
        return str(value)
    return value if type(value) in (bool, int, float) else f"{OBJECT_PREFIX}{type(value).__name__}>"


def revived(value: Any) -> Any:
    """A stored value with None back in its places."""
    if isinstance(value, dict):
        return {key: revived(item) for key, item in value.items()}
    if isinstance(value, list):
        return [revived(item) for item in value]
    return None if isinstance(value, str) and value == NONE else value


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def differences(before: Mapping[str, Any], after: Mapping[str, Any], ignore: tuple[str, ...]) -> list[str]:
    """Each setting that `before` has and `after` changes, in words. A newer release may add settings."""
    old, new = flatten(before), flatten(after)
    names = [
        *old,
        *(
            name
            for name in new
            if name not in old and name.partition(".")[0] in (*USERS_TABLES, "action_bounds")
        ),
    ]
    return [
        f"{name.removesuffix('.name')} was {old.get(name, 'unset')} and is now {new.get(name, 'unset')}"
        for name in names
        if not {name, name.partition(".")[0]} & set(ignore) and repr(old.get(name)) != repr(new.get(name))
    ]
