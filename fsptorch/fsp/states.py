"""A finite state set, and the sparse pattern of the generator on it."""

from dataclasses import dataclass

import numpy as np
import torch

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Ints, Mask, Operator
from fsptorch.fsp.lattice import BARRED, Counts, Lattice, distinct, ordered
from fsptorch.fsp.moves import Moves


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
            each jump's cases; the inner states' diagonal.
    """

    def __init__(self, moves: Moves, inner: Counts, device: torch.device) -> None:
        self.moves, self.inner, inner = moves, len(inner), ordered(inner)
        lattice = Lattice(inner, moves.changes, len(inner) // 2 + 2 * len(moves.changes))
        lattice.explore(np.arange(len(inner)))
        keys = list(dict.fromkeys(move.species for move in moves))
        known, of_state = [], np.empty((len(keys), len(inner)), np.int64)
        for key, row in zip(keys, of_state, strict=True):
            counts, row[:] = distinct(inner.take(key, 1))
            known.append(counts)
        self.cases, jumps = list[Cases](), list[tuple[int, int]]()
        for move in moves:
            counts = known[kind := keys.index(move.species)]
            after = counts + move.changes[0].take(move.species)
            self.cases.append(Cases(counts, of_state[kind], (after < 0).any(1)))
            jumps += [(kind, len(counts))] * len(move.changes)
        self.sizes = [
            len(m.changes) * len(c.counts) for m, c in zip(moves, self.cases, strict=True)
        ]
        never = np.zeros(sum(self.sizes), bool)
        # A rate such as k * (1 - G) would leave a halo as large as half the set, and never fed.
        if len(lattice.states) - self.inner > 200 + self.inner // 8:
            pairs = zip(moves, self.cases, strict=True)
            never = np.concatenate(
                [np.tile(moves.never(m, c.counts), len(m.changes)) for m, c in pairs]
            )
        kinds = np.array(jumps, np.int64).reshape(-1, 2)
        kept, *arrays = _pattern(lattice.target, self.inner, of_state, kinds, never)
        self.states = lattice.states.take(kept, 0)
        self.inner_states = self.states[: self.inner]
        source, slot = (torch.from_numpy(array).to(device) for array in arrays)
        self.pattern = Operator(source, slot, source.new_empty(0))


@compiled
def _pattern(
    target: Counts, inner: int, of_state: Ints, jumps: Ints, never: Mask
) -> tuple[Ints, Counts, Counts]:
    """The states that are kept, and the sources and slots of their rows.

    Each jump has a row of `of_state`, and a number of cases. `never` is by slot, after the zero.
    """
    first = np.cumsum(jumps[:, 1]) - jumps[:, 1]
    row, kept, size = np.full(len(target), -1), np.arange(len(target)), inner
    row[:inner] = kept[:inner]
    for i in range(inner):
        for e in range(len(jumps)):
            j = target[i, e]
            if j >= inner and row[j] < 0 and not never[first[e] + of_state[jumps[e, 0], i]]:
                row[j], kept[size], size = size, j, size + 1
    source = np.empty((size, 1 + len(jumps)), np.int32)
    slot = np.zeros((size, 1 + len(jumps)), np.int32)
    for i in range(size):
        for e in range(1 + len(jumps)):
            source[i, e] = i
    for i in range(inner):
        slot[i, 0] = 1 + len(never) + i
        for e in range(len(jumps)):
            own = first[e] + of_state[jumps[e, 0], i]
            if target[i, e] != BARRED and not never[own]:
                j = row[target[i, e]]
                source[j, 1 + e], slot[j, 1 + e] = i, 1 + own
    return kept[:size], source, slot
