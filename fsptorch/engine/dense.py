"""Small systems by their dense propagators, whose cost hardly depends on the rates."""

from dataclasses import dataclass

import numpy as np
import torch

from fsptorch.engine.collocation import Radau
from fsptorch.engine.duals import as_columns, as_duals
from fsptorch.engine.integrator import Integrator, Offer, Outcome, Outlook, Request, Stepper
from fsptorch.engine.kernels import UsesKernel
from fsptorch.engine.magnus import Magnus
from fsptorch.engine.operator import Floats
from fsptorch.engine.series import Uniformization

_COPIES = 12  # Of a matrix that torch's exponential holds.


@dataclass(frozen=True)
class Dense(Stepper):
    """exp(hA) by scaling and squaring."""

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """To the next stop."""
        (lo, hi), operator = outlook.spectrum, outlook.operator
        span = outlook.ahead[:, 0]
        rho = span * (hi - lo) / 2
        size = 16 * _COPIES * operator.size**2 * operator.table.shape[2] * len(span)
        # A short step has too few squarings to reach the far end of a cascade.
        usable = (size <= outlook.room) & (rho > 30)
        return Offer(span, np.where(usable, self.least_products(outlook, rho), np.inf))

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """A dense product is about size² / 5 sparse ones."""
        return (8 + np.log2(1 + rho)) * (5 + outlook.operator.size**2 / 5)

    def step(self, request: Request) -> Outcome:
        """Take the step."""
        z, owner, count = request.z, request.owner, request.z.shape[2] - 1
        matrices = request.operator.take(request.matrix[owner]).dense()
        matrices, start = matrices * z.new_tensor(request.offsets)[:, None, None, None], z[owner]
        # In units of each row's size the norm is small, and with it the rounding in the squarings.
        size = start.abs().sum(2, keepdim=True)
        size = size + torch.linalg.matrix_exp(matrices[..., 0].contiguous()).abs() @ size
        size = (size + 1e-7 * size.amax(1, keepdim=True).clamp(1e-200, 1)).log2().round().exp2()
        scaled = as_duals(matrices * (size.mT / size)[..., None], count).contiguous()
        found = size * (torch.linalg.matrix_exp(scaled) @ as_duals(start / size, count)[..., None])
        spent = np.full(len(z), request.operator.size**2)
        return Outcome(
            as_columns(found[..., 0], z.shape[2]), np.ones(len(z), bool), request.reach, spent
        )


@dataclass(frozen=True)
class RowByRow(UsesKernel, Integrator):
    """For rows of very different sizes. Its methods do not mix a large row's error into others."""

    @property
    def steppers(self) -> tuple[Stepper, ...]:
        """A sparse and a dense one."""
        return Uniformization(self.kernel), Dense()

    def varying(self, dense: bool) -> tuple[Stepper, ...]:
        """An explicit and an implicit one."""
        return Magnus(self), Radau(self.kernel, dense)
