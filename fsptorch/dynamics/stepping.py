"""Give nonlinear equations the faster body of the Runge–Kutta stages where it can serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Scope
from fsptorch.engine.nonlinear.stages import CompiledStages, Field, Stages, TorchStages
from fsptorch.engine.operator import Floats
from fsptorch.engine.scalar.routine import Routine
from fsptorch.engine.scalar.terms import Untraceable
from fsptorch.model.network import Model


def routine_of(
    model: Model,
    free: Sequence[str],
    field: Callable[[Scope, Tensor], Tensor],
    rows: int,
    upstream: bool,
) -> Routine | None:
    """Of a field that reads one member's conditions, each (1,), and its y, (row, 1, 1).

    With `upstream`, the conditions have slopes.
    """
    names = [*model.parameters, *model.inputs, *model.odes, "t"]

    def of_one(y: Tensor, values: Tensor) -> Tensor:
        return field(dict(zip(names, values[:, None], strict=True)), y[:, None, None])

    seeds = Conditions.seeds(model, free, upstream)
    try:
        return Routine(of_one, rows, len(names), seeds)
    except Untraceable:
        return None


@dataclass(frozen=True)
class Slopes:
    """f under some conditions.

    Attributes:
        routine: Of f.
        fields: f, for each of that many equal parts of some conditions.
    """

    routine: Routine | None
    fields: Callable[[Conditions, int], list[Field]]

    def steady(self, conditions: Conditions) -> Callable[[Tensor], Stages]:
        """Gives the stages for any lengths, (member,), under each member's conditions."""
        if self.routine:
            return partial(_steady, self.routine, conditions.inputs(1))
        field = self.fields(conditions, 1)
        return partial(TorchStages, lambda u: field * len(u))

    def varying(self, conditions: Callable[[Floats], Conditions], length: Tensor) -> Stages:
        """The conditions are all members' at the first of some u, then at the next, and so on."""
        if self.routine:
            return CompiledStages(
                self.routine, lambda u: _with(length, conditions(u).inputs(len(u)))
            )
        return TorchStages(lambda u: self.fields(conditions(u), len(u)), length)


def _steady(routine: Routine, inputs: Tensor, length: Tensor) -> Stages:
    fixed = _with(length, inputs)
    return CompiledStages(routine, lambda _: fixed)


def _with(length: Tensor, inputs: Tensor) -> Tensor:
    return torch.cat([inputs, length.expand(len(inputs), 1, inputs.shape[2])], 1)
