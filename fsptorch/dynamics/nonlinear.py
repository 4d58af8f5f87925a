"""Nonlinear equations, run by Runge–Kutta steps. Going back, autograd takes one panel at a time."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.jumps import Jumps
from fsptorch.dynamics.system import Collector, Leg, System
from fsptorch.dynamics.turns import has_kinks
from fsptorch.engine.dormand_prince import DormandPrince, Field
from fsptorch.engine.duals import as_rows, from_rows
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.march import filled
from fsptorch.engine.operator import Floats
from fsptorch.errors import LimitError

_MOST_TURNS = 400  # In the search for rest.
_PANEL = 4  # Steps whose graph is held at once.


class NonlinearSystem(System):
    """dz/dt = f(z)."""

    @abstractmethod
    def fields(self, conditions: Conditions, parts: int = 1) -> list[Field]:
        """f, for each equal part of the conditions."""

    @abstractmethod
    def scale(self, z: Tensor) -> Tensor:
        """(member, row), the size by which each row's error is judged."""

    @abstractmethod
    def sides(self, conditions: Conditions, rows: Tensor) -> Tensor:
        """(member, kink), the side on which z is of each kink that makes f jump."""

    @cached_property
    def kinked(self) -> bool:
        """Whether f may have kinks."""
        model = self.problem.model
        return has_kinks(model, [reaction.propensity for reaction in model.reactions])

    def slope(self, conditions: Conditions, z: Tensor) -> Tensor:
        """f(z)."""
        return self._in_columns(conditions)(z)

    def _in_columns(self, conditions: Conditions) -> Field:
        (field,) = self.fields(conditions)
        return lambda z: from_rows(field(as_rows(z, len(self.problem.free))), z.shape[2])

    def settle(self, drive: Drive, start: Tensor) -> Tensor:
        """The limit of z at the drive's beginning, by ever longer implicit Euler steps."""
        members, size = np.arange(len(start)), start.shape[1]
        field = self._in_columns(drive.at(members, drive.spans[:, 0]))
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
                step = _implicit(system, slope, wait, fastest)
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
                "Start from other counts, or use the FSP."
            )
        z = z + (start - start.detach())
        for _ in range(8 * torch.is_grad_enabled()):  # The gradient comes to rest as z did.
            z = z + unit * _implicit(system, field(z) / unit, wait, fastest)
        return z

    def leg(self, drive: Drive) -> "NonlinearLeg":
        """The system under that drive."""
        return NonlinearLeg(drive, self)


def _implicit(system: Tensor, slope: Tensor, wait: Tensor, fastest: Tensor) -> Tensor:
    """The step, less the rounding that a long wait piles up in conserved totals."""
    step = torch.linalg.solve_ex(system, slope).result
    drift = torch.linalg.solve_ex(system, step).result / wait[:, None, None]
    rounding = drift.detach().abs().amax(1, True) < 1e-14 * (wait * fastest)[:, None, None]
    return step - drift.where(rounding, 0)


@dataclass(frozen=True)
class NonlinearLeg(Leg):
    """Each member goes from its own stop to its next, all as one system on the unit interval."""

    drive: Drive
    system: NonlinearSystem

    def forward(self, z: Tensor, times: Floats, passed: list[Floats] | None = None) -> Tensor:
        """Z at each time, from z at the first. `passed` gets the members' times at each step."""
        drive, stops = self.drive, times
        if drive.varies:
            own = zip(times, (each.fences for each in drive.landmarks), strict=True)
            stops = filled([np.union1d(t, f[(f > t[0]) & (f < t[-1])]) for t, f in own])
        jumps, path, pace = Jumps(drive, self.system.slope), [z], np.inf
        opening = np.arange(len(z)), drive.spans[:, 0]
        steady = [] if drive.varies else self.system.fields(drive.at(*opening))
        for begin, end in zip(stops.T[:-1], stops.T[1:], strict=True):
            z = z.clone()
            jumps.apply(z, begin - drive.spans[:, 0])
            z, pace = self._advance(z, begin, end, pace, steady, passed)
            path.append(z)
        column = np.stack(list(map(np.searchsorted, stops, times)))
        return torch.stack(path, 1)[np.arange(len(z))[:, None], column]

    def _advance(
        self,
        z: Tensor,
        begin: Floats,
        end: Floats,
        pace: float,
        steady: list[Field],
        passed: list[Floats] | None,
    ) -> tuple[Tensor, float]:
        """Z at the end, and the time that the next step may take."""
        drive, system, members, span = self.drive, self.system, np.arange(len(z)), end - begin
        margin, longest = np.minimum(drive.nudge, span / 2), span.max()
        tolerance = 0.1 * system.problem.method.tolerance
        if not longest:
            return z, pace

        def fields(u: Floats) -> list[Field]:
            if steady:
                return steady * len(u)
            times = (begin + span * u[:, None]).clip(begin + margin, end - margin)
            return system.fields(drive.at(np.tile(members, len(u)), times.ravel()), len(u))

        def scale(rows: Tensor) -> Tensor:
            return system.scale(from_rows(rows, z.shape[2])).T

        solver = DormandPrince(
            fields, z.new_tensor(span), scale, tolerance, system.kinked, guarded=z.requires_grad
        )
        first = pace / longest if pace < np.inf else 0.01
        rows = as_rows(z, len(system.problem.free))
        derived = system.kinked and (z.requires_grad or system.problem.free)
        side = system.sides(drive.at(members, begin + margin), rows) if derived else None
        try:
            for n, step in enumerate(solver.steps(rows, first)):
                if side is not None:
                    side = self._same_side(
                        side, step.y, np.minimum(begin + span * step.end, end - margin)
                    )
                if passed is not None and n % _PANEL == 0:
                    passed.append(begin + span * step.begin)
        except Stalled as stalled:
            member = stalled.member
            sample = drive.samples[member % len(drive.samples)]
            time = begin[member] + span[member] * stalled.reached
            raise LimitError(
                f"the moment equations cannot be solved past t = {time:.6g} "
                f"{drive.problem.batch.describe(sample)}. They blow up there, or are stiff. Use "
                "another method, or replace the fastest reactions by their equilibrium."
            ) from None
        return from_rows(step.y, z.shape[2]), step.pace * longest

    def _same_side(self, before: Tensor, rows: Tensor, times: Floats) -> Tensor:
        """Where f jumps, the derivatives would miss how the time of the crossing moves."""
        drive = self.drive
        now = self.system.sides(drive.at(np.arange(len(times)), times), rows)
        for member in (now * before < 0).any(1).nonzero()[:1, 0].tolist():
            raise LimitError(
                f"a mean crosses the kink of a min, max or abs at t = {times[member]:.6g} "
                f"{drive.problem.batch.describe(drive.samples[member % len(drive.samples)])}, "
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
