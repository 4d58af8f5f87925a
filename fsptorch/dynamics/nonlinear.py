"""Nonlinear equations, run by Runge–Kutta steps. Going back, autograd takes one panel at a time."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.jumps import Jumps
from fsptorch.dynamics.stepping import Slopes
from fsptorch.dynamics.system import Collector, Leg, System
from fsptorch.engine.duals import as_rows, from_rows
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.march import filled
from fsptorch.engine.nonlinear.control import Control
from fsptorch.engine.nonlinear.gauge import Gauge, allowed, deviations, regrown, strides
from fsptorch.engine.nonlinear.stages import Field, Stages
from fsptorch.engine.operator import Floats, Mask
from fsptorch.engine.scalar.routine import Routine
from fsptorch.errors import LimitError

_MOST_TURNS = 400  # In the search for rest.
_PANEL = 4  # Steps whose graph is held at once.


class RegrowthError(LimitError):
    """The gauge's floor was too high."""


class NonlinearSystem(System):
    """dz/dt = f(z).

    Attributes:
        routine: f as instructions, if it can be had.
        kinked: Whether f may have kinks.
        gauge: Of the errors.
    """

    routine: Routine | None
    kinked: bool
    gauge: Gauge

    @abstractmethod
    def fields(self, conditions: Conditions, parts: int) -> list[Field]:
        """f, for each equal part of the conditions."""

    @abstractmethod
    def sides(self, conditions: Conditions, values: Tensor) -> Tensor:
        """(member, kink), the side on which those are of each kink that makes f jump."""

    @abstractmethod
    def ties(self) -> Tensor:
        """(row, row): for each row that others fix, a sum that never changes, with 1 for itself."""

    @cached_property
    def _ties(self) -> Floats:
        return self.ties().numpy(force=True)

    def drifted(self, values: Floats) -> Mask:
        """(member,): whether rounding has given a conserved total a variance that matters.

        A count's variance gains about its covariance with the total, times its mean over the total.
        """
        ties, (squares, exponents, *_) = self._ties, self.gauge
        means, pairs = slice(1, 1 + len(squares)), exponents.sum(1) == 2
        totals, sizes = np.abs(ties[means]) @ np.abs(values), np.abs(values[means]) + 1e-300
        shares = (totals > 0) / totals.clip(min=1), sizes / (sizes + np.abs(values[squares]))
        gains = np.abs(ties[pairs] @ values) * np.prod([exponents[pairs] @ s for s in shares], 0)
        return (gains > 10 * self.problem.method.tolerance).any(0)

    def scale(self, z: Tensor) -> Tensor:
        """(member, row), the size by which each row's error is judged."""
        values = z[..., 0].numpy(force=True).T.copy()
        return z.abs().sum(2) + z.new_tensor(deviations(self.gauge, values).T)

    def slope(self, conditions: Conditions, z: Tensor) -> Tensor:
        """f(z)."""
        return self._in_columns(conditions)(z)

    def _in_columns(self, conditions: Conditions) -> Field:
        (field,) = self.fields(conditions, 1)
        return lambda z: from_rows(field(as_rows(z, len(self.problem.free))), z.shape[2])

    def settle(self, drive: Drive, start: Tensor) -> Tensor:
        """The limit of z at the drive's beginning, by ever longer implicit Euler steps.

        A tie takes the place of its row's equation, or a long step would pile up rounding in it.
        """
        members, size, ties = np.arange(len(start)), start.shape[1], self.ties()
        field, loose = self._in_columns(drive.at(members, drive.spans[:, 0])), ~ties.any(1, True)
        with torch.no_grad():
            copies = self._in_columns(
                drive.at(members.repeat(size), drive.spans[:, 0].repeat(size))
            )
            identity, z = torch.eye(size, dtype=start.dtype, device=start.device), start
            wait, restless = z.new_full((len(z),), torch.inf), z.new_ones(len(z), dtype=torch.bool)
            for turn in range(_MOST_TURNS):
                with torch.enable_grad():
                    point = z.detach().repeat_interleave(size, 0).requires_grad_()
                    own = (copies(point)[..., 0] * identity.repeat(len(z), 1)).sum()
                    jacobian = torch.autograd.grad(own, point)[0][..., 0].view(-1, size, size)
                unit = self.scale(z).clamp_min(1)[..., None]
                jacobian, slope = jacobian * unit.mT / unit, field(z) / unit
                fastest = torch.cat([jacobian, slope], 2).abs().amax((1, 2)).clamp_min(1e-30)
                wait = wait.minimum((1e10 if turn else 0.1) / fastest)
                system = identity / wait[:, None, None] - jacobian
                system = system.where(loose, ties * unit.mT / unit * fastest[:, None, None])
                step = _implicit(system, slope, loose, wait, fastest)
                change = step[..., 0].abs().amax(1).nan_to_num(torch.inf)
                # A step that turns the determinant would run against an unstable direction.
                good = (change < 0.5) & (torch.linalg.slogdet(system).sign > 0)
                z = z + (unit * step).where(good[:, None, None], 0)
                moved = ((unit * step).abs().sum(2) / self.scale(z)).amax(1)
                restless = ~(
                    good & (moved < 1e-2 * self.problem.method.tolerance) & (wait * fastest > 1e4)
                )
                if not restless.any():
                    break
                wait = wait.where(~restless, wait * (0.3 / change).clamp(1, 10).where(good, 0.25))
        for member in restless.nonzero()[:1, 0].tolist():
            raise LimitError(
                "there is no stationary start: the moment equations find no stable point of rest "
                f"{self.problem.batch.describe(drive.samples[member])}. "
                "Start from other counts, replace any very fast reactions by their equilibrium, "
                "or use the FSP."
            )
        z = z + (start - start.detach())
        for _ in range(8 * torch.is_grad_enabled()):  # The gradient comes to rest as z did.
            z = z + unit * _implicit(system, field(z) / unit, loose, wait, fastest)
        return z

    def leg(self, drive: Drive) -> "NonlinearLeg":
        """The system under that drive."""
        return NonlinearLeg(drive, self)


def _implicit(
    system: Tensor, slope: Tensor, loose: Tensor, wait: Tensor, fastest: Tensor
) -> Tensor:
    """The step, less the rounding that a long wait piles up in totals that have no tie."""
    step = torch.linalg.solve_ex(system, slope * loose).result
    drift = torch.linalg.solve_ex(system, step * loose).result / wait[:, None, None]
    rounding = drift.detach().abs().amax(1, True) < 1e-14 * (wait * fastest)[:, None, None]
    return step - drift.where(rounding, 0)


@dataclass
class _Stride:
    """What the steps of one run hand on from stop to stop.

    Attributes:
        passed: Gets the members' times at the start of each panel.
        pace: The time that the next step may take.
    """

    passed: list[Floats] | None
    pace: float = np.inf
    steps: int = 0


@dataclass(frozen=True)
class NonlinearLeg(Leg):
    """Each member goes from its own stop to its next, all as one system on the unit interval."""

    drive: Drive
    system: NonlinearSystem

    def forward(self, z: Tensor, times: Floats, passed: list[Floats] | None = None) -> Tensor:
        """Z at each time, from z at the first. `passed` gets the members' times at each step."""
        drive, stops = self.drive, times
        if passed is None and (found := self._sprint(z, times)) is not None:
            return found
        if drive.varies:
            own = zip(times, (each.fences for each in drive.landmarks), strict=True)
            stops = filled([np.union1d(t, f[(f > t[0]) & (f < t[-1])]) for t, f in own])
        jumps, path, stages = Jumps(drive, self.system.slope), [z], self._stages()
        stride = _Stride(passed)
        for begin, end in zip(stops.T[:-1], stops.T[1:], strict=True):
            z = z.clone()
            jumps.apply(z, begin - drive.spans[:, 0])
            z = self._advance(stages(begin, end), z, begin, end, stride)
            path.append(z)
        column = torch.searchsorted(*(torch.from_numpy(each.copy()) for each in (stops, times)))
        return torch.stack(path, 1)[np.arange(len(z))[:, None], column]

    def _sprint(self, z: Tensor, times: Floats) -> Tensor | None:
        """The same, if no step needs anything from Python."""
        drive, system, columns = self.drive, self.system, 1 + len(self.system.problem.free)
        if not system.routine or drive.varies or torch.is_grad_enabled():
            return None
        if system.kinked and columns > 1:
            return None
        from fsptorch.engine.nonlinear.sprint import sprint  # Only nonlinear ODEs load it.

        fixed = drive.at(np.arange(len(z)), drive.spans[:, 0]).inputs(1).numpy(force=True)
        y, spans = z.numpy()[..., :columns].transpose(1, 2, 0), np.diff(times, 1, 1, times[:, :1]).T
        y, fixed, spans = map(np.ascontiguousarray, (y, fixed, spans))
        found = sprint(system.routine.forward, y, fixed, spans, system.gauge, system.kinked)
        if found is None:
            return None
        path = np.zeros((*times.shape, *z.shape[1:]))
        path[..., :columns] = found.transpose(3, 0, 1, 2)
        return torch.from_numpy(path)

    def _stages(self) -> Callable[[Floats, Floats], Stages]:
        """Gives them from each member's beginning to its end."""
        drive, like = self.drive, self.drive.problem.batch.values
        slopes = Slopes(self.system.routine, self.system.fields)
        members = np.arange(len(drive.spans))
        if not drive.varies:
            steady = slopes.steady(drive.at(members, drive.spans[:, 0]))
            return lambda begin, end: steady(like.new_tensor(end - begin))

        def conditions(begin: Floats, end: Floats, u: Floats) -> Conditions:
            margin = np.minimum(drive.nudge, (end - begin) / 2)
            times = (begin + (end - begin) * u[:, None]).clip(begin + margin, end - margin)
            return drive.at(np.tile(members, len(u)), times.ravel())

        return lambda begin, end: slopes.varying(
            partial(conditions, begin, end), like.new_tensor(end - begin)
        )

    def _advance(
        self, stages: Stages, z: Tensor, begin: Floats, end: Floats, stride: _Stride
    ) -> Tensor:
        """Z at the end."""
        drive, system, members, span = self.drive, self.system, np.arange(len(z)), end - begin
        margin, longest = np.minimum(drive.nudge, span / 2), span.max()
        if not longest:
            return z
        solver = Control(
            stages,
            partial(deviations, system.gauge),
            lambda: allowed(system.gauge, stride.steps),
            system.kinked,
            guarded=z.requires_grad,
            strides=partial(strides, system.gauge) if system.gauge.narrow else None,
        )
        first = stride.pace / longest if stride.pace < np.inf else 0.01
        y = z[..., : 1 + len(system.problem.free)].permute(1, 2, 0)
        after = np.ascontiguousarray(y.numpy(force=True))
        derived = system.kinked and (z.requires_grad or system.problem.free)
        side = system.sides(drive.at(members, begin + margin), y[:, 0]) if derived else None
        try:
            for n, step in enumerate(solver.steps(y, first)):
                before, after = after, step.y.numpy(force=True)
                if (member := regrown(system.gauge, before, after)) >= 0:
                    raise RegrowthError(
                        f"a mean regrows from a level too low to follow {self._describe(member)}. "
                        "Give it a small constant source, or use ft.FSP()."
                    )
                if side is not None:
                    side = self._same_side(
                        side, step.y[:, 0], np.minimum(begin + span * step.end, end - margin)
                    )
                if stride.passed is not None and n % _PANEL == 0:
                    stride.passed.append(begin + span * step.begin)
                stride.pace, stride.steps = step.pace * longest, stride.steps + 1
        except Stalled as stalled:
            member = stalled.member
            time = begin[member] + span[member] * stalled.reached
            raise LimitError(
                f"the moment equations cannot be solved past t = {time:.6g} "
                f"{self._describe(member)}. They blow up there, or turn "
                "thousands of times between two samples. Use another method, or add sample times."
            ) from None
        for member in np.flatnonzero(system.drifted(after[:, 0])).tolist():
            raise LimitError(
                f"reactions are so fast that rounding spoils a conserved total by t = "
                f"{end[member]:.6g} {self._describe(member)}. Replace the fastest by their "
                "equilibrium, or shorten the experiment."
            )
        return torch.nn.functional.pad(step.y.permute(2, 0, 1), (0, z.shape[2] - y.shape[1]))

    def _describe(self, member: int) -> str:
        samples = self.drive.samples
        return self.drive.problem.batch.describe(samples[member % len(samples)])

    def _same_side(self, before: Tensor, values: Tensor, times: Floats) -> Tensor:
        """Where f jumps, the derivatives would miss how the time of the crossing moves."""
        drive = self.drive
        now = self.system.sides(drive.at(np.arange(len(times)), times), values)
        for member in (now * before < 0).any(1).nonzero()[:1, 0].tolist():
            raise LimitError(
                f"a mean crosses the kink of a min, max or abs at t = {times[member]:.6g} "
                f"{self._describe(member)}, "
                "where this method has no derivatives. Use ft.FSP(), or a smooth rate."
            )
        return now.where(now != 0, before)

    def panels(self, z: Tensor) -> tuple[Floats, Tensor]:
        """The edges of a few steps each, and z at the end."""
        passed: list[Floats] = []
        z = self.forward(z, self.drive.spans, passed)[:, -1]
        return np.sort(np.column_stack([*passed, self.drive.spans[:, 1]]), 1), z

    def pull(
        self, z: Tensor, adjoint: Tensor, edges: Floats, collector: Collector
    ) -> tuple[Floats, Tensor, Tensor]:
        """Back through the steps themselves."""
        path, adjoints = self.forward(z, edges), [adjoint]
        for j in reversed(range(edges.shape[1] - 1)):
            with torch.enable_grad():
                before = path[:, j].clone().requires_grad_()
                after = self.forward(before, edges[:, j : j + 2])[:, -1]
                adjoints.insert(0, collector.add((after * adjoints[0]).sum(), before))
        return edges, path, torch.stack(adjoints, 1)
