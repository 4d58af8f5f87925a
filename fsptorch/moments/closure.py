"""Central moments above an order, from those up to it.

Values lie along a basis, with the means in place of the first central moments.
"""

import numpy as np
import torch
from torch import Tensor

from fsptorch.moments.monomials import Basis, divisors

_SCARCE = 0.1


class Normal:
    """The cumulants above the order are zero."""

    def __init__(self, basis: Basis, order: int) -> None:
        self.basis = basis
        self.high = torch.from_numpy(basis.degrees > order).to(basis.like.device)

    def __call__(self, values: Tensor) -> Tensor:
        """With the entries above the order filled in."""
        cumulants = self.basis.cumulants(values, central=True).masked_fill(self.high, 0)
        return self.basis.moments(cumulants, central=True).where(self.high, values)


class Lognormal(Normal):
    """ln E[x^α] is the polynomial in α through the lower moments: derivative matching.

    Moments are taken relative to the means, less 1, so that large counts do not cancel.
    """

    def __init__(self, basis: Basis, order: int) -> None:
        super().__init__(basis, order)
        pascal = np.zeros((len(basis), len(basis)))
        for alpha, row in basis.items():
            for beta, weight in divisors(alpha):
                pascal[row, basis[beta]] = weight
        inverse = pascal * (-1.0) ** (basis.degrees[:, None] - basis.degrees)
        extension = (pascal * (basis.degrees <= order)) @ inverse
        self.maps = [
            basis.like.new_tensor(m.T) for m in (pascal, extension, inverse, np.array(list(basis)))
        ]
        self.low = torch.from_numpy((basis.degrees > 1) & (basis.degrees <= order)).to(
            self.high.device
        )
        self.variables = [alpha.index(1) for alpha in basis if sum(alpha) == 1]

    def __call__(self, values: Tensor) -> Tensor:
        """With the entries above the order filled in."""
        pascal, extension, inverse, powers = (each.to(values.dtype) for each in self.maps)
        means = values[..., 1 : 1 + len(self.variables)]
        absent = means.real < 1e-20
        scale = (means.masked_fill(absent, 1).log() @ powers[self.variables]).exp()
        excess = (values / scale).where(self.low, 0) @ pascal
        # Otherwise a raw moment is zero, as for states that exclude each other.
        lawful = excess.real > -1
        logs = excess.where(lawful, 1e-15 - 1).log1p() @ extension
        closed = (logs.expm1() @ inverse) * scale
        # Near a mean of 0 the formula does not go to 0, so there the normal closure takes over.
        share = 1 / (1 + (_SCARCE / means.masked_fill(absent, 1e-20)) ** 4)
        share = (share.log() @ (powers[self.variables].real > 0).to(values.dtype)).exp()
        closed = share * closed + (1 - share) * super().__call__(values)
        return closed.where(self.high, values)
