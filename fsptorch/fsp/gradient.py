"""Attach results to autograd. The backward pass is one adjoint solve for each experiment."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import parallel_map
from fsptorch.errors import InputError, ModelError
from fsptorch.fsp.lattice import Counts, distinct
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.reversal import Loss, Reversal
from fsptorch.fsp.states import StateSet
from fsptorch.model.functions import Trainables
from fsptorch.model.values import Variable
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.signals import Curve

# Given the result's gradient, an experiment with its number, the samples and the states.
LossOf = Callable[[Tensor, int, Experiment, Ints, Counts], Loss | None]


class Tape:
    """What a solve must remember if anything asks for a gradient: only the states that it used.

    Attributes:
        problem: The one to solve, detached.
    """

    def __init__(self, problem: Problem, experiments: Sequence[Experiment]) -> None:
        self.experiments, self._lock = experiments, threading.Lock()
        self._inputs: list[Tensor] = []
        self._weights: list[Tensor] = []
        values, self._states = problem.batch.values, problem.moves.start()[0][:0]
        if torch.is_grad_enabled():
            self._weights = _weights(problem, experiments)
            self._inputs = [
                values,
                *(v.tensor() for e in experiments for v in e.tracked),
                *self._weights,
            ]
        self.wanted = any(tensor.requires_grad for tensor in self._inputs)
        batch = replace(problem.batch, values=values.detach())
        self.problem = replace(
            problem, batch=batch, on_states=self._visit if self.wanted else problem.on_states
        )

    def _visit(self, states: Counts) -> None:
        with self._lock:
            self._states = distinct(np.concatenate([self._states, states]))[0]

    def attach(self, result: Tensor, loss_of: LossOf) -> Tensor:
        """The result, differentiable."""
        if not self.wanted:
            return result
        return _Solved.apply(result, lambda slope: self._pull(slope, loss_of), *self._inputs)

    def _pull(self, slope: Tensor, loss_of: LossOf) -> list[Tensor]:
        values = self.problem.batch.values.clone().requires_grad_(self._inputs[0].requires_grad)
        problem = replace(
            self.problem, batch=replace(self.problem.batch, values=values), on_states=None
        )
        space, leaves = StateSet(problem.moves, self._states, values.device), [values]

        def as_leaf(variable: Variable) -> Variable:
            if variable.source is None:
                return variable
            leaves.append(Variable(variable.numbers).tensor().requires_grad_())
            return Variable(variable.numbers, [leaves[-1]])

        experiments = [experiment.rebuilt(as_leaf) for experiment in self.experiments]
        leaves += self._weights
        size = max(1, problem.members(len(space.states)) // 8)
        groups = np.array_split(np.arange(len(values)), -(-len(values) // size))
        totals = {id(leaf): torch.zeros_like(leaf) for leaf in leaves}

        def reverse(task: tuple[int, Ints]) -> list[tuple[Tensor, Tensor]]:
            (number, samples), experiment = task, experiments[task[0]]
            own = [values, *(variable.source[0] for variable in experiment.tracked), *self._weights]
            own = [leaf for leaf in own if leaf.requires_grad]
            loss = loss_of(slope, number, experiment, samples, space.states[: space.inner])
            if loss is None or not own:
                return []
            return list(
                zip(own, Reversal(problem, experiment, samples, space, own).run(loss), strict=True)
            )

        tasks = [(number, group) for number in range(len(experiments)) for group in groups]
        for first in range(0, len(tasks), 16):
            for found in parallel_map(reverse, tasks[first : first + 16], problem.budget.workers):
                for leaf, gradient in found:
                    totals[id(leaf)] += gradient
        if not all(total.isfinite().all() for total in totals.values()):
            raise ModelError(
                "the gradient is not finite: a rate is not differentiable at these values."
            )
        return list(totals.values())


def _weights(problem: Problem, experiments: Sequence[Experiment]) -> list[Tensor]:
    """The trainable tensors inside the user's functions, found by calling those."""
    model = problem.moves.model
    curves = {s for e in experiments for s in e.inputs.values() if isinstance(s, Curve)}
    if not (model.functions or curves):
        return []
    one = problem.batch.values.new_ones(1, 1)
    names = [*model.species, *model.parameters, *model.inputs, *model.odes, "t"]
    expressions = [r.propensity for r in model.reactions] + [
        r.burst[1] for r in model.reactions if r.burst
    ]
    with Trainables() as trainables:
        model.evaluate([*expressions, *model.odes.values()], dict.fromkeys(names, one))
        for curve in curves:
            curve.function(one)
    return list(trainables.found.values())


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
        raise InputError("second derivatives of solve and fisher are not supported.")
