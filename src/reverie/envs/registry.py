"""From an env's id or `module:factory` to something that builds it."""

import importlib.util
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import gymnasium
import torch
from gymnasium.envs.registration import load_env_creator

from reverie.core.errors import ReverieError, install_hint, unknown
from reverie.core.imports import import_module, import_object, is_import_path, is_placeholder, name_of
from reverie.core.sharing import shareable
from reverie.envs.control_tasks import TASKS, Task

FORCE_GYMNASIUM = "gym/"
EXTRA_OF_MODULE = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}
VERSION = re.compile(r"-v\d+$")
KEYWORDS_OF_MAKE = ("max_episode_steps", "disable_env_checker")


class Request(NamedTuple):
    """How an env is wanted. A user's factory is told `num_envs` and `device`, if it has such parameters."""

    num_envs: int
    device: torch.device
    is_explicit: bool = False
    """Whether the user chose `num_envs`. If not, the factory's own default stands."""
    evaluating: bool = False
    counts_games: bool = False
    """Whether `num_envs` counts games, as it does against an opponent, and not their players."""
    info_keys: tuple[str, ...] = ()
    action_masks: bool = True
    load_policy: Callable[[str], Any] | None = None
    """For an env in which saved policies play. A higher layer reads them."""


Factory = Callable[[Request], Any]


def native_twin(name: str, kwargs: dict[str, Any]) -> Task | None:
    """The native version of a plain id, unless an option or a new registration has changed the task."""
    if name not in TASKS or set(kwargs) - {"max_episode_steps"}:
        return None
    spec = gymnasium.registry.get(name)
    untouched = (
        spec and not spec.kwargs and str(spec.entry_point).startswith("gymnasium.envs.classic_control")
    )
    return TASKS[name]() if untouched else None


def is_id(name: str) -> bool:
    """Whether Gymnasium's registry builds it. Its own `module:Id` names the module that registers it."""
    if not is_import_path(name) or VERSION.search(name):
        return True
    module, _, attribute = name.removeprefix(FORCE_GYMNASIUM).partition(":")
    is_factory = callable(getattr(import_module(module), attribute, None))
    return not is_factory and _newest(attribute) is not None


def registered_envs(envs: Iterable[Any]) -> dict[str, Any]:
    """Their entries in Gymnasium's registry. A new process has not run the caller's gymnasium.register."""
    names = [name.removeprefix(FORCE_GYMNASIUM) for name in envs if isinstance(name, str)]
    return {name: gymnasium.registry[name] for name in names if name in gymnasium.registry}


def find_constructor(name: str) -> Any:
    """The class or function that gets the env's options."""
    name = name.removeprefix(FORCE_GYMNASIUM)
    return _entry_point(_registration(name)) if is_id(name) else import_object(name)


def find_factory(name: str, kwargs: dict[str, Any]) -> Factory:
    """A function that builds one env. Its name and options are checked here, before it is called."""
    if is_placeholder(name):
        raise ReverieError(f"The env was the Python {name}. Pass it again from Python, as env=.")
    name = name.removeprefix(FORCE_GYMNASIUM)
    if not is_id(name):
        return bind(import_object(name), kwargs)
    spec = _registration(name)
    name = spec.id
    own = {key: value for key, value in kwargs.items() if key not in KEYWORDS_OF_MAKE}
    _check_keywords(_entry_point(spec), own, name)

    def make(_: Request) -> gymnasium.Env:
        try:
            return gymnasium.make(spec.id, **{"disable_env_checker": True} | kwargs)
        except (TypeError, ValueError, KeyError, ImportError, gymnasium.error.Error) as error:
            cause = str(error).partition(" was raised from the environment creator")[0]
            message = f"Could not build {name} with the options {shareable(kwargs)}: {cause}"
            raise ReverieError(shareable(message, kwargs)) from error

    return make


def bind(factory: Any, kwargs: dict[str, Any]) -> Factory:
    if not callable(factory):
        raise ReverieError(
            "An env is an id, a 'module:factory', a function, a Gymnasium env or vector env, "
            f"or a reverie.Env; not a {type(factory).__name__}."
        )
    _check_keywords(factory, kwargs, name_of(factory))
    signature = inspect.signature(factory)
    wanted = [name for name in ("num_envs", "device") if name in signature.parameters and name not in kwargs]
    try:
        signature.bind(**dict.fromkeys(wanted), **kwargs)
    except TypeError as error:
        raise ReverieError(f"Cannot call {name_of(factory)}: {error}. Give it in env_kwargs.") from error

    def make(request: Request) -> Any:
        passed = {name: getattr(request, name) for name in wanted}
        if "num_envs" in passed and not request.is_explicit:
            default = signature.parameters["num_envs"].default
            passed["num_envs"] = default if isinstance(default, int) else request.num_envs
        return factory(**passed, **kwargs)

    return make


def _registration(name: str) -> Any:
    if is_import_path(name):
        module, _, name = name.partition(":")
        import_module(module)
        name = _newest(name) or name
    if name not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        # It registers Gymnasium's Atari ids when it is imported.
        import_module("ale_py")
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    if newest := _newest(VERSION.sub("", name), str.lower):
        raise ReverieError(f"Unknown env '{name}'. Did you mean '{newest}'?")
    raise unknown("env", name, gymnasium.registry, "Your own is named as package.module:factory.")


def _newest(name: str, fold: Callable[[str], str] = str) -> str | None:
    """The id that `gymnasium.make` takes a name with no version for."""
    ids = [known for known in gymnasium.registry if fold(VERSION.sub("", known)) == fold(name)]
    return max(ids, key=lambda known: gymnasium.registry[known].version or 0, default=None)


def _entry_point(spec: Any) -> Any:
    if callable(spec.entry_point):
        return spec.entry_point
    try:
        return load_env_creator(spec.entry_point)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        for module, extra in EXTRA_OF_MODULE.items():
            if spec.entry_point.startswith(module):
                raise ReverieError(f"{spec.id} needs the '{extra}' extra. {install_hint(extra)}") from error
        raise ReverieError(f"{spec.id} needs a package that is not installed: {error}") from error


def _check_keywords(factory: Any, kwargs: dict[str, Any], name: str) -> None:
    parameters = inspect.signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for key in kwargs:
        if key not in parameters:
            raise unknown(f"option of the env {name}:", key, parameters)
