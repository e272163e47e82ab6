"""A message on the wire: its length in four bytes, least significant first, and then a JSON object."""

import json
import reprlib
import struct
from typing import Any

HEADER = struct.Struct("<I")
MAX_HELLO_BYTES = 2**16
MAX_MESSAGE_BYTES = 2**26
MAX_NAME_LENGTH = 128
KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}

Message = dict[str, Any]


class Malformed(Exception):
    """What a client did wrong. It is dropped, and the run goes on."""


def encode(message: Message) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return HEADER.pack(len(body)) + body


class Reader:
    """Puts messages together from bytes as they come, and never holds more than one."""

    def __init__(self) -> None:
        self.limit = MAX_HELLO_BYTES
        self._buffer = bytearray()
        self._length: int | None = None

    @property
    def missing(self) -> int:
        """The most bytes that `feed` may be given."""
        return (HEADER.size if self._length is None else self._length) - len(self._buffer)

    def feed(self, data: bytes) -> Message | None:
        self._buffer += data
        if self.missing:
            return None
        whole, self._buffer = self._buffer, bytearray()
        if self._length is not None:
            self._length = None
            return _parse(whole)
        (length,) = HEADER.unpack(whole)
        if not 0 < length <= self.limit:
            raise Malformed(f"it announced a message of {length:,} bytes, where 1 to {self.limit:,} may come")
        self._length = length
        return None


def _parse(body: bytearray) -> Message:
    try:
        message = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise Malformed(f"a message is not JSON in UTF-8 ({error})") from None
    return dict(expect(message, dict, "a message"))


def expect(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise Malformed(f"{what} must be {KINDS[kind]}, not {quoted(value)}")
    return value


def only(table: Any, known: tuple[str, ...], what: str) -> Message:
    """A misspelt field would otherwise be a silent default."""
    for key in expect(table, dict, what):
        if key not in known:
            raise Malformed(f"{what} has the field {quoted(key)}, which is none of {', '.join(known)}")
    return dict(table)


def whole(value: Any, low: int, high: int, what: str) -> int:
    """Some engines write every number as a float."""
    if type(value) not in (int, float) or not low <= value <= high or value != int(value):
        raise Malformed(f"{what} must be a whole number from {low:,} to {high:,}, not {quoted(value)}")
    return int(value)


def name_in(value: Any, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME_LENGTH or not value.isprintable():
        raise Malformed(f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters, not {quoted(value)}")
    return value


def quoted(value: Any) -> str:
    """Short, and with no control characters for a terminal or a log."""
    return reprlib.repr(value)
