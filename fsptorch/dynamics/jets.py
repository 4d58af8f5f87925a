"""Evaluate a model's formulas with their derivatives in the free parameters, by autograd."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fsptorch.engine.duals import as_duals
from fsptorch.engine.operator import Ints
from fsptorch.model.batch import Batch
from fsptorch.model.expression import Expression
from fsptorch.model.network import Model

Scope = dict[str, Tensor]
OnRead = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Conditions:
    """All but the counts that a rate depends on, for each matrix in an operator.

    Attributes:
        model: The reaction network.
        batch: All parameter samples.
        free: The parameters to differentiate by, each in its unit from `Batch.units`.
        sample: (matrix,).
        given: (matrix, value): the inputs, the upstream quantities, and t.
        slopes: (matrix, upstream quantity, free), their derivatives.
    """

    model: Model
    batch: Batch
    free: Sequence[str]
    sample: Ints
    given: Tensor
    slopes: Tensor | None = None

    @property
    def names(self) -> list[str]:
        """Of all that is known."""
        return [*self.batch.names, *self.model.inputs, *self.model.odes, "t"]

    @cached_property
    def values(self) -> Tensor:
        """(matrix, name). Each column is contiguous, since formulas read them apart."""
        own = self.batch.values.index_select(0, torch.from_numpy(self.sample).to(self.given.device))
        return torch.cat([own.t(), self.given.t()]).t()

    @cached_property
    def scope(self) -> Scope:
        """Each value by name, as (matrix, 1)."""
        return dict(zip(self.names, self.values.T[..., None].unbind(), strict=True))

    @cached_property
    def _units(self) -> Sequence[Tensor]:
        return self.batch.units(self.free)[self.sample].T[..., None].unbind()

    def duals(self) -> Scope:
        """Each value by name: a dual, (free, matrix, 1), if it depends on a free parameter."""
        scope, count = dict(self.scope), len(self.free)
        identity = torch.eye(count, dtype=self.given.dtype, device=self.given.device)
        slopes = {
            name: unit * identity[c]
            for c, (name, unit) in enumerate(zip(self.free, self._units, strict=True))
        }
        if self.slopes is not None and count:
            slopes |= dict(zip(self.model.odes, self.slopes.unbind(1), strict=True))
        for name, slope in slopes.items():
            scope[name] = as_duals(torch.cat([scope[name], slope], 1), count)[..., None]
        return scope

    @staticmethod
    def seeds(model: Model, free: Sequence[str], upstream: bool) -> list[list[int]]:
        """For each free parameter, the values that it moves: itself, and perhaps the upstream."""
        first = len(model.parameters) + len(model.inputs)
        odes = range(first, first + len(model.odes) * upstream)
        return [[list(model.parameters).index(name), *odes] for name in free]

    def inputs(self, parts: int) -> Tensor:
        """The values, then their derivatives by those seeds, as (part, input, matrix in it)."""
        rows = self.values.T
        if self.free:
            slopes = self.batch.units(self.free)[self.sample].T[:, None]
            if self.slopes is not None:
                slopes = torch.cat([slopes, self.slopes.permute(2, 1, 0)], 1)
            rows = torch.cat([rows, slopes.flatten(0, 1)])
        return rows.unflatten(1, (parts, -1)).transpose(0, 1)

    def perturbed(self, reads: Collection[str], cases: int) -> tuple[Scope, dict[int, Tensor]]:
        """The values read, each moved by δ = 0 in every free parameter; and δ, (matrix, case).

        Each case has its own δ, so one backward pass yields the derivatives of all.
        """
        shape = len(self.sample), cases
        scope = {name: value for name, value in self.scope.items() if name in reads}
        scope |= {name: v.expand(shape) for name, v in scope.items() if v.requires_grad}
        upstream = [(i, name) for i, name in enumerate(self.model.odes) if name in reads]
        deltas = {}
        for c, name in enumerate(self.free):
            if name in reads or upstream:
                deltas[c] = self.given.new_zeros(shape, requires_grad=True)
            if name in reads:
                scope[name] = scope[name].addcmul(deltas[c], self._units[c])
            for i, other in upstream if self.slopes is not None else ():
                scope[other] = scope[other].addcmul(deltas[c], self.slopes[:, i, c, None])  # type: ignore[index]
        return scope, deltas


@dataclass(frozen=True)
class Formula:
    """Something to evaluate, as (matrix, case), from the values that it reads."""

    reads: Collection[str]
    cases: int
    evaluate: Callable[[Scope, OnRead], Tensor]


def formula_of(model: Model, expression: Expression) -> Formula:
    """One of the model's expressions that reads no count."""
    return Formula(
        model.closure(expression.names),
        1,
        lambda scope, on_read: model.evaluate([expression], scope, on_read)[0],
    )


def jets(conditions: Conditions, formulas: Sequence[Formula], graph: bool = False) -> list[Tensor]:
    """Each formula with its derivatives, (matrix, case, 1 + free); differentiable with `graph`."""
    if not graph:
        found = _jets(conditions, formulas, lambda value: value, False)
        if not conditions.free or sum(jet.sum() for jet in found) * 0 == 0:
            return found
    return _jets(conditions, formulas, without_nan_gradient, graph)


def _jets(
    conditions: Conditions, formulas: Sequence[Formula], on_read: OnRead, graph: bool
) -> list[Tensor]:
    rows, values, leaves = [], [], dict[tuple[int, int], Tensor]()
    with torch.set_grad_enabled(graph or bool(conditions.free)):
        for number, formula in enumerate(formulas):
            scope, deltas = conditions.perturbed(formula.reads, formula.cases)
            zero = conditions.given.new_zeros(len(conditions.sample), formula.cases)
            value = formula.evaluate(scope, on_read) + zero
            rows.append([value, *[zero] * len(conditions.free)])
            if deltas and value.requires_grad:
                values.append(value.sum())
                leaves |= {(number, 1 + c): delta for c, delta in deltas.items()}
    with torch.set_grad_enabled(graph):
        if values:
            slopes = torch.autograd.grad(
                values, list(leaves.values()), create_graph=graph, materialize_grads=True
            )
            for (number, column), slope in zip(leaves, slopes, strict=True):
                rows[number][column] = slope
        return [torch.stack(row, -1) for row in rows]


def without_nan_gradient(value: Tensor) -> Tensor:
    """Read a variable so that 0 · ∞ in the chain rule, as in (X / K)^0.5 at X = 0, gives 0."""
    if not value.requires_grad:
        return value
    read = value.view_as(value)
    read.register_hook(lambda slope: slope if slope is None else slope.where(~slope.isnan(), 0))
    return read
