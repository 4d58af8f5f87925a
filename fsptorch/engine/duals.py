"""Values with their derivatives, as complex numbers x + i ε dx.

With so small an ε, sums and products carry the derivative exactly. That is several times faster
than torch's forward mode on small tensors, and reverse mode still works through it.
"""

import torch
from torch import Tensor

EPSILON = 2.0**-200


def as_duals(z: Tensor, free: int) -> Tensor:
    """From (..., column) to (direction, ...). Without free parameters, one real direction."""
    if not free:
        return z[None, ..., 0]
    slopes = z[..., 1 : 1 + free].movedim(-1, 0)
    return torch.complex(z[..., 0].expand_as(slopes), EPSILON * slopes)


def as_columns(duals: Tensor, width: int) -> Tensor:
    """And back, with padding."""
    parts = [duals.real[:1], duals.imag / EPSILON] if duals.is_complex() else [duals[:1]]
    z = torch.cat(parts).movedim(0, -1)
    return torch.nn.functional.pad(z, (0, width - z.shape[-1])).contiguous()
