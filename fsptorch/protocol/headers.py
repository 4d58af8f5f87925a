"""Find the header of a table in a text or a workbook, and the cells under it."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsptorch.errors import InputError, unknown
from fsptorch.files import read_bytes

if TYPE_CHECKING:
    import pandas as pd

_PREAMBLE = 50  # Rows in which the header is looked for.
_UNIT = re.compile(r"(.*?)\s*[(\[]([^()\[\]]*)[)\]]")
Fits = Callable[[str], object]


@dataclass(frozen=True)
class Header:
    """What is known of a header."""

    expected: Sequence[str]
    fits: Fits | None

    def spelt(self, cell: Any) -> tuple[str, str]:
        """The name, as expected if it is alike, and any unit after it."""
        text = "" if cell != cell or cell is None else str(cell).strip()
        bracketed = _UNIT.fullmatch(text)
        for name, unit in [(text, ""), *([bracketed.groups()] if bracketed else [])]:
            alike = [each for each in self.expected if _plain(each) == _plain(name)]
            if name in alike or len(alike) == 1:
                return name if name in alike else alike[0], unit
        return text, ""

    def best(self, rows: Iterable[Sequence[Any]]) -> tuple[tuple[int, ...], int, Sequence[Any]]:
        """The row that is most like it: its merits (from 0 for no likeness), and its number."""
        found: list[Any] = [((0,), 0, [])]
        widest = 0
        for number, row in enumerate(islice(rows, _PREAMBLE), 1):
            names = [name for name, _ in map(self.spelt, row) if name]
            known, comment = sum(n in self.expected for n in names), "".join(names[:1])[:2] == "# "
            fitting = [name for name in names if self.fits and self.fits(name)]
            # Counts look like times too. Under a row that is as wide, they are the data.
            if len(names) <= widest and not any(name[-1].isalpha() for name in fitting):
                fitting = []
            widest = max(widest, len(names) * (not comment))
            found.append(((known + bool(fitting), min(len(fitting), 2), not comment), -number, row))
        merits, back, row = max(found, key=lambda each: each[:2])
        return merits, -back, row

    def missing(self, first: str) -> InputError:
        """The error for a table without it."""
        wanted = f"any of: {', '.join(self.expected)}" if self.expected else "times"
        return InputError(f'no header row names {wanted}. The table begins "{first:.200}".')


def from_text(text: str, sought: Header) -> tuple[Sequence[Any], "pd.DataFrame", str]:
    """The header, the cells under it, and their separator."""
    import pandas as pd  # Slow to import, and only tables need it.

    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    lines = [line.strip(" ") for line in text.rstrip("\n").split("\n")]
    try:
        found = {
            each: sought.best(csv.reader(lines, delimiter=each, skipinitialspace=True))
            for each in ",;\t| "
        }
        # A title has spaces too, so those separate only if nothing else does as well.
        separator = max(
            found, key=lambda s: (found[s][0], s != " " and len(found[s][2]) > 1, -found[s][1])
        )
        merits, number, names = found[separator]
        if not merits[0]:
            raise sought.missing(next(filter(None, lines), ""))
        if separator == " ":
            if "(" in lines[number - 1]:  # A unit in brackets stays with its name.
                names = re.findall(r"[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])?", lines[number - 1])
            _check_spaced(names, lines[number:])
        separator = separator if len(names) > 1 else ";"  # Then a comma is part of a number.
        width = max(len(names), 1 + max(line.count(separator) for line in lines))
        cells = pd.read_csv(
            io.StringIO("\n".join(lines)),
            sep=separator,
            names=range(width),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(f"this is not a table: {str(error).strip()}.") from None
    cells.index += 1
    if len(cells) < len(lines):
        for row, own in zip(cells.index, cells.to_numpy(), strict=True):
            if any("\n" in str(cell) and cell.count(separator) >= len(names) - 1 for cell in own):
                raise InputError(f'a " in row {row} makes one cell of several rows. Remove it.')
    return names, cells.iloc[number:], separator


def _check_spaced(names: Sequence[str], lines: Sequence[str]) -> None:
    widest = max((len(line.split()) for line in lines), default=len(names))
    if 0 < widest < len(names):
        raise InputError(
            f"the header has {len(names)} words for {widest} columns. Take the spaces out of its "
            "names, or separate the cells with commas or tabs."
        )


def from_workbook(
    path: Path, sought: Header, sheet: str | None
) -> tuple[Sequence[Any], "pd.DataFrame"]:
    """The header and the cells under it."""
    import pandas as pd
    from python_calamine import CalamineError

    try:
        sheets = pd.read_excel(
            io.BytesIO(read_bytes(path)),
            None,
            header=None,
            dtype=object,
            engine="calamine",
            na_filter=False,
        )
    except (CalamineError, ValueError, zipfile.BadZipFile):
        raise InputError("this is not a workbook. If it is text, name it .csv.") from None
    if sheet is not None and sheet not in sheets:
        raise InputError(unknown("sheet", sheet, sheets))
    merits = {n: sought.best(s.values) for n, s in sheets.items() if sheet in (None, n)}
    most = max(merit[0][0] for merit in merits.values())
    names = [name for name, merit in merits.items() if merit[0][0] == most]
    if not most:
        raise sought.missing(", ".join(map(str, sheets[names[0]].values[:1].ravel())))
    if len(names) > 1:
        raise InputError(f"several sheets have such a header: {', '.join(names)}. Give `sheet`.")
    cells = sheets[names[0]]
    cells.index += 1
    return [*merits[names[0]][2]], cells.iloc[merits[names[0]][1] :]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())
