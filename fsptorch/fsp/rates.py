"""Propensities on a state set, and the operator that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Formula, OnRead, Scope, formula_of, jets
from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints, Operator, padded
from fsptorch.errors import ModelError
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.moves import Moves
from fsptorch.fsp.states import StateSet
from fsptorch.model.network import Model
from fsptorch.model.reaction import Reaction

_LARGEST = 1e150
_REMEMBERED = 16


@dataclass(frozen=True)
class Fault:
    """A reaction whose propensity is invalid on part of the set. It counts as zero there.

    That is an error only for a member which gets there: members share a set, but `k * (N - X)`
    is sound for each of them, whatever its N.

    Attributes:
        conditions: Of each matrix.
        reaction: Its position in the model.
        invalid: (matrix, case).
        value: (matrix, case), the propensity.
        case: (inner state,).
    """

    conditions: Conditions
    reaction: int
    invalid: Tensor
    value: Tensor
    case: Ints

    def check(self, states: Counts, matrix: Ints, p: Tensor) -> None:
        """Raise if any distribution p, (member, inner state), has reached an invalid state."""
        reached = (self.invalid[matrix][:, self.case] & (p != 0)).nonzero()
        if not len(reached):
            return
        member, row = reached[0].tolist()
        conditions, model, g = self.conditions, self.conditions.model, matrix[member]
        value, after = (
            float(self.value[g, self.case[row]]),
            states[row] + model.stoichiometry[self.reaction],
        )
        if value < 0:
            problem, fix = f"negative ({value:g})", "If it should stop at zero, write max(0, ...)."
        elif not value <= _LARGEST:
            problem, fix = f"{value:g}", "Look for a division by zero, an overflow or a NaN."
        elif value > 0 and after.min() < 0:
            name = model.species[after.argmin()]
            problem = f"{value:g}, which would make {name} negative,"
            fix = f"It must be zero when there is too little {name}."
        else:
            problem = "not differentiable in the free parameters"
            fix = "Leave the parameter at fault out of `free`, or move its value off this point."
        given = zip([*model.inputs, *model.odes, "t"], conditions.given[g].tolist(), strict=True)
        values = [*zip(model.species, states[row], strict=True), *given]
        timed = "t" in model.reads[self.reaction] or model.odes or model.inputs
        where = ", ".join(
            f"{name} = {number:g}" for name, number in values[: None if timed else -1]
        )
        raise ModelError(
            f"{model.reactions[self.reaction].place}: the propensity is {problem} at "
            f"{where}, {conditions.batch.describe(conditions.sample[g])}. {fix}"
        )


@dataclass(frozen=True)
class Layout:
    """A set with the operators that were last built on it, since pulses bring the same again."""

    space: StateSet
    _built: dict[bytes, Operator] = field(default_factory=dict)

    def operator(self, conditions: Conditions, constant: bool) -> tuple[Operator, list[Fault]]:
        """As `build_operator` gives it. Constant rates do not read the last given value, t."""
        if not constant:
            return build_operator(self.space, conditions)
        key = conditions.given.numpy(force=True)[:, :-1].tobytes() + conditions.sample.tobytes()
        if key in self._built:
            return self._built[key], []
        operator, faults = build_operator(self.space, conditions)
        if not faults and len(self._built) < _REMEMBERED:
            self._built[key] = operator
        return operator, faults


def build_operator(
    space: StateSet, conditions: Conditions, graph: bool = False
) -> tuple[Operator, list[Fault]]:
    """The generator with its derivatives, and any invalid propensities that it leaves out."""
    like = conditions.given
    rates, faults = _move_table(space, conditions, range(len(space.moves)), graph)
    first, bursts = 1 + rates.shape[1], space.moves.bursts
    table = rates.new_zeros(len(like), first + space.inner + len(bursts), rates.shape[2])
    table[:, 1:first] = rates
    if space.pattern.short:
        ratios = _ratios(conditions, [space.moves[m].reactions[0] for m in bursts])
        table[:, -len(bursts) :, : ratios.shape[2]] = ratios
    diagonal, leaving = table[:, first : first + space.inner], dict[tuple[int, ...], Tensor]()
    for move, cases, own in zip(space.moves, space.cases, rates.split(space.sizes, 1), strict=True):
        total = own if move.sizes is None else own.unflatten(1, (-1, len(cases.counts))).sum(1)
        leaving[move.species] = total + leaving[move.species] if move.species in leaving else total
    of_state = {m.species: c.of_state for m, c in zip(space.moves, space.cases, strict=True)}
    for species, total in leaving.items():
        diagonal -= total.index_select(1, torch.from_numpy(of_state[species]).to(like.device))
    bounds = np.array([[2], [0]]) * diagonal.select(2, 0).amin(1).numpy(force=True)
    return space.pattern.with_table(table, bounds), faults


def _ratios(conditions: Conditions, reactions: Sequence[int]) -> Tensor:
    """(matrix, reaction, 1 + free): of each burst size's chance to the one before."""
    model = conditions.model
    bursts = filter(None, (model.reactions[r].burst for r in reactions))
    means = torch.cat(jets(conditions, [formula_of(model, mean) for _, mean in bursts]), 1)
    spread = 1 + means[..., :1]
    return torch.cat([means[..., :1] / spread, means[..., 1:] / spread**2], 2).nan_to_num(0, 0, 0)


def timed_rates(space: StateSet, conditions: Conditions) -> tuple[Ints, Tensor, list[Fault]]:
    """The slots of the moves that time or an input can change, and their part of the table."""
    timed = conditions.model.timed
    chosen = np.array([any(timed[r] for r in move.reactions) for move in space.moves], bool)
    table, faults = _move_table(space, conditions, np.flatnonzero(chosen).tolist(), False)
    return 1 + np.flatnonzero(chosen.repeat(space.sizes)), table, faults


def _move_table(
    space: StateSet, conditions: Conditions, chosen: Sequence[int], graph: bool
) -> tuple[Tensor, list[Fault]]:
    """For some of the moves, (matrix, slot, column)."""
    model, like, width = conditions.model, conditions.given, padded(1 + len(conditions.free))
    if not chosen:
        return like.new_zeros(len(like), 0, width), []
    formulas, owners, slots, impossible, used = [], [], [], [], 0
    for move, cases in ((space.moves[m], space.cases[m]) for m in chosen):
        jumps, size = len(move.changes), len(move.changes) * len(cases.counts)
        columns = torch.from_numpy(np.concatenate([cases.counts] * jumps).T * 1.0).to(like.device)
        counts = dict(zip([model.species[s] for s in move.species], columns.unbind(), strict=True))
        sizes = None if move.sizes is None else like.new_tensor(move.sizes.repeat(size // jumps))
        for r in move.reactions:
            rate = partial(_jump_rates, model, model.reactions[r], counts, sizes)
            formulas.append(Formula(model.reads[r], size, rate))
            owners.append((r, cases))
            slots.append(np.arange(used, used + size))
            impossible += [cases.impossible] * jumps
        used += size
    found, faults = torch.cat(jets(conditions, formulas, graph), 1), []
    value, ceiling = found[..., 0].detach(), np.where(np.concatenate(impossible), 0, _LARGEST)
    valid = (value >= 0) & (value <= like.new_tensor(ceiling)) & (found.sum(-1) * 0 == 0)
    if not valid.all():
        values, valids = (each.split([len(own) for own in slots], 1) for each in (value, valid))
        for (r, cases), own, sound in zip(owners, values, valids, strict=True):
            own, sound = (each.unflatten(1, (-1, len(cases.counts))) for each in (own, sound))
            sound &= sound.all(1, keepdim=True)
            if not sound.all():
                faults.append(Fault(conditions, r, ~sound[:, 0], own.sum(1), cases.of_state))
        found = found.where(valid[..., None], 0)
    table = like.new_zeros(len(like), used, width)
    place = torch.from_numpy(np.concatenate(slots)).to(like.device)
    table[..., : found.shape[2]].index_add_(1, place, found)
    return table, faults


def _jump_rates(
    model: Model,
    reaction: Reaction,
    counts: Scope,
    sizes: Tensor | None,
    scope: Scope,
    on_read: OnRead,
) -> Tensor:
    """The propensity, times the chance of each burst size."""
    if reaction.burst is None or sizes is None:
        return model.evaluate([reaction.propensity], scope | counts, on_read)[0]
    rate, mean = model.evaluate([reaction.propensity, reaction.burst[1]], scope | counts, on_read)
    return rate * (mean / (1 + mean)) ** sizes / torch.where(sizes < sizes[-1], 1 + mean, 1)


def move_rates(
    moves: Moves, conditions: Conditions, matrix: int | Ints
) -> Callable[[Counts | Floats], Floats]:
    """Gives the rates of `moves.steps` at some states, (state, move), with invalid ones as zero.

    The matrix is one for all the states, or one for each.
    """
    model, like = moves.model, conditions.given
    values = conditions.values.detach()[matrix if isinstance(matrix, np.ndarray) else int(matrix)]
    known = dict(zip(conditions.names, values.unbind(-1), strict=True))
    factors, owner = moves.factors

    def rates(states: Counts | Floats) -> Floats:
        counts = torch.from_numpy(states.T.astype(np.float64, order="C")).to(like.device)
        with torch.no_grad():
            found = model.evaluate(factors, known | dict(zip(model.species, counts, strict=True)))
        values = np.empty((len(factors), len(states)))
        for row, value in zip(values, found, strict=True):
            row[:] = value.numpy(force=True)
        return _summed(values, owner, len(moves))

    return rates


@compiled
def _summed(values: Floats, owner: Ints, moves: int) -> Floats:
    rates = np.zeros((values.shape[1], moves))
    for move, row, factor in owner:
        for i in range(len(rates)):
            rate = values[row, i] * (values[factor, i] if factor >= 0 else 1)
            rates[i, move] += rate if 0 < rate <= _LARGEST else 0
    return rates
