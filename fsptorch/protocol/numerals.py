"""Numbers and times as people write them."""

import math
import re
from collections.abc import Iterable
from typing import Any

_EITHER_WAY = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")  # 1,234: thousands, or decimals?
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?!\d)") for mark in ".,"}
_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "nd", "-", "–"}
_TIME = re.compile(r"([^\W\d]\w*?[\s_=:]*?)?([-−+]?\d*[.,]?\d+)[\s_]*[(\[]?([a-z']*)\.?[)\]]?")
_SPELLINGS = {
    "ms": "ms msec milliseconds",
    "s": "s sec secs second seconds",
    "min": "min m mn mins minute minutes '",
    "h": "h hr hrs hour hours",
    "d": "d day days",
}
UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
SECONDS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}


def is_missing(text: str) -> bool:
    """Whether a cell is empty, or says so."""
    return text.casefold() in _MISSING


def decimal_mark(cells: Iterable[str], either: bool) -> tuple[str, str]:
    """The mark, by the first cell that shows it; and if none does, a cell that needs it known.

    With `either`, a point may mark thousands just as a comma may.
    """
    doubtful = ""
    for cell in cells:
        mark = max(".,", key=cell.rfind)
        if _EITHER_WAY.fullmatch(cell):
            doubtful = doubtful or cell * (mark == "," or either)
        elif cell.count(mark) == 1 and math.isfinite(parse_number(cell, mark)):
            return mark, ""
    return ".", doubtful


def parse_number(cell: Any, mark: str) -> float:
    """NaN for a missing one, and infinity for what is no number."""
    if type(cell) in (int, float):
        return float(cell)
    text, other = str(cell).strip(), ",."[mark == ","]
    if not text.replace(mark, "").isdecimal():
        if is_missing(text):
            return math.nan
        text = re.sub(r"[\s'’](?=\d{3}\b)", "", text.replace("−", "-"))
        if grouped := _THOUSANDS[other].match(text):
            text = grouped[0].replace(other, "") + text[grouped.end() :]
    try:
        return math.inf if other in text or "_" in text else float(text.replace(",", "."))
    except ValueError:
        return math.inf


def parse_time(text: str) -> tuple[float, str] | None:
    """The number and the unit, if any, in a text such as "10min", "t = 2,5 h" or "30"."""
    match = _TIME.fullmatch(text.strip().casefold())
    if not match or (match[3] and match[3] not in UNITS):
        return None
    word = (match[1] or "").strip(" _=:")
    prefixed = word not in ("", "t", "time")
    if prefixed and not (match[3] and match[1][-1] in " _"):  # As in RNA_10min.
        return None
    return float(match[2].replace(",", ".").replace("−", "-")), UNITS.get(match[3], "")
