"""What an env and its wrappers keep in attributes, such as a curriculum's level or running statistics.

Only what has changed since the env's first reset counts. So a data set is never copied into a checkpoint, and
a port or a simulator's handle never comes back into a process where it means nothing.
"""

import io
import math
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from reverie.envs.frozen import SCALARS, Freezer, Frozen, NotPlain, TooLarge, members_of
from reverie.envs.gym_wrappers import wrappers_of

# In items, where 256 bytes of an array count as one. Small values are copied at the start of each episode.
SMALL = 256
LARGEST = 100_000
MOST_HOLDERS = 200
SAMPLED_NUMBERS = 4096
DESCRIPTIONS = frozenset(
    {"metadata", "_metadata", "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_kwargs"}
)
GENERATORS = ("generator", "random_state", "random", "torch_generator")
Snapshot = dict[str, Frozen]
"""By keys such as `:TimeLimit.env:Corridor.level`, which end with a class and its attribute."""
_ABSENT = object()


class Attributes:
    """Those of the env, of its wrappers, and of the objects of their own packages that they hold."""

    def __init__(self, env: Any, copies: int = 1) -> None:
        self._env = env
        self._most_holders = MOST_HOLDERS * copies
        classes = {kind for layer in wrappers_of(env) for kind in type(layer).__mro__}
        self._is_own: Callable[[type], bool] = cache(
            partial(_is_own, {kind.__module__.partition(".")[0] for kind in classes})
        )
        self._freezer = Freezer(self._is_own)
        self._holders: dict[str, dict[str, Any]] = {}
        """For each one's path: what its attributes were at the start."""
        self._large: set[str] = set()
        self.has_started = False

    def mark_start(self) -> None:
        """Changes count from here."""
        self._freezer = Freezer(self._is_own)
        self._holders = {}
        # Breadth first, so that the limit on holders falls on what lies deepest.
        waiting = deque([("", self._env)])
        for _ in range(LARGEST):
            if not waiting:
                break
            waiting.extend(self._note(*waiting.popleft()))
        for path, holder in self._living_holders():
            for name, value in _members_of(holder).items():
                self._holders[path][name] = self._mark_of(f"{path}.{name}", value)
        self.has_started = True

    def small_changes(self) -> Snapshot:
        changes = {}
        for path, holder in self._living_holders():
            marks = self._holders[path]
            for name, value in _members_of(holder).items():
                mark = marks.get(name, _ABSENT)
                if value is mark or name in DESCRIPTIONS or (key := f"{path}.{name}") in self._large:
                    continue
                try:
                    frozen = self._freezer.freeze(value, SMALL)
                except NotPlain:
                    continue
                except TooLarge:
                    self._large.add(key)
                    continue
                if frozen != mark:
                    changes[key] = frozen
        return changes

    def all_changes(self) -> dict[str, Any]:
        """`lost` names what has changed and cannot be stored, and `opaque` what may have."""
        state: dict[str, Any] = {"small": self.small_changes(), "large": {}, "lost": [], "opaque": []}
        for key, mark, value in self._members():
            try:
                frozen = self._freezer.freeze(value, LARGEST)
            except TooLarge:
                state["lost"] += [key] * (_sample_of(value) != mark)
            except NotPlain:
                if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                    state["lost"].append(key)
                elif not callable(value) and not isinstance(value, np.dtype | ModuleType):
                    state["opaque"].append(key)
            else:
                if key in self._large and ("hash", hash(frozen)) != mark:
                    state["large"][key] = frozen
        return state

    def restore(self, snapshot: Snapshot) -> list[str]:
        """Returns the keys that could not be restored."""
        lost = []
        for key, frozen in snapshot.items():
            path, _, name = key.rpartition(".")
            holder = self._freezer.original(path)
            if holder is None:
                # An object of the first episode may be gone by now.
                lost += [key] * (path not in self._holders)
                continue
            try:
                object.__setattr__(holder, name, self._freezer.thaw(frozen))
            except (NotPlain, AttributeError, RuntimeError, ValueError):
                lost.append(key)
        return lost

    def keep_counting(self, snapshot: Snapshot) -> None:
        """For what was restored before `mark_start`: it has changed, though it may never do so again."""
        for key in snapshot:
            path, _, name = key.rpartition(".")
            self._holders.get(path, {}).pop(name, None)

    def beyond_replay(self, state: dict[str, Any]) -> Snapshot:
        """What a replayed episode leaves wrong: large values, and what several copies of an env share.

        The env's own numbers stay as the replay made them, since they may be times or handles.
        """
        layers = {self._freezer.path_of(layer) for layer in wrappers_of(self._env)}
        found = self.small_changes()
        return state["large"] | {
            key: frozen
            for key, frozen in state["small"].items()
            if frozen != found.get(key, _ABSENT)
            and (key.rpartition(".")[0] not in layers if type(frozen) in SCALARS else frozen[0] == "noted")
        }

    def safe_for_hardware(self, state: dict[str, Any], after_reset: Snapshot) -> Snapshot:
        """Without what the env's own steps have changed: a joint is no longer where it was then."""
        layers = wrappers_of(self._env)
        innermost = f"{self._freezer.path_of(layers[-1])}."
        return {
            key: frozen
            for key, frozen in (state["small"] | state["large"]).items()
            if not key.startswith(innermost)
            or type(frozen) is int
            or _kind_of(frozen) in GENERATORS
            or frozen == after_reset.get(key, _ABSENT)
        }

    def undo_non_finite(self, before: Snapshot) -> None:
        """One NaN would stay in a wrapper's running statistics for good."""
        for key, mark, value in self._members():
            earlier = before.get(key, mark)
            if _is_non_finite(value) and earlier is not _ABSENT and key not in self._large:
                self.restore({key: earlier})

    def _living_holders(self) -> Iterator[tuple[str, Any]]:
        for path in self._holders:
            if (holder := self._freezer.original(path)) is not None:
                yield path, holder

    def _members(self) -> Iterator[tuple[str, Any, Any]]:
        for path, holder in self._living_holders():
            for name, value in list(_members_of(holder).items()):
                if name not in DESCRIPTIONS:
                    yield f"{path}.{name}", self._holders[path].get(name, _ABSENT), value

    def _note(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Returns what lies within the value."""
        if type(value) in SCALARS or self._freezer.path_of(value) is not None:
            return []
        if value is self._env or self._is_own(type(value)):
            if len(self._holders) >= self._most_holders:
                return []
            path += f":{type(value).__name__}"
            self._freezer.note(value, path)
            self._holders[path] = {}
            members = _members_of(value).items()
            return [(f"{path}.{name}", each) for name, each in members if name not in DESCRIPTIONS]
        if not isinstance(value, tuple):
            with suppress(TooLarge, NotPlain):
                # What is not plain is not held on to: the env may count on its being freed.
                if not isinstance(value, list | dict | deque):
                    self._freezer.freeze(value, LARGEST)
                self._freezer.note(value, path)
        if isinstance(value, list | tuple | dict | deque) and len(value) <= self._most_holders:
            items = value.values() if isinstance(value, dict) else value
            return [(f"{path}[{index}]", item) for index, item in enumerate(items)]
        return []

    def _mark_of(self, key: str, value: Any) -> Any:
        try:
            return self._freezer.freeze(value, SMALL)
        except NotPlain:
            return _ABSENT
        except TooLarge:
            self._large.add(key)
        try:
            return "hash", hash(self._freezer.freeze(value, LARGEST))
        except (NotPlain, TooLarge):
            return _sample_of(value)


def names_of(keys: list[str]) -> str:
    names = list(dict.fromkeys(key.rpartition(":")[2] for key in keys))
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _members_of(holder: Any) -> dict[str, Any]:
    """A space keeps nothing but the generator of its samples."""
    members = members_of(holder)
    if Space in type(holder).__mro__:
        return {name: members[name] for name in ("_np_random", "spaces") if name in members}
    return members


def _is_own(packages: set[str], kind: type) -> bool:
    """A library's objects may have insides that only the library understands."""
    if kind is SimpleNamespace:
        return True
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or issubclass(kind, Enum | torch.nn.Module | type):
        return False
    if issubclass(kind, tuple | list | dict | set | deque | np.ndarray | torch.Tensor | str | int | float):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return package in packages or package == "reverie" or not file.startswith(_installed())


@cache
def _installed() -> tuple[str, ...]:
    folders = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    return (*folders, sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def _kind_of(frozen: Frozen) -> str | None:
    if type(frozen) in SCALARS:
        return None
    return _kind_of(frozen[2]) if frozen[0] == "noted" else str(frozen[0])


def _sample_of(value: Any) -> Frozen:
    """Enough to notice most changes of a value that is too large to store."""
    if isinstance(value, np.ndarray):
        places = np.linspace(0, value.size - 1, SAMPLED_NUMBERS, dtype=np.int64)
        return "sample", value.shape, value.flat[places].tobytes()
    return "sample", len(value) if hasattr(value, "__len__") else None


def _is_non_finite(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
        return value.size <= LARGEST and not np.isfinite(value).all()
    return type(value) is float and not math.isfinite(value)
