"""Keeping what an env's code does to the process away from the run, and the other way round."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

import torch

from reverie.core.process_settings import (
    DEFAULT_DTYPE,
    GRADIENTS,
    HANDLERS,
    Setting,
    changes_since,
    read_settings,
)
from reverie.core.stop_signals import interruptible
from reverie.envs.generators import CPU, Generators

T = TypeVar("T")


class Sandbox:
    """A setting that the env changes holds for its own later calls, and for nobody else.

    Reading all the settings costs as much as a small env's step, so only `watch` looks for new changes.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device
        self._own: dict[Setting, Any] = {GRADIENTS: True}
        if DEFAULT_DTYPE.get() != torch.float32:
            self._own[DEFAULT_DTYPE] = DEFAULT_DTYPE.get()
        self._callers: dict[Setting, Any] = {}
        self._callers_generators = Generators(device)
        # NumPy keeps its error handling in a context variable.
        self._context = copy_context()

    def turn_off_gradients(self) -> None:
        self._own[GRADIENTS] = False

    def build(self, function: Callable[..., T], *arguments: Any) -> T:
        """It shares the caller's generators, so that two constructors in a row draw different maps."""
        return self.run(self.watch, function, *arguments, shares_generators=True)

    @interruptible
    def run(self, function: Callable[..., T], *arguments: Any, shares_generators: bool = False) -> T:
        """`function` installs the env's own generators. The caller's come back after it."""
        own, callers = self._own, self._callers
        self._callers_generators.take()
        for setting, value in own.items():
            callers[setting] = setting.get()
            setting.set(value)
        try:
            return self._context.run(function, *arguments)
        finally:
            for setting, value in callers.items():
                if setting is not GRADIENTS:
                    own[setting] = setting.get()
                setting.set(value)
            if not shares_generators:
                self._callers_generators.install()

    def watch(self, function: Callable[..., T], *arguments: Any) -> T:
        """Within `run`."""
        before = read_settings()
        try:
            return function(*arguments)
        finally:
            for setting, earlier, now in changes_since(before):
                if setting in HANDLERS:
                    # A signal must reach the run, whoever's code it meets.
                    setting.set(earlier)
                else:
                    self._callers.setdefault(setting, earlier)
                    self._own[setting] = now
