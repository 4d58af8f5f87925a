"""Attach results to autograd.

The backward pass is a solve with the sensitivities of a few parameters where those serve, and else
one adjoint solve for each experiment.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.reversal import Loss, Reversal
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.system import System
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import parallel_map
from fsptorch.errors import InputError, ModelError
from fsptorch.model.batch import Batch
from fsptorch.model.functions import Trainables
from fsptorch.model.values import Variable
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.signals import Curve

# Given the part of the result's gradient for some samples and one experiment; those; and the
# differentiable parameters.
LossOf = Callable[[Tensor, Experiment, Ints, Batch], Loss]
# Given the problem with some free parameters, and the result's gradient: the gradient in them, and
# their relative effect on the solution. Both are (sample, free), in `Batch.units`.
Forward = Callable[[Any, Tensor], tuple[Tensor, Tensor]]
_MOST_FREE = 31
_FAINT = 1e-4  # A smaller effect would be lost in the error that is allowed for the solution.


class Tape:
    """What a solve must remember if anything asks for a gradient.

    Attributes:
        problem: The one to solve, detached.
    """

    def __init__(self, problem: Setup, experiments: Sequence[Experiment]) -> None:
        self.experiments, values = experiments, problem.batch.values
        self._inputs: list[Tensor] = []
        self._weights: list[Tensor] = []
        if torch.is_grad_enabled():
            self._weights, self._fingerprint = _probe(problem, experiments)
            given = [variable.tensor() for e in experiments for variable in e.tracked]
            self._inputs = [values, *given, *self._weights]
        self.wanted = any(tensor.requires_grad for tensor in self._inputs)
        self.problem = replace(problem, batch=replace(problem.batch, values=values.detach()))

    @property
    def free(self) -> tuple[str, ...]:
        """The parameters whose sensitivities could give the whole gradient, if there are such."""
        batch = self.problem.batch
        free = batch.tracked or batch.names
        alone = self.wanted and len(self._inputs) == 1 and len(free) <= _MOST_FREE
        return free if alone and batch.columns(free).all() else ()

    def attach(
        self,
        result: Tensor,
        system: Callable[[Setup], System],
        loss_of: LossOf,
        forward: Forward | None = None,
    ) -> Tensor:
        """The result, (sample, experiment, ...), differentiable."""
        if not self.wanted:
            return result

        def pull(slope: Tensor) -> list[Tensor]:
            self._check_functions()
            if not slope.isfinite().all():
                raise InputError(
                    "the loss has no finite slope in the result, as with the root or the "
                    "logarithm of a probability that is 0."
                )
            found = (forward and self._push(slope, forward)) or self._pull(slope, system, loss_of)
            if not all(each.isfinite().all() for each in found):
                raise ModelError(
                    "the gradient is not finite: a rate is not differentiable at these values."
                )
            return found

        return _Solved.apply(result, pull, *self._inputs)

    def _check_functions(self) -> None:
        weights, fingerprint = _probe(self.problem, self.experiments)
        same = [*map(id, weights)] == [*map(id, self._weights)]
        if not (same and all(map(torch.equal, fingerprint, self._fingerprint))):
            raise InputError(
                "a function in the model or an input has changed since the solve, so the gradient "
                "would be wrong. In a loop, bind its variables, as in lambda t, i=i: ..."
            )

    def _push(self, slope: Tensor, forward: Forward) -> list[Tensor]:
        """By sensitivities; nothing if those do not serve."""
        batch = self.problem.batch
        if not (free := self.free):
            return []
        with torch.inference_mode(False), torch.no_grad():
            found, effect = forward(replace(self.problem, free=free), slope)
        if not (effect > _FAINT).all():
            return []
        gradient = torch.zeros_like(batch.values)
        gradient[:, [*map(batch.names.index, free)]] = found / batch.units(free)
        return [gradient]

    def _pull(
        self, slope: Tensor, build: Callable[[Setup], System], loss_of: LossOf
    ) -> list[Tensor]:
        values = self.problem.batch.values.clone().requires_grad_(self._inputs[0].requires_grad)
        problem = replace(self.problem, batch=replace(self.problem.batch, values=values))
        system, leaves = build(problem), [values]

        def as_leaf(variable: Variable) -> Variable:
            if variable.source is None:
                return variable
            leaves.append(Variable(variable.numbers).tensor().requires_grad_())
            return Variable(variable.numbers, [leaves[-1]])

        experiments = [experiment.rebuilt(as_leaf) for experiment in self.experiments]
        leaves += self._weights
        size = max(1, problem.members(system.size) // 8)
        groups = np.array_split(np.arange(len(values)), -(-len(values) // size))
        totals = {id(leaf): torch.zeros_like(leaf) for leaf in leaves}

        def reverse(task: tuple[int, Ints]) -> list[tuple[Tensor, Tensor]]:
            (number, samples), experiment = task, experiments[task[0]]
            own = [values, *(variable.source[0] for variable in experiment.tracked), *self._weights]
            own = [leaf for leaf in own if leaf.requires_grad]
            # A slope of 0 on the states at hand may hide one on others, which the pass finds out.
            if not own or not (len(experiments) == 1 or slope[samples, number].any()):
                return []
            loss = loss_of(slope[samples, number], experiment, samples, problem.batch)
            return list(zip(own, Reversal(system, experiment, samples, own).run(loss), strict=True))

        tasks = [(number, group) for number in range(len(experiments)) for group in groups]
        for first in range(0, len(tasks), 16):
            for found in parallel_map(reverse, tasks[first : first + 16], problem.budget.workers):
                for leaf, gradient in found:
                    totals[id(leaf)] += gradient
        every, count = list(totals.values()), len(totals) - len(self._weights)
        return [*every[:count], *_direct(self._weights, every[count:])]


def _probe(problem: Setup, experiments: Sequence[Experiment]) -> tuple[list[Tensor], list[Tensor]]:
    """The trainable tensors inside the user's functions, and a fingerprint of those functions."""
    model = problem.model
    curves = dict.fromkeys(
        s for e in experiments for s in e.inputs.values() if isinstance(s, Curve)
    )
    if not (model.functions or curves):
        return [], []
    points = problem.batch.values.new_tensor(np.geomspace(0.01, 1e4, 25)[:, None])
    names = [*model.variables, *model.parameters, *model.inputs, *model.odes, "t"]
    expressions = [r.propensity for r in model.reactions] + [
        r.burst[1] for r in model.reactions if r.burst
    ]
    with torch.enable_grad():
        with Trainables() as trainables:
            values = model.evaluate(
                [*expressions, *model.odes.values(), *model.definitions.values()],
                dict.fromkeys(names, points),
            )
            values += [curve.function(points) for curve in curves]
        weights, moving = (
            list(trainables.found.values()),
            [v.sum() for v in values if v.requires_grad],
        )
        if moving:
            values += torch.autograd.grad(
                moving, weights, retain_graph=True, materialize_grads=True
            )
    return weights, [value.detach().nan_to_num() for value in values]


def _direct(weights: Sequence[Tensor], totals: Sequence[Tensor]) -> Sequence[Tensor]:
    """If one weight is made from another, take out the part that autograd will pass on itself."""
    made, direct = [i for i, weight in enumerate(weights) if not weight.is_leaf], totals
    for _ in made:
        passed = {
            i: torch.autograd.grad(weights[i], weights, direct[i], True, materialize_grads=True)
            for i in made
        }
        direct = [
            total - sum(passed[i][j] for i in made if i != j) for j, total in enumerate(totals)
        ]
    return direct


def with_gradient(value: Tensor, inputs: Tensor, gradient: Tensor) -> Tensor:
    """The value, (sample,), with that known gradient in the inputs; both are (sample, input)."""
    if not inputs.requires_grad:
        return value
    return value + _Solved.apply(
        value.new_zeros(len(value)), lambda s: [s[:, None] * gradient], inputs
    )


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(result: Tensor, pull: Any, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pull = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # Raises if one has been changed in place.
        with torch.no_grad():
            gradients = ctx.pull(slopes[0].detach())
        return None, None, *(_Last.apply(each, *slopes, *inputs) for each in gradients)


class _Last(torch.autograd.Function):
    """A gradient that refuses to be differentiated, where it would otherwise seem constant."""

    @staticmethod
    def forward(gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> None:
        raise InputError(
            "second derivatives of solve, fisher and log_likelihood are not supported."
        )
