"""A finite state set, and the sparse pattern of the generator on it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fsptorch.engine.compiled import compiled
from fsptorch.engine.kernels.recurrence import UNROLLED
from fsptorch.engine.operator import Ints, Mask, Operator
from fsptorch.engine.threads import in_ranges, parallel_map, shares
from fsptorch.fsp.lattice import BARRED, Counts, Lattice, distinct, in_lines
from fsptorch.fsp.moves import Moves

_BLOCK = 256  # In so many states, the halo is numbered one jump at a time, to lie in lines too.


@dataclass(frozen=True)
class Cases:
    """The different situations in which one move can occur; its rate is computed once for each.

    Attributes:
        counts: (case, species) of the species that the move depends on.
        of_state: (inner state,), the case of each.
        impossible: (case,), whether the move would make a count negative.
    """

    counts: Counts
    of_state: Ints
    impossible: Mask


class StateSet:
    """The inner states, followed by a halo of absorbing states one move away.

    The halo is the FSP's sink, kept apart by place so that it shows where the set should grow.

    Attributes:
        states: (state, species).
        inner: The number of inner states.
        cases: For each move.
        sizes: The slots of each move.
        pattern: The generator's, with the diagonal first and then each jump. Its slots run: zero;
            each jump's cases; the inner states' diagonal; and for each of `moves.bursts`, the ratio
            of one size's chance to the one before.
    """

    def __init__(self, moves: Moves, inner: Counts, device: torch.device) -> None:
        widths = np.array([np.ptp(axis) if len(axis) else 0 for axis in inner.T])
        self.moves, self.inner, inner = moves, len(inner), inner.take(in_lines(inner, widths), 0)
        lattice = Lattice(inner, moves.changes, len(inner) // 2 + 2 * len(moves.changes))
        lattice.explore(np.arange(len(inner)))
        keys = list(dict.fromkeys(move.species for move in moves))
        of_state = np.empty((len(keys), len(inner)), np.int64)

        def different(kind: int) -> Counts:
            counts, of_state[kind] = distinct(inner.take(keys[kind], 1))
            return counts

        known = parallel_map(different, range(len(keys)), shares(len(keys), 5 * len(inner)))
        self.cases, self.sizes, jumps = list[Cases](), list[int](), list[tuple[int, int]]()
        for move in moves:
            counts = known[kind := keys.index(move.species)]
            after = counts + move.changes[0].take(move.species)
            self.cases.append(Cases(counts, of_state[kind], (after < 0).any(1)))
            first = sum(self.sizes)
            jumps += [(kind, first + n * len(counts)) for n in range(len(move.changes))]
            self.sizes.append(len(move.changes) * len(counts))
        never = np.zeros(sum(self.sizes), bool)
        # A rate such as k * (1 - G) would leave a halo as large as half the set, and never fed.
        if len(lattice.states) - self.inner > 200 + self.inner // 8:
            pairs = zip(moves, self.cases, strict=True)
            never = np.concatenate(
                [np.tile(moves.never(m, c.counts), len(m.changes)) for m, c in pairs]
            )
        flows = lattice.target, of_state, np.array(jumps, np.int64).reshape(-1, 2), never
        kept, row = _kept(*flows)
        if moves.bursts:  # Bursts make a halo so deep that it needs sorting.
            halo = kept[self.inner :]
            halo[:] = halo[in_lines(lattice.states.take(halo, 0), widths)]
            row[kept] = np.arange(len(kept))
        self.states = lattice.states.take(kept, 0)
        self.inner_states = self.states[: self.inner]
        source, slot = np.empty((2, len(kept), 1 + len(jumps)), np.int32)
        in_ranges(partial(_clear, source, slot), len(kept), len(jumps))
        in_ranges(partial(_connect, *flows, row, source, slot), self.inner, 3 * len(jumps))
        rows, places = (torch.from_numpy(array).to(device) for array in (source, slot))
        # A band is about as wide as the set is large, over the moves that it takes to cross it.
        longest = np.abs(moves.changes).max(initial=1) if moves.bursts else 1
        band = {"guess": longest * len(inner) / (2 * widths.sum() + 2)}
        # A burst that only replaces its reactants is no jump, and leaves a gap in the sizes.
        geometric = [np.diff(move.sizes).max() == 1 for move in moves if move.sizes is not None]
        worth = len(jumps) > UNROLLED and geometric and all(geometric)
        short = self._short(source, slot) if worth else None
        self.pattern = Operator(rows, places, rows.new_empty(0), None, band, short=short)

    def _short(self, source: Counts, slot: Counts) -> Operator:
        """What bursts bring to a state is the least one's, and a share of the state's below."""
        size, bursts = len(source), self.moves.bursts
        least = np.cumsum([1, *(len(move.changes) for move in self.moves)])
        sources, slots = np.zeros((2, 1 + len(bursts), size, len(least) + len(bursts)), np.int32)
        own = np.append(0, least[:-1])
        sources[0, :, : len(own)], slots[0, :, : len(own)] = source[:, own], slot[:, own]
        for n, m in enumerate(bursts):
            unit = self.moves[m].changes[1] - self.moves[m].changes[0]
            order = in_lines(self.states, unit)
            follows = (np.diff(self.states[order], axis=0, prepend=-2) == unit).all(1)
            below = (1 + n) * size + np.arange(size) - 1
            share = (1 + sum(self.sizes) + self.inner + n) * follows
            for indices, onward in (sources, below), (slots, share):
                indices[1 + n, :, 1], indices[1 + n, :, 2] = indices[0, order, 1 + m], onward
                indices[0, order, len(own) + n] = onward
        rows, places = (torch.from_numpy(each).flatten(0, 1) for each in (sources, slots))
        return Operator(rows, places, rows.new_empty(0))


@compiled
def _kept(target: Counts, of_state: Ints, jumps: Ints, never: Mask) -> tuple[Ints, Counts]:
    """The inner states and those that they feed; and the row of each state among those.

    Each jump has a row of `of_state`, and a first slot. Slots are counted from after the zero.
    """
    inner = size = of_state.shape[1]
    row, kept = np.full(len(target), -1, np.int32), np.arange(len(target))
    row[:inner] = kept[:inner]
    for top in range(0, inner, _BLOCK):
        for e in range(len(jumps)):
            for i in range(top, min(top + _BLOCK, inner)):
                j = target[i, e]
                if j >= inner and row[j] < 0 and not never[jumps[e, 1] + of_state[jumps[e, 0], i]]:
                    row[j], kept[size], size = size, j, size + 1
    return kept[:size], row


@compiled
def _clear(source: Counts, slot: Counts, top: int, bottom: int) -> None:
    for i in range(top, bottom):
        source[i], slot[i] = i, 0


@compiled
def _connect(
    target: Counts,
    of_state: Ints,
    jumps: Ints,
    never: Mask,
    row: Counts,
    source: Counts,
    slot: Counts,
    top: int,
    bottom: int,
) -> None:
    """Enter the columns of those inner states. No two share an entry, so threads cannot clash."""
    for i in range(np.uint64(top), np.uint64(bottom)):
        slot[i, 0] = 1 + len(never) + np.int64(i)
        for e in range(len(jumps)):
            own = jumps[e, 1] + of_state[np.uint64(jumps[e, 0]), i]
            if target[i, e] != BARRED and not never[np.uint64(own)]:
                j = np.uint32(row[np.uint32(target[i, e])])
                source[j, 1 + e], slot[j, 1 + e] = i, 1 + own
