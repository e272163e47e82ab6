"""A connection to Ray: one of our own that stays on this machine, or the user's cluster."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType

import psutil

from reverie.core.errors import ReverieError, require
from reverie.core.state import overriding

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 5.0
EXIT_SECONDS = 5.0
# Despite its name, the first one makes Ray take loopback for its own address on every system.
LOOPBACK_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
START_HINT = "It needs a short path that it can write to, which the variable RAY_TMPDIR can name."
JOIN_HINT = (
    "Run this on a machine of the cluster, with the address that `ray start --head` printed; "
    "or set ray_address to none, and Ray starts on this machine."
)


@contextmanager
def connected(address: str | None, cpus: int | None = None) -> Iterator[ModuleType]:
    """Yields `ray`, connected to `address`, or without one to a Ray of `cpus` cores that stops on exit.

    A process that is connected already keeps its connection, whatever the arguments.
    """
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    with ExitStack() as stack:
        stack.callback(_disconnect, ray)
        with _process_settings_kept():
            if address is None:
                _start(ray, cpus)
            else:
                _join(ray, address)
        yield ray


@contextmanager
def loopback_only() -> Iterator[None]:
    """Nodes of Ray that start within it listen on loopback, and ask no other address anything."""
    ray = require("ray", "ray")
    with ExitStack() as stack:
        stack.enter_context(_variables_kept())
        os.environ.update(LOOPBACK_VARIABLES)
        # Ray read the variable when it was imported.
        stack.enter_context(overriding(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and the reports off, this server asks the clouds' metadata addresses.
        stack.enter_context(overriding(ray._private.node.Node, "start_api_server", lambda *_, **__: None))
        yield


def _start(ray: ModuleType, cpus: int | None) -> None:
    try:
        with loopback_only():
            # A TPU that Ray detects, it looks up at a metadata address. "local" overrides RAY_ADDRESS.
            ray.init(
                "local",
                num_cpus=cpus,
                resources={"TPU": 0},
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
    except OSError as error:
        raise ReverieError(f"Ray could not start on this machine ({error}). {START_HINT}") from error


def _join(ray: ModuleType, address: str) -> None:
    try:
        found = address
        if address == "auto":
            found = ray._private.services.get_ray_address_from_environment(address, None)
        host, port = _host_and_port(found)
        # Ray itself would keep trying for many minutes.
        socket.create_connection((host, port), CONNECT_SECONDS).close()
        with ExitStack() as stack:
            stack.enter_context(overriding(ray._private.ray_constants, "NUM_REDIS_GET_RETRIES", 1))
            if host in (LOOPBACK, "localhost", "::1"):
                stack.enter_context(loopback_only())
            ray.init(found, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise ReverieError(f"Cannot join a Ray cluster at '{address}' ({error}). {JOIN_HINT}") from error


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        raise ReverieError(f"ray_address must be HOST:PORT or 'auto', not '{address}'. {JOIN_HINT}")
    return host.strip("[]"), int(port)


def _disconnect(ray: ModuleType) -> None:
    """Ray's shutdown does not wait for workers, and one that is busy would outlive the run."""
    processes = []
    node = ray._private.worker._global_node
    for started in node.all_processes.values() if node is not None else ():
        for info in started:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(info.process.pid)
                processes += [process, *process.children(recursive=True)]
    ray.shutdown()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, EXIT_SECONDS)


@contextmanager
def _process_settings_kept() -> Iterator[None]:
    """`ray.init` sets variables, and takes over SIGTERM, at which a run must still save."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _variables_kept():
            yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _variables_kept() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
