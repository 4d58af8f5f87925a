"""Cholesky's factorisation with pivots, for batches of small matrices that may be singular."""

import torch
from torch import Tensor


def whiten(covariance: Tensor, right: Tensor, scale: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """W @ right, where W turns the variables into independent ones of unit variance.

    A variable whose variance, given those before it, is below `least` times its scale, depends on
    them. It gets a row of zeros. The result is differentiable.

    Args:
        covariance: (n, variable, variable).
        right: (n, variable, column).
        scale: (n, variable).
        least: Above the rounding in the covariance.

    Returns:
        That; and (n,), the largest share of its scale that is left of any entry, which is large
        only if the matrix is no covariance.
    """
    size, units = covariance.shape[1], scale.detach().where(scale > 0, 1).rsqrt()
    rest = torch.cat([covariance * units[:, None], right], 2) * units[..., None]
    members, rows = torch.arange(len(rest), device=rest.device), [rest[:, :0, size:]]
    for _ in range(size):
        pivot, place = rest.diagonal(dim1=1, dim2=2).max(1)
        row = rest[members, place] * pivot.where(pivot > least, torch.inf).rsqrt()[:, None]
        rest = rest - row[:, :size, None] * row[:, None]
        rows.append(row[:, None, size:])
    left = rest[..., :size].detach().abs().flatten(1)
    return torch.cat(rows, 1), left.amax(1) if size else left.sum(1)
