"""Linear equations, run by the engine. Going back, λ meets the path at quadrature nodes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.jumps import Jumps
from fsptorch.dynamics.system import Collector, Leg, System
from fsptorch.engine.adjoint import Pairs, graded, quadrature, table_gradient
from fsptorch.engine.integrator import Integrator, Stalled
from fsptorch.engine.march import March, filled
from fsptorch.engine.operator import Floats, Ints, Operator


class LinearSystem(System):
    """dz/dt = A z.

    Attributes:
        integrator: How to take a step.
        tolerance: The error allowed in one.
        rates: For a Markov generator, gives the slots that vary and their part of the table.
    """

    integrator: Integrator
    tolerance: float
    rates: Callable[[Conditions], tuple[Ints, Tensor]] | None = None

    @abstractmethod
    def operator(self, conditions: Conditions, graph: bool = False) -> Operator:
        """A with its derivatives; differentiable with `graph`."""

    def slope(self, conditions: Conditions, z: Tensor) -> Tensor:
        """A z."""
        return self.operator(conditions) @ z

    def leg(self, drive: Drive) -> "LinearLeg":
        """The system under that drive."""
        return LinearLeg(drive, self)

    def check_gradient(
        self, table: Tensor, stay: Tensor, peak: Tensor, collector: Collector
    ) -> None:
        """Refuse a gradient that these rows cannot give. See `LinearLeg.spend`."""


@dataclass(frozen=True)
class LinearLeg(Leg):
    """From one switch or reading to the next."""

    drive: Drive
    system: LinearSystem

    @cached_property
    def operator(self) -> Operator:
        """A; if it varies, in the middle."""
        members = np.arange(len(self.drive.spans))
        return self.system.operator(self.drive.at(members, self.drive.spans.mean(1)))

    def forward(
        self, z: Tensor, times: Floats, dense: bool = False, ends: list[Floats] | None = None
    ) -> Tensor:
        """Z at each time, from z at the first. `dense` and `ends` are as for `March`."""
        march = self._march(z.clone(), times, 1, Pairs(0), lambda operator: operator, dense)
        if march.varying and ends is not None:  # Panels need the ends of short steps.
            march.varying = replace(march.varying, rates=None)
        jumps = Jumps(self.drive, self.system.slope)
        with self._stalling(march, times[:, 0], 1):
            return march.finish(
                self.operator, np.arange(len(z)), ends, partial(jumps.apply, march.z, march.clock)
            )

    def backward(self, adjoint: Tensor, times: Floats) -> Tensor:
        """λ at each time, from λ at the last."""
        pairs = Pairs(len(self.drive.problem.free))

        def transposed(operator: Operator) -> Operator:
            bounds = np.repeat(operator.spectrum, pairs.size, 1)
            return operator.transpose().with_table(pairs.table(operator.table), bounds)

        march = self._march(pairs.split(adjoint), times[:, ::-1], -1, pairs, transposed, True)
        with self._stalling(march, times[:, -1], -1):
            path = march.finish(transposed(self.operator), np.arange(len(march.z)))
        return pairs.join(path, adjoint.shape[2]).flip(1)

    def _march(
        self,
        z: Tensor,
        times: Floats,
        direction: int,
        pairs: Pairs,
        change: Callable[[Operator], Operator],
        dense: bool,
    ) -> March:
        system, rates, varying = self.system, self.system.rates, None
        if self.drive.varies:
            own = self.drive.varying(
                lambda _, conditions: change(system.operator(conditions)),
                times[:, 0],
                -self.operator.spectrum[0] / 2,
                direction,
                rates and (lambda _, conditions: rates(conditions)),
            )
            varying = replace(pairs.varying(own), transposed=direction < 0)
        local = np.maximum.accumulate(np.abs(times - times[:, :1]), 1).repeat(pairs.size, 0)
        room = system.problem.budget.room
        return March(z, local, system.integrator, system.tolerance, room, varying, dense)

    @contextmanager
    def _stalling(self, march: March, origin: Floats, direction: int) -> Iterator[None]:
        try:
            yield
        except Stalled as stalled:
            matrix = stalled.member * len(origin) // len(march.z)
            time = origin[matrix] + direction * march.clock[stalled.member]
            sample = self.drive.samples[matrix % len(self.drive.samples)]
            raise self.drive.problem.stalled(f"t = {time:.6g}", sample) from None

    def panels(self, z: Tensor) -> tuple[Floats, Tensor]:
        """The edges of panels on which z and λ are smooth, and z at the end."""
        (begin, end), ends = self.drive.spans[0], [np.zeros((2, len(z)))]
        z = self.forward(z, self.drive.spans, ends=ends)[:, -1]
        rows = []
        for m, (clock, calm) in enumerate(np.transpose(ends)):
            clock, first = np.unique(clock, return_index=True)
            steps = [
                np.linspace(a, b, 2 + int(min(np.nan_to_num((b - a) / own) / 1.5, 20)))
                for a, b, own in zip(clock[:-1], clock[1:], calm[first[1:]], strict=True)
            ]
            layers, fences = graded(end - begin, -self.operator.spectrum[0][m]), np.zeros(0)
            sharp = np.array([begin, end])
            if self.drive.varies:
                landmarks = self.drive.landmarks[m]
                sharp, fences = np.append(sharp, landmarks.times[landmarks.jumps]), landmarks.fences
            around = (sharp[:, None] + np.concatenate([-layers, [0], layers])).ravel()
            edges = np.concatenate([begin + np.concatenate(steps), around, fences])
            rows.append(np.unique(edges.clip(begin, end)))
        return filled(rows), z

    def pull(
        self, z: Tensor, adjoint: Tensor, edges: Floats, collector: Collector
    ) -> tuple[Floats, Tensor, Tensor]:
        """Collect ∫ λᵀ δA z dt."""
        times, weights = quadrature(edges)
        path, adjoints = self.forward(z, times, True), self.backward(adjoint, times)
        scale = z.new_tensor(weights)[..., None, None]
        gradient = table_gradient(
            self.operator, (adjoints * scale).flatten(0, 1), path.flatten(0, 1)
        )
        stay, peak = (path * scale)[..., 0], path[..., 0].amax(1)
        self.spend(times, gradient.unflatten(0, times.shape), stay, peak, collector)
        return times, path, adjoints

    def spend(
        self, times: Floats, gradient: Tensor, stay: Tensor, peak: Tensor, collector: Collector
    ) -> None:
        """Pass a gradient in the tables, (member, node, slot, column), on to the variables.

        `stay` is each row's value times each node's weight, and `peak` its highest value.
        """
        if not self.drive.varies:
            times, gradient, stay = times[:, :1], gradient.sum(1)[:, None], stay.sum(1)[:, None]
        with torch.enable_grad():
            conditions = self.drive.at(np.arange(len(times)).repeat(times.shape[1]), times.ravel())
            table = self.system.operator(conditions, graph=True).table
            collector.add((table * gradient.flatten(0, 1)).sum())
            self.system.check_gradient(table, stay, peak, collector)
