"""A model's reactions as jumps on the lattice of counts."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import LimitError, ModelError
from fsptorch.fsp.hidden import Hidden
from fsptorch.fsp.lattice import Counts, distinct
from fsptorch.model.batch import Batch
from fsptorch.model.expression import Expression
from fsptorch.model.functions import Function
from fsptorch.model.network import Model

_BURST_TAIL = 1e-15  # Bursts less likely than this count as the largest one,
_UNSEEN = 1e-6  # unless they pass this share of the probability that may be lost.
_LARGEST_BURST_MEAN = 200


@dataclass(frozen=True)
class Move:
    """The reactions with one net change, or one reaction with bursts.

    Attributes:
        reactions: Their positions in the model.
        species: Those that decide its rate and whether it can happen.
        changes: (jump, species).
        sizes: (jump,), the size of the burst in each jump, if it has bursts.
    """

    reactions: list[int]
    species: tuple[int, ...]
    changes: Counts
    sizes: Ints | None = None


class Moves(list[Move]):
    """All the moves of a model.

    Args:
        model: The reaction network.
        batch: Its parameters, which decide the largest burst.
        wanted: The species that are asked about, by default all. One that neither is nor
            influences any of them stays at 0, which can spare a whole dimension.
        hidden: The species that stand for extrinsic rates.
        reach: Bursts of this size are followed, however unlikely.
        tail: Others that are less likely than this count as the largest one.

    Attributes:
        followed: (species,), whether its count is kept.
        bursts: The positions of the moves that have them.
        changes: (jump, species), of all moves.
        steps: (move, species), each move's least jump, for guessing where probability goes.
    """

    def __init__(
        self,
        model: Model,
        batch: Batch,
        wanted: Mask | None = None,
        hidden: Sequence[Hidden] = (),
        reach: int = 0,
        tail: float = _BURST_TAIL,
    ) -> None:
        self.model, self._tail = model, tail
        self._like = partial(Moves, model, batch, wanted, hidden, reach=reach, tail=tail)
        units = np.array(
            [[bool(r.burst and r.burst[0] == s) for s in model.species] for r in model.reactions]
        )
        self.followed = np.ones(len(model.species), bool) if wanted is None else wanted.copy()
        needs = np.array([[name in reads for name in model.species] for reads in model.reads])
        # A count that is used up, unseen by the rate, may go negative, which has to be noticed.
        self.followed |= ((model.stoichiometry < 0) & ~needs).any(0)
        read = {name for own in model.events.values() for e in own.values() for name in e.names}
        self.followed |= [name in read for name in model.species]
        for _ in model.species:
            touches = ((model.stoichiometry != 0) | units) & self.followed
            self.followed |= needs[touches.any(1)].any(0)

        self.hidden = [h for h in hidden if self.followed[model.species.index(h.species)]]
        changes, units = model.stoichiometry * self.followed, units & self.followed
        groups: dict[object, list[int]] = {}
        for r in np.flatnonzero(changes.any(1) | units.any(1)).tolist():
            groups.setdefault(r if units[r].any() else changes[r].tobytes(), []).append(r)
        for reactions in groups.values():
            r, sizes = reactions[0], None
            species = np.flatnonzero(needs[reactions].any(0) | (changes[r] < 0))
            jumps = changes[r, None]
            if units[r].any():
                sizes = np.arange(max(_largest_burst(model, r, batch, tail), reach) + 1)
                jumps = (changes[r] + sizes[:, None] * units[r]).astype(np.int32)
                sizes, jumps = sizes[jumps.any(1)], jumps[jumps.any(1)]
            self.append(Move(reactions, tuple(species.tolist()), jumps, sizes))
        self.bursts = [m for m, move in enumerate(self) if move.sizes is not None]
        self.changes = np.concatenate([changes[:0], *(move.changes for move in self)])
        self.steps = np.concatenate([changes[:0], *(move.changes[:1] for move in self)])

    def reaching(self, reach: int) -> "Moves":
        """The same with that reach."""
        return self._like(reach=reach)

    def within(self, leak: float) -> "Moves":
        """The same with all the bursts that matter beside that lost probability."""
        enough = self._tail < 2 * _UNSEEN * leak or not self.bursts
        return self if enough else self._like(tail=_UNSEEN * leak)

    @cached_property
    def factors(self) -> tuple[list[Expression], Ints]:
        """What the rates of `steps` are made of, and (reaction, 3): its move, and its factors.

        A burst that cannot be empty counts as so many single steps. Others have a factor of -1.
        """
        factors, owner = list[Expression](), []
        for m, move in enumerate(self):
            for reaction in (self.model.reactions[r] for r in move.reactions):
                burst = reaction.burst if move.sizes is not None and move.sizes[0] else None
                owner.append((m, len(factors), len(factors) + 1 if burst else -1))
                factors += [reaction.propensity, *(burst or ())[1:]]
        return factors, np.array(owner, np.int64).reshape(-1, 3)

    def never(self, move: Move, counts: Counts) -> Mask:
        """Whether its rate is 0 at those counts of its species, whatever else the rate reads."""
        model, columns = self.model, torch.from_numpy(counts.T.astype(np.float64))
        unknown = columns.new_full((), torch.nan)
        scope = dict.fromkeys(
            [*model.variables, *model.parameters, *model.inputs, *model.odes, "t"], unknown
        )
        scope |= {model.species[s]: column for s, column in zip(move.species, columns, strict=True)}
        propensities = [model.reactions[r].propensity for r in move.reactions]
        rates = model.evaluate(propensities, scope, apply=_partly_known)
        return np.broadcast_to((sum(rate.abs() for rate in rates) == 0), len(counts))

    def start(self) -> tuple[Counts, Floats]:
        """The different starting states, and their probabilities."""
        states, probability = self.model.initial.states(self.model.species)
        states, row = distinct(states * self.followed)
        return states, np.bincount(row, probability).astype(np.float64)


def _partly_known(function: Callable[..., Tensor], *values: Tensor) -> Tensor:
    """An operation on values that are NaN where unknown. Only a factor of 0 makes those known."""
    if isinstance(function, Function):  # It may live on another device.
        return values[0] * torch.nan
    result = function(*values).where(~sum(values[1:], values[0]).isnan(), torch.nan)
    factors = values if function is operator.mul else values[:1] * (function is operator.truediv)
    for factor in factors:
        result = result.where(factor != 0, 0)
    return result


def _largest_burst(model: Model, number: int, batch: Batch, tail: float) -> int:
    reaction = model.reactions[number]
    assert reaction.burst is not None
    (values,) = batch.evaluate(model, [reaction.burst[1]])
    for sample in np.flatnonzero(~((values >= 0) & (values <= _LARGEST_BURST_MEAN)))[:1]:
        kind = LimitError if values[sample] > 0 else ModelError
        raise kind(
            f"{reaction.place}: the burst's mean is {values[sample]:g} {batch.describe(sample)}. "
            f"It must be from 0 to {_LARGEST_BURST_MEAN}."
        )
    return 2 + int(math.log(tail) / -math.log1p(1 / max(values.max(), 1e-9)))
