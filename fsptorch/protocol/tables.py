"""Tables of numbers, as people and spreadsheets save them."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import numpy as np

from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, LimitError

MAX_BYTES = 200 * 2**20
_PREAMBLE = 50  # Lines in which the header is looked for.
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: thousands, or decimals?
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?!\d)") for mark in ".,"}
Row = tuple[int, list[str]]


def read_text(path: Path) -> str:
    """A text file's content, whatever its encoding."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise LimitError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        text = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise InputError(f"the file cannot be read: {error.strerror}.") from None
    if text is None:
        raise InputError("this is not a text file. Save a table as CSV, and a study as plain text.")
    return str(text)


@dataclass(frozen=True)
class Table:
    """The cells under a header row.

    Attributes:
        header: The columns' names. Those that were expected are spelt as expected.
        rows: Each line's number and cells.
        separator: Between cells.
    """

    header: list[str]
    rows: list[Row]
    separator: str

    @classmethod
    def read(cls, path: Path, expected: Sequence[str]) -> "Table":
        """Find the separator and the header by the names that are expected in it."""
        lines = read_text(path).splitlines()
        candidates = [
            (sum(name in expected for name in header), -number, header, separator)
            for separator in ",;\t| "
            for number, cells in _rows(lines[:_PREAMBLE], separator)
            if (header := [_spelt(cell, expected) for cell in cells])
        ]
        found, back, header, separator = max(
            candidates, key=lambda c: c[:2], default=(0, 0, [], "")
        )
        if not found:
            raise InputError(f"no header row names any of: {', '.join(expected)}.")
        if len(header) == 1:
            separator = ";"  # Then a comma can only be part of a number.
        for name in header:
            if name in expected and header.count(name) > 1:
                raise InputError(f'two columns are called "{name}".')
        rows = [row for row in _rows(lines, separator) if row[0] > -back]
        if not rows:
            raise InputError("there are no rows under the header.")
        for number, cells in rows:
            if any(cells[len(header) :]):
                raise InputError(
                    f"line {number} has {len(cells)} cells for {len(header)} columns. "
                    "If numbers have commas in them, separate the cells with semicolons."
                )
        return cls(header, rows, separator)

    def numbers(self, names: Sequence[str]) -> dict[str, Floats]:
        """Some columns, every cell of which must be a number."""
        columns = {
            name: [(number, cells[i] if i < len(cells) else "") for number, cells in self.rows]
            for i, name in enumerate(self.header)
            if name in names
        }
        mark = self._decimal_mark([cell for column in columns.values() for cell in column])
        return {
            name: np.array([_number(cell, mark, line, name) for line, cell in column])
            for name, column in columns.items()
        }

    def _decimal_mark(self, cells: list[tuple[int, str]]) -> str:
        marked = [(line, cell) for line, cell in cells if "." in cell or "," in cell]
        for _, cell in marked:
            mark = max(".,", key=cell.rfind)
            if cell.count(mark) == 1 and not _EITHER_WAY.fullmatch(cell):
                return mark
        for line, cell in marked:
            if _EITHER_WAY.fullmatch(cell) and (
                "," in cell or (self.separator == ";" and len(self.header) > 1)
            ):
                raise InputError(
                    f'line {line}: "{cell}" could have decimals or thousands. '
                    "Save the numbers without thousands separators, or with another decimal place."
                )
        return "."


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    """The lines that hold something and are no comment."""
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("# "):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}.") from None


def _spelt(cell: str, expected: Sequence[str]) -> str:
    alike = [name for name in expected if _plain(name) == _plain(cell)]
    return alike[0] if cell not in expected and len(alike) == 1 else cell


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())


def _number(cell: str, mark: str, line: int, column: str) -> float:
    text, other = re.sub(r"\s(?=\d{3}\b)", "", cell.replace("−", "-")), ",."[mark == ","]
    if grouped := _THOUSANDS[other].match(text):
        text = grouped[0].replace(other, "") + text[grouped.end() :]
    try:
        value = math.nan if other in text or "_" in text else float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        problem = f'"{cell:.40}" is not a number' if cell else "the cell is empty"
        hint = f', with "{mark}" for decimals as in other cells' * (other in cell)
        raise InputError(f'line {line}, column "{column}": {problem}{hint}.')
    return value
