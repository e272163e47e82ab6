"""The settings that all the code in a process shares, and that any of it may change."""

import _signal  # type: ignore[import-not-found]
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _default_device() -> torch.device | None:
    """PyTorch's getter is slow, and a default device is a function mode."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else None


def _working_folder() -> str | None:
    """None once an env has removed the folder that it worked in."""
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:
        return None


def _enter(folder: str | None) -> None:
    if folder is not None:
        with suppress(FileNotFoundError):
            os.chdir(folder)


def _set_filters(filters: list[Any]) -> None:
    warnings.filters[:] = filters  # type: ignore[index]


def _handler_of(number: int) -> Setting:
    """`signal.getsignal` spends microseconds on an enum. None is a handler that C code set."""
    return Setting(
        partial(_signal.getsignal, int(number)),
        lambda handler: signal.signal(number, signal.SIG_DFL if handler is None else handler),
    )


GRADIENTS = Setting(torch.is_grad_enabled, torch._C._set_grad_enabled)
DEFAULT_DTYPE = Setting(torch.get_default_dtype, torch.set_default_dtype)
HANDLERS = (_handler_of(signal.SIGINT), _handler_of(signal.SIGTERM))
SETTINGS = (
    GRADIENTS,
    DEFAULT_DTYPE,
    Setting(_default_device, torch.set_default_device),
    Setting(torch.get_num_threads, torch.set_num_threads),
    Setting(torch._C._get_deterministic_algorithms, torch._C._set_deterministic_algorithms),
    Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    Setting(_working_folder, _enter),
    Setting(partial(getattr, sys, "stdout"), partial(setattr, sys, "stdout")),
    Setting(partial(getattr, sys, "stderr"), partial(setattr, sys, "stderr")),
    Setting(lambda: list(warnings.filters), _set_filters),
    *HANDLERS,
)


def read_settings() -> list[Any]:
    return [setting.get() for setting in SETTINGS]


def changes_since(before: list[Any]) -> list[tuple[Setting, Any, Any]]:
    """Each setting that differs, with its earlier value and its present one."""
    now = read_settings()
    if now == before:
        return []
    return [each for each in zip(SETTINGS, before, now, strict=True) if each[1] != each[2]]


@contextmanager
def keeping_settings() -> Iterator[None]:
    before = read_settings()
    try:
        yield
    finally:
        for setting, earlier, _ in changes_since(before):
            setting.set(earlier)


@contextmanager
def in_float32() -> Iterator[None]:
    """Agents and storages make their tensors so, whatever default an env's module set on import."""
    before = DEFAULT_DTYPE.get()
    DEFAULT_DTYPE.set(torch.float32)
    try:
        yield
    finally:
        DEFAULT_DTYPE.set(before)
