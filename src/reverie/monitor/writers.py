"""`metrics.csv` and TensorBoard's events. Both are derived from the recorder's rows."""

import csv
import io
import struct
import time
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from reverie.core.errors import warn
from reverie.core.files import WriteError, write_text, writing
from reverie.core.status import COUNTERS
from reverie.monitor.recorder import Row

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
WORD = 0xFFFFFFFF
CASTAGNOLI = 0x82F63B78
CHECKSUM_MASK = 0xA282EAD8


class MetricFiles:
    """A file that cannot be written is written whole with a later row. The rows are in checkpoints too."""

    def __init__(self, folder: Path) -> None:
        self._writers = (CsvWriter(folder), TensorBoardWriter(folder))
        self._behind: set[CsvWriter | TensorBoardWriter] = set(self._writers)
        self._has_warned = False

    def update(self, rows: list[Row]) -> None:
        for writer in self._writers:
            try:
                (writer.rewrite if writer in self._behind else writer.update)(rows)
                self._behind.discard(writer)
            except WriteError as error:
                self._behind.add(writer)
                if not self._has_warned:
                    self._has_warned = True
                    warn(f"{error} The run goes on, and tries again with each new row.")

    def catch_up(self, rows: list[Row]) -> None:
        """The last try, when the run ends."""
        for writer in self._behind:
            try:
                writer.rewrite(rows)
            except WriteError as error:
                warn(f"{error} It lacks the latest rows, which a resume writes from the checkpoint.")


class CsvWriter:
    """One column a metric. A cell is empty where nothing was measured."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.csv"
        self._columns: list[str] = []
        self._written = 0

    def rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*COUNTERS, *(name for row in rows for name in row)]))
        header = {name: escape_formula(name) for name in self._columns}
        write_text(self.path, self._lines([header, *rows]))
        self._written = len(rows)

    def update(self, rows: list[Row]) -> None:
        """Bring the file up to date after the last of `rows` was added or changed."""
        if len(rows) != self._written + 1 or not set(rows[-1]) <= set(self._columns):
            self.rewrite(rows)
            return
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._lines(rows[-1:]))
        self._written += 1

    def _lines(self, rows: list) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()


class TensorBoardWriter:
    PATTERN = "events.out.tfevents.*.reverie"

    def __init__(self, folder: Path) -> None:
        self.path = folder / self.PATTERN.replace("*", str(time.time_ns() // 1000))
        self._last: Row = {}

    def rewrite(self, rows: list[Row]) -> None:
        for earlier in self.path.parent.glob(self.PATTERN):
            with writing(earlier):
                earlier.unlink()
        self._append([], version="brain.Event:2")
        self._append(rows)
        self._last = rows[-1] if rows else {}

    def update(self, rows: list[Row]) -> None:
        row = rows[-1]
        if row["steps"] == self._last.get("steps"):
            # The last row was added to. Appending only the news keeps the file that TensorBoard has open.
            news = {name: value for name, value in row.items() if value != self._last.get(name)}
            row = news | {"steps": row["steps"]}
        self._append([row])
        self._last = rows[-1]

    def _append(self, rows: list[Row], version: str | None = None) -> None:
        # The protocol buffers alone: PyTorch's SummaryWriter adds a thread and a slow import.
        from tensorboard.compat.proto.event_pb2 import Event

        events = [Event(wall_time=time.time(), file_version=version)] if version else []
        for row in rows:
            event = Event(wall_time=time.time(), step=row["steps"])
            for name, value in row.items():
                if name != "steps":
                    event.summary.value.add(tag=name, simple_value=value)
            events.append(event)
        with writing(self.path), self.path.open("ab") as file:
            file.write(b"".join(_framed(event.SerializeToString()) for event in events))


def escape_formula(cell: Any) -> Any:
    """A spreadsheet would run text such as "=SUM(A1)", so it gets an apostrophe first."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()


def _framed(data: bytes) -> bytes:
    """As a TFRecord. Importing TensorBoard's writer of these takes longer than a small run's learning."""
    length = struct.pack("<Q", len(data))
    return length + _masked_checksum(length) + data + _masked_checksum(data)


def _masked_checksum(data: bytes) -> bytes:
    table = _crc32c_table()
    crc = WORD
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= WORD
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + CHECKSUM_MASK) & WORD)


@cache
def _crc32c_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(entry >> 1) ^ (CASTAGNOLI if entry & 1 else 0) for entry in table]
    return table
