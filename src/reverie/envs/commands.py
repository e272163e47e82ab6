"""Reaching into the user's env while it runs: calling a method, and getting or setting an attribute."""

import copy
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from reverie.core.errors import ReverieError, unknown, warn
from reverie.core.imports import is_built_in
from reverie.envs.gym_wrappers import wrappers_of
from reverie.envs.snapshots import LARGEST, NotPlain, Snapshot, Snapshotter, TooLarge
from reverie.envs.wrappers import layer_with

_ABSENT = object()


@dataclass(frozen=True)
class Command:
    verb: Literal["call", "get", "set"]
    name: str
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def is_setting(self) -> bool:
        """Whether it says how the env is to be, so that a new process needs it too."""
        return bool(self.arguments or self.keywords)

    def stored(self) -> Snapshot | None:
        """As a checkpoint holds it. None if its arguments are no plain values."""
        try:
            return _plain_values().capture((self.verb, self.name, self.arguments, self.keywords), LARGEST)
        except (NotPlain, TooLarge):
            return None

    @classmethod
    def of(cls, stored: Snapshot) -> "Command":
        return cls(*_plain_values().rebuild(stored))

    def run_on(self, env: Any) -> Any:
        holder, name = _holder_of(env, self.name)
        # Copies must not come to share a list or an array.
        arguments, keywords = copy.deepcopy((self.arguments, self.keywords))
        if self.verb == "set":
            return setattr(holder, name, *arguments)
        found = getattr(holder, name)
        if self.verb == "get":
            return found
        if not callable(found):
            raise ReverieError(f"The env's {self.name} is no method. Use get or set.")
        return found(*arguments, **keywords)


def _plain_values() -> Snapshotter:
    return Snapshotter(lambda kind: False)


def _holder_of(env: Any, dotted: str) -> tuple[Any, str]:
    """The outermost layer that has it itself: a wrapper that only hands on reads would keep what is set."""
    layers = [*wrappers_of(env), getattr(env, "unwrapped", env)]
    first = dotted.partition(".")[0]
    owners = [layer for layer in layers if inspect.getattr_static(layer, first, _ABSENT) is not _ABSENT]
    owners = owners or [layer for layer in reversed(layers) if hasattr(layer, first)]
    if not owners:
        raise unknown("attribute of the env:", first, _names_in(layers))
    path, _, name = dotted.rpartition(".")
    holder = attrgetter(path)(owners[0]) if path else owners[0]
    if path and not hasattr(holder, name):
        raise unknown(f"attribute of the env's {path}:", name, _names_in([holder]))
    return holder, name


def _names_in(holders: Iterable[Any]) -> set[str]:
    return {name for holder in holders for name in dir(holder) if not name.startswith("_")}


class EnvSettings:
    """The latest command for each name. They bring back what no attribute shows, as a simulator's gravity."""

    def __init__(self, stored: Iterable[Snapshot] = ()) -> None:
        self._by_name = {Command.of(each).name: each for each in stored}

    def note(self, command: Command, stored: Snapshot | None) -> None:
        if command.is_setting:
            self._by_name.pop(command.name, None)
            self._by_name |= {} if stored is None else {command.name: stored}

    def stored(self) -> tuple[Snapshot, ...]:
        return tuple(self._by_name.values())


def repeat(stored: Iterable[Snapshot], env: Any, *, may_call: bool = True) -> None:
    for command in map(Command.of, stored):
        if may_call or command.verb == "set":
            command.run_on(env)


class EnvHandle:
    """Reaches every copy of the env, in workers too. A name may be dotted, as `model.opt.gravity` is."""

    def __init__(self, env: Any, obstacle: str | None = None) -> None:
        self._env = env
        self._obstacle = obstacle

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each copy, and return their results."""
        return self._send(Command("call", name, arguments, keywords))

    def get(self, name: str) -> list[Any]:
        """An attribute of each copy."""
        return self._send(Command("get", name))

    def set(self, name: str, value: Any) -> None:
        """Give an attribute of each copy this value. The env must have it already."""
        self._send(Command("set", name, (value,)))

    def _send(self, command: Command) -> list[Any]:
        if self._env is None or layer_with(self._env, "has_nothing_to_step"):
            raise ReverieError("A callback cannot reach this env: the run has none.")
        if self._obstacle is not None:
            raise ReverieError(f"A callback cannot reach this env: {self._obstacle}.")
        layer = layer_with(self._env, "obey")
        if layer is None and not is_built_in(type(self._env)):
            return [command.run_on(self._env)]
        if layer is None:
            raise ReverieError(
                "A callback cannot reach this env: Reverie steps it natively, or in another program. "
                "For Gymnasium's own code, use the prefix gym/, as in gym/CartPole-v1."
            )
        if command.is_setting and command.stored() is None:
            warn(f"The env's {command.name} is given a Python object, which a resume will not give it again.")
        return list(layer.obey(command))
