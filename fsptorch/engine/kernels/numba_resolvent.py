"""Banded elimination on the CPU."""

from typing import Any

import numba
import numpy as np
from torch import Tensor

from fsptorch.engine.kernels.lanes import add_rest, fma, load, load_first, splat, store
from fsptorch.engine.kernels.resolvent import Resolvent
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.threads import share

_EIGHT = (0,) * 8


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
        vectors = max(operator.table.shape[2] / 8, 1)
        product = operator.source.shape[1] * (0.5 if operator.table.shape[2] < 4 else vectors)
        factorise, solve = 45 + 4 * band + 0.1 * band**2, (24 + 0.8 * band) * vectors
        solve += 50_000 / (operator.size * members)  # Python's part in each term.
        return factorise / product, solve / product, 8 * operator.size * (2 * band + 1)

    def solve(self, factor: Ints, z: Tensor, out: Tensor) -> None:
        """Forward, then back."""
        arguments = *self._arrays, factor, z.numpy(), out.numpy(), (0,) * z.shape[2]
        share(lambda part: _solve(*arguments, part), np.full(len(z), self._costs[1]))


@numba.njit(nogil=True, cache=True, error_model="numpy")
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
def _dot(stream: Floats, at: int, y: Floats, row: int, count: int, step: int, like: Any) -> Any:
    """Σ_k stream[at + k] y[row + k · step]. Four sums take turns, so that none waits."""
    a = b = c = d = splat(0.0, like)
    for k in range(count):
        entry = splat(stream[np.uint64(at + k)], like)
        a, b, c, d = b, c, d, fma(entry, load(y, row + k * step, like), a)
    one = splat(1.0, like)
    return fma(one, d, fma(one, c, fma(one, b, a)))


@numba.njit(nogil=True, cache=True)
def _solve(
    source: Any,
    slot: Any,
    tables: Floats,
    matrix: Ints,
    gamma: Floats,
    first: Ints,
    last: Ints,
    factors: Floats,
    factor: Ints,
    z: Floats,
    out: Floats,
    like: Any,
    members: Ints,
) -> None:
    zero, one = splat(0.0, like), splat(1.0, like)
    for m in members:
        f, u, y, at = factor[m], z[m], out[m], 0
        stream, table, scale = factors[f], tables[matrix[f]], splat(gamma[f], like)
        for i in range(len(source)):
            coupling = zero
            for e in range(source.shape[1] if len(like) > 1 else 0):
                p = splat(load_first(u, source[i, e], like), like)
                coupling = fma(load(table, slot[i, e], like), p, coupling)
            value = add_rest(load(u, i, like), fma(scale, coupling, zero))
            value = fma(one, _dot(stream, at, y, first[i], i - first[i], 1, like), value)
            at += i - first[i] + 1
            store(y, i, fma(splat(stream[np.uint64(at - 1)], like), value, zero))
        for i in range(len(source) - 1, -1, -1):
            value = _dot(stream, at, y, last[i], last[i] - i, -1, like)
            at += last[i] - i
            store(y, i, fma(one, value, load(y, i, like)))
