"""The master equation on the states that a solve used, for its adjoint pass."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.gradient import Tape
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.linear import LinearSystem
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.system import Collector
from fsptorch.engine.adjoint import quadrature, table_gradient
from fsptorch.engine.operator import Operator
from fsptorch.errors import LimitError
from fsptorch.fsp import limits
from fsptorch.fsp.lattice import Counts, distinct, locate
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.rates import build_operator, timed_rates
from fsptorch.fsp.states import StateSet
from fsptorch.fsp.stationary import initial
from fsptorch.protocol.experiment import Experiment


class StateTape(Tape):
    """Remembers only the states that were used."""

    problem: Problem

    def __init__(self, problem: Problem, experiments: Sequence[Experiment]) -> None:
        super().__init__(problem, experiments)
        self._states, self._lock = problem.moves.changes[:0], threading.Lock()
        if self.wanted:
            self.problem = replace(self.problem, on_states=self._visit)

    def _visit(self, states: Counts) -> None:
        with self._lock:
            self._states = distinct(np.concatenate([self._states, states]))[0]

    @cached_property
    def space(self) -> StateSet:
        """All of them, once the solve is over."""
        return StateSet(self.problem.moves, self._states, self.problem.batch.values.device)

    def system(self, setup: Setup) -> "Projection":
        """The equations on them, at that setup's parameters."""
        return Projection(
            replace(self.problem, batch=setup.batch, free=setup.free, on_states=None), self.space
        )


class Projection(LinearSystem):
    """The rows are a fixed set of states."""

    problem: Problem

    def __init__(self, problem: Problem, space: StateSet) -> None:
        self.problem, self.space, self.size = problem, space, len(space.states)
        self.integrator = problem.method.integrator
        self.tolerance = max(1e-2 * problem.step_tolerance, 1e-13)
        self.rates = lambda conditions: timed_rates(space, conditions)[:2]

    def operator(self, conditions: Conditions, graph: bool = False) -> Operator:
        """The generator."""
        return build_operator(self.space, conditions, graph)[0]

    def start(self, drive: Drive) -> Tensor:
        """The model's start."""
        start = initial(self.problem, drive, torch.is_grad_enabled())
        rows = locate(self.space.inner_states, start.states)
        z = start.z.new_zeros(len(start), self.size, start.z.shape[2])
        z[:, rows[rows >= 0]] = start.z[:, np.flatnonzero(rows >= 0)]
        return z

    def check_gradient(
        self, table: Tensor, stay: Tensor, peak: Tensor, collector: Collector
    ) -> None:
        """A change that opens a way out of the set has an effect that the set cannot show."""
        pattern, halo = self.space.pattern, slice(self.space.inner, None)
        source, slot = (a[halo].flatten().long() for a in (pattern.source, pattern.slot))
        exposed = (stay * (peak[:, None] > 1e-6)).flatten(0, 1)[:, source] * (slot > 0)
        if exposed.any() and collector.largest((table[:, slot, 0] * exposed).sum()) > 1e-6:
            raise limits.opened("")

    def pull_start(self, drive: Drive, z: Tensor, adjoint: Tensor, collector: Collector) -> None:
        """A stationary start is an endless stay at rest, during which λ flattens out."""
        if not self.problem.model.stationary:
            return (
                super().pull_start(drive, z, adjoint, collector)
                if self.problem.moves.hidden
                else None
            )
        leg, weight = self.leg(drive.resting()), z.abs().sum(2, keepdim=True)
        fastest = max(-leg.operator.spectrum[0].min(), 1e-30)
        integral, wait = torch.zeros_like(z), 1 / fastest
        while wait * fastest < 1e11:
            # A constant in λ changes nothing, since probability is conserved.
            adjoint[..., 1:] -= (adjoint[..., 1:] * z[..., :1]).sum(1, keepdim=True)
            adjoint[..., 0] -= (adjoint * z).sum((1, 2))[:, None]
            adjoint[:, self.space.inner :] = 0
            left, whole = ((each.abs() * weight).sum((1, 2)) for each in (adjoint * wait, integral))
            if (left <= 1e-8 * whole).all():
                gradient = table_gradient(leg.operator, integral, z)[:, None]
                stay = z[:, None, :, 0] * wait
                return leg.spend(drive.spans[:, :1], gradient, stay, z[..., 0], collector)
            times, weights = quadrature(np.tile([0, wait], (len(z), 1)))
            adjoints = leg.backward(adjoint, times)
            integral += (adjoints * z.new_tensor(weights)[..., None, None]).sum(1)
            adjoint, wait = adjoints[:, 0].clone(), 3 * wait
        raise LimitError(
            "the stationary start has no usable gradient: the cells never, or too seldom, cross "
            "between its modes or the values of a static rate."
        )
