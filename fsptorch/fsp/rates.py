"""Propensities on a state set, and the operator that they make."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Formula, OnRead, Scope, jets
from fsptorch.engine.operator import Floats, Ints, Operator, padded
from fsptorch.errors import ModelError
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.moves import Moves
from fsptorch.fsp.states import StateSet
from fsptorch.model.network import Model
from fsptorch.model.reaction import Reaction

_LARGEST = 1e150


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


def build_operator(
    space: StateSet, conditions: Conditions, graph: bool = False
) -> tuple[Operator, list[Fault]]:
    """The generator with its derivatives, and any invalid propensities that it leaves out."""
    like, columns = conditions.given, 1 + len(conditions.free)
    totals, faults = _move_tables(space, conditions, range(len(space.moves)), graph)
    diagonal = like.new_zeros(len(like), space.inner, columns)
    for total, cases in zip(totals, space.cases, strict=True):
        diagonal -= total.sum(1).index_select(1, torch.from_numpy(cases.of_state).to(like.device))
    parts = [like.new_zeros(len(like), 1, columns), *(t.flatten(1, 2) for t in totals), diagonal]
    bounds = np.outer([2, 0], diagonal[..., 0].amin(1).numpy(force=True))
    return space.pattern.with_table(_padded(torch.cat(parts, 1)), bounds), faults


def timed_rates(space: StateSet, conditions: Conditions) -> tuple[Ints, Tensor, list[Fault]]:
    """The slots of the moves that time or an input can change, and their part of the table."""
    timed, like = conditions.model.timed, conditions.given
    chosen = [m for m, move in enumerate(space.moves) if any(timed[r] for r in move.reactions)]
    totals, faults = _move_tables(space, conditions, chosen, False)
    sizes = [len(m.changes) * len(c.counts) for m, c in zip(space.moves, space.cases, strict=True)]
    slots = 1 + np.flatnonzero(np.isin(np.arange(len(sizes)), chosen).repeat(sizes))
    parts = [like.new_zeros(len(like), 0, 1 + len(conditions.free))]
    return slots, _padded(torch.cat(parts + [t.flatten(1, 2) for t in totals], 1)), faults


def _padded(table: Tensor) -> Tensor:
    spare = padded(table.shape[2]) - table.shape[2]
    return torch.nn.functional.pad(table, (0, spare)) if spare else table


def _move_tables(
    space: StateSet, conditions: Conditions, chosen: Sequence[int], graph: bool
) -> tuple[list[Tensor], list[Fault]]:
    """For some of the moves, (matrix, jump, case, 1 + free)."""
    model, like = conditions.model, conditions.given
    moves, formulas = [(space.moves[m], space.cases[m]) for m in chosen], []
    for move, cases in moves:
        columns = like.new_tensor(np.tile(cases.counts.T, len(move.changes)))
        counts = {model.species[s]: column for s, column in zip(move.species, columns, strict=True)}
        sizes = (
            None if move.sizes is None else like.new_tensor(move.sizes.repeat(len(cases.counts)))
        )
        for r in move.reactions:
            rate = partial(_jump_rates, model, model.reactions[r], counts, sizes)
            formulas.append(Formula(model.reads[r], columns.shape[1], rate))
    found, totals, faults = iter(jets(conditions, formulas, graph)), [], []
    for move, cases in moves:
        ceiling = like.new_tensor(np.where(cases.impossible, 0, _LARGEST))
        own = []
        for r in move.reactions:
            jet = next(found).unflatten(1, (len(move.changes), -1))
            value = jet[..., 0].detach()
            valid = ((value >= 0) & (value <= ceiling) & (jet.sum(-1) * 0 == 0)).all(1)
            if not valid.all():
                faults.append(Fault(conditions, r, ~valid, value.sum(1), cases.of_state))
                jet = jet.where(valid[:, None, :, None], 0)
            own.append(jet)
        totals.append(sum(own[1:], own[0]))
    return totals, faults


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


@torch.no_grad()
def move_rates(
    moves: Moves, conditions: Conditions, matrix: int | Ints, states: Counts | Floats
) -> Floats:
    """The rates of `moves.steps`, as (state, move), with invalid ones as zero.

    The matrix is one for all the states, or one for each.
    """
    model = moves.model
    counts = conditions.given.new_tensor(np.ascontiguousarray(states.T))
    scope = dict(zip(conditions.names, conditions.values[matrix].unbind(-1), strict=True))
    scope |= dict(zip(model.species, counts, strict=True))
    propensities = model.evaluate([reaction.propensity for reaction in model.reactions], scope)
    rates = np.zeros((len(states), len(moves)))
    for m, move in enumerate(moves):
        for r in move.reactions:
            value, burst = propensities[r], model.reactions[r].burst
            if burst and move.sizes is not None and move.sizes[0]:
                value = value * model.evaluate([burst[1]], scope)[0]  # One by one, as many.
            rate = value.cpu().numpy()
            rates[:, m] += np.where((rate > 0) & (rate <= _LARGEST), rate, 0)
    return rates
