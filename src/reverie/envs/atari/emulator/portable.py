"""Marks the functions that a back end compiles, and leaves them plain Python.

Such a function must mean the same in Python and in Numba, so its integers stay within 63 bits, and it widens
what it reads from a narrow array with `int64`.
"""

import hashlib
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
MARKED: dict[Callable[..., Any], bool] = {}
"""Each function, and whether it is copied into its callers."""


def compiled(function: Function) -> Function:
    MARKED[function] = False
    return function


def inlined(function: Function) -> Function:
    MARKED[function] = True
    return function


def register(overload: Callable[..., Any], target: str, stand_ins: dict[Any, Any], **options: Any) -> None:
    """Offer the marked functions to a compiler. It asks for one only if its cache has no kernel."""

    def offer(function: Callable[..., Any], is_inlined: bool) -> None:
        # A callee inherits `forceinline` unless it is set.
        @overload(function, jit_options=options | {"forceinline": is_inlined}, strict=False)
        def implementation(*args: Any, **kwargs: Any) -> Callable[..., Any]:
            _announce(target)
            return stand_ins.get(function, function)

    for function, is_inlined in MARKED.items():
        offer(function, is_inlined)


@cache
def _announce(target: str) -> None:
    message = f"Compiling the Atari emulator for {target}. It takes up to a minute or two, and is cached."
    print(message, file=sys.stderr, flush=True)


@cache
def digest_of_sources() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def cached(jit: Callable[..., Any], kernel: Callable[..., Any], **options: Any) -> Any:
    # Numba's cache watches only a kernel's own file, so the kernel's name gets a digest of all of them.
    kernel.__qualname__ += "_" + digest_of_sources()
    try:
        return jit(kernel, cache=True, **options)
    except RuntimeError:
        warnings.warn(
            "The Atari emulator cannot be cached. Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
        return jit(kernel, **options)
