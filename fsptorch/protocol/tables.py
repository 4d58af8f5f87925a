"""Tables as people and spreadsheets save them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import InputError, unknown
from fsptorch.files import read_text
from fsptorch.protocol.headers import Fits, Header, from_text, from_workbook
from fsptorch.protocol.numerals import decimal_mark, is_missing, parse_number

if TYPE_CHECKING:
    import pandas as pd

_SAMPLED = 1000  # Rows in which other columns are asked for the decimal mark.
_SPREADSHEETS = ".xlsx", ".xlsm", ".xls", ".ods"


@dataclass(frozen=True)
class Table:
    """The cells under a header row, without empty rows and comments.

    Attributes:
        header: The columns' names. Those that were expected are spelt as expected.
        units: Of each column, what its header adds in brackets to an expected name.
        cells: By position. The index is each row's number, as a spreadsheet shows it.
        separator: Between cells.
    """

    header: list[str]
    units: list[str]
    cells: "pd.DataFrame"
    separator: str = ""

    @classmethod
    def read(
        cls,
        source: Any,
        expected: Sequence[str],
        fits: Fits | None = None,
        sheet: str | None = None,
    ) -> "Table":
        """From a file or a DataFrame. The header is found by the names that are expected in it.

        Args:
            source: A path, or a DataFrame.
            expected: Those names.
            fits: Tells other names that belong in the header.
            sheet: Of a workbook; by default the one that has such a header.
        """
        import pandas as pd  # Slow to import, and only tables need it.

        sought = Header(expected, fits)
        workbook = isinstance(source, Path) and source.suffix.lower() in _SPREADSHEETS
        if sheet is not None and not workbook:
            raise InputError("only a workbook has sheets. Leave `sheet` out.")
        names: Sequence[Any]
        if isinstance(source, pd.DataFrame):
            named = any(name and name not in source for name in source.index.names)
            cells = source.reset_index(drop=not named, allow_duplicates=True)
            if source.index.dtype.kind == "i" and source.index.is_unique:
                cells.index = source.index
            names, separator = [*cells.columns], ""
        elif workbook:
            (names, cells), separator = from_workbook(source, sought, sheet), ""
        else:
            names, cells, separator = from_text(read_text(source), sought)
        header, units = map(list, zip(*map(sought.spelt, names or [""]), strict=True))
        for name in header:
            if name in expected and header.count(name) > 1:
                raise InputError(f'two columns are called "{name}".')
        table = cls(header, units, cells.set_axis(range(cells.shape[1]), axis=1), separator)
        return table._tidied(fits is None and len(header) > 1)

    def _tidied(self, marked: bool) -> "Table":
        """With `marked`, a row that says NA throughout is empty too. Else it is a missing cell."""
        empty = np.ones(len(self.cells), bool)
        comment = self._matching(0, lambda c: c[:2] == "# ") if self.separator else ~empty
        for column in range(self.cells.shape[1]):
            empty[empty] = self[empty]._matching(column, is_missing if marked else lambda c: not c)
            comment[comment] = self[comment]._matching(
                column, lambda c: not np.isfinite(parse_number(c, "."))
            )
        table = self[~(empty | comment)]
        if not len(table.cells):
            raise InputError("there are no rows under the header.")
        for column in range(len(self.header), self.cells.shape[1]):
            for row in table.rows[~table._matching(column, is_missing)][:1]:
                raise InputError(
                    f"row {row} has more cells than the {len(self.header)} columns. "
                    "If numbers have commas in them, separate the cells with semicolons."
                )
        return table

    def __getitem__(self, kept: Mask) -> "Table":
        return self if kept.all() else replace(self, cells=self.cells[kept])

    @property
    def rows(self) -> Ints:
        """Their numbers."""
        return self.cells.index.to_numpy()

    def column(self, name: str) -> int:
        """The position of a column that must be there."""
        if name not in self.header:
            raise InputError(unknown("column", name, filter(None, self.header)))
        return self.header.index(name)

    def distinct(self, column: int) -> tuple[list[Any], Ints]:
        """A column's different cells, and which of them each row has."""
        which, cells = self.cells[column].factorize(use_na_sentinel=False)
        return cells.tolist(), which

    def _matching(self, column: int, test: Fits) -> Mask:
        own = self.cells[column]
        if own.dtype == object and not self.separator:
            own = own.map(str)
        which, cells = own.factorize(use_na_sentinel=False)
        return np.array([test(str(cell).strip()) for cell in cells], bool)[which]

    def values(self, columns: Sequence[int]) -> Floats:
        """(row, column). A cell that is empty or says so is NaN; any other must be a number."""
        found = np.empty((len(self.cells), len(columns)))
        texts = {c: self.distinct(c) for c in columns if self.cells[c].dtype.kind not in "iuf"}
        own = (cell for cells, _ in texts.values() for cell in cells if isinstance(cell, str))
        written = chain(
            own, (str(cell) for c in self.cells for cell in self.cells[c].iloc[:_SAMPLED])
        )
        either = self.separator == ";" and len(self.header) > 1
        mark, doubtful = decimal_mark(written if self.separator else own, either)
        for place, column in enumerate(columns):
            if column in texts:
                found[:, place] = self._parsed(column, mark, doubtful, *texts[column])
            else:
                found[:, place] = self.cells[column].to_numpy(np.float64, na_value=np.nan)
            self.refuse(np.isinf(found[:, place]), column, "{cell} is not a number")
        return found

    def _parsed(
        self, column: int, mark: str, doubtful: str, cells: list[Any], which: Ints
    ) -> Floats:
        if doubtful in cells and doubtful:
            self.refuse(
                which == cells.index(doubtful),
                column,
                "{cell} could have decimals or thousands. Save the numbers without thousands "
                "separators, or with another decimal place",
            )
        values = np.array([parse_number(cell, mark) for cell in cells])[which]
        for row in np.flatnonzero(np.isinf(values))[:1]:
            other = ",."[mark == ","] in str(cells[which[row]])
            hint = f', with "{mark}" for decimals as in other cells' * other
            self.refuse(np.isinf(values), column, f"{{cell}} is not a number{hint}")
        return values

    def numbers(self, names: Sequence[str]) -> dict[str, Floats]:
        """Those of the columns that it has, every cell of which must be a number."""
        columns = [i for i, name in enumerate(self.header) if name in names]
        values = self.values(columns).T
        for column, own in zip(columns, values, strict=True):
            self.refuse(np.isnan(own), column, "the number is missing")
        return {self.header[column]: own for column, own in zip(columns, values, strict=True)}

    def refuse(self, bad: Mask, column: int, problem: str) -> None:
        """Raise for the first bad row, if there is one. The problem may quote its {cell}."""
        if bad.any():
            rows, cell = self.rows[bad], str(self.cells[column].iloc[int(bad.argmax())]).strip()
            others = ", ".join(map(str, rows[1:6]))
            if len(rows) > 6:
                others += f" and {len(rows) - 6:,} more"
            text = problem.replace("{cell}", f'"{cell:.40}"')
            raise InputError(
                f'row {rows[0]}, column "{self.header[column]}": {text}.'
                + f" Likewise in row(s) {others}." * (len(rows) > 1)
            )
