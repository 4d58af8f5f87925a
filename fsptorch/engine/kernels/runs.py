"""An operator with one column, in blocks of eight rows that fill a vector.

On a lattice, neighbouring rows have neighbouring sources. So a block is a sum of a few runs: eight
values times eight consecutive numbers. Where the rows' sources jump, an entry takes several runs,
each with zeros in the others' lanes. Equal runs of values are stored once, and stay in cache.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.threads import in_ranges

LANES = 8
_REMEMBERED = 2**16


@dataclass(frozen=True)
class Runs:
    """A block of zeros lies before the rows and after them, since runs reach past their ends.

    Attributes:
        packed: (run,), where its numbers begin and where its values do, in one word.
        begin: (block + 1,), the first run of each.
        slots: (values, lane).
    """

    packed: NDArray[np.uint64]
    begin: Ints
    slots: NDArray[np.int32]

    @classmethod
    def of(cls, operator: Operator) -> "Runs":
        """They are kept with its pattern."""
        if "runs" not in operator.cache:
            operator.cache["runs"] = cls._find(operator.source.numpy(), operator.slot.numpy())
        return operator.cache["runs"]

    @classmethod
    def _find(cls, source: Any, slot: Any) -> "Runs":
        parts = in_ranges(
            lambda a, b: _runs(source[a * LANES : b * LANES], slot[a * LANES : b * LANES]),
            -(-len(source) // LANES),
            3 * LANES * source.shape[1],
        )
        stored = 0
        for packed, _, slots in parts:
            packed += np.uint64(stored)
            stored += slots.size
        packed, counts, slots = map(np.concatenate, zip(*parts, strict=True))
        return cls(packed, np.concatenate([[0, 0], counts, [0]]).cumsum(), slots)

    @property
    def shape(self) -> Any:
        """As `products` takes it."""
        return (0,) * LANES, (), self.begin

    def values(self, table: Tensor) -> Floats:
        """(matrix, values, lane)."""
        found = table.new_empty(len(table), *self.slots.shape).numpy()
        return table.numpy()[..., 0].take(self.slots, 1, found, "clip")

    def blocks(self, z: Tensor) -> Floats:
        """(..., row, 1) as (..., block, lane)."""
        found = z.new_zeros(*z.shape[:-2], len(self.begin) - 1, LANES).numpy()
        self.rows(found, z)[:] = z.numpy()
        return found

    @staticmethod
    def rows(blocks: Floats, like: Tensor) -> Floats:
        """A view of them in that shape."""
        return blocks.reshape(*blocks.shape[:-2], -1, 1)[..., LANES : LANES + like.shape[-2], :]


@compiled
def _runs(source: Any, slot: Any) -> tuple[Any, Ints, Any]:
    """Of some rows: the runs, how many each block has, and their slots."""
    counts, packed = np.zeros(-(-len(source) // LANES), np.int64), np.empty(source.size, np.uint64)
    slots, stored = np.empty((source.size // 4 + LANES * source.shape[1], LANES), np.int32), 0
    known, count = np.full(min(_REMEMBERED, 8 * len(counts)), -1, np.int32), 0
    for top in range(0, len(source), LANES):
        if stored + LANES * source.shape[1] > len(slots):
            slots = np.concatenate((slots, slots))
        lanes = min(LANES, len(source) - top)
        for e in range(source.shape[1]):
            left = 0
            for n in range(lanes):
                left |= (slot[np.uint64(top + n), e] != 0) << n
            for lead in range(lanes):
                if not left >> lead & 1:
                    continue
                start, key = source[top + lead, e] - lead, 0
                for n in range(LANES):
                    i = np.uint64(top + min(n, lanes - 1))
                    own = (left >> n & 1) & (source[i, e] == start + n)
                    slots[stored, n], left = slot[i, e] * own, left & ~(own << n)
                    key = (key + slots[stored, n]) * 0x2545F4914F6CDD1D
                place = (key >> 32 & 0xFFFFFFFF) * len(known) >> 32
                apart = known[place] < 0
                for n in range(LANES):
                    apart |= slots[max(known[place], 0), n] != slots[stored, n]
                if apart:
                    known[place], stored = stored, stored + 1
                packed[count], count = (start + LANES) << 32 | known[place] * LANES, count + 1
                counts[top // LANES] += 1
    return packed[:count], counts, slots[:stored]
