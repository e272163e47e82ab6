"""Snapshots of plain Python values, as nested tuples that can be compared and stored. Nothing is pickled."""

import base64
import json
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

SCALARS = frozenset({type(None), bool, int, float, str})
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
ARRAYS = (np.ndarray, np.generic)
# Sizes are in items. These many bytes of an array, or numbers of a flat list, cost as much to copy as one.
BYTES_PER_ITEM, NUMBERS_PER_ITEM = 256, 16
SMALL = 256
LARGEST = 100_000
DEEPEST = 24
# A class that is made in another way has more to it than its attributes.
BARE = (object.__new__, SimpleNamespace.__new__)
Snapshot = Any
_ENCODE = json.JSONEncoder(default=np.ndarray.tolist, check_circular=False).encode


class NotPlain(Exception):
    """A value that cannot be copied, or cannot be built again."""


class TooLarge(Exception):
    """A value has more items than were allowed."""


class Snapshotter:
    """A tracked value is rebuilt in place, since other attributes or a simulator may share it."""

    def __init__(self, is_own: Callable[[type], bool]) -> None:
        self._is_own = is_own
        """Whether the objects of a class are no more than their attributes."""
        self._originals: dict[str, Callable[[], Any]] = {}
        self._paths: dict[int, str] = {}
        self._first: dict[str, Any] = {}
        """What each tracked value held: its contents or, if they are large, their hash."""
        self._huge: set[str] = set()
        self._is_brief = False
        self.has_skipped_large = False
        """Whether the last small copy took a large tracked value as a mere reference."""
        self._room = 0

    def track(self, value: Any, path: str) -> None:
        try:
            self._originals[path] = weakref.ref(value)
        except TypeError:
            self._originals[path] = lambda: value
        self._paths[id(value)] = path

    def record_baseline(self) -> None:
        """From now on, a tracked value that holds what it holds now is copied as a mere reference."""
        # Those that were tracked last lie within the others.
        for path in reversed(self._originals):
            value = self.original(path)
            if self._is_own(type(value)) or isinstance(value, type):
                continue
            try:
                self._first[path] = self._first_contents(value)
            except TooLarge:
                self._huge.add(path)
            except Exception:
                continue

    def _first_contents(self, value: Any) -> Any:
        try:
            self._allow(SMALL)
            return self._contents(value, 0)
        except TooLarge:
            self._allow(LARGEST)
            return hash(self._contents(value, 0))

    def _allow(self, most_items: int) -> None:
        self._room = most_items
        self._is_brief = most_items <= SMALL
        self.has_skipped_large = False

    def forget_contents(self) -> None:
        """From now on, each tracked value is copied with its contents."""
        self._first = {path: 0 if type(first) is int else None for path, first in self._first.items()}

    def is_beyond_copying(self, value: Any) -> bool:
        return self.path_of(value) in self._huge

    def path_of(self, value: Any) -> str | None:
        path = self._paths.get(id(value))
        return path if path is not None and self._originals[path]() is value else None

    def original(self, path: str) -> Any:
        return self._originals[path]() if path in self._originals else None

    def capture(self, value: Any, most_items: int) -> Snapshot:
        self._allow(most_items)
        try:
            return self._capture(value, 0)
        except TooLarge:
            raise
        except Exception as error:
            raise NotPlain from error

    def _spend(self, items: int) -> None:
        self._room -= items
        if self._room < 0:
            raise TooLarge

    def _capture(self, value: Any, depth: int) -> Snapshot:
        if type(value) in SCALARS:
            return value
        if depth > DEEPEST:
            raise NotPlain
        path = self.path_of(value)
        if path is None:
            return self._contents(value, depth + 1)
        if path not in self._first:
            # An object whose attributes are looked after one by one, or something that cannot be copied.
            return "noted", path, None
        first = self._first[path]
        if type(first) is int and self._is_brief:
            self.has_skipped_large = True
            return "noted", path, None
        contents = self._contents(value, depth + 1)
        is_as_it_was = hash(contents) == first if type(first) is int else contents == first
        return "noted", path, None if is_as_it_was else contents

    def _each(self, container: Any, depth: int) -> tuple[Snapshot, ...]:
        self._spend(len(container) // NUMBERS_PER_ITEM)
        # In one go, since a thread of the env may be adding to it.
        values = tuple(container)
        if SCALARS.issuperset(map(type, values)):
            return values
        self._spend(len(values))
        return tuple([self._capture(each, depth) for each in values])

    def _contents(self, value: Any, depth: int) -> Snapshot:
        kind = type(value)
        name = kind.__name__
        if isinstance(value, ARRAYS) and value.dtype.kind not in "OVT":
            self._spend(value.nbytes // BYTES_PER_ITEM)
            form = "number" if isinstance(value, np.generic) else "array"
            return form, value.dtype.str, value.shape, value.tobytes()
        if SEQUENCES.get(name) is kind:
            return name, self._each(value, depth)
        if MAPPINGS.get(name) is kind:
            return name, *self._pairs(value, depth)
        if kind is defaultdict:
            factory = next((key for key, each in FACTORIES.items() if each is value.default_factory), None)
            return name, *self._pairs(value, depth), factory
        if kind is deque:
            return name, self._each(value, depth), value.maxlen
        if kind is bytes:
            self._spend(len(value) // BYTES_PER_ITEM)
            return name, value
        if kind is timedelta:
            return name, value.days, value.seconds, value.microseconds
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            self._spend(value.nbytes // BYTES_PER_ITEM)
            data = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            return "tensor", str(value.dtype), tuple(value.shape), data, str(value.device)
        return self._object(value, depth)

    def _pairs(self, mapping: Any, depth: int) -> tuple[Snapshot, Snapshot]:
        self._spend(len(mapping) // NUMBERS_PER_ITEM)
        mapping = mapping.copy()
        return self._each(mapping, depth), self._each(mapping.values(), depth)

    def _object(self, value: Any, depth: int) -> Snapshot:
        kind = type(value)
        if kind is np.random.Generator:
            return "generator", _ENCODE(value.bit_generator.state)
        if kind is np.random.RandomState:
            return "random_state", _ENCODE(value.get_state(legacy=False))
        if kind is random.Random:
            return "random", value.getstate()
        if kind is torch.Generator:
            return "torch_generator", value.get_state().numpy().tobytes(), str(value.device)
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return "weights", self._capture(value.state_dict(), depth)
        named = (getattr(kind, "__module__", ""), kind.__qualname__)
        if _find_class(*named) is not kind:
            raise NotPlain
        if isinstance(value, date):
            return "date", named, value.isoformat()
        if isinstance(value, PurePath):
            return "path", named, str(value)
        if isinstance(value, Enum):
            return "enum", named, self._capture(value.value, depth)
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return "named_tuple", named, self._each(value, depth)
        if self._is_own(kind) and kind.__new__ in BARE and not hasattr(kind, "__del__"):
            return "object", named, self._capture(members_of(value), depth)
        raise NotPlain

    def rebuild(self, snapshot: Snapshot) -> Any:
        if type(snapshot) in SCALARS:
            return snapshot
        if snapshot[0] != "noted":
            return self._build(snapshot)
        _, path, contents = snapshot
        original = self.original(path)
        if original is None and contents is None:
            raise NotPlain
        if contents is None:
            contents = self._first.get(path)
            if type(contents) is not tuple or self.capture(original, LARGEST) == snapshot:
                return original
        if contents[0] == "weights" and original is not None:
            original.load_state_dict(self.rebuild(contents[1]))
            return original
        if isinstance(original, defaultdict):
            contents = ("dict", *contents[1:3])
        return _refilled(original, self._build(contents))

    def _build(self, snapshot: Snapshot) -> Any:
        match snapshot:
            case ("array" | "number") as form, dtype, shape, data:
                array = np.frombuffer(data, dtype).reshape(shape).copy()
                return array if form == "array" else array[()]
            case name, items if name in SEQUENCES:
                return SEQUENCES[name](map(self.rebuild, items))
            case name, keys, values if name in MAPPINGS:
                return MAPPINGS[name](
                    dict(zip(map(self.rebuild, keys), map(self.rebuild, values), strict=True))
                )
            case "defaultdict", keys, values, str(factory):
                return defaultdict(FACTORIES[factory], self._build(("dict", keys, values)))
            case "deque", items, longest:
                return deque(map(self.rebuild, items), longest)
            case "bytes", data:
                return data
            case "timedelta", days, seconds, microseconds:
                return timedelta(days, seconds, microseconds)
            case "date", named, text if kind := _find_class(*named):
                return kind.fromisoformat(text)
            case "path", named, text if (kind := _find_class(*named)) and issubclass(kind, PurePath):
                return kind(text)
            case "tensor", dtype, shape, data, device:
                held = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
                return held.view(getattr(torch, dtype.removeprefix("torch."))).reshape(shape).to(device)
            case "enum", named, value if (kind := _find_class(*named)) and issubclass(kind, Enum):
                return kind(self.rebuild(value))
            case "named_tuple", named, items if kind := _find_class(*named):
                return kind._make(map(self.rebuild, items))
            case "object", named, members if (kind := _find_class(*named)) and self._is_own(kind):
                built = kind.__new__(kind)
                for name, value in self.rebuild(members).items():
                    object.__setattr__(built, name, value)
                return built
        return _build_generator(snapshot)


def _build_generator(snapshot: Snapshot) -> Any:
    built: Any
    match snapshot:
        case ("generator" | "random_state") as form, text:
            state = json.loads(text)
            bits = getattr(np.random, state["bit_generator"])()
            if form == "generator":
                bits.state = state
                return np.random.Generator(bits)
            built = np.random.RandomState(bits)
            built.set_state(state)
        case "random", state:
            built = random.Random()
            built.setstate(state)
        case "torch_generator", data, device:
            built = torch.Generator(device)
            built.set_state(torch.from_numpy(np.frombuffer(data, np.uint8).copy()))
        case _:
            raise NotPlain
    return built


def _refilled(original: Any, new: Any) -> Any:
    """`original` with the contents of `new`, if it can hold them."""
    if not isinstance(original, type(new)):
        return new
    if isinstance(new, np.ndarray | torch.Tensor):
        if (original.shape, original.dtype) != (new.shape, new.dtype):
            return new
        if isinstance(new, torch.Tensor):
            original.detach().copy_(new)
        elif original.flags.writeable:
            original[...] = new
    elif isinstance(new, list | deque):
        original.clear()
        original.extend(new)
    elif isinstance(new, dict | set):
        original.clear()
        original.update(new)
    elif isinstance(new, np.random.Generator):
        original.bit_generator.state = new.bit_generator.state
    elif isinstance(new, np.random.RandomState):
        original.set_state(new.get_state(legacy=False))
    elif isinstance(new, random.Random):
        original.setstate(new.getstate())
    elif isinstance(new, torch.Generator):
        original.set_state(new.get_state())
    else:
        return new
    return original


def members_of(holder: Any) -> dict[str, Any]:
    if hasattr(holder, "__dict__"):
        return dict(vars(holder))
    slots = [name for kind in type(holder).__mro__ for name in getattr(kind, "__slots__", ())]
    return {name: getattr(holder, name) for name in slots if hasattr(holder, name)}


def _find_class(module: str, name: str) -> Any:
    """It imports nothing."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def dump(snapshot: Any) -> bytes:
    """As bytes, which a checkpoint keeps outside its size-limited header."""
    return json.dumps(snapshot, default=lambda data: {"$bytes": base64.b64encode(data).decode()}).encode()


def load(data: bytes) -> Any:
    return _with_tuples(json.loads(data))


def _with_tuples(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(_with_tuples, value))
        case {"$bytes": text}:
            return base64.b64decode(text)
        case dict():
            return {key: _with_tuples(item) for key, item in value.items()}
    return value
