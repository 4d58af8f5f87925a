"""An ordering that gathers a sparse pattern near the diagonal, where elimination keeps it."""

from dataclasses import dataclass

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Envelope:
    """In the new order, row i and its factors reach from column `first[i]` to `last[i]`.

    Attributes:
        order: (row,), the old number of each new row.
        place: (row,), the new number of each old row.
        first: (row,), ascending.
        last: (row,), ascending.
    """

    order: Ints
    place: Ints
    first: Ints
    last: Ints

    @classmethod
    def of(cls, source: NDArray[np.int32]) -> "Envelope":
        """For the pattern whose row i has entries in the columns `source[i]`."""
        order = _by_levels(source)
        rows = np.arange(len(order))
        place = np.empty_like(order)
        place[order] = rows
        first = np.minimum.accumulate(_lowest(source, place)[::-1])[::-1].copy()
        return cls(order, place, first, np.searchsorted(first, rows, "right") - 1)

    @property
    def width(self) -> float:
        """The mean number of entries on one side of the diagonal."""
        return float((self.last - self.first).mean()) / 2


@numba.njit(nogil=True, cache=True)
def _lowest(source: NDArray[np.int32], place: Ints) -> Ints:
    """The first column of each new row, in the pattern made symmetric."""
    first = np.arange(len(source))
    for i in range(len(source)):
        for j in source[i]:
            high = max(place[i], place[j])
            first[high] = min(first[high], place[i], place[j])
    return first


@numba.njit(nogil=True, cache=True)
def _by_levels(source: NDArray[np.int32]) -> Ints:
    """Cuthill and McKee's order: breadth first, from a far end of each connected part.

    SciPy's starts at any row of least degree, which can double the width, and is slow to import.
    """
    size = len(source)
    begin = np.zeros(size + 2, np.int64)
    for i in range(size):
        for j in source[i]:
            begin[j + 2] += 1
    begin = np.cumsum(begin)
    readers = np.empty(source.size, np.int32)
    for i in range(size):
        for j in source[i]:
            readers[begin[j + 1]] = i
            begin[j + 1] += 1

    order, visits, done = np.empty(size, np.int64), np.zeros(size, np.int8), 0
    for root in range(size):
        if visits[root]:
            continue
        start = root
        for sweep in range(1, 3):  # The first sweep only finds the far end.
            order[done], visits[start], head, tail = start, sweep, done, done + 1
            while head < tail:
                i, head = order[head], head + 1
                for k in range(-source.shape[1], begin[i + 1] - begin[i]):
                    j = source[i, k] if k < 0 else readers[begin[i] + k]
                    if visits[j] < sweep:
                        order[tail], visits[j], tail = j, sweep, tail + 1
            start = order[tail - 1]
        done = tail
    return order
