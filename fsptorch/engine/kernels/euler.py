"""The steps of `Extrapolation`. Lane n of every vector belongs to the step made in n + 1 parts."""

from typing import Any

import numba
import numpy as np

from fsptorch.engine.compiled import compiled, uncounted
from fsptorch.engine.kernels.band import LANES, ONE, factorise, solve
from fsptorch.engine.kernels.lanes import (
    add,
    aligned,
    at_least,
    fma,
    load,
    multiply,
    splat,
    store,
    total,
)
from fsptorch.engine.kernels.pace import CLOCK, LENGTH, OUTPUT, STEPS, adapted, place, planned
from fsptorch.engine.operator import Floats, Ints

_BLOCK = ONE * 4  # Sensitivities are solved for four at a time.
_PARTS = np.arange(1.0, LANES + 1)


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
    """Take that many steps in all, or fewer."""
    source, slot, band = pattern
    slots, piece_begin, edges, series = pieces
    begin, offsets, order, result = outputs
    rows, width = len(source), band.shape[2]
    lower, upper = aligned(len(band) * (width + 1), LANES), aligned(len(band) * width, LANES)
    p, (times, h) = aligned(rows + 2 * width, LANES), aligned(2, LANES)
    for m in members:
        if budget <= 0:
            return
        own = series[piece_begin[m] : piece_begin[m + 1]]
        table = matrices[0][matrices[1][m]]
        rates, couplings, columns = _tables(source, slot, table, slots, own)
        for c in range(columns, z.shape[2]):
            columns = c + 1 if z[m, :, c].any() else columns
        slopes = aligned((columns + 2) // 4 * 4 * len(p), LANES).reshape(-1, 4 * len(p), LANES)
        ends = np.searchsorted(couplings[:, 0], 1 + 4 * np.arange(len(slopes) + 1))
        now, new = z[m].copy(), np.zeros_like(z[m])
        clock, length = state[m, CLOCK], state[m, LENGTH]
        q, piece = int(state[m, OUTPUT]), piece_begin[m]
        while q < begin[m + 1] and length > 0 and budget > 0:
            if clock >= offsets[q]:
                for i in range(rows):
                    for c in range(columns):
                        result[q, order[i], c] = now[i, c]
                q += 1
                continue
            piece, step, end = planned(pieces, m, piece, clock, length, offsets[q])
            h[:], varies = step / _PARTS, series[piece, :, 0, 1:].any()
            for s in range(rates.shape[1]):
                store(rates[0], s, multiply(load(h, 0, ONE), splat(table[s, 0], ONE)))
            for turn in range(LANES):
                for n in range(LANES):
                    times[n] = place(edges[piece], clock, step - h[n] * min(LANES - 1 - turn, n))
                _evaluate(series[piece], slots, times, h, rates, columns)
                if varies or not turn:
                    factorise(band, rates[0], lower, upper)
                # The lanes with fewer parts begin later, so that all end together.
                _begin(now, 0, 1, LANES - 1 - turn, p, width)
                solve(band, lower, upper, p, ONE)
                for b, block in enumerate(slopes):  # One at a time, so that it stays in cache.
                    first, last = 1 + 4 * b, min(5 + 4 * b, columns)
                    _begin(now, first, last, LANES - 1 - turn, block, width)
                    own_couplings, stride = couplings[ends[b] : ends[b + 1]], _stride(first, last)
                    _couple(own_couplings, rates, h, p, block, width, stride)
                    if stride == 1:
                        solve(band, lower, upper, block, ONE)
                    else:
                        solve(band, lower, upper, block, _BLOCK)
            excess = _combine(p, slopes, columns, width, tolerances, new)
            if excess <= 1:
                clock, now, new = end, new, now
            length = adapted(length, step, excess, clock)
            state[m, STEPS], budget = state[m, STEPS] + 1, budget - 1
        z[m] = now
        state[m, CLOCK], state[m, LENGTH], state[m, OUTPUT] = clock, length, q


@compiled
def _tables(source: Any, slot: Any, table: Floats, slots: Ints, series: Floats) -> Any:
    """The rates (column, slot, lane); the entries with a derivative; and the columns in use."""
    count, columns = (
        1 + np.concatenate((slot[:, 1:].flatten(), slots, np.zeros(1, np.int64))).max(),
        1,
    )
    rates = aligned(table.shape[1] * count, LANES).reshape(table.shape[1], count, LANES)
    used = table[:count] != 0
    for c in range(table.shape[1]):
        for s in range(count):
            store(rates[c], s, splat(table[s, c], ONE))
        for v in range(len(slots)):
            used[slots[v], c] = series[:, v, c].any()
        columns = c + 1 if used[:, c].any() else columns
    couplings, found = np.empty((used.sum(1)[slot[:, 1:].flatten()].sum(), 4), np.int32), 0
    for c in range(1, columns):
        for i in range(len(source)):
            for e in range(1, source.shape[1]):
                if used[slot[i, e], c]:
                    couplings[found], found = (c, i, source[i, e] + 0, slot[i, e] + 0), found + 1
    return rates, couplings[:found], columns


@numba.njit(inline="always")
def _stride(first: int, last: int) -> int:
    """The vectors in each row of the block with those columns."""
    return 1 if last - first == 1 else 4


@uncounted
def _begin(z: Floats, first: int, last: int, lane: int, x: Floats, width: int) -> None:
    """Give some columns of z to one lane. Until then it holds what the last step left."""
    for i in range(len(z)):
        at = (width + i) * _stride(first, last) - first
        for c in range(first, last):
            x[np.uint64(at + c), np.uint64(lane)] = z[i, np.uint64(c)]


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
    couplings: Ints,
    rates: Floats,
    lengths: Floats,
    p: Floats,
    block: Floats,
    width: int,
    stride: int,
) -> None:
    """Add h (∂A/∂θ) p, as what each reaction's derivative takes from one row to another."""
    h, minus, count = load(lengths, 0, ONE), splat(-1.0, ONE), rates.shape[1]
    for n in range(len(couplings)):
        c, s = couplings[np.uint64(n), 0], couplings[np.uint64(n), 3]
        i, j = width + couplings[np.uint64(n), 1], width + couplings[np.uint64(n), 2]
        flow = multiply(multiply(h, load(rates, c * count + s, ONE)), load(p, j, ONE))
        to, away = stride * i + (c - 1 & 3), stride * j + (c - 1 & 3)
        store(block, to, add(flow, load(block, to, ONE)))
        store(block, away, fma(minus, flow, load(block, away, ONE)))


@uncounted
def _combine(
    p: Floats, slopes: Floats, columns: int, width: int, tolerances: Any, new: Floats
) -> float:
    """Extrapolate, and give the worst row's error over the allowed one."""
    best, apart, worst = load(_WEIGHTS, 0, ONE), load(_WEIGHTS, 1, ONE), 1e-30
    for i in range(len(new)):
        error = size = 0.0
        for c in range(columns):
            b, k = c - 1 >> 2, c - 1 & 3
            at = b * slopes.shape[1] + (width + i) * _stride(c - k, columns) + k
            lanes = load(slopes, at, ONE) if c else load(p, width + i, ONE)
            new[np.uint64(i), np.uint64(c)] = value = total(multiply(best, lanes))
            error, size = error + abs(total(multiply(apart, lanes))), size + abs(value)
        excess = error / (tolerances[0] * size + tolerances[1])
        worst = max(worst, excess) if excess < np.inf else np.inf
    return worst
