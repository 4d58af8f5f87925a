"""The long-run limit of a small linear system, by ever longer implicit steps."""

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.integrator import ROUNDING
from fsptorch.engine.operator import Ints, Operator

_STEPS = 8  # With each factorisation.


class Unbounded(Exception):  # noqa: N818
    """A member does not come to rest."""

    def __init__(self, member: int) -> None:
        self.member = member


def limit(operator: Operator, z: Tensor, order: Ints, room: float) -> Tensor:
    """Where z, (matrix, row, column), ends up. It is differentiable.

    In the order, a row comes before those that it depends on but that do not depend on it. Then
    no pivot mixes a huge row into a small one.
    """
    count = int(max(1, room / (32 * operator.size**2)))
    parts = np.array_split(np.arange(len(z)), -(-len(z) // count))
    return torch.cat([_limit(operator.take(part), z[part], order, part[0]) for part in parts])


def _limit(operator: Operator, z: Tensor, order: Ints, first: int) -> Tensor:
    matrix = operator.with_table(operator.table[..., :1].detach()).dense()[
        :, order[:, None], order, 0
    ]
    rates = matrix.diagonal(dim1=1, dim2=2).abs()
    fastest = rates.amax(1).clamp_min(1e-30)
    growing = np.flatnonzero(operator.spectrum[1] > 0)
    # An implicit step would settle on an unstable point too.
    if len(growing):
        growth = torch.linalg.eigvals(matrix[growing].cpu()).real.amax(1) / fastest[growing].cpu()
        for member in growing[growth.numpy() > 1e-9]:
            raise Unbounded(first + member)
    wait = 1e3 / rates.where(rates > 0, fastest[:, None]).amin(1)
    identity = torch.eye(operator.size, dtype=z.dtype, device=z.device)
    while True:
        factors = torch.linalg.lu_factor_ex(identity / wait[:, None, None] - matrix)[:2]
        for _ in range(_STEPS):  # Solving for the change also corrects the last step's rounding.
            change = torch.linalg.lu_solve(*factors, (operator @ z)[:, order])[:, np.argsort(order)]
            z = z + change
        allowed = (1e-12 + 100 * ROUNDING * wait * fastest).clamp_max(1e-6)[:, None]
        size = z.detach().abs().sum(2) + (operator.floor or 0)
        restless = ~(change.detach().abs().sum(2) <= allowed * size).all(1)
        if not restless.any():
            return z
        wait = wait.where(~restless, 30 * wait)
        for member in (restless & (wait * fastest > 1e13)).nonzero()[:1, 0].tolist():
            raise Unbounded(first + member)
