"""A finite state set, and the sparse pattern of the generator on it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fsptorch.engine.operator import Floats, Mask
from fsptorch.fsp.lattice import NEGATIVE, Counts, distinct, explore, ordered
from fsptorch.model.network import Model


class Moves:
    """A model's reactions, grouped by their net change.

    Args:
        model: The reaction network.
        wanted: The species that are asked about, by default all. One that neither is nor
            influences any of them stays at 0, which can spare a whole dimension.

    Attributes:
        followed: (species,), whether its count is kept.
        changes: (move, species).
        reactions: The reactions that make each move.
        species: For each move, the species that decide its rate and whether it can happen.
    """

    def __init__(self, model: Model, wanted: Mask | None = None) -> None:
        self.model = model
        self.followed = np.ones(len(model.species), bool) if wanted is None else wanted.copy()
        needs = np.array([[name in reads for name in model.species] for reads in model.reads])
        # A count that is used up, unseen by the rate, may go negative, which has to be noticed.
        self.followed |= ((model.stoichiometry < 0) & ~needs).any(0)
        for _ in model.species:
            self.followed |= needs[(model.stoichiometry * self.followed).any(1)].any(0)
        groups: dict[tuple[int, ...], list[int]] = {}
        for r, change in enumerate((model.stoichiometry * self.followed).tolist()):
            if any(change):
                groups.setdefault(tuple(change), []).append(r)
        self.changes = np.array(list(groups), np.int32).reshape(-1, len(model.species))
        self.reactions = list(groups.values())
        self.species = [
            [
                s
                for s, name in enumerate(model.species)
                if change[s] < 0 or any(name in model.reads[r] for r in reactions)
            ]
            for change, reactions in groups.items()
        ]

    def start(self) -> tuple[Counts, Floats]:
        """The different starting states, and their probabilities."""
        states, probability = self.model.initial.states(self.model.species)
        states, row = distinct(states * self.followed)
        return states, np.bincount(row, probability).astype(np.float64)


@dataclass(frozen=True)
class Cases:
    """The different situations in which one move can occur; its rate is computed once for each.

    Attributes:
        counts: (case, species) of the species that the move depends on.
        of_state: (inner state,), the case of each.
        impossible: (case,), whether the move would make a count negative.
    """

    counts: Counts
    of_state: np.ndarray
    impossible: np.ndarray


class StateSet:
    """The inner states, followed by a halo of absorbing states one move away.

    The halo is the FSP's sink, kept apart by place so that it shows where the set should grow.

    Attributes:
        states: (state, species).
        inner: The number of inner states.
        cases: For each move.
        leaving: (move, inner state), the slot of the rate at which that move leaves the state.
        source: The operator's pattern, with the diagonal first; (state, 1 + move).
        slot: Likewise. Slots run: zero, each move's cases, the inner states' diagonal.
    """

    def __init__(self, moves: Moves, inner: Counts) -> None:
        self.moves, self.inner = moves, len(inner)
        inner, rows = ordered(inner), np.arange(len(inner))
        self.states, _, target = explore(inner, rows, moves.changes, 1, 0)
        self.cases = list(_cases(moves, inner))
        shape = len(self.states), 1 + len(self.cases)
        self.source = np.arange(shape[0], dtype=np.int32).repeat(shape[1]).reshape(shape)
        self.slot = np.zeros(shape, np.int32)
        self.leaving = np.zeros((len(self.cases), self.inner), np.int64)
        used = 1
        for move, cases in enumerate(self.cases):
            origin = np.flatnonzero(target[: self.inner, move] != NEGATIVE)
            arrival, slot = target[origin, move], used + cases.of_state[origin]
            self.source[arrival, 1 + move] = origin
            self.slot[arrival, 1 + move] = self.leaving[move, origin] = slot
            used += len(cases.counts)
        self.slot[: self.inner, 0] = used + rows


def _cases(moves: Moves, states: Counts) -> Iterator[Cases]:
    known = {key: distinct(states[:, key]) for key in set(map(tuple, moves.species))}
    for change, species in zip(moves.changes, moves.species, strict=True):
        counts, of_state = known[tuple(species)]
        yield Cases(counts, of_state, (counts + change[species]).min(1, initial=0) < 0)
