"""A batch of sparse matrices that share one pattern, with their parameter derivatives."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsptorch.engine.envelope import Envelope

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def padded(columns: int) -> int:
    """The number of columns to allocate, so that a row fills whole vector registers."""
    return columns if columns <= 2 else 4 if columns <= 4 else 8 * -(-columns // 8)


def reachable(size: int, row: Ints, column: Ints) -> Mask:
    """(row, row): whether a chain of those entries, or none at all, makes one depend on another."""
    reach = np.eye(size, dtype=np.float32)
    reach[row, column] = 1
    for _ in range(size.bit_length()):
        reach = np.sign(reach @ reach)
    return reach > 0


@dataclass(frozen=True, eq=False)
class Operator:
    """The map z ↦ A z, where column c ≥ 1 of the result also gains (∂A/∂θ_c) z[:, 0].

    Entry k of row i stands in column `source[i, k]` and has the value `table[g, slot[i, k], 0]`
    in matrix g, followed along the last axis by its derivatives. Entries that are always equal
    share a slot, which keeps the table in cache. Slot 0 holds zeros and fills short rows.
    Entry 0 of every row is on the diagonal.
    A column whose derivatives are zero is an ordinary right-hand side.

    Attributes:
        source: (row, entry), int32.
        slot: (row, entry), int32.
        table: (matrix, slot, column), float64.
        bounds: (2, matrix), on the real parts of the eigenvalues, if better ones are known than
            Gershgorin's for the rows.
        cache: What is known of the pattern, shared by the operators that have it.
        floor: If given, each row's error is judged by its own size plus this, and not by ‖z‖₁.
        short: A pattern with the same product in fewer entries. Its rows after the operator's own
            are partial sums: each replaces that row of z, in order, before the others are read.
    """

    source: Tensor
    slot: Tensor
    table: Tensor
    bounds: Floats | None = None
    cache: dict[str, Any] = field(default_factory=dict, repr=False)
    floor: float | None = None
    short: "Operator | None" = None

    @classmethod
    def from_entries(
        cls, size: int, row: Tensor, column: Tensor, slot: Tensor, table: Tensor
    ) -> "Operator":
        """Gather entries, given in any order, into rows. Repeated positions add."""
        order = torch.argsort(2 * row + (row != column), stable=True)
        row, column = row[order].long(), column[order]
        counts = torch.bincount(row, minlength=size)
        first = (counts.cumsum(0) - counts)[row]
        place = torch.arange(len(row), device=row.device) - first + (column[first] != row)
        own = torch.arange(size, dtype=torch.int32, device=row.device)
        sources = own[:, None].repeat(1, 1 + int(place.max()) if len(row) else 1)
        slots = torch.zeros_like(sources)
        sources[row, place] = column.int()
        slots[row, place] = slot[order].int()
        return cls(sources, slots, table)

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.source.shape[0]

    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """The row, column and slot of every entry that is not filling."""
        row, place = self.slot.nonzero(as_tuple=True)
        return row, self.source[row, place].long(), self.slot[row, place].long()

    def dense(self) -> Tensor:
        """(matrix, row, row, column)."""
        row = torch.arange(self.size, device=self.source.device)[:, None]
        flat = self.table.new_zeros(len(self.table), self.size**2, self.table.shape[2])
        flat = flat.index_add(
            1, (row * self.size + self.source).flatten(), self.table[:, self.slot.flatten()]
        )
        return flat.unflatten(1, (self.size, self.size))

    def with_table(self, table: Tensor, bounds: Floats | None = None) -> "Operator":
        """Other matrices on the same pattern."""
        return replace(self, table=table, bounds=bounds)

    def transpose(self) -> "Operator":
        """Aᵀ with the derivatives (∂A/∂θ)ᵀ. It has the same spectrum."""
        if "transpose" not in self.cache:
            row, column, slot = self.entries()
            pattern = Operator.from_entries(self.size, column, row, slot, self.table[:0])
            self.cache["transpose"] = replace(pattern, floor=self.floor)
        return self.cache["transpose"].with_table(self.table, self.bounds)

    def take(self, matrices: Ints) -> "Operator":
        """The operator whose matrix b is this one's matrix `matrices[b]`."""
        bounds = None if self.bounds is None else self.bounds[:, matrices]
        return self.with_table(self.table[matrices], bounds)

    def __matmul__(self, z: Tensor) -> Tensor:
        """Apply matrix b to z[b]; z is (matrix, row, column)."""
        result = torch.zeros_like(z)
        for source, slot in zip(self.source.T, self.slot.T, strict=True):
            value, neighbour = self.table.index_select(1, slot), z.index_select(1, source)
            result.addcmul_(value[..., :1], neighbour)
            result[..., 1:].addcmul_(value[..., 1:], neighbour[..., :1])
        return result

    @cached_property
    def spectrum(self) -> tuple[Floats, Floats]:
        """Gershgorin's bounds on the real parts of each matrix's eigenvalues."""
        if self.bounds is not None:
            return self.bounds[0], self.bounds[1]
        values = self.table[..., 0][:, self.slot]
        diagonal = self.source == torch.arange(self.size, device=values.device)[:, None]
        centre, radius = (values * diagonal).sum(-1), (values * ~diagonal).abs().sum(-1)
        return (centre - radius).amin(1).cpu().numpy(), (centre + radius).amax(1).cpu().numpy()

    @property
    def envelope(self) -> Envelope:
        """The order of rows in which to factorise."""
        if "envelope" not in self.cache:
            self.cache["envelope"] = Envelope.of(self.source.cpu().numpy())
        return self.cache["envelope"]

    @property
    def least_band(self) -> float:
        """The envelope's width if it is known, or else a low guess. Finding it is not free."""
        return (
            self.cache["envelope"].width
            if "envelope" in self.cache
            else self.cache.get("guess", 0.0)
        )

    def resembles(self, other: "Operator") -> None:
        """Take that guess from a pattern that this one has grown out of."""
        grown = other.least_band * min(self.size / other.size, 0.95)
        self.cache["guess"] = max(grown, self.least_band)

    @property
    def banded(self) -> "Operator":
        """The operator with its rows and columns in that order."""
        if "banded" not in self.cache:
            envelope, rows = self.envelope, np.arange(self.size)
            order, place = (
                torch.from_numpy(a).to(self.source) for a in (envelope.order, envelope.place)
            )
            source = place.index_select(0, self.source.index_select(0, order).flatten())
            cache = {"envelope": replace(envelope, order=rows, place=rows)}
            self.cache["banded"] = Operator(
                source.view_as(self.source),
                self.slot.index_select(0, order),
                self.table[:0],
                None,
                cache,
            )
        return self.cache["banded"].with_table(self.table, self.bounds)
