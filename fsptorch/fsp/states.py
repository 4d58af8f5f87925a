"""A finite state set, and the sparse pattern of the generator on it."""

from dataclasses import dataclass

import numpy as np
import torch

from fsptorch.engine.operator import Ints, Mask, Operator
from fsptorch.fsp.lattice import NEGATIVE, Counts, Lattice, distinct, ordered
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
        pattern: The generator's, with the diagonal first and then each jump. Its slots run: zero;
            each jump's cases; the inner states' diagonal.
    """

    def __init__(self, moves: Moves, inner: Counts, device: torch.device) -> None:
        self.moves, self.inner = moves, len(inner)
        inner, rows = ordered(inner), np.arange(len(inner))
        lattice = Lattice(inner, moves.changes, len(inner) // 2 + 2 * len(moves.changes))
        lattice.explore(rows)
        self.states, target = lattice.states, lattice.target
        known = {key: distinct(inner[:, key]) for key in {move.species for move in moves}}
        if len(self.states) - self.inner > 200 + self.inner // 8:
            self._leave_out_the_unreachable(target, known)
        shape = len(self.states), 1 + len(moves.changes)
        source = np.arange(shape[0], dtype=np.int32).repeat(shape[1]).reshape(shape)
        slot = np.zeros(shape, np.int32)
        self.cases, used, entry = [], 1, 1
        for move in moves:
            counts, of_state = known[move.species]
            after = counts + move.changes[0, move.species]
            self.cases.append(Cases(counts, of_state, after.min(1, initial=0) < 0))
            for _ in move.changes:
                origin = np.flatnonzero(target[: self.inner, entry - 1] != NEGATIVE)
                arrival = target[origin, entry - 1]
                source[arrival, entry], slot[arrival, entry] = origin, used + of_state[origin]
                used, entry = used + len(counts), entry + 1
        slot[: self.inner, 0] = used + rows
        self.sizes = [
            len(m.changes) * len(c.counts) for m, c in zip(moves, self.cases, strict=True)
        ]
        source_there, slot_there = (torch.from_numpy(array).to(device) for array in (source, slot))
        self.pattern = Operator(source_there, slot_there, source_there.new_empty(0))

    def _leave_out_the_unreachable(
        self, target: Counts, known: dict[tuple[int, ...], tuple[Counts, Ints]]
    ) -> None:
        """A rate such as k * (1 - G) would leave a halo as large as half the set, and never fed."""
        own, first = target[: self.inner], 0
        for move in self.moves:
            counts, of_state = known[move.species]
            never = self.moves.never(move, counts)[of_state]
            own[never, first : first + len(move.changes)] = NEGATIVE
            first += len(move.changes)
        kept = np.arange(len(self.states)) < self.inner
        kept[own[own >= self.inner]] = True
        self.states = self.states[kept]
        own[:] = np.append(kept.cumsum() - 1, NEGATIVE)[own]
