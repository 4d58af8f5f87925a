"""A priority queue of states, in which those within a factor of 2 come in order of arrival.

Each level is a ring, linked both ways so that a state can leave it for a higher one. The first
rows of the array are the rings' heads, and the rest are the states. A link of 0 means no ring.
"""

import math

import numpy as np

from fsptorch.engine.compiled import uncounted
from fsptorch.fsp.lattice import Counts

_LEVELS = 1000  # A level is a binary exponent.
_NEXT, _BEFORE = 0, 1
_HEADS = np.arange(_LEVELS)[:, None]


def empty(states: int) -> Counts:
    """One with room for that many."""
    links = np.zeros((_LEVELS + states, 2), np.int32)
    links[:_LEVELS] = _HEADS
    return links


@uncounted
def put(links: Counts, state: int, priority: float) -> int:
    """Enter the state or move it, and give its level. Priorities and levels are 1 or more."""
    level, own = math.frexp(min(priority, 1e300))[1], np.uint64(_LEVELS + state)
    _unlink(links, own)
    last = np.uint32(links[level, _BEFORE])
    links[own, _NEXT], links[own, _BEFORE] = level, last
    links[last, _NEXT] = links[level, _BEFORE] = own
    return level


@uncounted
def take(links: Counts, level: int) -> int:
    """Remove the first state of that level. If there is none, the result is negative."""
    first = links[level, _NEXT]
    if first >= _LEVELS:
        _unlink(links, np.uint64(first))
    return first - _LEVELS


@uncounted
def upcoming(links: Counts, level: int) -> tuple[int, int]:
    """The first two states of that level, with state 0 for any that is missing."""
    first = links[level, _NEXT]
    return max(first - _LEVELS, 0), max(links[first, _NEXT] - _LEVELS, 0)


@uncounted
def _unlink(links: Counts, own: int) -> None:
    after, before = np.uint32(links[own, _NEXT]), np.uint32(links[own, _BEFORE])
    links[before, _NEXT], links[after, _BEFORE] = after, before
    links[own, _NEXT] = links[own, _BEFORE] = 0
