"""Propensities on a state set, their derivatives by autograd, and the operator that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Operator, padded
from fsptorch.errors import ModelError
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.states import Moves, StateSet
from fsptorch.model.batch import Batch

_LARGEST = 1e150


@dataclass(frozen=True)
class Conditions:
    """The parameter sample and input levels of each matrix in an operator.

    Attributes:
        batch: All parameter samples.
        free: The parameters to differentiate by, each in its unit from `Batch.units`.
        sample: (matrix,).
        levels: (matrix, input).
    """

    batch: Batch
    free: Sequence[str]
    sample: Ints
    levels: Floats


@dataclass(frozen=True)
class Fault:
    """A reaction whose propensity is invalid on part of the set. It counts as zero there.

    That is an error only for a member which gets there: members share a set, but `k * (N - X)`
    is sound for each of them, whatever its N.

    Attributes:
        reaction: Its position in the model.
        invalid: (matrix, inner state).
        value: (matrix, inner state), the propensity.
    """

    reaction: int
    invalid: Tensor
    value: Tensor

    def check(self, space: StateSet, conditions: Conditions, matrix: Ints, p: Tensor) -> None:
        """Raise if any distribution p, (member, inner state), has reached an invalid state."""
        reached = (self.invalid[matrix] & (p != 0)).nonzero()
        if not len(reached):
            return
        member, row = reached[0].tolist()
        model, g, state = space.moves.model, matrix[member], space.states[row]
        value, after = float(self.value[g, row]), state + model.stoichiometry[self.reaction]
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
        values = [*zip(model.species, state, strict=True)]
        values += zip(model.inputs, conditions.levels[g], strict=True)
        raise ModelError(
            f"{model.reactions[self.reaction].place}: the propensity is {problem} at "
            f"{', '.join(f'{name} = {number:g}' for name, number in values)}, "
            f"{conditions.batch.describe(conditions.sample[g])}. {fix}"
        )


def build_operator(space: StateSet, conditions: Conditions) -> tuple[Operator, list[Fault]]:
    """The generator with its derivatives, and any invalid propensities that it leaves out."""
    device = conditions.batch.values.device
    jets = _jets(space, conditions, lambda value: value)
    if not all(jet.isfinite().all() for jet in jets):
        jets = _jets(space, conditions, _without_nan_gradient)

    columns = 1 + len(conditions.free)
    cases = 1 + sum(len(move.counts) for move in space.cases)
    shape = len(conditions.sample), cases + space.inner, padded(columns)
    table = torch.zeros(shape, dtype=torch.float64, device=device)
    faults, used, remaining = [], 1, iter(jets)
    for move, reactions in zip(space.cases, space.moves.reactions, strict=True):
        ceiling = torch.from_numpy(np.where(move.impossible, 0, _LARGEST)).to(device)
        for reaction, jet in zip(reactions, remaining, strict=False):
            value = jet[..., 0]
            valid = (value >= 0) & (value <= ceiling) & jet.sum(-1).isfinite()
            if not valid.all():
                faults.append(Fault(reaction, ~valid[:, move.of_state], value[:, move.of_state]))
                jet = jet.where(valid[..., None], 0)
            table[:, used : used + len(ceiling), :columns] += jet
        used += len(ceiling)
    table[:, :cases, 1:columns] *= conditions.batch.units(conditions.free)[conditions.sample, None]
    diagonal = table[:, cases:]
    for slots in torch.from_numpy(space.leaving).to(device):
        diagonal -= table.index_select(1, slots)
    source, slot = (torch.from_numpy(array).to(device) for array in (space.source, space.slot))
    return Operator(source, slot, table, -diagonal[..., 0].amin(1).cpu().numpy()), faults


def move_rates(
    moves: Moves, conditions: Conditions, matrix: int, states: Counts | Floats
) -> Floats:
    """One matrix's rates as (state, move), with invalid ones as zero."""
    model = moves.model
    settings = conditions.batch.values[conditions.sample[matrix]].cpu()
    counts = torch.from_numpy(np.ascontiguousarray(states.T, np.float64))
    values = [*settings, *torch.from_numpy(conditions.levels[matrix]), *counts]
    scope = dict(zip([*model.parameters, *model.inputs, *model.species], values, strict=True))
    propensities = model.propensities(range(len(model.reactions)), scope)
    rates = np.zeros((len(states), len(moves.changes)))
    for move, reactions in enumerate(moves.reactions):
        for reaction in reactions:
            value = propensities[reaction].numpy()
            rates[:, move] += np.where((value > 0) & (value <= _LARGEST), value, 0)
    return rates


def _jets(
    space: StateSet, conditions: Conditions, on_read: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Each reaction's propensity and its derivatives, as (matrix, case, 1 + free), by move.

    Every case gets its own copy of the parameters, so one backward pass yields all derivatives.
    """
    model, batch = space.moves.model, conditions.batch
    device = batch.values.device
    jets, outputs, leaves, places = [], [], [], []
    with torch.enable_grad():
        levels = torch.from_numpy(conditions.levels).to(device)
        settings = torch.cat([batch.values[conditions.sample], levels], 1).T[..., None]
        shared = dict(zip([*model.parameters, *model.inputs], settings, strict=True))
        moves = zip(space.cases, space.moves.reactions, space.moves.species, strict=True)
        for cases, reactions, species in moves:
            shape = len(levels), len(cases.counts)
            counts = torch.from_numpy(cases.counts.T.astype(np.float64)).to(device)
            for reaction in reactions:
                scope = shared | {model.species[s]: counts[i] for i, s in enumerate(species)}
                jet = levels.new_zeros(*shape, 1 + len(conditions.free))
                for column, name in enumerate(conditions.free, 1):
                    if name in model.reads[reaction]:
                        scope[name] = shared[name].expand(shape).requires_grad_()
                        leaves.append(scope[name])
                        places.append(jet[..., column])
                (value,) = model.propensities([reaction], scope, on_read)
                jet[..., 0] = value.detach()
                jets.append(jet)
                outputs += [value.sum()] * value.requires_grad
    if outputs:
        gradients = torch.autograd.grad(outputs, leaves, allow_unused=True)
        for place, gradient in zip(places, gradients, strict=True):
            if gradient is not None:
                place.copy_(gradient)
    return jets


def _without_nan_gradient(value: Tensor) -> Tensor:
    """Read a variable so that 0 · ∞ in the chain rule, as in (X / K)^0.5 at X = 0, gives 0."""
    if not value.requires_grad:
        return value
    read = value.view_as(value)
    read.register_hook(lambda gradient: gradient.where(~gradient.isnan(), 0))
    return read
