"""The steps of `Extrapolation`. Lane n of every vector belongs to the step made in n + 1 parts."""

from typing import Any

import numba
import numpy as np

from fsptorch.engine.compiled import compiled, uncounted
from fsptorch.engine.kernels.band import LANES, ONE, factorise, solve
from fsptorch.engine.kernels.lanes import add, at_least, fma, load, multiply, splat, store, total
from fsptorch.engine.operator import Floats, Ints

_BLOCK = ONE * 4  # Sensitivities are solved for four at a time.
_PARTS = np.arange(1.0, LANES + 1)
# In each pass: the lanes that have begun, and the one that begins. All end with the last.
_BEGUN, _BEGINS = (np.flip(each(LANES), 1).copy() for each in (lambda n: np.tri(n, k=-1), np.eye))


def _to_zero(parts: Floats) -> Floats:
    """The weights that extrapolate in 1 / parts to 0."""
    return np.array([np.prod(n / (n - parts[parts != n])) for n in parts])


# Of the result, and of its distance from the one of order 7.
_WEIGHTS = np.stack([_to_zero(_PARTS), _to_zero(_PARTS) - np.append(0, _to_zero(_PARTS[1:]))])


@compiled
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
    source, slot, band = pattern
    slots, piece_begin, edges, series = pieces
    begin, offsets, order, result = outputs
    rows, width = len(source), band.shape[2]
    lower, upper = _aligned(len(band) * (width + 1)), _aligned(len(band) * width)
    p, (times, h) = _aligned(rows + 2 * width), _aligned(2)
    for m in members:
        if budget <= 0:
            return
        own = series[piece_begin[m] : piece_begin[m + 1]]
        table = matrices[0][matrices[1][m]]
        rates, couplings, columns = _tables(source, slot, table, slots, own)
        for c in range(columns, z.shape[2]):
            columns = c + 1 if z[m, :, c].any() else columns
        slopes = _aligned((columns + 2) // 4 * 4 * len(p)).reshape(-1, 4 * len(p), LANES)
        new = np.zeros_like(z[m])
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
            step, varies = (goal - clock) / count, series[piece, :, 0, 1:].any()
            h[:] = step / _PARTS
            for s in range(rates.shape[1]):
                store(rates[0], s, multiply(load(h, 0, ONE), splat(table[s, 0], ONE)))
            for turn in range(LANES):
                for n in range(LANES):
                    since = clock - edges[piece, 0] + step - h[n] * min(LANES - 1 - turn, n)
                    times[n] = min(2 * since / (edges[piece, 1] - edges[piece, 0]) - 1, 1.0)
                _evaluate(series[piece], slots, times, h, rates, columns)
                if varies or not turn:
                    factorise(band, rates[0], lower, upper)
                _begin(z[m], turn, p, slopes, columns, width)
                solve(band, lower, upper, p, ONE)
                _couple(couplings, rates, h, p, slopes, width)
                for block in slopes:
                    solve(band, lower, upper, block, _BLOCK)
            excess = _combine(p, slopes, columns, width, tolerances, new)
            longer = step * min(max(0.85 * excess ** (-1 / LANES), 0.1), 8.0)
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


@compiled
def _aligned(count: int) -> Floats:
    """That many vectors of zeros, none of which straddles two cache lines."""
    room = np.zeros((count + 1) * LANES)
    skip = (-np.int64(room.ctypes.data) // 8) % LANES
    return room[skip : skip + count * LANES].reshape(count, LANES)


@compiled
def _tables(source: Any, slot: Any, table: Floats, slots: Ints, series: Floats) -> Any:
    """The rates (column, slot, lane); the entries with a derivative; and the columns in use."""
    count, columns = (
        1 + np.concatenate((slot[:, 1:].flatten(), slots, np.zeros(1, np.int64))).max(),
        1,
    )
    rates = _aligned(table.shape[1] * count).reshape(table.shape[1], count, LANES)
    used = table[:count] != 0
    for c in range(table.shape[1]):
        for s in range(count):
            store(rates[c], s, splat(table[s, c], ONE))
        for v in range(len(slots)):
            used[slots[v], c] = series[:, v, c].any()
        columns = c + 1 if used[:, c].any() else columns
    couplings, found = np.empty((used.sum(1)[slot[:, 1:].flatten()].sum(), 4), np.int64), 0
    for i in range(len(source)):
        for e in range(1, source.shape[1]):
            for c in range(1, columns):
                if used[slot[i, e], c]:
                    couplings[found], found = (c, i, source[i, e] + 0, slot[i, e] + 0), found + 1
    return rates, couplings[:found], columns


@numba.njit(inline="always")
def _place(column: int, row: int, rows: int) -> int:
    """Of a sensitivity's vector, among (block, row, 4)."""
    return (((column - 1) >> 2) * rows + row) * 4 + ((column - 1) & 3)


@uncounted
def _begin(z: Floats, turn: int, p: Floats, slopes: Floats, columns: int, width: int) -> None:
    """Give z to the lane that begins, and clear those that wait."""
    begun, begins = load(_BEGUN, turn, ONE), load(_BEGINS, turn, ONE)
    for i in range(len(z)):
        kept = multiply(begun, load(p, width + i, ONE)) if turn else splat(0.0, ONE)
        store(p, width + i, fma(begins, splat(z[i, 0], ONE), kept))
        for c in range(1, columns):
            at = _place(c, width + i, len(p))
            kept = multiply(begun, load(slopes, at, ONE)) if turn else splat(0.0, ONE)
            store(slopes, at, fma(begins, splat(z[i, c], ONE), kept))


@uncounted
def _evaluate(
    series: Floats, slots: Ints, times: Floats, lengths: Floats, rates: Floats, columns: int
) -> None:
    """By Clenshaw's rule. The rates themselves are multiplied by the lengths."""
    x, h, minus = load(times, 0, ONE), load(lengths, 0, ONE), splat(-1.0, ONE)
    for v in range(len(slots)):
        for c in range(columns):
            a = b = splat(0.0, ONE)
            for k in range(series.shape[2] - 1, -1, -1):
                rest = fma(minus, b, splat(series[v, c, k], ONE))
                a, b = fma(add(x, x) if k else x, a, rest), a
            store(rates[c], slots[v], a if c else multiply(h, at_least(a, splat(0.0, ONE))))


@uncounted
def _couple(
    couplings: Ints, rates: Floats, lengths: Floats, p: Floats, slopes: Floats, width: int
) -> None:
    """Add h (∂A/∂θ) p, as what each reaction's derivative takes from one row to another."""
    h, minus, count = load(lengths, 0, ONE), splat(-1.0, ONE), rates.shape[1]
    for n in range(len(couplings)):
        c, i, j, s = (
            couplings[n, 0],
            width + couplings[n, 1],
            width + couplings[n, 2],
            couplings[n, 3],
        )
        flow = multiply(multiply(h, load(rates, c * count + s, ONE)), load(p, j, ONE))
        to, away = _place(c, i, len(p)), _place(c, j, len(p))
        store(slopes, to, add(flow, load(slopes, to, ONE)))
        store(slopes, away, fma(minus, flow, load(slopes, away, ONE)))


@uncounted
def _combine(
    p: Floats, slopes: Floats, columns: int, width: int, tolerances: Any, new: Floats
) -> float:
    """Extrapolate, and give the worst row's error over the allowed one."""
    best, apart, worst = load(_WEIGHTS, 0, ONE), load(_WEIGHTS, 1, ONE), 1e-30
    for i in range(len(new)):
        error = size = 0.0
        for c in range(columns):
            lanes = (
                load(slopes, _place(c, width + i, len(p)), ONE) if c else load(p, width + i, ONE)
            )
            new[i, c] = total(multiply(best, lanes))
            error, size = error + abs(total(multiply(apart, lanes))), size + abs(new[i, c])
        excess = error / (tolerances[0] * size + tolerances[1])
        worst = max(worst, excess) if excess < np.inf else np.inf
    return worst
