"""One row of A u, for compiled loops. A row's columns are one vector.

The loop is bound by its loads, so an entry's two indices are read as one word. A shape has two
tuples, whose lengths are known at compile time: the vector's, and an unrolled row's (0 for `Runs`).
Then comes each row's first entry.
"""

from typing import Any

import numba
import numpy as np

from fsptorch.engine.compiled import compiled
from fsptorch.engine.kernels.lanes import add_rest, fma, held, load_at, multiply, splat, splat_first
from fsptorch.engine.kernels.recurrence import UNROLLED
from fsptorch.engine.operator import Floats, Operator


def by_rows(operator: Operator, width: int, unroll: bool) -> tuple[Any, Any]:
    """For each entry, where its source's row begins and its slot's; and the shape.

    Rows that are not unrolled leave out their filling.
    """
    entries = operator.source.shape[1]
    full = unroll and entries <= UNROLLED
    if (key := f"packed {width} {full}") not in operator.cache:
        operator.cache[key] = _pack(operator.source.numpy(), operator.slot.numpy(), width, full)
    packed, begin = operator.cache[key]
    return packed, ((0,) * width, (0,) * (entries if full else UNROLLED + 1), begin)


@compiled
def _pack(source: Any, slot: Any, width: int, full: bool) -> Any:
    packed, begin, count = np.empty(source.size, np.uint64), np.zeros(len(source) + 1, np.int64), 0
    for i in range(len(source)):
        for e in range(source.shape[1]):
            packed[count] = source[i, e] * np.int64(width) << 32 | slot[i, e] * np.int64(width)
            count += slot[i, e] != 0 or e == 0 or full
        begin[i + 1] = count
    return packed, begin


@numba.njit(inline="always")
def _entry(packed: Any, at: int, table: Floats, u: Floats, like: Any) -> Any:
    word = packed[np.uint64(at)]
    value = load_at(table, word & np.uint64(0xFFFFFFFF), like)
    return value, held(load_at(u, word >> np.uint64(32), like))


@numba.njit(inline="always")
def _row(packed: Any, table: Floats, u: Floats, current: Any, i: int, shape: Any) -> Any:
    """Row i of the product."""
    like, entries, begin = shape
    first, count = i * len(entries), len(entries)
    if count > UNROLLED:
        first, count = begin[np.uint64(i)], begin[np.uint64(i + 1)] - begin[np.uint64(i)]
    value, _ = _entry(packed, first, table, u, like)
    product, coupling = multiply(splat_first(value), current), multiply(value, splat_first(current))
    for k in range(1, count):
        value, neighbour = _entry(packed, first + k, table, u, like)
        product = fma(splat_first(value), neighbour, product)
        coupling = fma(value, splat_first(neighbour), coupling)
    return add_rest(product, coupling)


@numba.njit(inline="always")
def _block(packed: Any, table: Floats, u: Floats, i: int, shape: Any) -> Any:
    """Likewise, for `Runs`."""
    like, _, begin = shape
    product = splat(0.0, like)
    for at in range(begin[np.uint64(i)], begin[np.uint64(i + 1)]):
        value, neighbours = _entry(packed, at, table, u, like)
        product = fma(value, neighbours, product)
    return product


@numba.njit(inline="always")
def product(packed: Any, table: Floats, u: Floats, current: Any, i: int, shape: Any) -> Any:
    """Row or block i, given u's own."""
    if len(shape[1]):
        return _row(packed, table, u, current, i, shape)
    return _block(packed, table, u, i, shape)
