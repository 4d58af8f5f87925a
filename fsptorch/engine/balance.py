"""The long-run limit of a Markov generator, by elimination without subtraction.

Grassmann, Taksar and Heyman's pivot is the sum of the rates out of a state, so every probability
is right in relative terms, however rarely the chain crosses between its modes. Derivatives ride
along in the vector lanes. A vanishing rate of restart picks the limit from the given start.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.kernels.lanes import (
    add_abs,
    add_rest,
    fma,
    load,
    load_first,
    splat,
    store,
    total,
)
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.threads import share

_RESTART = 1e-250  # Of the fastest rate.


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


@numba.njit(nogil=True, cache=True, error_model="numpy")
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
