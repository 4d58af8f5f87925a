"""Give nonlinear equations the faster body of the Runge–Kutta stages where it can serve."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Scope
from fsptorch.engine.nonlinear.stages import CompiledStages, Field, Stages, TorchStages
from fsptorch.engine.operator import Floats
from fsptorch.engine.scalar.routine import Routine
from fsptorch.engine.scalar.tracing import Untraceable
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


def stages_of(
    routine: Routine | None,
    fields: Callable[[Conditions, int], list[Field]],
    conditions: Callable[[Floats], Conditions],
    length: Tensor,
    varies: bool,
) -> Stages:
    """For dy/du = length × f.

    Args:
        routine: Of f.
        fields: f, for each of that many equal parts of some conditions.
        conditions: Of all members at the first of some u, then at the next, and so on.
        length: (member,).
        varies: Whether they depend on u.
    """
    if varies:
        if routine:
            return CompiledStages(routine, lambda u: conditions(u).inputs(length))
        return TorchStages(lambda u: fields(conditions(u), len(u)), length)
    steady = conditions(np.zeros(1))
    if routine:
        inputs = steady.inputs(length)
        return CompiledStages(routine, lambda _: inputs)
    field = fields(steady, 1)
    return TorchStages(lambda u: field * len(u), length)
