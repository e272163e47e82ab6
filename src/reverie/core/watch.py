"""Which Python a step runs, and whether what that Python read has changed since.

A recording holds addresses and constants, and runs no Python. So it must not stand in for a user's code
unasked, and it must be made again once a callback has swapped a tensor, added a hook or set an attribute.
"""

import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from reverie.compile.control import needs_python
from reverie.core.devices import without_collection

TRUSTED = {"reverie", "torch", "numpy", "gymnasium", "numba", "numba_cuda", *sys.stdlib_module_names}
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
UNWATCHED = (
    "reverie.compile.",
    "reverie.core.graphs",
    "reverie.core.watch",
    "reverie.core.records",
    "torch.",
)
GLOBAL_HOOKS = [value for name, value in vars(nn.modules.module).items() if name.endswith("_hooks")]
USERS_CODE = "which is not Reverie's or PyTorch's"
PLAIN = (bool, int, float, str)
_MISSING = object()


class Watch:
    def __init__(self, trusts_users: bool) -> None:
        self._trusts_users = trusts_users
        self._codes: set[CodeType] = set()
        self._owners: dict[int, tuple[Any, set[str]]] = {}
        self._attributes: list[tuple[dict[str, Any], str, Any]] = []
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

    def find_change(self) -> str | None:
        """The name of an attribute that is not as it was."""
        for attributes, name, value in self._attributes:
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
        code, module = frame.f_code, _module_of(frame)
        if code not in self._codes:
            if not self._trusts_users and _is_users(frame):
                # Nothing that comes after it could make the step fit to be recorded.
                sys.settrace(None)
                needs_python(f"it runs {code.co_qualname}, {USERS_CODE}")
                return
            self._codes.add(code)
        if code.co_argcount and code.co_varnames[0] == "self" and module not in sys.stdlib_module_names:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) or not type(owner).__module__.startswith(UNWATCHED):
                self._owners.setdefault(id(owner), (owner, set()))[1].add(code.co_name)

    def remember(self) -> None:
        """Of each object whose methods ran, the attributes that any of the code names."""
        names = {
            name for code in self._codes for name in (*code.co_names, *code.co_consts) if type(name) is str
        }
        seen: set[int] = set()
        for owner, methods in self._owners.values():
            attributes = getattr(owner, "__dict__", {})
            # An instance may be given a method of its own.
            for name in (names & attributes.keys()) | {each for each in methods if not each.startswith("__")}:
                value = attributes.get(name, _MISSING)
                self._attributes.append((attributes, name, value))
                self._remember_contents(value, name, seen)
        for hooks in GLOBAL_HOOKS:
            self._remember_contents(hooks, "the global hooks", seen)
        self._owners.clear()
        self._codes.clear()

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
