"""What an env and its wrappers keep in attributes, such as a curriculum's level or running statistics.

Only what has changed since the env's first reset counts. So a data set is never copied into a checkpoint, and
a port or a simulator's handle never comes back into a process where it means nothing.
"""

import io
import math
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from reverie.envs import snapshots
from reverie.envs.gym_wrappers import wrappers_of
from reverie.envs.snapshots import LARGEST, SCALARS, SMALL, NotPlain, Snapshot, Snapshotter, TooLarge

MOST_HOLDERS = 200
SAMPLED_NUMBERS = 4096
LARGEST_CHECKED_BYTES = 2**28
# A count or a level starts below this. A time, an address or a process id does not.
LARGEST_FIRST_COUNT = 100
DESCRIPTIONS = frozenset(
    {"metadata", "_metadata", "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_kwargs"}
)
GENERATORS = ("generator", "random_state", "random", "torch_generator")
Snapshots = dict[str, Snapshot]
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
        self._snapshotter = Snapshotter(self._is_own)
        self._holders: dict[str, dict[str, Any]] = {}
        """For each one's path: what its attributes were at the start."""
        self._large: set[str] = set()
        self._holding_large: set[str] = set()
        self._history = AttributeHistory({})
        self._after_reset: Snapshots | None = None
        self._stepped: set[str] = set()
        self.has_started = False
        self.first_seed: int | None = None

    def mark_start(self) -> None:
        """Changes count from here."""
        self._snapshotter = Snapshotter(self._is_own)
        self._holders = {}
        # Breadth first, so that the limit on holders falls on what lies deepest.
        waiting = deque([("", self._env, False)])
        for _ in range(LARGEST):
            if not waiting:
                break
            waiting.extend(self._track(*waiting.popleft()))
        for kind in dict.fromkeys(kind for layer in wrappers_of(self._env) for kind in type(layer).__mro__):
            if _is_own(set(), kind) and (path := f"class:{kind.__name__}") not in self._holders:
                self._snapshotter.track(kind, path)
                self._holders[path] = {}
        self._snapshotter.record_baseline()
        for key, _, value in self._members():
            path, _, name = key.rpartition(".")
            self._holders[path][name] = self._baseline_of(key, value)
        self._history = AttributeHistory(self._scan()[1])
        self.has_started = True

    def after_seeded_reset(self, seed: int) -> None:
        """A restore repeats the first one, so its seed is kept."""
        if not self.has_started:
            self.first_seed = seed
            self.mark_start()

    def before_reset(self) -> Snapshots:
        """The small values that have changed."""
        changes, opaque = self._scan()
        self._history.note_episode(changes, opaque)
        self._stepped |= self._changed_since_reset(changes)
        self._after_reset = None
        return changes

    def after_reset(self) -> None:
        """For hardware: to learn which attributes its steps change."""
        self._after_reset = self._scan()[0]

    def small_changes(self) -> Snapshots:
        return self._scan()[0]

    def _changed_since_reset(self, changes: Snapshots) -> set[str]:
        earlier = self._after_reset
        if earlier is None:
            return set()
        return {key for key in changes | earlier if changes.get(key, _ABSENT) != earlier.get(key, _ABSENT)}

    def _scan(self) -> tuple[Snapshots, dict[str, int]]:
        """Also gives the ids of what is not plain."""
        changes, opaque = {}, {}
        for path, holder in self._living_holders():
            baselines = self._holders[path]
            for name, value in _members_of(holder).items():
                baseline = baselines.get(name, _ABSENT)
                if value is baseline or name in DESCRIPTIONS or (key := f"{path}.{name}") in self._large:
                    continue
                try:
                    snapshot = self._snapshotter.capture(value, SMALL)
                except NotPlain:
                    opaque[key] = id(value)
                except TooLarge:
                    self._large.add(key)
                else:
                    if self._snapshotter.has_skipped_large:
                        self._holding_large.add(key)
                    if snapshot != baseline:
                        changes[key] = snapshot
        return changes, opaque

    def dump(self, **extras: Any) -> bytes | None:
        """`lost` names what has changed and cannot be stored. `opaque` has what may have, with its length."""
        if not self.has_started:
            return None
        small, opaque = self._scan()
        state: dict[str, Any] = {"small": small, "large": {}, "lost": [], "opaque": {}, "first": {}}
        tied = self._history.tied(small, opaque)
        state["tied"] = [key for key in tied if _kind_of(small.get(key)) not in GENERATORS]
        state["stepped"] = sorted(self._stepped | self._changed_since_reset(small))
        for key, baseline, value in self._members():
            if type(baseline) in SCALARS:
                state["first"] |= {key: baseline} if key in small else {}
            if key in opaque or key in self._large or key in self._holding_large:
                self._dump_large_or_opaque(state, key, baseline, value)
        return snapshots.dump(state | {"first_seed": self.first_seed} | extras)

    def load(self, state: dict[str, Any]) -> tuple[Snapshots, list[str]]:
        """Restore all that `dump` stored and is portable. Returns it, and the keys that do not come back."""
        stored = state["small"] | state["large"]
        taken = self.portable(state, stored)
        return taken, [*state["lost"], *self.restore(taken), *(key for key in state["tied"] if key in stored)]

    def _dump_large_or_opaque(self, state: dict[str, Any], key: str, baseline: Any, value: Any) -> None:
        try:
            snapshot = self._snapshotter.capture(value, LARGEST)
        except TooLarge:
            state["lost"] += [key] * (_sample_of(value) != baseline)
        except NotPlain:
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                state["lost"].append(key)
            elif not callable(value) and not isinstance(value, np.dtype | ModuleType):
                state["opaque"][key] = _length_of(value)
        else:
            if self._snapshotter.is_beyond_copying(value):
                has_moved = snapshot[1] != key
                state["lost"] += [key] * (not has_moved and _sample_of(value) != baseline)
                state["large"] |= {key: snapshot} if has_moved else {}
            elif snapshot != state["small"].get(key, baseline):
                state["large"][key] = snapshot

    def portable(self, state: dict[str, Any], values: Snapshots) -> Snapshots:
        """Without what belongs to a process or to something that does not come back.

        A pid, a time or a temporary folder shows itself: the same first reset has given it another value.
        """
        tied = set(state["tied"])
        self._history.untie(values.keys() - tied)
        baselines = {key: baseline for key, baseline, _ in self._members()}
        foreign = {key for key, first in state["first"].items() if baselines.get(key, first) != first}
        return {key: snapshot for key, snapshot in values.items() if key not in foreign and key not in tied}

    def restore(self, values: Snapshots) -> list[str]:
        """Returns the keys that could not be restored."""
        lost = []
        for key, snapshot in values.items():
            path, _, name = key.rpartition(".")
            holder = self._snapshotter.original(path)
            if holder is None:
                # An object of the first episode may be gone by now.
                lost += [key] * (path not in self._holders)
                continue
            try:
                assign = setattr if isinstance(holder, type) else object.__setattr__
                assign(holder, name, self._snapshotter.rebuild(snapshot))
            except Exception:
                lost.append(key)
        return lost

    def go_back_to_start(self, keep: Snapshots) -> None:
        """Undo a replay that went wrong, but for what `keep` names."""
        changes = self.small_changes()
        baselines = {
            key: baseline for key, baseline, _ in self._members() if key in changes and key not in keep
        }
        self.restore({key: baseline for key, baseline in baselines.items() if baseline is not _ABSENT})

    def finish_replay(self, state: dict[str, Any]) -> list[str]:
        """Set what a faithful replay has left wrong, as it may what is large or what copies share.

        A new array or object stays as the replay made it, since the simulator may hold it too.
        """
        found = self.small_changes()
        wrong = {
            key: snapshot for key, snapshot in state["small"].items() if snapshot != found.get(key, _ABSENT)
        }
        plain = {key: each for key, each in wrong.items() if type(each) in SCALARS or each[0] == "noted"}
        lengths = {key: _length_of(value) for key, _, value in self._members() if key in state["opaque"]}
        return [
            *self.restore(self.portable(state, plain | state["large"])),
            *(key for key in wrong if key in state["tied"] and type(wrong[key]) in (int, float, str)),
            *(key for key, length in lengths.items() if length != state["opaque"][key]),
        ]

    def safe_for_hardware(self, state: dict[str, Any]) -> Snapshots:
        """The wrappers' state, and of the env's own only what no step changes: a joint may have moved."""
        unwrapped = f"{self._snapshotter.path_of(wrappers_of(self._env)[-1])}."
        unsafe = {*state["stepped"], *state["tied"]}
        safe = {}
        for key, snapshot in (state["small"] | state["large"]).items():
            first = state["first"].get(key)
            is_count = type(first) in (int, float) and abs(first) <= LARGEST_FIRST_COUNT
            is_between_episodes = key in state["small"] and key not in unsafe
            is_plain = is_count if type(snapshot) in SCALARS else snapshot[0] == "noted"
            is_in_wrapper = not key.startswith(unwrapped)
            if is_in_wrapper or _kind_of(snapshot) in GENERATORS or (is_plain and is_between_episodes):
                safe[key] = snapshot
        return safe

    def keep_counting(self, state: dict[str, Any], restored: Snapshots) -> None:
        """For what was restored before `mark_start`: it has changed, though it may never do so again."""
        for key in restored:
            path, _, name = key.rpartition(".")
            self._holders.get(path, {})[name] = state["first"].get(key, _ABSENT)
        self._snapshotter.forget_contents()
        self._stepped = set(state["stepped"])

    def undo_non_finite(self, before: Snapshots) -> None:
        """One NaN would stay in running statistics for good. A helper that holds one goes back whole."""
        members = [
            (key, baseline, value) for key, baseline, value in self._members() if key not in self._large
        ]
        layers = {self._snapshotter.path_of(layer) for layer in wrappers_of(self._env)}
        spoiled = {key for key, _, value in members if _is_non_finite(value)}
        helpers = {key.rpartition(".")[0] for key in spoiled} - layers
        for key, baseline, value in members:
            is_statistic = key.rpartition(".")[0] in helpers and isinstance(value, int | float | np.ndarray)
            if (key in spoiled or is_statistic) and (earlier := before.get(key, baseline)) is not _ABSENT:
                self.restore({key: earlier})

    def _living_holders(self) -> Iterator[tuple[str, Any]]:
        for path in self._holders:
            if (holder := self._snapshotter.original(path)) is not None:
                yield path, holder

    def _members(self) -> Iterator[tuple[str, Any, Any]]:
        for path, holder in self._living_holders():
            for name, value in _members_of(holder).items():
                if name not in DESCRIPTIONS:
                    yield f"{path}.{name}", self._holders[path].get(name, _ABSENT), value

    def _track(self, path: str, value: Any, is_item: bool) -> list[tuple[str, Any, bool]]:
        """Returns what lies within the value."""
        if type(value) in SCALARS or self._snapshotter.path_of(value) is not None:
            return []
        if value is self._env or self._is_own(type(value)):
            if len(self._holders) >= self._most_holders:
                return []
            path += f":{type(value).__name__}"
            self._snapshotter.track(value, path)
            self._holders[path] = {}
            members = _members_of(value).items()
            return [(f"{path}.{name}", each, False) for name, each in members if name not in DESCRIPTIONS]
        if not isinstance(value, tuple):
            try:
                self._snapshotter.capture(value, SMALL)
            except TooLarge:
                self._snapshotter.track(value, path)
            except NotPlain:
                # It is held on to only for the container around it: the env may count on its being freed.
                if is_item or isinstance(value, list | dict | deque):
                    self._snapshotter.track(value, path)
            else:
                self._snapshotter.track(value, path)
        if isinstance(value, list | tuple | dict | deque) and len(value) <= self._most_holders:
            items = tuple(value.values() if isinstance(value, dict) else value)
            return [(f"{path}[{index}]", item, True) for index, item in enumerate(items)]
        return []

    def _baseline_of(self, key: str, value: Any) -> Any:
        try:
            snapshot = self._snapshotter.capture(value, SMALL)
        except NotPlain:
            return _ABSENT
        except TooLarge:
            self._large.add(key)
            try:
                return self._snapshotter.capture(value, LARGEST)
            except (NotPlain, TooLarge):
                return _sample_of(value)
        if not self._snapshotter.is_beyond_copying(value):
            return snapshot
        self._large.add(key)
        return _sample_of(value)


class AttributeHistory:
    """What past episodes tell about which attributes are safe to restore.

    It sees those that have changed, and the ids of the opaque ones, which cannot be stored.
    """

    def __init__(self, opaque: dict[str, int]) -> None:
        self._values: dict[str, Any] = {}
        self._opaque = opaque
        self._has_seen_an_episode = False
        self._has_seen_a_reset = False
        self._always_replaced: set[str] = set()
        self._companions: dict[str, set[str]] = {}
        """For each attribute: the opaque ones that were replaced in every episode in which it changed."""

    def note_episode(self, values: dict[str, Any], opaque: dict[str, int]) -> None:
        replaced = self._replaced(opaque)
        self._companions |= self._companions_now(values, replaced)
        self._always_replaced = self._always(replaced)
        self._has_seen_a_reset = self._has_seen_an_episode
        self._has_seen_an_episode = True
        self._values, self._opaque = values, opaque

    def tied(self, values: dict[str, Any], opaque: dict[str, int]) -> list[str]:
        """Those that only ever changed with something that is replaced now and then, and cannot be stored.

        A cache's key, or a flag that a file is open, must not come back without the data or the file.
        """
        replaced = self._replaced(opaque)
        companions = self._companions | self._companions_now(values, replaced)
        always = self._always(replaced)
        return [key for key, others in companions.items() if others - always]

    def untie(self, keys: set[str]) -> None:
        """For those that an earlier process has seen change by themselves."""
        self._companions |= {key: set() for key in keys}

    def _always(self, replaced: set[str]) -> set[str]:
        """Those that every reset has replaced. The first came before anything was tracked."""
        if not self._has_seen_an_episode:
            return set()
        return self._always_replaced & replaced if self._has_seen_a_reset else replaced

    def _replaced(self, opaque: dict[str, int]) -> set[str]:
        return {key for key, identity in opaque.items() if self._opaque.get(key) != identity}

    def _companions_now(self, values: dict[str, Any], replaced: set[str]) -> dict[str, set[str]]:
        changed = [key for key, value in values.items() if self._values.get(key, _ABSENT) != value]
        return {key: self._companions.get(key, replaced) & replaced for key in changed}


def without_generators(values: Snapshots) -> Snapshots:
    return {key: snapshot for key, snapshot in values.items() if _kind_of(snapshot) not in GENERATORS}


def names_of(keys: list[str]) -> str:
    names = list(dict.fromkeys(key.rpartition(":")[2] for key in keys))
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _members_of(holder: Any) -> dict[str, Any]:
    """A space keeps nothing but the generator of its samples. Of a class, only numbers count."""
    members = snapshots.members_of(holder)
    if isinstance(holder, type):
        return {
            name: each for name, each in members.items() if type(each) in (int, float) and name[:2] != "__"
        }
    if Space in type(holder).__mro__:
        return {name: members[name] for name in ("_np_random", "spaces") if name in members}
    return members


def _is_own(packages: set[str], kind: type) -> bool:
    """A library's objects may have insides that only the library understands."""
    if kind is SimpleNamespace:
        return True
    # A type that is written in C may name no module, as that of Box2D's pointers does not.
    package = getattr(kind, "__module__", "builtins").partition(".")[0]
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


def _kind_of(snapshot: Snapshot) -> str | None:
    if type(snapshot) in SCALARS:
        return None
    return _kind_of(snapshot[2]) if snapshot[0] == "noted" else str(snapshot[0])


def _sample_of(value: Any) -> Snapshot:
    """Enough to notice a change of a value that is too large to store."""
    if isinstance(value, torch.Tensor) and value.is_cpu and value.dtype != torch.bfloat16:
        value = value.detach().numpy()
    if not isinstance(value, np.ndarray) or value.dtype.hasobject or not value.size:
        return "sample", _length_of(value)
    if value.nbytes <= LARGEST_CHECKED_BYTES and not isinstance(value, np.memmap):
        return "sample", value.shape, zlib.crc32(value.ravel("K").view(np.uint8).data)
    places = np.linspace(0, value.size - 1, SAMPLED_NUMBERS, dtype=np.int64)
    return "sample", value.shape, value.flat[places].tobytes()


def _length_of(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple | dict | set | deque) else None


def _is_non_finite(value: Any) -> bool:
    if isinstance(value, list | deque):
        return any(map(_is_non_finite, tuple(value)))
    if isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
        return not np.isfinite(value).all()
    return type(value) is float and not math.isfinite(value)
