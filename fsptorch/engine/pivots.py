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
    rest = rest.permute(1, 2, 0).contiguous()  # With the batch last, each operation is a long loop.
    rows = []
    for _ in range(size):
        row, pivot = rest[0], rest[0, 0]
        for i in range(1, size):
            larger = rest[i, i] > pivot
            row, pivot = rest[i].where(larger, row), rest[i, i].where(larger, pivot)
        rows.append(row * pivot.where(pivot > least, torch.inf).rsqrt())
        rest = rest.addcmul(rows[-1][:size, None], rows[-1], value=-1)
    return torch.stack(rows)[:, size:].permute(2, 0, 1).contiguous(), rest[
        :, :size
    ].detach().abs().amax((0, 1))
