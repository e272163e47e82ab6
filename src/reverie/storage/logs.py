"""A plant's log, from a CSV file or a DataFrame: a row for each step, and columns that the user names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.coercion import TRUTH, literal
from reverie.core.errors import ReverieError
from reverie.core.options import Option, Options, option
from reverie.core.tables import CsvTable, Decimal, Dialect, TableReader, find_places, lacks_columns, tidy

MOST_ROWS = 20_000_000
MOST_BYTES = 4 * 2**30
ROWS_AT_ONCE = 2**15
# What pandas shows for a missing value in a column of objects.
MISSING = ("<NA>", "None", "NaT", "nan")
Cells = list[str] | np.ndarray


class NamesOption(Option):
    """A column's name may hold spaces, so only a comma or a list parts two of them."""

    def validate(self, name: str, value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            value = literal(value) if value.startswith("[") else value
            value = value.split(",") if isinstance(value, str) else value
        names = [value] if isinstance(value, int | float) else value or ()
        return tuple(tidy(str(each)) for each in names)


class NameOption(Option):
    def validate(self, name: str, value: Any) -> str | None:
        names = [*value] if isinstance(value, list | tuple) else [value]
        if len(names) != 1:
            raise ReverieError(f"{name} is one column, not {len(names)}.")
        return None if names[0] in (None, "none") else tidy(str(names[0]))


class Columns(Options):
    obs: Any = NamesOption((), "The columns of the observation, in the env's order.")
    action: Any = NamesOption((), "Those of the action that was taken on it.")
    reward: Any = NameOption(None, "What that action earned.")
    episode: Any = NameOption(None, "A label. Where it changes, a new episode begins.")
    terminated: Any = NameOption(None, "Whether the action ended the episode for good, as a failure does.")
    cost: Any = NameOption(None, "What the action cost, for cost_limit.")
    time: Any = NameOption(None, "Numbers or ISO 8601 times. They must rise, and a pause breaks the episode.")
    discrete: bool | None = option(
        None, "With no env: whether the actions are choices; by default if they are a few whole numbers."
    )
    decimal: Decimal = option("auto", "The file's decimal mark.")
    encoding: str | None = option(None, "The file's encoding, if it is no Unicode or Windows-1252.")

    def check(self) -> None:
        if self.given and not (self.obs and self.action):
            raise ReverieError("Name at least the obs and the action.")
        names = [*self.obs, *self.action]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ReverieError(f"{twice[0]} is named twice in the obs and the action.")
        if self.time in self.numbers:
            raise ReverieError(f"{self.time} is the time, so it cannot be anything else too.")

    @property
    def numbers(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.obs, *self.action, self.reward, self.cost])))

    @property
    def spellings(self) -> dict[str, list[str]]:
        """As the table reader takes them, with a column of numbers last."""
        names = filter(None, [self.episode, self.time, self.terminated, *self.numbers])
        return {name: [name.casefold()] for name in names}


@dataclass
class Log:
    """The named columns as numbers, with NaN for an empty cell."""

    columns: Columns
    table: CsvTable
    lines: np.ndarray
    values: dict[str, np.ndarray]
    episodes: np.ndarray
    """A number for each row's label, or -1 where it has none."""

    def matrix(self, names: tuple[str, ...]) -> np.ndarray:
        return np.stack([self.values[name] for name in names], axis=1)

    def fault(self, row: int, cause: str) -> ReverieError:
        return self.table.fault(int(self.lines[row]), cause)


def is_frame(source: Any) -> bool:
    """As pandas and Polars have them."""
    return hasattr(source, "columns") and hasattr(source, "to_numpy")


def read_log(source: Any, columns: Columns) -> Log:
    """From a file's path, a DataFrame, or a dict of columns."""
    dialect = Dialect(columns.decimal, columns.encoding, "columns.", minds_case=True)
    if isinstance(source, Path):
        reader = TableReader(source, columns.spellings, {}, dialect, MOST_BYTES)
        table, blocks = reader.table, _blocks_of_file(reader)
    else:
        table = CsvTable("The table", ",", dialect, line_word="row")
        blocks = _blocks_of_frame(source, columns, table)
    labels: dict[str, int] = {"": -1}
    lines, episodes = [], []
    parts: dict[str, list[np.ndarray]] = {
        name: [] for name in filter(None, [*columns.numbers, columns.terminated, columns.time])
    }
    for numbers, cells in blocks:
        lines.append(np.asarray(numbers))
        _check_size(table, sum(map(len, lines)))
        own = _as_texts(cells[columns.episode]) if columns.episode else ["all"] * len(numbers)
        episodes.append(np.array([labels.setdefault(text.strip(), len(labels)) for text in own], np.int32))
        for name, values in _as_numbers(table, numbers, cells, columns).items():
            parts[name].append(values)
    if not lines:
        raise ReverieError("The table has no rows.")
    values_by_name = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    return Log(columns, table, np.concatenate(lines), values_by_name, np.concatenate(episodes))


def _check_size(table: CsvTable, rows: int) -> None:
    if rows > MOST_ROWS:
        raise ReverieError(f"{table.path} has over {MOST_ROWS:,} rows, which is the limit for a log.")


def _blocks_of_file(reader: TableReader) -> Iterator[tuple[list[int], dict[str, Cells]]]:
    rows = iter(reader)
    while block := list(islice(rows, ROWS_AT_ONCE)):
        columns: dict[str, Cells] = {
            name: [cells[place] for _, cells in block] for name, place in reader.places.items()
        }
        yield [line for line, _ in block], columns


def _blocks_of_frame(
    frame: Any, columns: Columns, table: CsvTable
) -> Iterator[tuple[list[int], dict[str, Cells]]]:
    keys = list(frame if isinstance(frame, Mapping) else frame.columns)
    header = list(map(str, keys))
    places = find_places(table, 0, header, columns.spellings)
    if len(places) < len(columns.spellings):
        raise lacks_columns(table.path, header, columns.spellings)
    arrays = {name: np.asarray(frame[keys[place]]) for name, place in places.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) > 1 or len(min(shapes)) != 1:
        raise ReverieError("Each column must have one value for each row.")
    (count,) = shapes.pop()
    _check_size(table, count)
    for start in range(0, count, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        yield list(range(count)[rows]), {name: array[rows] for name, array in arrays.items()}


def _as_texts(cells: Cells) -> list[str]:
    if isinstance(cells, list):
        return cells
    return ["" if text in MISSING else text for text in map(str, cells.tolist())]


def _as_numbers(
    table: CsvTable, lines: list[int], cells: dict[str, Cells], columns: Columns
) -> dict[str, np.ndarray]:
    names = list(filter(None, [*columns.numbers, columns.terminated]))
    arrays = {name: cells[name] for name in names}
    texts = {
        name: _as_texts(each)
        for name, each in arrays.items()
        if isinstance(each, list) or each.dtype.kind not in "biuf"
    }
    for name, column in texts.items():
        # A valve's state, or a flag, is often a word.
        if not TRUTH.keys().isdisjoint(text.strip().lower() for text in set(column) if text[-1:].isalpha()):
            texts[name] = [_as_digit(text) for text in column]
    mark = table.decimal_mark(
        (line, name, text) for name in texts for line, text in zip(lines, texts[name], strict=True)
    )
    found = {}
    for name in names:
        exact = (
            table.column(name, lines, texts[name], mark) if name in texts else np.asarray(cells[name], float)
        )
        for row in np.flatnonzero(np.abs(exact) > np.finfo(np.float32).max)[:1]:
            raise table.fault(lines[row], f"the {name} {exact[row]} is too large a number")
        found[name] = exact.astype(np.float32)
    if columns.time:
        found[columns.time] = _as_seconds(table, columns.time, lines, cells[columns.time])
    return found


def _as_seconds(table: CsvTable, name: str, lines: list[int], cells: Cells) -> np.ndarray:
    """Numbers stay as they are. A time without a zone is read as UTC."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "mM":
        return (cells - cells.dtype.type(0, "s")) / np.timedelta64(1, "s")
    texts = [text.strip() for text in _as_texts(cells)]
    if not any(":" in text or text.count("-") > 1 for text in texts):
        mark = table.decimal_mark((line, name, text) for line, text in zip(lines, texts, strict=True))
        return table.column(name, lines, texts, mark)
    seconds = np.full(len(texts), np.nan)
    for row in np.flatnonzero(texts):
        try:
            time = datetime.fromisoformat(texts[row])
        except ValueError:
            cause = f"the {name} '{texts[row]}' is no number, and no time such as 2026-12-31 08:00"
            raise table.fault(lines[row], cause) from None
        seconds[row] = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return seconds


def _as_digit(text: str) -> str:
    word = text.strip().lower()
    return str(int(TRUTH[word])) if word in TRUTH else text
