"""An ordering that gathers a sparse pattern near the diagonal, where elimination keeps it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fsptorch.engine.compiled import compiled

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
        return cls(*_narrower(source, _by_levels(source)))

    @property
    def width(self) -> float:
        """The mean number of entries on one side of the diagonal."""
        return float((self.last - self.first).sum()) / (2 * len(self.first))

    @cached_property
    def widest(self) -> int:
        """The most entries on one side."""
        return int((np.arange(len(self.first)) - self.first).max())


@compiled
def _narrower(source: NDArray[np.int32], orders: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """The envelope of the better order, by its mean width and its greatest."""
    size = len(source)
    place, first, costs = np.empty_like(orders), np.empty_like(orders), np.zeros(len(orders))
    for n in range(len(orders)):
        for i in range(size):
            place[n, orders[n, i]] = first[n, i] = i
        for i in range(size):
            for j in source[i]:  # In the pattern made symmetric.
                low, high = min(place[n, i], place[n, j]), max(place[n, i], place[n, j])
                first[n, high] = min(first[n, high], low)
        entries = widest = 0
        for i in range(size - 1, -1, -1):
            first[n, i] = min(first[n, i], first[n, min(i + 1, size - 1)])
            entries, widest = entries + i - first[n, i], max(widest, i - first[n, i])
        costs[n] = entries + 0.2 * widest * size
    best, last = costs.argmin(), np.empty(size, np.int64)
    for i in range(size):
        last[first[best, i] : first[best, i + 1] if i + 1 < size else size] = i
    return orders[best], place[best], first[best], last


@compiled
def _by_levels(source: NDArray[np.int32]) -> Ints:
    """Cuthill and McKee's order: breadth first, from each part's first row and from its far end.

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

    orders, visits, done = np.empty((2, size), np.int64), np.zeros(size, np.int8), 0
    for root in range(size):
        if visits[root]:
            continue
        start = root
        for sweep in range(1, 3):
            order = orders[sweep - 1]
            order[done], visits[start], head, tail = start, sweep, done, done + 1
            while head < tail:
                i, head = order[head], head + 1
                for k in range(-source.shape[1], begin[i + 1] - begin[i]):
                    j = source[i, k] if k < 0 else readers[begin[i] + k]
                    if visits[j] < sweep:
                        order[tail], visits[j], tail = j, sweep, tail + 1
            start = order[tail - 1]
        done = tail
    return orders
