"""Apply, to each member, its own sequence of matrices from a table."""

import numba
import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import share


def chain(
    row: Ints, column: Ints, table: Tensor, start: Tensor, programs: Ints, outputs: Ints, count: int
) -> Tensor:
    """Run every program on every sample.

    Args:
        row: (entry,), ascending, of the pattern that the matrices share.
        column: (entry,).
        table: (sample, matrix, entry).
        start: (sample, row).
        programs: (program, step), the matrix to apply, or -1 for none.
        outputs: (program, step), where the result after that step goes, or -1.
        count: The number of outputs. One that no step names is zero.

    Returns:
        (sample, output, row).
    """
    if start.device.type != "cpu":
        return by_definition(row, column, table, start, programs, outputs, count)
    result = np.zeros((len(start), count, start.shape[1]))
    ends = np.searchsorted(row, np.arange(start.shape[1]), "right").astype(np.uint32)
    arrays = ends, column.astype(np.uint32), table.numpy(), start.numpy(), programs, outputs, result
    share(
        lambda part: _fused(*arrays, part),
        (1.0 + (programs >= 0).sum(1)) * len(start) * len(row) / 5,
    )
    return torch.from_numpy(result)


def by_definition(
    row: Ints, column: Ints, table: Tensor, start: Tensor, programs: Ints, outputs: Ints, count: int
) -> Tensor:
    """The same in plain torch."""
    rows = torch.from_numpy(row).to(start.device)
    y, result = (
        start[:, None].repeat(1, len(programs), 1),
        start.new_zeros(len(start), count, start.shape[1]),
    )
    for matrices, places in zip(programs.T, outputs.T, strict=True):
        own, due = np.flatnonzero(matrices >= 0), np.flatnonzero(places >= 0)
        before = y[:, own]
        y[:, own] = torch.zeros_like(before).index_add_(
            2, rows, table[:, matrices[own]] * before[..., column]
        )
        result[:, places[due]] = y[:, due]
    return result


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _fused(
    ends: Ints,
    column: Ints,
    table: Floats,
    start: Floats,
    programs: Ints,
    outputs: Ints,
    result: Floats,
    chosen: Ints,
) -> None:
    y, other = np.empty((2, len(ends)))
    for s in range(len(start)):
        for m in chosen:
            y[:] = start[s]
            for step in range(programs.shape[1]):
                if programs[m, step] >= 0:
                    values, k = table[s, programs[m, step]], np.uint64(0)
                    for i in range(len(ends)):
                        total = 0.0
                        while k < ends[i]:
                            total += values[k] * y[column[k]]
                            k += np.uint64(1)
                        other[i] = total
                    y, other = other, y
                if outputs[m, step] >= 0:
                    for i in range(len(ends)):
                        result[s, outputs[m, step], i] = y[i]
