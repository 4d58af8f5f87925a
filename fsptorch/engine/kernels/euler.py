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
    reach: Any,
) -> None:
    """Take that many steps in all, or fewer. A member that cannot go on gets a length of 0.

    No entry is further than `len(reach)` from the diagonal. As a constant, that unrolls the loops.
    """
    source, slot = pattern
    slots, piece_begin, edges, series = pieces
    begin, offsets, order, result = outputs
    rows, pad = len(source), len(reach)
    size = rows + 2 * pad  # With rows of zeros at both ends.
    band, vectors = _aligned(size * (2 * pad + 1)), _aligned(3 * size + 2)
    times, h = vectors[-2], vectors[-1]
    for m in members:
        if budget <= 0:
            return
        own = series[piece_begin[m] : piece_begin[m + 1]]
        rates, couplings, columns = _tables(source, slot, matrices[0][matrices[1][m]], slots, own)
        entries = _entries(source, slot, rates[0], slots, pad)
        for c in range(columns, z.shape[2]):
            columns = c + 1 if z[m, :, c].any() else columns
        slopes, new = _aligned((columns + 2) // 4 * 4 * size), np.zeros_like(z[m])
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
            _spread(z[m], vectors, slopes, columns, pad)
            for part in range(1, _LANES + 1):
                for n in range(_LANES):
                    h[n] = step / _PARTS[n] * (n + 1 >= part)
                    since = clock - edges[piece, 0] + step * min(part / _PARTS[n], 1.0)
                    times[n] = min(2 * since / (edges[piece, 1] - edges[piece, 0]) - 1, 1.0)
                _evaluate(series[piece], slots, times, rates, columns)
                _eliminate(entries, rates[0], h, band, vectors, reach)
                _back(band, vectors[size:], vectors, _ONE, reach)
                if columns > 1:
                    _couple(couplings, rates, h, vectors, slopes, size, pad)
                for top in range(0, len(slopes), 4 * size):
                    _forward(band, slopes[top:], reach)
                    _back(band, vectors[size:], slopes[top:], _BLOCK, reach)
            excess = _combine(z[m], vectors, slopes, columns, tolerances, new, pad)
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
def _entries(source: Any, slot: Any, rates: Floats, slots: Ints, pad: int) -> Any:
    """The band of the constant rates; and the place and slot of each that varies, in order.

    The rate from j to i is at j · (2 pad + 1) + pad + i − j, with the padding counted in both.
    """
    fixed, varies = (
        np.zeros((len(source) + 2 * pad) * (2 * pad + 1)),
        np.zeros(len(rates), np.bool_),
    )
    timed, count = np.full((source.size + 1, 2), len(fixed)), 0
    varies[slots] = True
    for i in range(len(source)):
        for e in range(1, source.shape[1]):
            at, s = (source[i, e] + pad) * (2 * pad + 1) + pad + i - source[i, e], slot[i, e]
            if varies[s]:
                timed[count, 0], timed[count, 1], count = at, s, count + 1
            else:
                fixed[at] += rates[s, 0]
    return fixed, timed[np.argsort(timed[: count + 1, 0])]


@numba.njit(inline="always")
def _place(column: int, row: int, rows: int) -> int:
    """Of a sensitivity's vector, among (block, row, 4)."""
    return (((column - 1) >> 2) * rows + row) * 4 + ((column - 1) & 3)


@_compiled
def _spread(z: Floats, p: Floats, slopes: Floats, columns: int, pad: int) -> None:
    for i in range(len(z)):
        store(p, pad + i, splat(z[i, 0], _ONE))
        for c in range(1, columns):
            store(slopes, _place(c, pad + i, len(z) + 2 * pad), splat(z[i, c], _ONE))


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
    entries: Any, rates: Floats, lengths: Floats, band: Floats, vectors: Floats, reach: Any
) -> None:
    """Factorise column by column, and take p forward.

    The vectors are p, the inverse pivots, and the slacks' shares of the pivots.
    """
    (fixed, timed), pad, e = entries, len(reach), 0
    width, h, one = 2 * pad + 1, load(lengths, 0, _ONE), splat(1.0, _ONE)
    size = len(band) // width
    for j in range(pad, size - pad):
        top = j * width
        for d in range(width):
            store(band, top + d, multiply(h, splat(fixed[np.uint64(top + d)], _ONE)))
        while timed[np.uint64(e), 0] < top + width:
            at, rate = timed[np.uint64(e), 0], load(rates, timed[np.uint64(e), 1], _ONE)
            store(band, at, fma(h, rate, load(band, at, _ONE)))
            e += 1
        slack, x = one, load(vectors, j, _ONE)
        for k in range(pad):  # What goes to an earlier row goes straight on.
            earlier, rate = j - pad + k, load(band, top + k, _ONE)
            below = earlier * width + pad
            slack = fma(rate, load(vectors, 2 * size + earlier, _ONE), slack)
            x = fma(load(band, below + pad - k, _ONE), load(vectors, earlier, _ONE), x)
            for d in range(1, pad + 1):
                if k + d != pad:
                    own = load(band, top + k + d, _ONE)
                    store(band, top + k + d, fma(rate, load(band, below + d, _ONE), own))
        pivot = slack
        for d in range(pad):
            pivot = add(pivot, load(band, top + width - 1 - d, _ONE))
        inverse = divide(one, pivot)
        for d in range(pad + 1, width):
            store(band, top + d, multiply(load(band, top + d, _ONE), inverse))
        store(vectors, j, x)
        store(vectors, size + j, inverse)
        store(vectors, 2 * size + j, multiply(slack, inverse))


@_compiled
def _forward(band: Floats, x: Floats, reach: Any) -> None:
    pad, width = len(reach), 2 * len(reach) + 1
    for i in range(pad, len(band) // width - pad):
        value = load(x, i, _BLOCK)
        for k in range(pad):
            share = load(band, (i - pad + k) * width + 2 * pad - k, _ONE)
            value = fma(tile(share, _BLOCK), load(x, i - pad + k, _BLOCK), value)
        store(x, i, value)


@_compiled
def _back(band: Floats, inverse: Floats, x: Floats, like: Any, reach: Any) -> None:
    pad, width = len(reach), 2 * len(reach) + 1
    for i in range(len(band) // width - pad - 1, pad - 1, -1):
        value = load(x, i, like)
        for k in range(pad):
            rate = load(band, (i + pad - k) * width + k, _ONE)
            value = fma(tile(rate, like), load(x, i + pad - k, like), value)
        store(x, i, multiply(value, tile(load(inverse, i, _ONE), like)))


@_compiled
def _couple(
    couplings: Any, rates: Floats, lengths: Floats, p: Floats, slopes: Floats, rows: int, pad: int
) -> None:
    """Add h (∂A/∂θ) p, as what each reaction's derivative takes from one row to another."""
    h, minus, count = load(lengths, 0, _ONE), splat(-1.0, _ONE), rates.shape[1]
    for c, i, j, s in couplings:
        flow = multiply(multiply(h, load(rates, c * count + s, _ONE)), load(p, pad + j, _ONE))
        to, away = _place(c, pad + i, rows), _place(c, pad + j, rows)
        store(slopes, to, add(flow, load(slopes, to, _ONE)))
        store(slopes, away, fma(minus, flow, load(slopes, away, _ONE)))


@_compiled
def _combine(
    z: Floats, p: Floats, slopes: Floats, columns: int, tolerances: Any, new: Floats, pad: int
) -> float:
    """Extrapolate, and give the worst row's error over the allowed one."""
    best, apart, worst = load(_WEIGHTS, 0, _ONE), load(_WEIGHTS, 1, _ONE), 1e-30
    for i in range(len(z)):
        error = size = 0.0
        for c in range(columns):
            at = _place(c, pad + i, len(z) + 2 * pad)
            lanes = load(slopes, at, _ONE) if c else load(p, pad + i, _ONE)
            new[i, c] = total(multiply(best, lanes))
            error, size = error + abs(total(multiply(apart, lanes))), size + abs(new[i, c])
        excess = error / (tolerances[0] * size + tolerances[1])
        worst = max(worst, excess) if excess < np.inf else np.inf
    return worst
