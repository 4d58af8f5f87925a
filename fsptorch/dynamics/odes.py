"""The right-hand sides of a model's ODEs."""

import cmath
import operator
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Scope, without_nan_gradient
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.stepping import Slopes, routine_of
from fsptorch.engine.duals import apply, chain_rule
from fsptorch.engine.nonlinear.stages import Field
from fsptorch.engine.operator import Ints
from fsptorch.engine.scalar.routine import Routine
from fsptorch.model.expression import Apply
from fsptorch.model.network import Model


class Odes:
    """dy/dt. Where that is not finite, a barely negative quantity is read as 0, for a root's sake.

    The values of y come apart from the conditions. So those have each quantity's place free for
    its band, which is how far below 0 counts as barely.
    """

    def __init__(self, problem: Setup) -> None:
        routine = _routine(problem.model, tuple(problem.free)) if problem.traces else None
        self.problem, self.slopes = problem, Slopes(routine, _fields)

    def conditions(self, samples: Ints, levels: Tensor, bands: Tensor) -> Conditions:
        """All samples at each time. Levels are (time, input), and bands (sample, ode)."""
        problem, shape = self.problem, (len(levels), len(samples), -1)
        parts = levels[:, None].expand(shape), bands.expand(shape), bands.new_zeros(*shape[:2], 1)
        sample, given = np.tile(samples, len(levels)), torch.cat(parts, 2).flatten(0, 1)
        return Conditions(problem.model, problem.batch, problem.free, sample, given)


@lru_cache(maxsize=16)
def _routine(model: Model, free: tuple[str, ...]) -> Routine | None:
    def rates(scope: Scope, y: Tensor) -> Tensor:
        found = _evaluate(model, scope, y, operator.call)
        careful = _evaluate(model, scope, _lifted(model, scope, y), operator.call)
        return found.where(found.sum().abs() < torch.inf, careful)

    return routine_of(model, free, rates, len(model.odes), False)


def _fields(conditions: Conditions, parts: int) -> list[Field]:
    chunks = {name: value[..., 0].chunk(parts, -1) for name, value in conditions.duals().items()}
    scopes = ({name: own[i] for name, own in chunks.items()} for i in range(parts))
    return [partial(_rates, conditions.model, scope) for scope in scopes]


def _rates(model: Model, scope: Scope, y: Tensor) -> Tensor:
    """Of duals, which are taken again with care after a pole too."""
    found = _evaluate(model, scope, y, apply)
    if cmath.isfinite(found.detach().sum().item()):
        return found
    return _evaluate(model, scope, _lifted(model, scope, y), chain_rule)


def _lifted(model: Model, scope: Scope, y: Tensor) -> Tensor:
    bands = torch.stack([scope[name] for name in model.odes])[:, None]
    return y.masked_fill((y.real < 0) & (y.real > -bands), 0)


def _evaluate(model: Model, scope: Scope, y: Tensor, way: Apply) -> Tensor:
    scope = scope | dict(zip(model.odes, y.unbind(), strict=True))
    on_read = without_nan_gradient if torch.is_grad_enabled() else lambda value: value
    rates = model.evaluate(list(model.odes.values()), scope, on_read, way)
    return torch.stack([r if r.shape == y.shape[1:] else r + torch.zeros_like(y[0]) for r in rates])
