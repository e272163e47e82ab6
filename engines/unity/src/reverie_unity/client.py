"""The engine's end of the bridge."""

import json
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

HEADER = struct.Struct("<I")
RETRY_SECONDS = 0.2
KEEP_ALIVE_SECONDS = 1.0

Message = dict[str, Any]


class RelayError(Exception):
    """Something that the user can mend."""


class Client:
    def __init__(self, host: str, port: int, patience: float) -> None:
        self._socket = _connect(host, port, patience)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._incoming = self._socket.makefile("rb")
        self._sending = threading.Lock()
        self._busy = False
        self._closed = threading.Event()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def exchange(self, message: Message) -> Message:
        # If Reverie has hung up, its last words may still be there to read.
        with suppress(ConnectionError):
            self._send(message)
        (length,) = HEADER.unpack(self._read(HEADER.size))
        reply: Message = json.loads(self._read(length))
        if reply["type"] == "error":
            raise RelayError(f"Reverie dropped the relay: {reply['message']}.")
        return reply

    @contextmanager
    def keeping_alive(self) -> Iterator[None]:
        """Unity says nothing until some agent asks for a decision, which may take long."""
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def close(self) -> None:
        self._closed.set()
        self._incoming.close()
        self._socket.close()

    def _send(self, message: Message) -> None:
        body = json.dumps(message).encode()
        with self._sending:
            self._socket.sendall(HEADER.pack(len(body)) + body)

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise ConnectionResetError
        return data

    def _keep_alive(self) -> None:
        with suppress(OSError):
            while not self._closed.wait(KEEP_ALIVE_SECONDS):
                if self._busy:
                    self._send({"type": "wait"})


def _connect(host: str, port: int, patience: float) -> socket.socket:
    deadline = time.monotonic() + patience
    while True:
        try:
            return socket.create_connection((host, port))
        except OSError as error:
            if time.monotonic() >= deadline:
                raise RelayError(
                    f"Nothing answers on port {port} of {host} ({error}). "
                    f"Run: reverie train ppo bridge/{port}"
                ) from error
            time.sleep(RETRY_SECONDS)
