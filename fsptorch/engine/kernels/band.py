"""Solve (I − hA) x = z for eight Markov generators with one narrow band, one in each vector lane.

With b = h × the rate from column to row, and a slack that starts at 1 in each column, a pivot is
its column's slack plus the b below it (Grassmann, Taksar and Heyman). Nothing is subtracted.

Only the square of the band that is being eliminated is held, and it slides down the diagonal.
For the usual widths it is compiled to lie in registers. Rows are numbered from a band's width
before the first.
"""

from typing import Any

import numba
import numpy as np

from fsptorch.engine.compiled import compiled, uncounted
from fsptorch.engine.kernels.lanes import (
    add,
    divide,
    fma,
    load,
    local,
    multiply,
    splat,
    store,
    tile,
)
from fsptorch.engine.operator import Floats

LANES = 8
ONE = (0,) * LANES
WIDEST = 20  # There a step costs as much as an explicit one. The kernels have room for no more.
_SQUARE = WIDEST**2
_TWO, _FOUR, _EIGHT = (0,) * 2, (0,) * 4, (0,) * 8  # A tuple's length is known at compile time.


def rounded(width: int) -> int:
    """The width to use for a band."""
    return width if width > 8 else 8 if width > 4 else 4 if width > 2 else 2


@compiled
def slots_of(source: Any, slot: Any, width: int) -> Any:
    """(row, 2, width): the slots of the rates to each row from those before it, and back.

    It is empty if two entries have one place.
    """
    slots = np.zeros((len(source) + width, 2, width), np.uint32)
    for i in range(len(source)):
        for e in range(1, source.shape[1]):
            j = source[i, e]
            place = max(i, j), int(j > i), width - abs(i - j)
            if slot[i, e] and slots[place]:
                return slots[:0]
            if slot[i, e]:
                slots[place] = slot[i, e]
    return slots


@uncounted
def factorise(slots: Any, rates: Floats, lower: Floats, upper: Floats) -> None:
    """The rates are b. For each row, `lower` gets its shares and the inverse pivot."""
    if slots.shape[2] == 2:
        _factorise(slots, rates, lower, upper, _TWO)
    elif slots.shape[2] == 4:
        _factorise(slots, rates, lower, upper, _FOUR)
    elif slots.shape[2] == 8:
        _factorise(slots, rates, lower, upper, _EIGHT)
    else:
        _factorise(slots, rates, lower, upper, slots[0, 0])


@uncounted
def solve(slots: Any, lower: Floats, upper: Floats, x: Floats, like: Any) -> None:
    """In place. A row of x is `len(like)` lanes, and a band's width of zeros lies at each end."""
    if slots.shape[2] == 2:
        _solve(lower, upper, x, _TWO, like)
    elif slots.shape[2] == 4:
        _solve(lower, upper, x, _FOUR, like)
    else:
        _solve(lower, upper, x, slots[0, 0], like)


@uncounted
def _factorise(slots: Any, rates: Floats, lower: Floats, upper: Floats, band: Any) -> None:
    width, zero, one = len(band), splat(0.0, ONE), splat(1.0, ONE)
    square, slack = local(_SQUARE, ONE), local(WIDEST, ONE)
    out, back = local(WIDEST, ONE), local(WIDEST, ONE)
    for a in range(width):
        slack[a] = one
        for b in range(width):
            square[a * width + b] = zero
    for n in range(len(slots)):
        own, other = slots[np.uint64(n), 0], slots[np.uint64(n), 1]
        for a in range(width - 1):
            out[a], back[a] = square[(a + 1) * width], square[a + 1]
        out[width - 1], back[width - 1] = load(rates, own[0], ONE), load(rates, other[0], ONE)
        left, even, odd = slack[0], out[width - 1], slack[0]
        for a in range(width - 1):  # In two sums, since each row waits for the one before.
            even, odd = add(odd, out[a]), even
        inverse = divide(one, add(even, odd))
        store(lower, n * (width + 1) + width, inverse)
        for b in range(width):
            back[b] = multiply(back[b], inverse)
            slack[b] = fma(left, back[b], slack[b + 1] if b + 1 < width else one)
            store(upper, n * width + b, back[b])
            store(lower, n * (width + 1) + b, multiply(out[b], inverse))
        for a in range(width - 1):
            for b in range(width - 1):
                square[a * width + b] = fma(out[a], back[b], square[(a + 1) * width + b + 1])
        for a in range(width - 1):
            edge = width - 1
            square[a * width + edge] = fma(out[a], back[edge], load(rates, other[a + 1], ONE))
            square[edge * width + a] = fma(out[edge], back[a], load(rates, own[a + 1], ONE))


@uncounted
def _solve(lower: Floats, upper: Floats, x: Floats, band: Any, like: Any) -> None:
    width, rows, near = len(band), len(upper) // len(band), local(WIDEST, like)
    for a in range(width):
        near[a] = splat(0.0, like)
    for n in range(rows):
        value = near[0]
        for a in range(width):
            later = near[a + 1] if a + 1 < width else load(x, n + width, like)
            near[a] = fma(_factor(lower, n * (width + 1) + a, like), value, later)
        store(x, n, multiply(value, _factor(lower, n * (width + 1) + width, like)))
    for a in range(width):
        near[a] = splat(0.0, like)
    for n in range(rows - 1, width - 1, -1):
        value = load(x, n, like)
        for b in range(width - 1, -1, -1):
            value = fma(_factor(upper, n * width + b, like), near[b], value)
            near[b] = near[b - 1] if b else value
        store(x, n, value)


@numba.njit(inline="always")
def _factor(factors: Floats, at: int, like: Any) -> Any:
    return tile(load(factors, at, ONE), like)
