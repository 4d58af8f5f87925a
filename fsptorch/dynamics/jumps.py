"""Rates that jump at a time τ that depends on the free parameters, as in k * (t > t0).

No derivative of the rate shows that. At τ, the sensitivities gain (f⁻ − f⁺) ∂τ/∂θ, for f = dz/dt.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.engine.operator import Floats


class Jumps:
    """Those of a drive, each of whose matrices has one member, that are still to come."""

    def __init__(self, drive: Drive, slope: Callable[[Conditions, Tensor], Tensor]) -> None:
        self.drive, self.slope, self.waiting = drive, slope, np.zeros(0, bool)
        if drive.varies and drive.problem.free:
            self.member, self.times, columns = drive.sharp(jumps_only=True)
            if len(columns):
                self.shifts = drive.shifts(self.member, self.times, columns)[1]
                self.waiting = self.shifts.any(1).cpu().numpy()

    @torch.no_grad()
    def apply(self, z: Tensor, clock: Floats) -> None:
        """Make, in place, the jumps that the members have reached that long into the drive."""
        if not self.waiting.any():
            return
        drive = self.drive
        now = (drive.spans[:, 0] + clock)[self.member]
        due = np.flatnonzero(self.waiting & (self.times <= now + drive.nudge))
        if len(due):
            self.waiting[due], member = False, self.member[due]
            sides = [drive.at(member, self.times[due] + d) for d in (-drive.nudge, drive.nudge)]
            before, after = (self.slope(side, z[member])[..., :1] for side in sides)
            gain = (before - after) * self.shifts[due, None]
            z[..., 1 : 1 + gain.shape[2]].index_add_(0, torch.from_numpy(member).to(z.device), gain)
