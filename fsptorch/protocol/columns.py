"""What a table's columns say: times with their unit, labels, and which rows to keep."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import InputError, unknown
from fsptorch.protocol.numerals import SECONDS, UNITS, is_missing, parse_number, parse_time
from fsptorch.protocol.tables import Table


def times_of(table: Table, name: str) -> tuple[Floats, str]:
    """A column's times, and the unit that its header or its cells state, or ""."""
    column = table.column(name)
    cells, which = table.distinct(column)
    stated = UNITS.get(
        re.split(r"[\W_]+", f"{name} {table.units[column]}".casefold().strip(" )]"))[-1], ""
    )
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


def label_key(label: Any) -> Any:
    """Labels agree whatever their letter case and spaces, and numbers however they are written."""
    text = " ".join(str(label).casefold().split())
    number = parse_number(text, "," if "," in text else ".")
    return number if np.isfinite(number) else text


def labels_of(table: Table, name: str | None) -> tuple[list[str], Ints]:
    """A column's different labels, and which of them each row has."""
    if name is None:
        return [""], np.zeros(len(table.rows), np.int64)
    cells, which = table.distinct(table.column(name))
    texts = [f"{c:.15g}" if isinstance(c, float) else str(c).strip() for c in cells]
    empty = np.array([is_missing(text) and text.casefold() != "none" for text in texts])
    empty |= np.array([cell is None for cell in cells])
    table.refuse(empty[which], table.column(name), "the label is missing. Fill it in, in every row")
    firsts: dict[Any, tuple[int, str]] = {}
    place = np.array([firsts.setdefault(label_key(text), (len(firsts), text))[0] for text in texts])
    return [text for _, text in firsts.values()], place[which]


def rows_with(table: Table, name: str, wanted: Any) -> Mask:
    """Whether each row has that value, or one of those values, in the column."""
    labels, which = labels_of(table, name)
    several = isinstance(wanted, list | tuple | set | range | np.ndarray)
    keys, kept = [label_key(label) for label in labels], np.zeros(len(which), bool)
    for value in wanted if several else [wanted]:
        if label_key(value) not in keys:
            raise InputError(f'where, column "{name}": {unknown("value", value, labels)}')
        kept |= which == keys.index(label_key(value))
    if not kept.any():
        raise InputError(f'where: "{name}" is given no value to keep.')
    return kept
