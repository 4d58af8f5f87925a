"""One adjoint pass: the gradient of a loss on the snapshots of one experiment."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive, Exposure
from fsptorch.dynamics.jumps import Jumps
from fsptorch.dynamics.scrutiny import upstream_of
from fsptorch.dynamics.system import Collector, Leg, System
from fsptorch.engine.adjoint import NODES, in_reverse
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError
from fsptorch.protocol.experiment import Experiment

# Of z, (sample, row, column), at the experiment's time of that index.
Loss = Callable[[int, Tensor], Tensor]


class Reversal:
    """Runs λ from the last reading back to the start, and collects the gradient on the way.

    Args:
        system: Its batch is differentiable.
        experiment: Its variables are differentiable.
        samples: Ascending.
        variables: The tensors whose gradients are wanted.
    """

    def __init__(
        self, system: System, experiment: Experiment, samples: Ints, variables: Sequence[Tensor]
    ) -> None:
        self.system, self.experiment, self.samples = system, experiment, samples
        self.problem = problem = system.problem
        self.collector = Collector(self._collect, self._largest)
        self.members, self.variables, self.upstream = np.arange(len(samples)), list(variables), None
        if problem.model.odes:
            # Its knots stand in for it, so that its long graph is gone through only once.
            self.upstream = upstream_of(problem, experiment, samples)
            for knot in self.upstream.knots:
                knot.requires_grad_()
            self.variables += self.upstream.knots
        self.gradients = [torch.zeros_like(variable) for variable in self.variables]

    @torch.no_grad()
    def run(self, loss: Loss) -> list[Tensor]:
        """The gradient in each variable."""
        experiment, end = self.experiment, max(self.experiment.times)
        if any(time <= end for time in self.problem.model.events):
            raise InputError(
                "through an event that sets a species, only solve and log_likelihood have a "
                "gradient, and only in parameters that are not 0 and have some effect."
            )
        breaks = [t for signal in experiment.inputs.values() for t in signal.breaks if t < end]
        edges = sorted({experiment.start, *experiment.times, *breaks})
        opening = self._drive(edges[0], edges[0])
        z = first = self.system.start(opening)

        items = []
        size = max(1, int(self.problem.budget.room / (30 * z.nbytes * (NODES + 1))))
        for begin, finish in pairwise(edges):
            leg = self.system.leg(self._drive(begin, finish))
            if Jumps(leg.drive, self.system.slope).waiting.any():
                raise InputError(
                    "the gradient of a Fisher matrix is not supported when a rate jumps at a time "
                    "that a free parameter sets. Make the jump an input, or a steep sigmoid."
                )
            panels, z = leg.panels(z)
            items += [
                (leg, panels[:, i : i + size + 1], i == 0)
                for i in range(0, panels.shape[1] - 1, size)
            ]
        self.loss, self.adjoint = loss, torch.zeros_like(z)
        self._meet(end, z)
        if items:
            in_reverse(
                items,
                first,
                lambda item, z: item[0].forward(z, item[1][:, [0, -1]])[:, -1],
                self._pull,
            )
        self.system.pull_start(opening, first, self.adjoint, self.collector)
        if self.upstream:
            count = len(self.variables) - len(self.upstream.knots)
            self.upstream.pull(self.gradients[count:], self._collect)
            return self.gradients[:count]
        return self.gradients

    def _drive(self, begin: float, end: float, pieces: dict[str, int] | None = None) -> Drive:
        pieces = self.experiment.pieces(begin) if pieces is None else pieces
        exposure = Exposure(self.experiment, pieces, begin, end, self.upstream)
        return Drive(self.problem, [exposure], self.samples)

    def _slopes(self, value: Tensor | int, more: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        leaves = [*self.variables, *more]
        if not (isinstance(value, Tensor) and value.requires_grad):
            return [torch.zeros_like(leaf) for leaf in leaves]
        return torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)

    def _largest(self, value: Tensor) -> float:
        return max(float(slope.abs().max()) for slope in self._slopes(value) if slope.numel())

    def _collect(self, value: Tensor | int, *more: Tensor) -> Tensor:
        slopes = self._slopes(value, more)
        for gradient, slope in zip(self.gradients, slopes, strict=False):
            gradient += slope
        return slopes[-1]

    def _power(
        self, drive: Drive, members: Ints, times: Floats, adjoint: Tensor, z: Tensor
    ) -> Tensor:
        """λᵀ dz/dt: what the loss gains for each unit of time spent under those conditions."""
        return (adjoint * self.system.slope(drive.at(members, times), z)).sum((1, 2))

    def _meet(self, time: float, z: Tensor) -> None:
        """Pass the switches at that time, and then the readings, which come before them."""
        experiment, like, now = self.experiment, z[0, 0], np.full(len(z), time)
        pieces, nudge = experiment.pieces(time), self._drive(time, time).nudge
        for name, signal in experiment.inputs.items():
            if all(variable.source is None for variable in signal.variables):
                continue
            for i in np.flatnonzero(np.array(signal.breaks) == time).tolist():
                sides = (self._drive(time, time, pieces | {name: i + side}) for side in (0, 1))
                before, after = (
                    self._power(d, self.members, now, self.adjoint, z).sum() for d in sides
                )
                starts_clock = time == experiment.start < 0 and i == 0
                with torch.enable_grad():
                    self._collect(
                        signal.break_times(like)[i] * (before * (not starts_clock) - after)
                    )
        if time > experiment.start:
            pieces, now = experiment.pieces(np.nextafter(time, -np.inf)), now - nudge
        for index in np.flatnonzero(np.array(experiment.times) == time).tolist():
            with torch.enable_grad():
                read = z.clone().requires_grad_()
                jump = self._collect(self.loss(index, read), read)
            self.adjoint += jump
            if experiment.variables[0].source is not None:
                power = self._power(
                    self._drive(time, time, pieces), self.members, now, jump, z
                ).sum()
                with torch.enable_grad():
                    self._collect(experiment.variables[0].tensor(like)[index] * power)

    def _pull(self, item: tuple[Leg, Floats, bool], z: Tensor) -> None:
        leg, edges, first = item
        times, path, adjoints = leg.pull(z, self.adjoint, edges, self.collector)
        self.adjoint = adjoints[:, 0].clone()
        if leg.drive.varies:
            self._pull_landmarks(leg.drive, times, adjoints, path, first)
        if first:
            self._meet(leg.drive.spans[0, 0], z)

    def _pull_landmarks(
        self, drive: Drive, times: Floats, adjoints: Tensor, path: Tensor, first: bool
    ) -> None:
        """Where a rate jumps, or its derivatives do at a kink, moving the time changes the loss."""
        member, when, columns = drive.sharp(jumps_only=not self.problem.free)
        here = ((when > times[member, 0]) | first) & (when <= times[member, -1])
        if here.any():
            member, when = member[here], when[here]
            node = np.abs(times[member] - when[:, None]).argmin(1)
            state = adjoints[member, node], path[member, node]
            before, after = (
                self._power(drive, member, when + d, *state) for d in (-drive.nudge, drive.nudge)
            )
            with torch.enable_grad():
                self._collect(drive.shifts(member, when, columns[here])[0] @ (before - after))
