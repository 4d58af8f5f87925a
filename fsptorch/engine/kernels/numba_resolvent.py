"""Banded elimination on the CPU."""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from fsptorch.engine.compiled import compiled
from fsptorch.engine.kernels.lanes import add_rest, fma, load, load_first, splat, store
from fsptorch.engine.kernels.recurrence import nanoseconds
from fsptorch.engine.kernels.resolvent import ROUND, Resolvent, Series
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.threads import checkpoint, share

_EIGHT = (0,) * 8
_TILE = 24  # Rows whose terms of one round stay in the fastest cache.
_WORK_PER_CALL = 30_000_000  # Compiled code cannot be interrupted, so it returns this often.


class Body(Resolvent):
    """A factor is one stream in the order of use, since reading it is what a solve costs.

    It has each row of −L followed by 1 / L_ii, then the rows of −U from its last entry back.
    """

    def __init__(self, operator: Operator, matrix: Ints, gamma: Floats) -> None:
        super().__init__(operator, matrix, gamma)
        first, last = operator.envelope.first, operator.envelope.last
        factors = np.empty((len(matrix), (last - first + 1).sum()))
        pattern = [tensor.numpy() for tensor in (operator.source, operator.slot, operator.table)]
        self._arrays = *pattern, matrix, gamma, first, last, factors
        costs = self.costs(operator, len(matrix), operator.envelope.width)
        self._costs = [cost * operator.size for cost in costs]
        share(lambda part: _factorise(*self._arrays, part), np.full(len(matrix), self._costs[0]))

    @staticmethod
    def costs(operator: Operator, members: int, band: float) -> tuple[float, float, float]:
        """Measured in nanoseconds per row."""
        vectors, product = max(operator.table.shape[2] / 8, 1), nanoseconds(operator)
        factorise, solve = 45 + 4 * band + 0.1 * band**2, (18 + 0.8 * band) * vectors
        solve += 5000 / (operator.size * members)  # Python's part in each term.
        return factorise / product, solve / product, 8 * operator.size * (2 * band + 1)

    def solve(self, factor: Ints, z: Tensor, out: Tensor) -> None:
        """Forward, then back."""
        arguments = self._arrays, factor, z.numpy(), out.numpy(), (0,) * z.shape[2]
        share(lambda part: _solve(*arguments, part), np.full(len(z), self._costs[1]))

    def extend(self, job: Series, first: Ints, last: Ints) -> None:
        """Member by member, so that the terms stay in cache."""
        arrays = job.factor, job.begin, job.weights, job.terms.numpy(), job.order, job.sums.numpy()
        like = (0,) * job.terms.shape[3]

        def advance(members: Ints) -> None:
            stride = ROUND * max(1, int(_WORK_PER_CALL / (ROUND * self._costs[1] * len(members))))
            for done in range(0, (last - first)[members].max(), stride):
                checkpoint()
                ends = np.minimum(last, first + done + stride)
                _extend(self._arrays, *arrays, first + done, ends, like, members)

        share(advance, (last - first) * self._costs[1])


@compiled
def _factorise(
    source: Any,
    slot: Any,
    tables: Floats,
    matrix: Ints,
    gamma: Floats,
    first: Ints,
    last: Ints,
    factors: Floats,
    chosen: Ints,
) -> None:
    # The rows being eliminated live in a ring, in whole vectors: entry (i, j) at origin[i] + j.
    rows, ring, width = len(source), 1, 8
    for i in range(len(source)):
        ring, width = max(ring, last[i] - i + 1), max(width, 8 * (last[i] // 8 - first[i] // 8 + 1))
    band, pivot_row, origin = np.empty(ring * width), np.zeros(rows + 8), np.empty(rows, np.int64)
    for i in range(rows):
        origin[i] = i % ring * width - first[i] // 8 * 8
    for f in chosen:
        stream, table, filled, front, back = factors[f], tables[matrix[f]], 0, 0, len(factors[f])
        for k in range(rows):
            for i in range(filled, last[k] + 1):
                for v in range(first[i] // 8, last[i] // 8 + 1):
                    store(band, origin[i] // 8 + v, splat(0.0, _EIGHT))
                band[origin[i] + i] = -1
                for e in range(source.shape[1]):
                    band[origin[i] + source[i, e]] += gamma[f] * table[slot[i, e], 0]
            filled = last[k] + 1
            inverse = band[origin[k] + k] = -1 / band[origin[k] + k]
            for j in range(first[k], k + 1):
                stream[np.uint64(front)], front = band[np.uint64(origin[k] + j)], front + 1
            for j in range(k + 1, filled):
                back -= 1
                value = band[np.uint64(origin[k] + j)] * inverse
                pivot_row[np.uint64(j)] = stream[np.uint64(back)] = value
            for i in range(k + 1, filled):
                at = np.uint64(origin[i] + k)
                multiple, row = splat(band[at], _EIGHT), origin[i] // 8
                for v in range((k + 1) // 8, last[k] // 8 + 1):
                    vector = fma(multiple, load(pivot_row, v, _EIGHT), load(band, row + v, _EIGHT))
                    store(band, row + v, vector)
            for j in range(k + 1, filled):
                pivot_row[np.uint64(j)] = 0


@numba.njit(inline="always")
def _dot(
    total: Any, stream: Floats, at: int, y: Floats, row: int, count: int, step: int, like: Any
) -> Any:
    """Add Σ_k stream[at + k] y[row + k · step]. Four sums take turns, so that none waits."""
    if count > 3:
        a = b = c = splat(0.0, like)
        for k in range(count):
            entry = splat(stream[np.uint64(at + k)], like)
            a, b, c, total = b, c, total, fma(entry, load(y, row + k * step, like), a)
        one = splat(1.0, like)
        return fma(one, total, fma(one, c, fma(one, b, a)))
    for k in range(count):
        total = fma(splat(stream[np.uint64(at + k)], like), load(y, row + k * step, like), total)
    return total


@compiled
def _apply(arrays: Any, f: int, u: Floats, y: Floats, like: Any) -> None:
    """Each row waits for the one before it, which is therefore kept in a register."""
    source, slot, tables, matrix, gamma, first, last, factors = arrays
    stream, table, scale, at = factors[f], tables[matrix[f]], splat(gamma[f], like), 0
    latest = zero = splat(0.0, like)
    for i in range(len(source)):
        coupling, count = zero, i - first[i]
        for e in range(source.shape[1] if len(like) > 1 else 0):
            p = splat(load_first(u, source[i, e], like), like)
            coupling = fma(load(table, slot[i, e], like), p, coupling)
        value = add_rest(load(u, i, like), fma(scale, coupling, zero))
        value = _dot(value, stream, at, y, first[i], count - 1, 1, like)
        at += count + 1
        inverse = stream[np.uint64(at - 1)]
        nearest = splat(inverse * stream[np.uint64(at - 2)] if count else 0.0, like)
        latest = fma(nearest, latest, fma(splat(inverse, like), value, zero))
        store(y, i, latest)
    for i in range(len(source) - 1, -1, -1):
        count = last[i] - i
        value = _dot(load(y, i, like), stream, at, y, last[i], count - 1, -1, like)
        at += count
        latest = fma(splat(stream[np.uint64(at - 1)] if count else 0.0, like), latest, value)
        store(y, i, latest)


@compiled
def _solve(arrays: Any, factor: Ints, z: Floats, out: Floats, like: Any, members: Ints) -> None:
    for m in members:
        _apply(arrays, factor[m], z[m], out[m], like)


@compiled
def _extend(
    arrays: Any,
    factor: Ints,
    begin: Ints,
    weights: Floats,
    terms: Floats,
    order: Ints,
    sums: Floats,
    first: Ints,
    last: Ints,
    like: Any,
    members: Ints,
) -> None:
    rows, zero = len(order), splat(0.0, like)
    ring, lanes = np.empty((ROUND, rows, len(like))), np.empty((ROUND, len(like)))
    for m in members:
        for i in range(rows if first[m] < last[m] else 0):
            store(ring, (ROUND - 2) * rows * (first[m] > 0) + i, load(terms[m], i, like))
            store(ring, (ROUND - 1) * rows + i, load(terms[m], rows + i, like))
        for done in range(first[m], last[m], ROUND):
            for k in range(max(done, 1), done + ROUND):
                new, current, before = ring[k % ROUND], ring[(k - 1) % ROUND], ring[(k - 2) % ROUND]
                _apply(arrays, factor[m], current, new, like)
                gain = 2.0 if k > 1 else 1.0
                a, b, c = splat(2 * gain, like), splat(-gain, like), splat(1 - gain, like)
                for i in range(rows):
                    rest = fma(b, load(current, i, like), fma(c, load(before, i, like), zero))
                    store(new, i, fma(a, load(new, i, like), rest))
            for top in range(0, rows, _TILE):
                for q in range(begin[m], begin[m + 1]):
                    for k in range(ROUND):
                        store(lanes, k, splat(weights[q, done + k, 1], like))
                        lanes[k, 0] = weights[q, done + k, 0]
                    for i in range(top, min(top + _TILE, rows)):
                        value = load(sums, q * rows + order[i], like) if done else zero
                        for k in range(ROUND):
                            value = fma(load(lanes, k, like), load(ring, k * rows + i, like), value)
                        store(sums, q * rows + order[i], value)
        for i in range(2 * rows if first[m] < last[m] else 0):
            store(terms[m], i, load(ring, (ROUND - 2) * rows + i, like))
