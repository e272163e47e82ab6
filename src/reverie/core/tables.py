"""Reading tables as people and spreadsheets save them."""

import csv
import io
import math
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np

from reverie.core.errors import ReverieError, nearest
from reverie.core.terminal import printable

Decimal = Literal["auto", "point", "comma"]
Columns = Mapping[str, Sequence[str]]
MAX_BYTES = 20 * 2**20
MOST_LINES_ABOVE_HEADER = 100
MOST_NAMED_COLUMNS = 40
ENCODINGS = ["utf-8", "windows-1252"]
DELIMITERS = ",;\t|"
NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
NUMBER_BY_MARK = {
    mark: re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}
# It reads as a fraction and as thousands alike.
GROUPED_OR_NOT = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class EmptyTableError(ReverieError):
    """A table has its header, and nothing else."""


@dataclass(frozen=True)
class Dialect:
    """What a user may state where a file leaves it open."""

    decimal: Decimal = "auto"
    encoding: str | None = None
    option_prefix: str = ""
    """Of the options with which the user states them."""
    minds_case: bool = False
    """Whether T and t may be two columns, as they are where the user has named them."""


@dataclass
class CsvTable:
    path: Path | str
    delimiter: str
    dialect: Dialect
    rows: dict[int, dict[str, str]] = field(default_factory=dict)
    """By the number of their line."""
    line_word: str = "line"
    _mark: str | None = None

    def fault(self, line: int, cause: str) -> ReverieError:
        return ReverieError(f"{self.path}, {self.line_word} {line}: {printable(cause)}.")

    def numbers(self, columns: Sequence[str]) -> dict[tuple[int, str], float]:
        """The filled cells, by line and column."""
        cells = [
            (line, name, row[name]) for line, row in self.rows.items() for name in columns if row.get(name)
        ]
        mark = self.decimal_mark(cells)
        return {(line, name): self._number(line, name, text, mark) for line, name, text in cells}

    def column(self, name: str, lines: Sequence[int], cells: Sequence[str], mark: str) -> np.ndarray:
        """For many cells at once. An empty one is NaN, as is one that says so."""
        joined = " ".join(cells)
        if re.fullmatch(rf"[-+0-9eE{mark} ]*", joined):
            with suppress(ValueError):
                numbers = np.array([float(text or "nan") for text in joined.replace(mark, ".").split(" ")])
                if len(numbers) == len(cells) and not np.isinf(numbers).any():
                    return numbers
        pairs = zip(lines, map(str.strip, cells), strict=True)
        return np.array(
            [
                math.nan if text.lower() in ("", "nan") else self._number(line, name, text, mark)
                for line, text in pairs
            ]
        )

    def _number(self, line: int, name: str, written: str, mark: str) -> float:
        text = _compact(written)
        with suppress(ValueError):
            number = float(text.replace(".,".replace(mark, ""), "").replace(mark, "."))
            if NUMBER_BY_MARK[mark].fullmatch(text) and math.isfinite(number):
                return number
        raise self.fault(line, f"the {name} '{written}' is not a number with the decimal mark '{mark}'")

    def count(self, line: int, name: str) -> int:
        """A whole number has no decimals, so a mark before three digits can only group them."""
        text = _compact(self.rows[line][name])
        if re.fullmatch(r"\d{1,3}([.,]\d{3})+", text):
            return int(re.sub(r"[.,]", "", text))
        with suppress(ValueError):
            if (number := float(text.replace(",", "."))).is_integer() and number >= 0:
                return int(number)
        raise self.fault(line, f"the {name} '{self.rows[line][name]}' is not a whole number")

    def decimal_mark(self, cells: Iterable[tuple[int, str, str]]) -> str:
        """From cells, each with its line and column. All have one mark, so any one may show which."""
        self._mark = (
            self._mark or {"point": ".", "comma": ","}.get(self.dialect.decimal) or self._mark_of(cells)
        )
        return self._mark or "."

    def _mark_of(self, cells: Iterable[tuple[int, str, str]]) -> str | None:
        unsure = []
        for line, name, written in cells:
            if "." not in written and "," not in written:
                continue
            text = _compact(written.strip())
            marks = re.findall(r"[.,]", text)
            if GROUPED_OR_NOT.fullmatch(text):
                unsure.append((line, name, written, marks[0]))
            elif NUMBER.fullmatch(text):
                return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")
        for line, name, written, mark in unsure:
            # Semicolons come from locales with a decimal comma, where a point may group thousands.
            if mark == "," or self.delimiter == ";":
                option = f"--{self.dialect.option_prefix}decimal"
                raise self.fault(
                    line,
                    f"the {name} '{written}' may be a fraction or thousands. "
                    f"Say which mark is the decimal one, with {option} point or {option} comma",
                )
        return "." if unsure else None


class TableReader:
    """Each column is given with the names that it may have. The last required one holds numbers."""

    def __init__(
        self, path: Path, required: Columns, optional: Columns, dialect: Dialect, most_bytes: int = MAX_BYTES
    ) -> None:
        # A StringIO would take four bytes for each character.
        encoded = _read_text(path, dialect.encoding, most_bytes).encode(errors="replace")
        lines = io.TextIOWrapper(io.BytesIO(encoded), "utf-8", newline="")
        top = list(islice(lines, MOST_LINES_ABOVE_HEADER))
        self._start, delimiter = _find_header(path, top, required)
        self.table = CsvTable(path, delimiter, dialect)
        rest = chain(top[self._start :], lines)
        self._reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        with self._splitting():
            written = next(self._reader)
        self._header = _names(written)
        self.places = find_places(self.table, self._start + 1, written, {**required, **optional})
        self._last = self.places[list(required)[-1]]
        _refuse_rows_above(self.table, top[: self._start], [self.places[name] for name in required])

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with the number of its line. Empty rows and repeats of the header are left out."""
        header, last = self._header, self._last
        named = _named_width(header)
        line = self._start + 1
        has_rows = False
        with self._splitting():
            for cells in self._reader:
                before, line = line, self._start + self._reader.line_num
                is_whole = len(cells) == len(header) and line == before + 1 and not any(cells[named:])
                # Nearly every row is plain, and the checks take longer than reading it does.
                if not (is_whole and cells[last][-1:].isdigit() and cells[last].casefold() != header[last]):
                    if not any(map(str.strip, cells)) or _names(cells) == header:
                        continue
                    _refuse_wrong_split(self.table, line, cells, header, last)
                    cells += [""] * (len(header) - len(cells))
                has_rows = True
                yield line, cells
        if not has_rows:
            raise EmptyTableError(f"{self.table.path} has a header, but no rows.")

    @contextmanager
    def _splitting(self) -> Iterator[None]:
        try:
            yield
        except csv.Error as error:
            line = self._start + self._reader.line_num
            raise self.table.fault(line, f"it cannot be split into cells ({error})") from error


def read_table(path: Path, required: Columns, optional: Columns, dialect: Dialect) -> CsvTable:
    """A small table, whole. No row may lack a required cell."""
    reader = TableReader(path, required, optional, dialect)
    table = reader.table
    for line, cells in reader:
        table.rows[line] = {name: tidy(cells[place]) for name, place in reader.places.items()}
        for name in (name for name in required if not table.rows[line][name]):
            raise table.fault(line, f"the {name} is missing")
    return table


def _named_width(header: list[str]) -> int:
    return max(place for place, name in enumerate(header) if name) + 1


def _refuse_rows_above(table: CsvTable, lines: list[str], places: list[int]) -> None:
    """As sorting a whole file leaves them. The last of `places` is a column of numbers."""
    for line, text in enumerate(lines, 1):
        cells = _cells(text, table.delimiter) + [""] * (max(places) + 1)
        if all(cells[place].strip() for place in places) and NUMBER.fullmatch(_compact(cells[places[-1]])):
            raise table.fault(line, "this row lies above the header. Move the header to the top")


def _refuse_wrong_split(table: CsvTable, line: int, cells: list[str], header: list[str], last: int) -> None:
    named = _named_width(header)
    is_wider = table.delimiter == "," and len(cells) > len(header)
    has_split_number = is_wider and re.fullmatch(r"\d[\d.]*", cells[last + 1])
    if has_split_number or any(map(str.strip, cells[named:])):
        raise table.fault(line, f"it has {len(cells)} cells, and the header {named}")
    for cell in cells:
        inner = cell.splitlines()[1:]
        if any(each.count(table.delimiter) >= named - 1 for each in inner):
            raise table.fault(line - len(inner), "a quote opens here, and takes in the rows that follow")


def _read_text(path: Path, encoding: str | None, most_bytes: int) -> str:
    try:
        if path.stat().st_size > most_bytes:
            raise ReverieError(f"{path} is over {most_bytes >> 20:,} MiB, which is the limit for a table.")
        data = path.read_bytes()
    except OSError as error:
        raise ReverieError(f"Could not read {path}: {error.strerror}.") from error
    if zipfile.is_zipfile(path):
        raise ReverieError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    if not encoding:
        from bs4 import UnicodeDammit

        return UnicodeDammit(data, user_encodings=ENCODINGS).unicode_markup or ""
    try:
        return data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except (UnicodeError, LookupError) as error:
        raise ReverieError(f"{path} is not {encoding} text ({error}). Name its encoding, or none.") from error


def _find_header(path: Path, lines: list[str], required: Columns) -> tuple[int, str]:
    likeliest: list[str] = []
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = _cells(line, delimiter)
            if not _lacking(cells, required):
                return index, delimiter
            likeliest = min(likeliest, cells, key=lambda each: (len(_lacking(each, required)), -len(each)))
    raise lacks_columns(path, likeliest, required)


def _lacking(header: list[str], required: Columns) -> list[str]:
    found = set(_names(header))
    return [name for name, spellings in required.items() if not found & set(spellings)]


def lacks_columns(table: Path | str, header: list[str], required: Columns) -> ReverieError:
    lacking = _lacking(header, required)
    others = [tidy(cell) for cell in header if tidy(cell) not in required]
    hints = [f" For {name}, did you mean '{near}'?" for name in lacking if (near := nearest(name, others))]
    if not hints and len(lacking) < len(required):
        hints = [f" It has: {', '.join(map(tidy, header[:MOST_NAMED_COLUMNS]))}."]
    words = f"it lacks {', '.join(lacking)}.{''.join(hints)}"
    return ReverieError(f"{table} has no header with the columns {', '.join(required)}: {printable(words)}")


def find_places(table: CsvTable, line: int, written: list[str], columns: Columns) -> dict[str, int]:
    header = _names(written)
    places = {}
    for name, spellings in columns.items():
        # A column's own name goes before its other spellings.
        wanted = [name] if name in header else spellings
        found = [place for place, cell in enumerate(header) if cell in wanted]
        if table.dialect.minds_case:
            found = [place for place in found if tidy(written[place]) == name] or found
        if len(found) > 1:
            raise table.fault(line, f"columns {found[0] + 1} and {found[1] + 1} could both be the {name}")
        if found:
            places[name] = found[0]
    return places


def _cells(line: str, delimiter: str) -> list[str]:
    """Of a line that may be anything, such as a title."""
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))


def tidy(cell: str) -> str:
    """macOS may store an accent as a character of its own."""
    return unicodedata.normalize("NFC", cell.strip())


def _names(cells: list[str]) -> list[str]:
    return [tidy(cell).casefold() for cell in cells]


def _compact(number: str) -> str:
    """Without the spaces and apostrophes that group digits, and with a plain minus."""
    grouping = r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(\D|$))"
    return re.sub(grouping, "", number).replace("\N{MINUS SIGN}", "-")
