"""Which Python a step runs, and whether what that Python read has changed since.

A recording holds addresses and constants, and runs no Python. So it must not stand in for a user's code
unasked, and it must be made again once a callback has swapped a tensor, added a hook or set an attribute.
"""

import dis
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from operator import is_
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from reverie.compile.control import needs_python
from reverie.core.devices import without_collection

TRUSTED = {"reverie", "torch", "numpy", "gymnasium", "numba", "numba_cuda", *sys.stdlib_module_names}
# It puts functions of its own into `typing`, which PyTorch's backward pass uses.
TRUSTED.add("typing_extensions")
# What runs under these is no part of the step: import hooks, and whatever shows a warning.
ASIDE = ("importlib", "_frozen_importlib", "warnings")
# These call users' parts and hooks. What other libraries call is their own business.
CALLERS = (
    "reverie.",
    "torch.nn.",
    "torch.autograd",
    "torch.amp.",
    "torch.utils._contextlib",
    "torch._tensor",
)
# What these keep changes all the time, and no recording depends on it.
UNWATCHED = tuple(
    f"reverie.{name}" for name in ("compile.", "core.graphs", "core.watch", "core.records", "core.metrics")
)
GLOBAL_HOOKS = [value for name, value in vars(nn.modules.module).items() if name.endswith("_hooks")]
USERS_CODE = "which is not Reverie's or PyTorch's"
PLAIN = (bool, int, float, str)
_MISSING = object()


class Watch:
    def __init__(self, trusts_users: bool) -> None:
        self._trusts_users = trusts_users
        self._codes: set[CodeType] = set()
        self._owners: dict[int, tuple[Any, set[CodeType]]] = {}
        self._kinds: list[tuple[Any, type]] = []
        self._namespaces: list[tuple[Mapping[str, Any], int, set[str], dict[str, Any]]] = []
        """Of each object and class: its attributes, their number, the names that count, and their values."""
        self._contents: list[tuple[Any, str, list[Any]]] = []
        self._tensors: list[tuple[Tensor, str, int, tuple[bool, bool] | None]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        tracer = sys.gettrace()
        # A finaliser would pass for a part of the step.
        with without_collection():
            sys.settrace(self._see_call)
            try:
                yield
            finally:
                sys.settrace(tracer)

    def remember(self) -> None:
        """Of each object whose methods ran, and of its classes, the attributes that the code may read."""
        anywhere = {name for code in self._codes for name in _names_in(code)}
        self._kinds = [(owner, type(owner)) for owner, _ in self._owners.values()]
        classes = {
            each for _, kind in self._kinds for each in kind.__mro__ if not _is_library(each.__module__)
        }
        holders = [(kind, anywhere) for kind in classes]
        for owner, methods in self._owners.values():
            # A user's own counter must not count, just because some other object has one of that name.
            has_own_state = not self._trusts_users and type(owner).__module__.partition(".")[0] not in TRUSTED
            holders.append(
                (owner, set().union(*map(_read_from_self, methods)) if has_own_state else anywhere)
            )
        seen: set[int] = set()
        for holder, names in holders:
            attributes = getattr(holder, "__dict__", {})
            named = {name: attributes[name] for name in names & attributes.keys()}
            self._namespaces.append((attributes, len(attributes), names, named))
            for name, value in named.items():
                self._remember_contents(value, name, seen)
        for hooks in GLOBAL_HOOKS:
            self._remember_contents(hooks, "the global hooks", seen)
        self._owners.clear()
        self._codes.clear()

    def find_change(self) -> str | None:
        """The name of an attribute that is not as it was."""
        for owner, kind in self._kinds:
            if type(owner) is not kind:
                return "__class__"
        for attributes, size, names, named in self._namespaces:
            if len(attributes) != size and (added := (names & attributes.keys()) - named.keys()):
                return min(added)
            for name, value in named.items():
                now = attributes.get(name, _MISSING)
                if now is not value and not _is_same(now, value):
                    return name
        for container, name, items in self._contents:
            if len(container) != len(items) or (items and not all(map(is_, _items(container), items))):
                return name
        for tensor, name, address, learns in self._tensors:
            if tensor.data_ptr() != address or (learns is not None and _learning_of(tensor) != learns):
                return name
        return None

    def _see_call(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        is_method = (code.co_argcount and code.co_varnames[0] == "self") or "self" in code.co_freevars
        owner = frame.f_locals.get("self") if is_method else None
        if code not in self._codes:
            # A recording sees one round of a loop, which only Reverie's own flows allow for.
            is_trusted = self._trusts_users and not hasattr(type(owner), "runs_loops")
            if not is_trusted and _is_users(frame):
                # Nothing that comes after it could make the step fit to be recorded.
                sys.settrace(None)
                cause = "a method of your own flow" if self._trusts_users else USERS_CODE
                needs_python(f"it runs {code.co_qualname}, {cause}")
                return
            self._codes.add(code)
        module = type(owner).__module__
        if isinstance(owner, nn.Module) or not (_is_library(module) or module.startswith(UNWATCHED)):
            self._owners.setdefault(id(owner), (owner, set()))[1].add(code)

    def _remember_contents(self, value: Any, name: str, seen: set[int]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            learns = _learning_of(value) if isinstance(value, nn.Parameter) else None
            self._tensors.append((value, name, value.data_ptr(), learns))
        elif isinstance(value, dict | list):
            self._contents.append((value, name, list(_items(value))))
            for item in _items(value):
                self._remember_contents(item, name, seen)


def _names_in(code: CodeType) -> list[str]:
    """Its own name too, since an instance may be given a method of its own."""
    return [code.co_name, *code.co_names, *(each for each in code.co_consts if type(each) is str)]


@cache
def _read_from_self(code: CodeType) -> set[str]:
    """`nn.Module` reads its private attributes in other ways too."""
    names = {code.co_name, *(name for name in _names_in(code) if name.startswith("_"))}
    for before, instruction in pairwise(dis.get_instructions(code)):
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if loaded == ("self",) and instruction.opname.endswith(("_ATTR", "_METHOD")):
            names.add(instruction.argval)
    return names


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _items(container: dict[Any, Any] | list[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (type(before) in PLAIN and type(now) is type(before) and now == before)


def _learning_of(weight: Tensor) -> tuple[bool, bool]:
    return weight.requires_grad, bool(weight._backward_hooks)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users(frame: FrameType) -> bool:
    module = _module_of(frame)
    if module.partition(".")[0] in TRUSTED or module.startswith("namedtuple_"):
        return False
    if any(getattr(signal.getsignal(each), "__code__", None) is frame.f_code for each in signal.Signals):
        return False
    caller = frame.f_back
    while caller is not None and _module_of(caller).partition(".")[0] in sys.stdlib_module_names:
        if _module_of(caller).startswith(ASIDE):
            return False
        caller = caller.f_back
    return caller is not None and _module_of(caller).startswith(CALLERS)
