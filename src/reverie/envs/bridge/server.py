"""The sockets. An engine sends one message and waits for its reply, so neither side can run ahead."""

import ipaddress
import math
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from reverie.core.errors import ReverieError, warn
from reverie.envs.bridge.messages import TOKEN_VARIABLE
from reverie.envs.bridge.wire import MAX_MESSAGE_BYTES, Malformed, Message, Reader, encode

MAX_CONNECTIONS = 256
HELLO_SECONDS = 10.0
SENDING_SECONDS = 10.0
READ_BYTES = 2**20
MESSAGES_A_POLL = 64


class Link:
    """One connection. It has a deadline only while it is the engine's turn to speak."""

    def __init__(self, connection: socket.socket, name: str, deadline: float) -> None:
        self.socket = connection
        self.name = name
        self.reader = Reader()
        self.deadline = deadline
        self.greeted = False
        self.awaits_reply = False
        self.closed = False


class Server:
    def __init__(self, host: str, port: int, token: str, timeout: float | None) -> None:
        self.timeout = timeout or math.inf
        self.links: list[Link] = []
        self._listener = _listen(host, port, token)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def poll(self, seconds: float) -> Iterator[tuple[Link, Message]]:
        """Sleep until there is something to read, and give the messages that are whole by then."""
        deadline = min((link.deadline for link in self.links), default=math.inf)
        events = self._selector.select(max(min(seconds, deadline - time.monotonic()), 0.0))
        for key, _ in events:
            if key.data is None:
                self._accept()
            elif (message := self._read(key.data)) is not None:
                yield key.data, message
        # What came while the learner was busy has been read by now, so the wait was not the engine's fault.
        now = time.monotonic()
        for link in [link for link in self.links if link.deadline <= now]:
            limit = self.timeout if link.greeted else min(self.timeout, HELLO_SECONDS)
            self.drop(link, f"it sent no whole message for {limit:g} s")

    def reply(self, link: Link, message: Message) -> None:
        if link.closed:
            return
        try:
            link.socket.settimeout(min(self.timeout, SENDING_SECONDS))
            link.socket.sendall(encode(message))
        except OSError as error:
            self.drop(link, f"a reply could not be sent ({error})")
            return
        link.socket.setblocking(False)
        link.awaits_reply = False
        link.deadline = time.monotonic() + self.timeout
        self._selector.register(link.socket, selectors.EVENT_READ, link)

    def drop(self, link: Link, cause: str) -> None:
        warn(f"Dropped the engine at {link.name}: {cause}. Any episodes of its are abandoned.")
        self._hang_up(link, {"type": "error", "message": cause})

    def close(self) -> None:
        for link in list(self.links):
            self._hang_up(link, {"type": "close"})
        self._selector.close()
        self._listener.close()

    def _accept(self) -> None:
        try:
            connection, address = self._listener.accept()
        except OSError:
            return
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        deadline = time.monotonic() + min(self.timeout, HELLO_SECONDS)
        link = Link(connection, f"{address[0]}:{address[1]}", deadline)
        self.links.append(link)
        self._selector.register(connection, selectors.EVENT_READ, link)
        if len(self.links) > MAX_CONNECTIONS:
            self.drop(link, f"the bridge takes at most {MAX_CONNECTIONS} connections")

    def _read(self, link: Link) -> Message | None:
        try:
            for _ in range(MESSAGES_A_POLL):
                message = self._next_message(link)
                if not link.greeted or message.get("type") != "wait":
                    self._hold(link)
                    return message
                link.deadline = time.monotonic() + self.timeout
        except BlockingIOError:
            pass
        except OSError:
            self.drop(link, "it disconnected")
        except Malformed as error:
            self.drop(link, str(error))
        return None

    def _next_message(self, link: Link) -> Message:
        while True:
            data = link.socket.recv(min(link.reader.missing, READ_BYTES))
            if not data:
                raise ConnectionResetError
            if link.greeted:
                # A large message fills the socket, and cannot go on until the learner comes to read it.
                link.deadline = time.monotonic() + self.timeout
            if (message := link.reader.feed(data)) is not None:
                return message

    def _hold(self, link: Link) -> None:
        """Nothing more is read from it until it has its reply."""
        link.greeted = link.awaits_reply = True
        link.reader.limit = MAX_MESSAGE_BYTES
        link.deadline = math.inf
        self._selector.unregister(link.socket)

    def _hang_up(self, link: Link, farewell: Message) -> None:
        if link.closed:
            return
        link.closed = True
        self.links.remove(link)
        if not link.awaits_reply:
            self._selector.unregister(link.socket)
        with link.socket, suppress(OSError):
            link.socket.setblocking(False)
            link.socket.send(encode(farewell))
            # Closing on unread bytes would reset the connection, and could lose the farewell.
            link.socket.shutdown(socket.SHUT_WR)
            link.socket.recv(READ_BYTES)


def _listen(host: str, port: int, token: str) -> socket.socket:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise ReverieError(f"host must be an IP address of this machine, not {host!r}.") from None
    if not address.is_loopback and not token:
        raise ReverieError(
            f"Other machines can reach {host}, so the bridge needs a token there. "
            f"Put one in the variable {TOKEN_VARIABLE}, here and for the engine."
        )
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(address), port), family=family, backlog=MAX_CONNECTIONS)
    except OSError as error:
        raise ReverieError(f"The bridge cannot listen on port {port} of {host}: {error.strerror}.") from error
    listener.setblocking(False)
    return listener
