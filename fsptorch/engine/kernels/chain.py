"""Apply, to each member, its own sequence of matrices from a table."""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import share


@dataclass(frozen=True)
class Chain:
    """Matrices that share a pattern, for several samples.

    Attributes:
        row: (entry,), ascending.
        column: (entry,).
        table: (sample, matrix, entry).
        start: (sample, row).
        shown: The rows that an output has.
    """

    row: Ints
    column: Ints
    table: Tensor
    start: Tensor
    shown: Ints

    def run(self, samples: slice, programs: Ints, outputs: Ints, count: int) -> Tensor:
        """Every program on those samples, as (sample, output, row shown).

        Args:
            samples: Which to take.
            programs: (program, step), the matrix to apply, or -1 for none.
            outputs: (program, step), where the result after that step goes, or -1.
            count: The number of outputs. One that no step names is zero.
        """
        if self.start.device.type != "cpu":
            return self.by_definition(samples, programs, outputs, count)
        table, start = self.table[samples].numpy(), self.start[samples].numpy()
        result = np.zeros((len(start), count, len(self.shown)))
        ends = np.searchsorted(self.row, np.arange(start.shape[1]), "right").astype(np.uint32)
        arrays = (
            ends,
            self.column.astype(np.uint32),
            table,
            start,
            self.shown,
            programs,
            outputs,
            result,
        )
        loads = (1.0 + (programs >= 0).sum(1)) * len(start) * len(self.row) / 5
        share(lambda part: _fused(*arrays, part), loads)
        return torch.from_numpy(result)

    def by_definition(self, samples: slice, programs: Ints, outputs: Ints, count: int) -> Tensor:
        """The same in plain torch."""
        table, y = self.table[samples], self.start[samples, None].repeat(1, len(programs), 1)
        rows, result = (
            torch.from_numpy(self.row).to(y.device),
            y.new_zeros(len(y), count, len(self.shown)),
        )
        for matrices, places in zip(programs.T, outputs.T, strict=True):
            own, due = np.flatnonzero(matrices >= 0), np.flatnonzero(places >= 0)
            terms = table[:, matrices[own]] * y[:, own][..., self.column]
            y[:, own] = torch.zeros_like(y[:, own]).index_add_(2, rows, terms)
            result[:, places[due]] = y[:, due][..., self.shown]
        return result


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def _fused(
    ends: Ints,
    column: Ints,
    table: Floats,
    start: Floats,
    shown: Ints,
    programs: Ints,
    outputs: Ints,
    result: Floats,
    chosen: Ints,
) -> None:
    y, other = np.empty((2, len(ends)))
    one, two = np.uint64(1), np.uint64(2)
    for s in range(len(start)):
        for m in chosen:
            y[:] = start[s]
            for step in range(programs.shape[1]):
                if programs[m, step] >= 0:
                    values, k = table[s, programs[m, step]], np.uint64(0)
                    for i in range(len(ends)):
                        even = odd = 0.0  # Two sums, so that neither waits for the other.
                        while k + one < ends[i]:
                            even += values[k] * y[column[k]]
                            odd += values[k + one] * y[column[k + one]]
                            k += two
                        if k < ends[i]:
                            even, k = even + values[k] * y[column[k]], k + one
                        other[i] = even + odd
                    y, other = other, y
                for i in range(len(shown) if outputs[m, step] >= 0 else 0):
                    result[s, outputs[m, step], i] = y[shown[i]]
