"""One adjoint pass: the gradient of a loss on the snapshots of one experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.adjoint import NODES, Pairs, graded, in_reverse, quadrature, table_gradient
from fsptorch.engine.march import March, Stalled
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.errors import InputError, LimitError, ModelError
from fsptorch.fsp.drive import Drive, Exposure
from fsptorch.fsp.jumps import Jumps
from fsptorch.fsp.lattice import locate
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.rates import build_operator
from fsptorch.fsp.states import StateSet
from fsptorch.fsp.stationary import initial
from fsptorch.fsp.upstream import Upstream
from fsptorch.protocol.experiment import Experiment

# Of the snapshots, (sample, inner state, column), at the experiment's time of that index.
Loss = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class _Leg:
    """From one switch or reading to the next, on a fixed state set. Times are (member, n)."""

    drive: Drive
    space: StateSet

    @cached_property
    def operator(self) -> Operator:
        members = np.arange(len(self.drive.samples))
        return build_operator(self.space, self.drive.at(members, self.drive.spans.mean(1)))[0]

    def forward(self, z: Tensor, times: Floats, ends: list[Floats] | None = None) -> Tensor:
        """Z at each time, from z at the first."""
        return self._march(z.clone(), times, 1, Pairs(0), lambda operator: operator, ends)

    def backward(self, adjoint: Tensor, times: Floats) -> Tensor:
        """λ at each time, from λ at the last."""
        pairs = Pairs(len(self.drive.problem.free))

        def transposed(operator: Operator) -> Operator:
            rate = -operator.spectrum[0].repeat(pairs.size) / 2
            return operator.transpose().with_table(pairs.table(operator.table), rate)

        path = self._march(pairs.split(adjoint), times[:, ::-1], -1, pairs, transposed, None)
        return pairs.join(path, adjoint.shape[2]).flip(1)

    def _march(
        self,
        z: Tensor,
        times: Floats,
        direction: int,
        pairs: Pairs,
        change: Callable[[Operator], Operator],
        ends: list[Floats] | None,
    ) -> Tensor:
        problem, operator, varying = self.drive.problem, change(self.operator), None
        if self.drive.varies:
            own = self.drive.varying(
                lambda _, conditions: change(build_operator(self.space, conditions)[0]),
                times[:, 0],
                -self.operator.spectrum[0] / 2,
                direction,
            )
            varying = pairs.varying(own)
        local = np.maximum.accumulate(np.abs(times - times[:, :1]), 1).repeat(pairs.size, 0)
        tolerance = max(1e-2 * problem.step_tolerance, 1e-13)
        dense = times.shape[1] > 2
        march = March(
            z, local, problem.method.integrator, tolerance, problem.budget.room, varying, dense
        )
        try:
            return march.finish(operator, np.arange(len(z)), ends)
        except Stalled:
            raise LimitError(
                f"the gradient cannot meet its tolerance near t = {times[0, 0]:g}."
            ) from None

    def panels(self, z: Tensor) -> tuple[Floats, Tensor]:
        """The edges of panels on which z and λ are smooth, and z at the end."""
        (begin, end), ends = self.drive.spans[0], [np.zeros((2, len(z)))]
        z = self.forward(z, self.drive.spans, ends)[:, -1]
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
            rows.append(
                np.unique(
                    np.concatenate([begin + np.concatenate(steps), around, fences]).clip(begin, end)
                )
            )
        most = max(map(len, rows))
        return np.stack([np.pad(row, (0, most - len(row)), "edge") for row in rows]), z


class Reversal:
    """Runs λ from the last reading back to the start, and collects ∫ λᵀ δA z dt on the way.

    Args:
        problem: Its batch is differentiable.
        experiment: Its variables are differentiable.
        samples: Ascending.
        space: All the states that the solve used.
        variables: The tensors whose gradients are wanted.
    """

    def __init__(
        self,
        problem: Problem,
        experiment: Experiment,
        samples: Ints,
        space: StateSet,
        variables: Sequence[Tensor],
    ) -> None:
        self.problem, self.experiment, self.samples, self.space = (
            problem,
            experiment,
            samples,
            space,
        )
        self.members, self.variables, self.upstream = np.arange(len(samples)), list(variables), None
        if problem.moves.model.odes:
            # Its knots stand in for it, so that its long graph is gone through only once.
            self.upstream = Upstream(problem, experiment, samples, True)
            self._knots = self.upstream.knots
            self.upstream.knots = [knot.detach().requires_grad_() for knot in self._knots]
            self.variables += self.upstream.knots
        self.gradients = [torch.zeros_like(variable) for variable in self.variables]

    @torch.no_grad()
    def run(self, loss: Loss) -> list[Tensor]:
        """The gradient in each variable."""
        experiment, end = self.experiment, max(self.experiment.times)
        breaks = [t for signal in experiment.inputs.values() for t in signal.breaks if t < end]
        edges = sorted({experiment.start, *experiment.times, *breaks})
        start = initial(self.problem, self._drive(edges[0], edges[0]))
        rows = locate(self.space.states[: self.space.inner], start.states)
        z = first = start.z.new_zeros(len(start), len(self.space.states), start.z.shape[2])
        z[:, rows[rows >= 0]] = start.z[:, np.flatnonzero(rows >= 0)]

        items = []
        size = max(1, int(self.problem.budget.room / (30 * z.nbytes * (NODES + 1))))
        for begin, finish in pairwise(edges):
            leg = _Leg(self._drive(begin, finish), self.space)
            if Jumps(leg.drive).waiting.any():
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
        if self.problem.moves.model.stationary:
            self._pull_stationary(first)
        if self.upstream:
            count = len(self.variables) - len(self._knots)
            pairs = zip(self._knots, self.gradients[count:], strict=True)
            with torch.enable_grad():
                self._collect(sum((knot * gradient).sum() for knot, gradient in pairs))
            return self.gradients[:count]
        return self.gradients

    def _drive(self, begin: float, end: float, pieces: dict[str, int] | None = None) -> Drive:
        pieces = self.experiment.pieces(begin) if pieces is None else pieces
        exposure = Exposure(self.experiment, pieces, begin, end, self.upstream)
        return Drive(self.problem, [exposure], self.samples)

    def _slopes(self, value: Tensor | int, more: Sequence[Tensor] = ()) -> Sequence[Tensor | None]:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return [None] * (len(self.variables) + len(more))
        return torch.autograd.grad(
            value, [*self.variables, *more], retain_graph=True, allow_unused=True
        )

    def _collect(self, value: Tensor | int, more: Sequence[Tensor] = ()) -> Tensor | None:
        """Add the value's gradient to the result, and return that in the last of `more`."""
        slopes = self._slopes(value, more)
        for gradient, slope in zip(self.gradients, slopes, strict=False):
            if slope is not None:
                gradient += slope
        return slopes[-1]

    def _power(
        self, drive: Drive, members: Ints, times: Floats, adjoint: Tensor, z: Tensor
    ) -> Tensor:
        """λᵀ A z: what the loss gains for each unit of time spent under those conditions."""
        operator = build_operator(self.space, drive.at(members, times))[0]
        return (adjoint * (operator @ z)).sum((1, 2))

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
                jump = self._collect(self.loss(index, read[:, : self.space.inner]), [read])
            assert jump is not None
            self.adjoint += jump
            if experiment.variables[0].source is not None:
                power = self._power(
                    self._drive(time, time, pieces), self.members, now, jump, z
                ).sum()
                with torch.enable_grad():
                    self._collect(experiment.variables[0].tensor(like)[index] * power)

    def _pull(self, item: tuple[_Leg, Floats, bool], z: Tensor) -> None:
        leg, edges, first = item
        times, weights = quadrature(edges)
        path, adjoints = leg.forward(z, times), leg.backward(self.adjoint, times)
        self.adjoint = adjoints[:, 0].clone()
        if leg.drive.varies:
            self._pull_landmarks(leg.drive, times, adjoints, path, first)
        scale = z.new_tensor(weights)[..., None, None]
        gradient = table_gradient(
            leg.operator, (adjoints * scale).flatten(0, 1), path.flatten(0, 1)
        )
        self._spend(
            leg.drive,
            times,
            gradient.unflatten(0, times.shape),
            (path * scale)[..., 0],
            path[..., 0].amax(1),
        )
        if first:
            self._meet(leg.drive.spans[0, 0], z)

    def _pull_landmarks(
        self, drive: Drive, times: Floats, adjoints: Tensor, path: Tensor, first: bool
    ) -> None:
        """Where A jumps, or its derivatives do at a kink, moving the time changes the loss."""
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

    def _spend(
        self, drive: Drive, times: Floats, gradient: Tensor, stay: Tensor, peak: Tensor
    ) -> None:
        """Pass a gradient in the tables, (member, node, slot, column), on to the variables.

        `stay` is the time spent in each state at each node, and `peak` its highest probability.
        """
        if not drive.varies:
            times, gradient, stay = (
                times[:, :1],
                gradient.sum(1, keepdim=True),
                stay.sum(1, keepdim=True),
            )
        source, slot = (
            a[self.space.inner :].flatten().long()
            for a in (self.space.pattern.source, self.space.pattern.slot)
        )
        exposed = (stay * (peak[:, None] > 1e-6)).flatten(0, 1)[:, source] * (slot > 0)
        with torch.enable_grad():
            conditions = drive.at(self.members.repeat(times.shape[1]), times.ravel())
            table = build_operator(self.space, conditions, graph=True)[0].table
            self._collect((table * gradient.flatten(0, 1)).sum())
            opened = self._slopes((table[:, slot, 0] * exposed).sum() if exposed.any() else 0)
        if any(slope is not None and slope.abs().max() > 1e-6 for slope in opened):
            raise ModelError(
                "there is no gradient at a level or parameter that is (nearly) 0 when any other "
                "value would allow new counts. Give it a small positive value, or a plain number."
            )

    def _pull_stationary(self, z: Tensor) -> None:
        """The start is an endless stay at rest, during which λ flattens out."""
        start, weight = self.experiment.start, z.abs().sum(2, keepdim=True)
        drive = self._drive(start, start).resting()
        leg = _Leg(drive, self.space)
        vars(drive)["varies"] = False  # t is held.
        fastest = max(-leg.operator.spectrum[0].min(), 1e-30)
        adjoint, integral, wait = self.adjoint, torch.zeros_like(z), 1 / fastest
        while wait * fastest < 1e11:
            # A constant in λ changes nothing, since probability is conserved.
            adjoint[..., 1:] -= (adjoint[..., 1:] * z[..., :1]).sum(1, keepdim=True)
            adjoint[..., 0] -= (adjoint * z).sum((1, 2))[:, None]
            adjoint[:, self.space.inner :] = 0
            left, whole = ((each.abs() * weight).sum((1, 2)) for each in (adjoint * wait, integral))
            if (left <= 1e-8 * whole).all():
                gradient = table_gradient(leg.operator, integral, z)[:, None]
                times = np.full((len(z), 1), start)
                return self._spend(drive, times, gradient, z[:, None, :, 0] * wait, z[..., 0])
            times, weights = quadrature(np.tile([0, wait], (len(z), 1)))
            adjoints = leg.backward(adjoint, times)
            integral += (adjoints * z.new_tensor(weights)[..., None, None]).sum(1)
            adjoint, wait = adjoints[:, 0].clone(), 3 * wait
        raise LimitError(
            "the stationary start has no usable gradient: the cells never, or too seldom, cross "
            "between its modes."
        )
