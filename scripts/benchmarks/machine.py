"""The inner loop beside this processor's limits: its arithmetic, and a stream of as many bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
import torch

from fsptorch.engine.kernels import numba_recurrence
from fsptorch.engine.kernels.lanes import fma, load, splat, store, total
from fsptorch.engine.kernels.recurrence import Recurrence
from fsptorch.engine.operator import Operator
from scripts.benchmarks.rows import Row, timed

_TERMS, _ROW, _EIGHT_ROWS = 240, (0,) * 8, (0,) * 64


@numba.njit
def _arithmetic(x: np.ndarray, count: int) -> float:
    value, factor = load(x, 0, _EIGHT_ROWS), splat(x[0, 0], _EIGHT_ROWS)
    for _ in range(count // 8):
        value = fma(factor, factor, value)
    return total(value)


@numba.njit
def _stream(terms: np.ndarray, diagonal: np.ndarray, indices: np.ndarray) -> int:
    """Touches each line that a term must: two terms, the diagonal and the indices."""
    seen = 0
    for k in range(_TERMS):
        u, other = terms[k % 2], terms[1 - k % 2]
        for i in range(len(u)):
            seen += indices[i, 0]
            store(other, i, fma(load(diagonal, i, _ROW), load(u, i, _ROW), load(other, i, _ROW)))
    return seen


def _fastest(call: Any) -> float:
    return min(timed(call)[0] for _ in range(9))


def inner_loop() -> Iterator[Row]:
    """Two species on a square, with 7 sensitivities and one output."""
    for side in 50, 120, 700:
        rows, ones = side**2, partial(torch.ones, dtype=torch.float64)
        i = torch.arange(rows, dtype=torch.int32)
        source = torch.stack([i, i - 1, i + 1, i - side, i + side], 1).clamp(0, rows - 1)
        cases = [
            4 * side + i,
            i % side,
            side + i % side,
            2 * side + i // side,
            3 * side + i // side,
        ]
        operator = Operator(source, torch.stack(cases, 1), 1e-6 * ones(1, 4 * side + rows, 8))
        job = Recurrence(
            operator,
            np.array([0]),
            torch.tensor([[1, 0.5, 0.5]], dtype=torch.float64),
            np.array([0, 1]),
            ones(1, _TERMS + 1),
            ones(1, 2, rows, 8),
            ones(1, rows, 8),
            ones(1, _TERMS + 1),
        )
        own = _fastest(partial(numba_recurrence.run, job, np.array([0]), np.array([_TERMS])))
        arrays = job.terms[0].numpy(), operator.table[0].numpy(), source.long().numpy()
        stream = _fastest(partial(_stream, *arrays))
        # Two for each entry, three for the recurrence, and one for the sum.
        arithmetic = _fastest(partial(_arithmetic, np.random.rand(1, 64), 14 * rows * _TERMS))
        ratio, ns = own / max(stream, arithmetic), 1e9 / (rows * _TERMS)
        detail = f"{own * ns:.1f} ns a row; limits {arithmetic * ns:.1f} and {stream * ns:.1f}"
        yield Row(f"inner-loop: {rows:,}", f"{ratio:.2f}×", "1.5×", ratio <= 1.5, detail)
