"""Tables as people save them, and tables that are safe to open in a spreadsheet."""

import csv
import io
import math
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from reverie.core.errors import ReverieError
from reverie.core.terminal import printable
from reverie.monitor.writers import escape_formula

Decimal = Literal["auto", "point", "comma"]
Columns = Mapping[str, Sequence[str]]
MAX_BYTES = 20 * 2**20
MOST_LINES_ABOVE_HEADER = 100
ENCODINGS = ["utf-8", "windows-1252"]
DELIMITERS = ",;\t|"
NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
# It reads as a fraction and as thousands alike.
GROUPED_OR_NOT = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class EmptyTableError(ReverieError):
    """A table has its header, and nothing else."""


@dataclass(frozen=True)
class Dialect:
    """What a user may state where a file leaves it open."""

    decimal: Decimal = "auto"
    encoding: str | None = None


@dataclass
class CsvTable:
    path: Path
    delimiter: str
    decimal: Decimal
    rows: dict[int, dict[str, str]]
    """By the number of their line."""

    def fault(self, line: int, cause: str) -> ReverieError:
        return ReverieError(f"{self.path}, line {line}: {printable(cause)}.")

    def numbers(self, columns: Sequence[str]) -> dict[tuple[int, str], float]:
        """The filled cells, by line and column. All have one decimal mark, so any one may show which."""
        places = [(line, name) for line, row in self.rows.items() for name in columns if row.get(name)]
        cells = {(line, name): _compact(self.rows[line][name]) for line, name in places}
        mark = {"point": ".", "comma": ","}.get(self.decimal) or self._decimal_mark(cells)
        group = re.escape(".,".replace(mark, ""))
        shape = re.compile(
            rf"[-+]?(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)({re.escape(mark)}\d*)?([eE][-+]?\d+)?"
        )
        numbers = {}
        for (line, name), text in cells.items():
            with suppress(ValueError):
                if shape.fullmatch(text):
                    numbers[line, name] = float(re.sub(group, "", text).replace(mark, "."))
            if not math.isfinite(numbers.get((line, name), math.nan)):
                written = self.rows[line][name]
                raise self.fault(
                    line, f"the {name} '{written}' is not a number with the decimal mark '{mark}'"
                )
        return numbers

    def count(self, line: int, name: str) -> int:
        """A whole number has no decimals, so a mark before three digits can only group them."""
        text = _compact(self.rows[line][name])
        if re.fullmatch(r"\d{1,3}([.,]\d{3})+", text):
            return int(re.sub(r"[.,]", "", text))
        with suppress(ValueError):
            if (number := float(text.replace(",", "."))).is_integer() and number >= 0:
                return int(number)
        raise self.fault(line, f"the {name} '{self.rows[line][name]}' is not a whole number")

    def _decimal_mark(self, cells: dict[tuple[int, str], str]) -> str:
        unsure = []
        for (line, name), text in cells.items():
            marks = re.findall(r"[.,]", text)
            if GROUPED_OR_NOT.fullmatch(text):
                unsure.append((line, name, marks[0]))
            elif marks:
                return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")
        for line, name, mark in unsure:
            # Semicolons come from locales with a decimal comma, where a point may group thousands.
            if mark == "," or self.delimiter == ";":
                raise self.fault(
                    line,
                    f"the {name} '{self.rows[line][name]}' may be a fraction or thousands. "
                    "Say which mark is the decimal one, with --decimal point or --decimal comma",
                )
        return "."


def read_table(path: Path, required: Columns, optional: Columns, dialect: Dialect) -> CsvTable:
    """Each column is given with the names that it may have."""
    lines = io.StringIO(_read_text(path, dialect.encoding), newline="").readlines()
    start, delimiter = _find_header(path, lines, required)
    table = CsvTable(path, delimiter, dialect.decimal, {})
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = _names(next(reader))
        places = _places(table, start + 1, header, {**required, **optional})
        _refuse_rows_above(table, lines[:start], [places[name] for name in required])
        for cells in reader:
            line = start + reader.line_num
            if not any(map(str.strip, cells)) or _names(cells) == header:
                continue
            _refuse_wrong_split(table, line, cells, header, places[list(required)[-1]])
            cells += [""] * len(header)
            table.rows[line] = {name: _tidy(cells[place]) for name, place in places.items()}
            for name in (name for name in required if not table.rows[line][name]):
                raise table.fault(line, f"the {name} is missing")
    except csv.Error as error:
        raise table.fault(start + reader.line_num, f"it cannot be split into cells ({error})") from error
    if not table.rows:
        raise EmptyTableError(f"{path} has a header, but no rows.")
    return table


def _refuse_rows_above(table: CsvTable, lines: list[str], places: list[int]) -> None:
    """As sorting a whole file leaves them. The last of `places` is a column of numbers."""
    for line, text in enumerate(lines, 1):
        cells = _cells(text, table.delimiter) + [""] * (max(places) + 1)
        if all(cells[place].strip() for place in places) and NUMBER.fullmatch(_compact(cells[places[-1]])):
            raise table.fault(line, "this row lies above the header. Move the header to the top")


def _refuse_wrong_split(table: CsvTable, line: int, cells: list[str], header: list[str], last: int) -> None:
    named = max(place for place, name in enumerate(header) if name) + 1
    is_wider = table.delimiter == "," and len(cells) > len(header)
    has_split_number = is_wider and re.fullmatch(r"\d[\d.]*", cells[last + 1])
    if has_split_number or any(map(str.strip, cells[named:])):
        raise table.fault(line, f"it has {len(cells)} cells, and the header {named}")
    for cell in cells:
        inner = cell.splitlines()[1:]
        if any(each.count(table.delimiter) >= named - 1 for each in inner):
            raise table.fault(line - len(inner), "a quote opens here, and takes in the rows that follow")


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ReverieError(f"{path} is over 20 MiB, which is the limit for a table.")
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
    lacking = list(required)
    for index, line in enumerate(lines[:MOST_LINES_ABOVE_HEADER]):
        for delimiter in DELIMITERS:
            found = set(_names(_cells(line, delimiter)))
            missing = [name for name, spellings in required.items() if not found & set(spellings)]
            if not missing:
                return index, delimiter
            lacking = min(lacking, missing, key=len)
    raise ReverieError(
        f"{path} has no header with the columns {', '.join(required)}: it lacks {', '.join(lacking)}."
    )


def _places(table: CsvTable, line: int, header: list[str], columns: Columns) -> dict[str, int]:
    places = {}
    for name, spellings in columns.items():
        # A column's own name goes before its other spellings.
        wanted = [name] if name in header else spellings
        found = [place for place, cell in enumerate(header) if cell in wanted]
        if len(found) > 1:
            raise table.fault(line, f"columns {found[0] + 1} and {found[1] + 1} could both be the {name}")
        if found:
            places[name] = found[0]
    return places


def _cells(line: str, delimiter: str) -> list[str]:
    """Of a line that may be anything, such as a title."""
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))


def _tidy(cell: str) -> str:
    """macOS may store an accent as a character of its own."""
    return unicodedata.normalize("NFC", cell.strip())


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _compact(number: str) -> str:
    """Without the spaces and apostrophes that group digits, and with a plain minus."""
    grouping = r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(\D|$))"
    return re.sub(grouping, "", number).replace("\N{MINUS SIGN}", "-")


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()
