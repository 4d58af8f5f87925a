"""Nonlinear equations, run by torchdiffeq. Going back, autograd takes one panel at a time."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.jumps import Jumps
from fsptorch.dynamics.system import Collector, Leg, System
from fsptorch.engine.march import filled
from fsptorch.engine.operator import Floats
from fsptorch.engine.threads import checkpoint
from fsptorch.errors import LimitError

_MOST_STEPS = 3000  # Between two stops.
_MOST_TURNS = 400  # In the search for rest.
_PANEL = 8  # Steps whose graph is held at once.


class NonlinearSystem(System):
    """dz/dt = f(z)."""

    @abstractmethod
    def field(self, conditions: Conditions) -> Callable[[Tensor], Tensor]:
        """f, under those conditions."""

    @abstractmethod
    def scale(self, z: Tensor) -> Tensor:
        """(member, row), the size by which each row's error is judged."""

    def slope(self, conditions: Conditions, z: Tensor) -> Tensor:
        """f(z)."""
        return self.field(conditions)(z)

    def settle(self, drive: Drive, start: Tensor) -> Tensor:
        """The limit of z at the drive's beginning, by ever longer implicit Euler steps."""
        members, size = np.arange(len(start)), start.shape[1]
        field = self.field(drive.at(members, drive.spans[:, 0]))
        with torch.no_grad():
            copies = self.field(drive.at(members.repeat(size), drive.spans[:, 0].repeat(size)))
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
                step = torch.linalg.solve_ex(system, slope).result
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
            z = z + unit * torch.linalg.solve(system, field(z) / unit)
        return z

    def leg(self, drive: Drive) -> "NonlinearLeg":
        """The system under that drive."""
        return NonlinearLeg(drive, self)


@dataclass(frozen=True)
class NonlinearLeg(Leg):
    """Each member goes from its own stop to its next, all as one system on the unit interval."""

    drive: Drive
    system: NonlinearSystem

    def forward(self, z: Tensor, times: Floats, passed: list[Floats] | None = None) -> Tensor:
        """Z at each time, from z at the first. `passed` gets the members' times at each step."""
        drive, rows = self.drive, [np.unique(row) for row in times]
        if drive.varies:
            fences = [each.fences for each in drive.landmarks]
            rows = [
                np.union1d(r, f[(f > r[0]) & (f < r[-1])])
                for r, f in zip(rows, fences, strict=True)
            ]
        stops, jumps, path, pace = filled(rows), Jumps(drive, self.system.slope), [z], np.inf
        for begin, end in zip(stops.T[:-1], stops.T[1:], strict=True):
            z = z.clone()
            jumps.apply(z, begin - drive.spans[:, 0])
            z, pace = self._advance(z, begin, end, pace, passed)
            path.append(z)
        column = np.stack([np.searchsorted(row, own) for row, own in zip(rows, times, strict=True)])
        return torch.stack(path, 1)[np.arange(len(z))[:, None], column]

    def _advance(
        self, z: Tensor, begin: Floats, end: Floats, pace: float, passed: list[Floats] | None
    ) -> tuple[Tensor, float]:
        """Z at the end, and the length of the last full step."""
        from torchdiffeq import odeint  # Slow to import, and seldom needed.

        drive, system, members = self.drive, self.system, np.arange(len(z))
        span, latest, steps, worst = end - begin, [z, z], [0.0], [0]
        length, margin = z.new_tensor(span)[:, None, None], np.minimum(drive.nudge, span / 2)
        steady = None if drive.varies else system.field(drive.at(members, drive.spans[:, 0]))

        def slope(u: Tensor, y: Tensor) -> Tensor:
            checkpoint()
            latest[1] = y
            if steady:
                return length * steady(y)
            times = (begin + span * u.item()).clip(begin + margin, end - margin)
            return length * system.slope(drive.at(members, times), y)

        def accepted(u: Tensor, y: Tensor, _: Tensor) -> None:
            latest[0] = y
            steps.append(u.item())

        @torch.no_grad()
        def norm(error: Tensor) -> Tensor:
            """The worst member's. A trial step that overflows is only too long."""
            scale = system.scale(latest[0]).maximum(system.scale(latest[1]))
            each = (error.abs().sum(2) / scale).amax(1).nan_to_num(1e100, 1e100)
            worst[0] = each.argmax()  # type: ignore[call-overload]
            return each.max()

        slope.callback_accept_step = accepted  # type: ignore[attr-defined]
        interval = z.new_tensor([0.0, 1.0])
        options = {
            "norm": norm,
            "step_t": interval[1:],
            "first_step": min(pace / max(span.max(), 1e-300), 0.999) if pace < np.inf else 0.01,
            "max_num_steps": _MOST_STEPS,
        }
        tolerance = max(1e-2 * system.problem.method.tolerance, 1e-13)
        try:
            z = odeint(
                slope, z, interval, rtol=0, atol=tolerance, method="dopri5", options=options
            )[-1]
        except AssertionError:
            member = int(worst[0])
            sample = drive.samples[member % len(drive.samples)]
            time = begin[member] + span[member] * steps[-1]
            raise LimitError(
                f"the moment equations cannot be solved past t = {time:.6g} "
                f"{drive.problem.batch.describe(sample)}. They blow up there, or are stiff. Use "
                "another method, or replace the fastest reactions by their equilibrium."
            ) from None
        if passed is not None:
            passed += [begin + span * u for u in steps[1::_PANEL]]
        return z, float(np.diff([*steps, 1])[-2:].max() * span.max())

    def panels(self, z: Tensor) -> tuple[Floats, Tensor]:
        """The edges of a few steps each, and z at the end."""
        passed: list[Floats] = []
        z = self.forward(z, self.drive.spans, passed)[:, -1]
        return np.sort(np.column_stack([*passed, self.drive.spans[:, 1]]), 1), z

    def pull(
        self, z: Tensor, adjoint: Tensor, edges: Floats, collector: Collector
    ) -> tuple[Floats, Tensor, Tensor]:
        """Back through torchdiffeq's own steps."""
        path, adjoints = self.forward(z, edges), [adjoint]
        for j in reversed(range(edges.shape[1] - 1)):
            with torch.enable_grad():
                before = path[:, j].clone().requires_grad_()
                after = self.forward(before, edges[:, j : j + 2])[:, -1]
                adjoints.insert(0, collector.add((after * adjoints[0]).sum(), before))
        return edges, path, torch.stack(adjoints, 1)
