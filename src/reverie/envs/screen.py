"""Drawing on a machine that has no screen."""

import ctypes.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest import mock


def render_without_screen() -> None:
    """Point SDL and MuJoCo at their screenless back ends. It must run before they are imported."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and not os.environ.get("WAYLAND_DISPLAY"):
        # Under "dummy", highway-env draws nothing.
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        # MuJoCo cannot even be imported with a back end that is not installed.
        os.environ.setdefault("MUJOCO_GL", "osmesa" if _has_osmesa() else "disable")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


@contextmanager
def importing_without_screen() -> Iterator[None]:
    """Simulators choose their back end when they are imported, so the variables can be put back after."""
    with mock.patch.dict(os.environ):
        render_without_screen()
        yield


@cache
def _has_osmesa() -> bool:
    return ctypes.util.find_library("OSMesa") is not None
