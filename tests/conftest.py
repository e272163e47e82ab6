import ctypes.util
import os
import socket
from collections import Counter
from pathlib import Path

import pytest
import torch

from reverie.core.graphs import GRAPH_KINDS
from reverie.envs.screen import render_without_screen
from tests.stand_in_devices import TapedGraph

render_without_screen()
# Not the user's own cache. It is kept from one run to the next, which makes the next one quicker.
os.environ.setdefault("REVERIE_CACHE", str(Path(__file__).parent.parent / ".pytest_cache" / "reverie"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI a skip is a failure, since it hides a missing install step."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"Skipped, which CI does not allow: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A stride that divides no axis of a matrix meets every value of each."""
    seen = Counter()
    for item in items:
        if (matrix := item.get_closest_marker("matrix")) and not item.get_closest_marker("long"):
            if seen[item.function] % matrix.kwargs["every"]:
                item.add_marker(pytest.mark.long)
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cheaply(request):
    """Options that leave a short run few ticks and nothing to compile. A matrix's long cases get none."""
    return {} if request.node.get_closest_marker("long") else {"capture": False, "num_envs": 8}


@pytest.fixture
def only_loopback(monkeypatch):
    """For clients of public services: a request that misses its stand-in fails before it is sent."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"The test tried to reach {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def osmesa():
    if ctypes.util.find_library("OSMesa") is None:
        pytest.skip("rendering without a screen needs: apt-get install libosmesa6")


@pytest.fixture
def taped_graphs(monkeypatch):
    """With capture=True, the CPU then has graphs too."""
    monkeypatch.setitem(GRAPH_KINDS, "cpu", TapedGraph)
