"""Sets of count vectors, as (state, species) arrays with an open-addressing hash index."""

import numba
import numpy as np
from numpy.typing import NDArray

from fsptorch.engine.compiled import uncounted
from fsptorch.engine.kernels.lanes import prefetch
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import in_ranges, shares

Counts = NDArray[np.int32]
BARRED, UNEXPLORED, _QUEUED = -1, -2, -3  # A barred move leads below 0, or to a closed state.
_FROZEN = -2  # In place of the size, when no state may be entered.
_LOOKUP = 10  # The cost of one, in rows × products.
_AHEAD = 8  # A large index is out of cache, so its places are asked for this many states early.


class Lattice:
    """Different states in order of first appearance, to which neighbours can be added.

    Args:
        states: The first ones.
        moves: (move, species).
        spare: How many more are expected.
        closed: So many of the first can be neither entered nor explored, and are not counted.

    Attributes:
        rows: (given state,), the row of each.
    """

    def __init__(self, states: Counts, moves: Counts, spare: int = 0, closed: int = 0) -> None:
        self._moves, self._closed, self._size = moves, closed, 0
        self._target = np.empty((0, len(moves)), np.int32)
        self.rows = self._hold(states, len(states) + spare)
        self.target[:] = UNEXPLORED

    @property
    def states(self) -> Counts:
        """(state, species)."""
        return self._found[self._closed : self._size]

    @property
    def target(self) -> Counts:
        """(state, move), where each move leads: a row, `BARRED`, or `UNEXPLORED`."""
        return self._target[: self._size - self._closed]

    def find(self, states: Counts) -> Ints:
        """The row of each, or -1."""
        rows, states = np.empty(len(states), np.int64), np.ascontiguousarray(states, np.int32)
        in_ranges(lambda a, b: self._rows(states[a:b], rows[a:b], _FROZEN), len(rows), _LOOKUP)
        return rows

    def explore(self, seeds: Ints, depth: int = 1, most: int = 0) -> None:
        """Explore the seeds, and what is unexplored within `depth` moves of them, nearest first.

        It stops when `most` states other than the seeds have been explored.
        """
        queue, count = np.empty(len(seeds) + most, np.int64), len(seeds)
        queue[:count], load = seeds, _LOOKUP * len(self._moves)
        if shares(count, load) > 1:  # Threads enter no state, so the order is the same with them.
            in_ranges(lambda a, b: self._go_on(queue, np.array([a, b, b, 1]), _FROZEN), count, load)
        if depth > 1:
            self._target[seeds, :1] = _QUEUED
        progress = np.array([0, count, count, depth])
        while progress[0] < progress[1] and len(self._moves):
            if self._size + len(self._moves) >= len(self._found):
                self._hold(self._found[: self._size], self._size + len(self._moves))
            self._size = self._go_on(queue, progress, self._size)

    def _hold(self, states: Counts, least: int) -> Ints:
        """Put them in new arrays with room for more than the least. Room is free until touched."""
        target, rows, room = self.target, np.empty(len(states), np.int64), 1 << least.bit_length()
        self._found = np.empty((room, states.shape[1]), np.int32)
        self._index = np.full(2 * room, -1, np.int32)
        self._target = np.empty((room - self._closed, len(self._moves)), np.int32)
        self._target[: len(target)] = target
        self._size = self._rows(np.ascontiguousarray(states), rows, 0)
        return rows

    def _rows(self, states: Counts, rows: Ints, size: int) -> int:
        stay = np.zeros(states.shape[1], np.int32)
        return _enter(self._found, self._index, size, states, stay, rows)

    def _go_on(self, queue: Ints, progress: Ints, size: int) -> int:
        """Progress is the next in the queue, its end, the end of the layer, and the layers left."""
        arrays, shifts = (
            (self._found, self._index, self._target),
            np.empty(len(self._moves), np.int64),
        )
        return _explore(*arrays, self._moves, shifts, queue, progress, self._closed, size)


@numba.njit(inline="always")
def _key(states: Counts, i: int) -> int:
    """It is linear, so a move changes every state's key by the same amount."""
    key = 0
    for s in range(states.shape[1]):
        key = (key + states[np.uint64(i), s]) * 0x2545F4914F6CDD1D
    return key


@numba.njit(inline="always")
def _place(index: Counts, key: int) -> int:
    return (key >> 32) & (len(index) - 1)


@numba.njit(inline="always")
def _row(found: Counts, index: Counts, size: int, key: int, state: Counts, move: Counts) -> int:
    """Of the state after the move, which has that key. A new one goes at the end, or is -1."""
    place, row, apart = _place(index, key) - 1, 0, 1
    while apart:
        place = (place + 1) & (len(index) - 1)
        row, apart = int(index[np.uint64(place)]), 0
        if row < 0 <= size:
            index[np.uint64(place)] = row = size
            for s in range(len(state)):
                found[np.uint64(size), s] = state[s] + move[s]
        elif row >= 0:
            for s in range(len(state)):
                apart |= state[s] + move[s] - found[np.uint64(row), s]
    return row


@uncounted
def _enter(
    found: Counts, index: Counts, size: int, states: Counts, stay: Counts, rows: Ints
) -> int:
    for i in range(len(states)):
        prefetch(index, _place(index, _key(states, min(i + 2 * _AHEAD, len(states) - 1))))
        rows[i] = _row(found, index, size, _key(states, i), states[i], stay)
        size += rows[i] == size
    return size


@uncounted
def _explore(
    found: Counts,
    index: Counts,
    target: Counts,
    moves: Counts,
    shifts: Ints,
    queue: Ints,
    at: Ints,
    closed: int,
    size: int,
) -> int:
    """Until the queue or the room runs out. Gives the new size."""
    head, tail, layer, depth = at[0], at[1], at[2], at[3]
    for r in range(len(moves)):
        shifts[r] = _key(moves, r)
    while head < tail and size + len(moves) < len(found):
        if head == layer:
            layer, depth = tail, depth - 1
        i, head = np.uint64(queue[head]), head + 1
        own, soon = np.uint64(closed) + i, queue[min(head + _AHEAD, tail - 1)]
        key, later = _key(found, own), _key(found, closed + soon)
        for r in range(len(moves)):
            if target[np.uint64(soon), r] < 0:
                prefetch(index, _place(index, later + shifts[r]))
            if target[i, r] < 0:
                row, signs = -1, 0
                for s in range(found.shape[1]):
                    signs |= found[own, s] + moves[r, s]
                if signs >= 0:
                    row = _row(found, index, size, key + shifts[r], found[own], moves[r])
                target[i, r] = max(row - closed, BARRED)
                if row == size:
                    target[size - closed], size = UNEXPLORED, size + 1
            j = np.uint64(target[i, r])
            if depth > 1 and tail < len(queue) and target[i, r] >= 0 and target[j, 0] == UNEXPLORED:
                queue[tail], target[j, 0], tail = j, _QUEUED, tail + 1
    at[0], at[1], at[2], at[3] = head, tail, layer, depth
    return size


def distinct(rows: Counts) -> tuple[Counts, Ints]:
    """The different rows in order of first appearance, and each row's place among them."""
    lattice = Lattice(rows, rows[:0])
    return lattice.states, lattice.rows


def locate(states: Counts, queries: Counts) -> Ints:
    """The row of each query among distinct states, or -1."""
    return Lattice(states, states[:0]).find(queries)


def in_lines(states: Counts, widths: Ints) -> Ints:
    """Their order in lines along the widest axis, which keeps neighbours close in memory."""
    # NumPy sorts short integers by their digits, which is several times faster.
    keys = states.T.astype(np.min_scalar_type(states.max(initial=0)), order="C")
    return np.lexsort(keys[np.argsort(widths, kind="stable")[::-1]])
