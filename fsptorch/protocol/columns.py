"""What a table's columns say: times with their unit, labels, and which rows to keep."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import InputError, unknown
from fsptorch.protocol.numerals import SECONDS, UNITS, is_missing, parse_number, parse_time
from fsptorch.protocol.tables import Table

_MIDNIGHT = " 00:00:00"  # How a spreadsheet's date ends.
_LABELS = "none", "nd", "-", "–"  # As a number they would be missing.


def times_of(table: Table, name: str) -> tuple[Floats, str]:
    """A column's times, and the unit that its header or its cells state, or ""."""
    column = table.column(name)
    cells, which = table.distinct(column)
    words = re.split(r"[\W_]+", f"{table.units[column]} {name}".casefold())
    stated = next((UNITS[word] for word in words if word in UNITS), "")
    stamps = [parse_time(str(cell)) for cell in cells]
    if not any(stamp and stamp[1] for stamp in stamps):
        return table.numbers([name])[name], stated
    unread = np.array([stamp is None for stamp in stamps])
    table.refuse(unread[which], column, '{cell} is not a time such as "10" or "10 min"')
    times, unit = in_one_unit([stamp for stamp in stamps if stamp], stated)
    return times[which], unit


def in_one_unit(stamps: Sequence[tuple[float, str]], stated: str) -> tuple[Floats, str]:
    """The times in the unit that is stated, or else in the shortest that is used."""
    used = sorted({unit for _, unit in stamps if unit}, key=SECONDS.__getitem__)
    if not used:
        return np.array([time for time, _ in stamps]), stated
    if len(used) > 1 and stated not in SECONDS and any(time and not unit for time, unit in stamps):
        raise InputError(
            f"some times are in {' and '.join(used)}, and some have no unit. Give them one."
        )
    common = stated if stated in SECONDS else used[0]
    return np.array([t * SECONDS[unit or common] / SECONDS[common] for t, unit in stamps]), common


def label_key(label: Any) -> str:
    """Labels agree whatever their letter case and spaces, and so do 1, 01 and 1.0."""
    text = f"{label:.15g}" if isinstance(label, float) else " ".join(str(label).casefold().split())
    text = text.removesuffix(_MIDNIGHT)
    if number := re.fullmatch(r"0*(\d+)(?:[.,]0{1,2}|[.,](\d+))?", text):
        doubtful = "," in text and len(number[2] or "") == 3 and number[1] != "0"
        return text if doubtful else ".".join(filter(None, number.groups()))
    return text


def labels_of(table: Table, name: str | None, blanks: bool = False) -> tuple[list[str], Ints]:
    """A column's different labels, and each row's. With `blanks`, some may have none."""
    if name is None:
        return [""], np.zeros(len(table.rows), np.int64)
    cells, which = table.distinct(table.column(name))
    texts = [
        f"{c:.15g}" if isinstance(c, float) else str("" if c is None else c).strip() for c in cells
    ]
    texts = [text.removesuffix(_MIDNIGHT) for text in texts]
    empty = np.array([is_missing(text) and text.casefold() not in _LABELS for text in texts])[which]
    # Merged cells leave one label at the top of each block.
    merged = not empty[0] and (empty[1:] | empty[:-1]).all() and empty.mean() > 0.6
    if merged or not blanks:
        table.refuse(empty, table.column(name), "the label is missing. Fill it in, in every row")
    firsts: dict[str, tuple[int, str]] = {}
    place = np.array([firsts.setdefault(label_key(text), (len(firsts), text))[0] for text in texts])
    return [text for _, text in firsts.values()], place[which]


def rows_with(table: Table, name: str, wanted: Any) -> Mask:
    """Whether each row has that value, or one of those values, in the column."""
    labels, which = labels_of(table, name, blanks=True)
    several = isinstance(wanted, list | tuple | set | range | np.ndarray)
    keys, kept = [label_key(label) for label in labels], np.zeros(len(which), bool)
    for value in wanted if several else [wanted]:
        same = [key == label_key(value) for key in keys]
        if isinstance(value, float) and not any(same):  # As 0.5 is 0.50.
            same = [parse_number(key, ".") == value for key in keys]
        if not any(same):
            raise InputError(f'where, column "{name}": {unknown("value", value, labels)}')
        kept |= np.array(same)[which]
    if not kept.any():
        raise InputError(f'where: "{name}" is given no value to keep.')
    return kept
