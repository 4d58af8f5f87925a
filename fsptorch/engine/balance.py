"""The long-run limit of a Markov generator, by elimination without subtraction.

Grassmann, Taksar and Heyman's pivot is the sum of the rates out of a state, so every probability
is right in relative terms, however rarely the chain crosses between its modes. Derivatives ride
along in the vector lanes. A vanishing rate of restart picks the limit from the given start.

Where the band is too wide for that, Gauss and Seidel's sweeps often serve: one carries probability
through a whole burst, or a whole decay.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.compiled import compiled
from fsptorch.engine.kernels.lanes import (
    add,
    add_abs,
    add_rest,
    fma,
    load,
    load_first,
    splat,
    store,
    total,
)
from fsptorch.engine.operator import Floats, Ints, Mask, Operator
from fsptorch.engine.threads import checkpoint, share

_RESTART = 1e-250  # Of the fastest rate.
_SWEEPS = 10  # Between two looks at the change.
_MOST_SWEEPS = 3000
_PATIENCE = 15  # Looks over which the pace is judged.
_SETTLED = 1e-10


def costs(operator: Operator) -> tuple[float, float]:
    """The multiplications and the bytes that one matrix takes."""
    band = operator.envelope.width
    return operator.size * band**2, 8 * operator.table.shape[2] * operator.size * (2 * band + 1)


def occupation(operator: Operator, start: Tensor) -> Tensor:
    """The time spent in each state before the restart, with its derivatives; (matrix, row, column).

    Only off-diagonal entries count. It runs on the CPU, whatever the device.
    """
    envelope, banded = operator.envelope, operator.banded
    pattern = [tensor.cpu().numpy() for tensor in (banded.source, banded.slot, banded.table)]
    result = start.cpu().numpy().take(envelope.order, 1)
    restart = _RESTART * np.maximum(-operator.spectrum[0], 1e-30)
    arguments = *pattern, envelope.first, envelope.last, restart, result, (0,) * result.shape[2]
    share(lambda part: _eliminate(*arguments, part), np.full(len(result), costs(operator)[0] + 1))
    return torch.from_numpy(result[:, envelope.place]).to(start.device)


def swept(operator: Operator, exits: Mask, floor: float) -> Tensor | None:
    """The stationary distribution likewise, right in relative terms down to the floor.

    None if it depends on the start, or if the sweeps would take too long. `exits` marks the rows
    from which a move is held back. Its rate counts in their diagonal.
    """
    source, slot, tables = (
        t.cpu().numpy() for t in (operator.source, operator.slot, operator.table)
    )
    result = np.zeros((len(tables), operator.size, tables.shape[2]))
    for table, z in zip(tables, result, strict=True):
        if not _one_limit(source, table[slot, 0] > 0, exits):
            return None
        z[:, 0], changes = 1 / len(z), [np.inf] * _PATIENCE
        for done in range(_SWEEPS, _MOST_SWEEPS + 1, _SWEEPS):
            checkpoint()
            before = z.copy()
            _sweep(source, slot, table, z, (0,) * z.shape[1])
            z /= z[:, 0].sum()
            z[:, 1:] -= z[:, :1] * z[:, 1:].sum(0)
            change = (np.abs(z - before).sum(1) / (np.abs(z).sum(1) + floor)).max()
            if change < _SETTLED:
                break
            pace, changes = change / changes[0], [*changes[1:], change]
            turns = (_MOST_SWEEPS - done) / _SWEEPS / _PATIENCE
            # The far tail may drain at a steady pace for long, so a large change says nothing.
            if not (
                turns and (1e-3 < change < np.inf or change * min(pace, 1) ** turns < _SETTLED)
            ):
                return None
    return torch.from_numpy(result).to(operator.table.device)


def _one_limit(source: np.ndarray, open_: Mask, exits: Mask) -> bool:
    """Whether the largest class of rows that lead to each other is the only one never left."""
    from scipy.sparse import coo_array, csgraph  # Slow to import, and seldom needed.

    to, entry = open_.nonzero()
    graph = coo_array((np.ones(len(to)), (source[to, entry], to)), (len(source),) * 2)
    kind = csgraph.connected_components(graph, connection="strong")[1]
    main, sources = np.bincount(kind).argmax(), source[to, entry]
    left = np.concatenate([kind[sources[kind[sources] != kind[to]]], kind[exits], [main]])
    return bool(np.isin(kind, left).all() and (kind == main).sum() > 1)


@compiled
def _sweep(source: Any, slot: Any, table: Floats, z: Floats, like: Any) -> None:
    """Give each state what balances its inflow, up the rows and down again.

    A dead end at the edge would trap it all, so where most moves leave, they are let go.
    """
    rows, zero = len(z), splat(0.0, like)
    stay = np.zeros_like(z)
    for i in range(rows):
        for e in range(1, source.shape[1]):
            j = source[i, e]
            store(stay, j, add(load(table, slot[i, e], like), load(stay, j, like)))
    for i in range(rows):
        if stay[i, 0] < -0.3 * table[slot[i, 0], 0]:
            stay[i] = -table[slot[i, 0]]
        stay[i, 0] = 1 / stay[i, 0]
        for c in range(1, len(like)):
            stay[i, c] *= -(stay[i, 0] ** 2)
    inflow = np.empty((1, len(like)))
    for turn in range(2 * _SWEEPS):
        for k in range(rows):
            i = rows - 1 - k if turn % 2 else k
            store(inflow, 0, zero)
            for e in range(1, source.shape[1]):
                _add_product(inflow, 0, table, slot[i, e], z, source[i, e], like)
            store(z, i, zero)
            _add_product(z, i, inflow, 0, stay, i, like)


@numba.njit(inline="always")
def _add_product(target: Floats, i: int, x: Floats, j: int, y: Floats, k: int, like: Any) -> None:
    """target[i] += x[j] y[k], with the product rule in the other lanes."""
    value = fma(splat(load_first(x, j, like), like), load(y, k, like), load(target, i, like))
    slope = fma(load(x, j, like), splat(load_first(y, k, like), like), splat(0.0, like))
    store(target, i, add_rest(value, slope))


@numba.njit(inline="always")
def _divide(x: Floats, i: int, y: Floats, j: int) -> None:
    x[i, 0] /= y[j, 0]
    for c in range(1, x.shape[1]):
        x[i, c] = (x[i, c] - x[i, 0] * y[j, c]) / y[j, 0]


@compiled
def _eliminate(
    source: Any,
    slot: Any,
    tables: Floats,
    first: Ints,
    last: Ints,
    restart: Floats,
    result: Floats,
    like: Any,
    chosen: Ints,
) -> None:
    rows, one = len(source), splat(1.0, like)
    origin = np.cumsum(last - first + 1) - last - 1  # The rate from j to i is at origin[i] + j.
    entering, zero = np.empty(rows, np.int64), splat(0.0, like)
    for g in chosen:
        band, x = np.zeros((origin[-1] + rows, len(like))), result[g]
        leak, pivot = np.zeros((2, rows, len(like)))
        leak[:, 0] = restart[g]
        for i in range(rows):
            for e in range(1, source.shape[1]):
                at = origin[i] + source[i, e]
                store(band, at, fma(one, load(tables[g], slot[i, e], like), load(band, at, like)))
        for k in range(rows):
            out = load(leak, k, like)
            for i in range(k + 1, last[k] + 1):
                out = fma(one, load(band, origin[i] + k, like), out)
            store(pivot, k, out)
            # What enters k now goes straight on, in the shares in which it would have left.
            _divide(leak, k, pivot, k)
            count = 0  # With bursts, the band is wide but few of these are anything.
            for j in range(k + 1, last[k] + 1):
                entering[count] = j
                count += total(add_abs(zero, load(band, origin[k] + j, like))) > 0
            for j in entering[:count]:
                _add_product(leak, j, leak, k, band, origin[k] + j, like)
            for i in range(k + 1, last[k] + 1):
                if total(add_abs(zero, load(band, origin[i] + k, like))) > 0:
                    _divide(band, origin[i] + k, pivot, k)
                    _add_product(x, i, band, origin[i] + k, x, k, like)
                    for n in range(count):
                        j = entering[n]
                        _add_product(
                            band, origin[i] + j, band, origin[i] + k, band, origin[k] + j, like
                        )
        for k in range(rows - 1, -1, -1):
            for j in range(k + 1, last[k] + 1):
                _add_product(x, k, band, origin[k] + j, x, j, like)
            _divide(x, k, pivot, k)
