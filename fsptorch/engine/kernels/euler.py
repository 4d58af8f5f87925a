"""The steps of `Extrapolation`. Lane n of every vector belongs to the step made in n + 1 parts.

A part solves (I − hA) x = z. With b = h × the rate from column to row, and a slack that starts at 1
in each column, a pivot is its column's slack plus the b below it (Grassmann, Taksar and Heyman).
"""

from typing import Any

import numba
import numpy as np

from fsptorch.engine.kernels.lanes import (
    add,
    at_least,
    divide,
    fma,
    load,
    multiply,
    splat,
    store,
    tile,
    total,
)
from fsptorch.engine.operator import Floats, Ints

_LANES = 8
_ONE, _BLOCK = (0,) * _LANES, (0,) * (4 * _LANES)  # Sensitivities are solved for four at a time.
_PARTS = np.arange(1.0, _LANES + 1)


def _to_zero(parts: Floats) -> Floats:
    """The weights that extrapolate in 1 / parts to 0."""
    return np.array([np.prod(n / (n - parts[parts != n])) for n in parts])


# Of the result, and of its distance from the one of order 7.
_WEIGHTS = np.stack([_to_zero(_PARTS), _to_zero(_PARTS) - np.append(0, _to_zero(_PARTS[1:]))])
_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")


@_compiled
def advance(
    pattern: Any,
    matrices: Any,
    pieces: Any,
    outputs: Any,
    z: Floats,
    tolerances: Any,
    state: Floats,
    members: Ints,
    budget: int,
) -> None:
    """Take that many steps in all, or fewer. A member that cannot go on gets a length of 0."""
    source, slot, first, last = pattern
    slots, piece_begin, edges, series = pieces
    begin, offsets, order, result = outputs
    rows, origin = len(source), np.cumsum(last - first + 1) - last - 1
    band, vectors = _aligned(origin[-1] + rows), _aligned(3 * rows + 2)
    times, h = vectors[-2], vectors[-1]
    for m in members:
        if budget <= 0:
            return
        own = series[piece_begin[m] : piece_begin[m + 1]]
        rates, couplings, columns = _tables(source, slot, matrices[0][matrices[1][m]], slots, own)
        entries = _entries(source, slot, origin, rates[0], slots, len(band))
        for c in range(columns, z.shape[2]):
            columns = c + 1 if z[m, :, c].any() else columns
        slopes, new = _aligned((columns + 2) // 4 * 4 * rows), np.zeros_like(z[m])
        clock, length, q, piece = state[m, 0], state[m, 1], int(state[m, 2]), piece_begin[m]
        while q < begin[m + 1] and length > 0 and budget > 0:
            if clock >= offsets[q]:
                for i in range(rows):
                    for c in range(columns):
                        result[q, order[i], c] = z[m, i, c]
                q += 1
                continue
            while edges[piece, 1] <= clock and piece + 1 < piece_begin[m + 1]:
                piece += 1
            goal = min(offsets[q], edges[piece, 1]) if edges[piece, 1] > clock else offsets[q]
            count = np.ceil(0.95 * (goal - clock) / length)
            step = (goal - clock) / count
            _spread(z[m], vectors, slopes, columns)
            for part in range(1, _LANES + 1):
                for n in range(_LANES):
                    h[n] = step / _PARTS[n] * (n + 1 >= part)
                    since = clock - edges[piece, 0] + step * min(part / _PARTS[n], 1.0)
                    times[n] = min(2 * since / (edges[piece, 1] - edges[piece, 0]) - 1, 1.0)
                _evaluate(series[piece], slots, times, rates, columns)
                _eliminate(first, last, origin, entries, rates[0], h, band, vectors)
                _back(last, origin, band, vectors[rows:], vectors, _ONE)
                if columns > 1:
                    _couple(couplings, rates, h, vectors, slopes, rows)
                for top in range(0, len(slopes), 4 * rows):
                    _forward(first, origin, band, slopes[top:])
                    _back(last, origin, band, vectors[rows:], slopes[top:], _BLOCK)
            excess = _combine(z[m], vectors, slopes, columns, tolerances, new)
            longer = step * min(max(0.85 * excess ** (-1 / _LANES), 0.1), 8.0)
            if excess <= 1:
                clock = goal if count == 1 else clock + step
                for i in range(rows):
                    for c in range(columns):
                        z[m, i, c] = new[i, c]
            # A step that was cut short by a stop says little against a longer one.
            length = max(longer, length) if excess < 1e-2 else longer
            length *= length > 1e-15 * clock + 1e-290
            state[m, 3], budget = state[m, 3] + 1, budget - 1
        state[m, 0], state[m, 1], state[m, 2] = clock, length, q


@_compiled
def _aligned(count: int) -> Floats:
    """That many vectors of zeros, none of which straddles two cache lines."""
    room = np.zeros((count + 1) * _LANES)
    skip = (-np.int64(room.ctypes.data) // 8) % _LANES
    return room[skip : skip + count * _LANES].reshape(count, _LANES)


@_compiled
def _tables(source: Any, slot: Any, table: Floats, slots: Ints, series: Floats) -> Any:
    """The rates (column, slot, lane); the entries with a derivative; and the columns in use."""
    count, columns = (
        1 + np.concatenate((slot[:, 1:].flatten(), slots, np.zeros(1, np.int64))).max(),
        1,
    )
    rates = _aligned(table.shape[1] * count).reshape(table.shape[1], count, _LANES)
    used = table[:count] != 0
    for c in range(table.shape[1]):
        for s in range(count):
            store(rates[c], s, splat(table[s, c], _ONE))
        for v in range(len(slots)):
            used[slots[v], c] = series[:, v, c].any()
        columns = c + 1 if used[:, c].any() else columns
    couplings = [(0, 0, 0, 0)][:0]
    for c in range(1, columns):
        for i in range(len(source)):
            for e in range(1, source.shape[1]):
                if used[slot[i, e], c]:
                    couplings.append((c, i, source[i, e] + 0, slot[i, e] + 0))
    return rates, couplings, columns


@_compiled
def _entries(source: Any, slot: Any, origin: Ints, rates: Floats, slots: Ints, size: int) -> Any:
    """The band of the constant rates; and the place and slot of each that varies, row by row."""
    fixed, varies = np.zeros(size), np.zeros(len(rates), np.bool_)
    begin, timed = np.zeros(len(source) + 1, np.int64), np.empty((source.size, 2), np.int64)
    varies[slots] = True
    for i in range(len(source)):
        begin[i + 1] = begin[i]
        for e in range(1, source.shape[1]):
            at, s = origin[i] + source[i, e], slot[i, e]
            if varies[s]:
                timed[begin[i + 1], 0], timed[begin[i + 1], 1] = at, s
                begin[i + 1] += 1
            else:
                fixed[at] += rates[s, 0]
    return fixed, begin, timed


@numba.njit(inline="always")
def _place(column: int, row: int, rows: int) -> int:
    """Of a sensitivity's vector, among (block, row, 4)."""
    return (((column - 1) >> 2) * rows + row) * 4 + ((column - 1) & 3)


@_compiled
def _spread(z: Floats, p: Floats, slopes: Floats, columns: int) -> None:
    for i in range(len(z)):
        store(p, i, splat(z[i, 0], _ONE))
        for c in range(1, columns):
            store(slopes, _place(c, i, len(z)), splat(z[i, c], _ONE))


@_compiled
def _evaluate(series: Floats, slots: Ints, times: Floats, rates: Floats, columns: int) -> None:
    """By Clenshaw's rule."""
    x, minus = load(times, 0, _ONE), splat(-1.0, _ONE)
    for v in range(len(slots)):
        for c in range(columns):
            a = b = splat(0.0, _ONE)
            for k in range(series.shape[2] - 1, -1, -1):
                rest = fma(minus, b, splat(series[v, c, k], _ONE))
                a, b = fma(add(x, x) if k else x, a, rest), a
            store(rates[c], slots[v], a if c else at_least(a, splat(0.0, _ONE)))


@_compiled
def _eliminate(
    first: Ints,
    last: Ints,
    origin: Ints,
    entries: Any,
    rates: Floats,
    lengths: Floats,
    band: Floats,
    vectors: Floats,
) -> None:
    """Factorise, and take p forward. The vectors are p, the inverse pivots, and the slacks."""
    fixed, begin, timed = entries
    rows, filled, h, one = len(first), 0, load(lengths, 0, _ONE), splat(1.0, _ONE)
    for k in range(rows):
        end = last[np.uint64(k)] + 1
        for row in range(filled, end):
            i = np.uint64(row)
            for j in range(origin[i] + first[i], origin[i] + last[i] + 1):
                store(band, j, multiply(h, splat(fixed[np.uint64(j)], _ONE)))
            store(vectors, 2 * rows + row, one)
            for e in range(begin[i], begin[np.uint64(row + 1)]):
                at, rate = timed[np.uint64(e), 0], load(rates, timed[np.uint64(e), 1], _ONE)
                store(band, at, fma(h, rate, load(band, at, _ONE)))
        filled, top = end, origin[np.uint64(k)]
        pivot = slack = load(vectors, 2 * rows + k, _ONE)
        for row in range(end - 1, k, -1):
            pivot = add(pivot, load(band, origin[np.uint64(row)] + k, _ONE))
        inverse, x = divide(one, pivot), load(vectors, k, _ONE)
        store(vectors, rows + k, inverse)
        for row in range(k + 1, end):
            at = origin[np.uint64(row)]
            share = multiply(load(band, at + k, _ONE), inverse)
            store(band, at + k, share)
            store(vectors, row, fma(share, x, load(vectors, row, _ONE)))
            through = multiply(load(band, top + row, _ONE), inverse)
            store(vectors, 2 * rows + row, fma(through, slack, load(vectors, 2 * rows + row, _ONE)))
            for j in range(k + 1, end):
                store(band, at + j, fma(share, load(band, top + j, _ONE), load(band, at + j, _ONE)))


@_compiled
def _forward(first: Ints, origin: Ints, band: Floats, x: Floats) -> None:
    for i in range(len(first)):
        value, at = load(x, i, _BLOCK), origin[np.uint64(i)]
        for j in range(first[np.uint64(i)], i):
            value = fma(tile(load(band, at + j, _ONE), _BLOCK), load(x, j, _BLOCK), value)
        store(x, i, value)


@_compiled
def _back(last: Ints, origin: Ints, band: Floats, inverse: Floats, x: Floats, like: Any) -> None:
    for i in range(len(last) - 1, -1, -1):
        value, at = load(x, i, like), origin[np.uint64(i)]
        for j in range(last[np.uint64(i)], i, -1):
            value = fma(tile(load(band, at + j, _ONE), like), load(x, j, like), value)
        store(x, i, multiply(value, tile(load(inverse, i, _ONE), like)))


@_compiled
def _couple(
    couplings: Any, rates: Floats, lengths: Floats, p: Floats, slopes: Floats, rows: int
) -> None:
    """Add h (∂A/∂θ) p, as what each reaction's derivative takes from one row to another."""
    h, minus, count = load(lengths, 0, _ONE), splat(-1.0, _ONE), rates.shape[1]
    for c, i, j, s in couplings:
        flow = multiply(multiply(h, load(rates, c * count + s, _ONE)), load(p, j, _ONE))
        to, away = _place(c, i, rows), _place(c, j, rows)
        store(slopes, to, add(flow, load(slopes, to, _ONE)))
        store(slopes, away, fma(minus, flow, load(slopes, away, _ONE)))


@_compiled
def _combine(
    z: Floats, p: Floats, slopes: Floats, columns: int, tolerances: Any, new: Floats
) -> float:
    """Extrapolate, and give the worst row's error over the allowed one."""
    best, apart, worst = load(_WEIGHTS, 0, _ONE), load(_WEIGHTS, 1, _ONE), 1e-30
    for i in range(len(z)):
        error = size = 0.0
        for c in range(columns):
            lanes = load(slopes, _place(c, i, len(z)), _ONE) if c else load(p, i, _ONE)
            new[i, c] = total(multiply(best, lanes))
            error, size = error + abs(total(multiply(apart, lanes))), size + abs(new[i, c])
        excess = error / (tolerances[0] * size + tolerances[1])
        worst = max(worst, excess) if excess < np.inf else np.inf
    return worst
