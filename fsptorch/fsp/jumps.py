"""Rates that jump at a time τ that depends on the free parameters, as in k * (t > t0).

No derivative of the rate shows that. At τ, the sensitivities gain (A⁻ − A⁺) p ∂τ/∂θ.
"""

import numpy as np
import torch

from fsptorch.engine.march import March
from fsptorch.fsp.drive import Drive
from fsptorch.fsp.rates import build_operator
from fsptorch.fsp.states import StateSet


class Jumps:
    """Those of a drive, each of whose matrices has one member, that are still to come."""

    def __init__(self, drive: Drive) -> None:
        self.drive, self.waiting = drive, np.zeros(0, bool)
        if drive.varies and drive.problem.free:
            self.member, self.times, columns = drive.sharp(jumps_only=True)
            if len(columns):
                self.slopes = drive.shifts(self.member, self.times, columns)[1]
                self.waiting = self.slopes.any(1).cpu().numpy()

    @torch.no_grad()
    def apply(self, march: March, space: StateSet) -> None:
        """Make the jumps that the members have reached."""
        if not self.waiting.any():
            return
        drive = self.drive
        now = (drive.spans[:, 0] + march.clock)[self.member]
        due = np.flatnonzero(self.waiting & (self.times <= now + drive.nudge))
        if len(due):
            self.waiting[due], member = False, self.member[due]
            sides = [drive.at(member, self.times[due] + d) for d in (-drive.nudge, drive.nudge)]
            before, after = (build_operator(space, side)[0].table[..., :1] for side in sides)
            flow = space.pattern.with_table(before - after) @ march.z[member, :, :1]
            gain = march.z[..., 1 : 1 + self.slopes.shape[1]]
            gain.index_add_(
                0, torch.from_numpy(member).to(flow.device), flow * self.slopes[due, None]
            )
