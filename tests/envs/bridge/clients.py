"""An engine that a test plays by hand, over a real socket on loopback."""

import json
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import reverie as rv
from benchmarks.godot import reserve_port

WALKER = {"agents": 2, "observations": {"place": {"shape": [1]}}, "discrete": [100]}


def framed(message):
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    return struct.pack("<I", len(body)) + body


def hello(**behaviours):
    return {"type": "hello", "protocol": 1, "behaviours": behaviours or {"walker": WALKER}}


def agent(identity, place=0, behaviour="walker", **fields):
    return {"id": identity, "behaviour": behaviour, "observation": {"place": [place]}} | fields


def step(*agents, **fields):
    return {"type": "step", "agents": list(agents)} | fields


class Client:
    def __init__(self, port, *messages):
        deadline = time.monotonic() + 60
        while True:
            try:
                self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
                break
            except ConnectionRefusedError:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        self.incoming = self.socket.makefile("rb")
        for message in messages:
            self.send(message)

    def send(self, message):
        self.socket.sendall(framed(message))

    def receive(self):
        (length,) = struct.unpack("<I", self.incoming.read(4))
        return json.loads(self.incoming.read(length))

    def close(self):
        self.incoming.close()
        self.socket.close()


def open_bridge(greeting=None, **options):
    """The env, its first engine, and its port."""
    port = reserve_port()
    with ThreadPoolExecutor(1) as threads:
        client = threads.submit(Client, port, greeting or hello())
        return rv.make_env(f"bridge/{port}", **options), client.result(), port
