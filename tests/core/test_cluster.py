import ipaddress
import os
import signal
import socket
import time

import psutil
import pytest

from reverie.core.cluster import connected
from reverie.core.errors import ReverieError

ray = pytest.importorskip("ray")


def is_loopback(address):
    found = ipaddress.ip_address(address.ip)
    return (getattr(found, "ipv4_mapped", None) or found).is_loopback


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.long
def test_a_local_ray_stays_on_loopback_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    variables = dict(os.environ)
    handler = signal.getsignal(signal.SIGTERM)
    me = psutil.Process()
    others = set(me.children(recursive=True))
    # An earlier test's download may have left its connection open.
    older_ends = {found.laddr for found in me.net_connections("inet")}

    class Busy:
        def pid(self):
            return os.getpid()

        def work(self):
            time.sleep(600)

    with connected(None, cpus=1) as module:
        assert module is ray
        assert ray.cluster_resources()["CPU"] == 1
        actor = ray.remote(Busy).remote()
        worker = psutil.Process(ray.get(actor.pid.remote()))
        actor.work.remote()
        with connected("127.0.0.1:1"):
            pass
        assert ray.is_initialized()
        assert signal.getsignal(signal.SIGTERM) == handler
        started = set(me.children(recursive=True)) - others
        assert worker in started
        sockets = [found for process in [me, *started] for found in process.net_connections("inet")]
        sockets = [found for found in sockets if found.laddr not in older_ends]
        assert any(found.status == psutil.CONN_LISTEN for found in sockets)
        ends = [end for found in sockets for end in (found.laddr, found.raddr) if end]
        assert [end for end in ends if not is_loopback(end)] == []
        assert not any(part.endswith("dashboard.py") for process in started for part in process.cmdline())
    assert not ray.is_initialized()
    assert not [process for process in started if is_alive(process)]
    assert dict(os.environ) == variables


def test_a_ray_that_cannot_start_is_named(tmp_path, monkeypatch):
    # Ray's sockets lie there, and a socket's path has about 100 bytes at most.
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("long" * 25)))
    others = set(psutil.Process().children(recursive=True))
    with (
        pytest.raises(ReverieError, match=r"Ray could not start.*path length.*RAY_TMPDIR"),
        connected(None, 1),
    ):
        pass
    assert not ray.is_initialized()
    assert not list(filter(is_alive, set(psutil.Process().children(recursive=True)) - others))


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with (
            pytest.raises(ReverieError, match=f"Cannot join a Ray cluster at '{address}'"),
            connected(address),
        ):
            pass
    assert not ray.is_initialized()


@pytest.mark.parametrize("address", ["", "head", "ray://127.0.0.1:10001", "127.0.0.1:99999"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ReverieError, match="HOST:PORT"), connected(address):
        pass
