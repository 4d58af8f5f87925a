"""Σ y yᵀ / |y₀| over sums y of rows. It reads every output, so the CPU has a fused body."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.compiled import compiled
from fsptorch.engine.kernels.lanes import fma, load, splat, store
from fsptorch.engine.operator import Floats, Ints


def gram(z: Tensor, group: Ints, floor: float) -> Tensor:
    """The sum over the groups with |y₀| at or above the floor, and over those below it.

    Args:
        z: (n, row, column).
        group: (row,), numbered from 0. The rows of one add up to its y.
        floor: What is divided by, at least.

    Returns:
        (n, 2, column, column). Entry [0, 0] is Σ |y₀|.
    """
    if not z.numel():
        return z.new_zeros(len(z), 2, z.shape[2], z.shape[2])
    if z.device.type != "cpu":
        return by_definition(z, group, floor)
    z = z if z[0].is_contiguous() else z.contiguous()
    result = np.zeros((len(z), 2, z.shape[2], z.shape[2]))
    # The snapshots may be a part of longer ones. As one flat array, they have one type.
    stride = z.stride(0) // z.shape[2]
    flat = z.as_strided((((len(z) - 1) * stride + z.shape[1]) * z.shape[2],), (1,))
    _fused(flat.numpy(), stride, group, floor, result, (0,) * z.shape[2])
    return torch.from_numpy(result)


def by_definition(z: Tensor, group: Ints, floor: float) -> Tensor:
    """The same in plain torch."""
    y = z.new_zeros(len(z), group.max() + 1, z.shape[2])
    y.index_add_(1, torch.from_numpy(group).to(z.device), z)
    size = y[..., :1].abs()
    parts = torch.stack([size >= floor, size < floor], 1)
    result = (parts * (y / size.clamp_min(floor))[:, None]).mT @ y[:, None]
    result[..., 0, 0] = (parts * size[:, None]).sum((2, 3))
    return result


@compiled
def _fused(z: Floats, stride: int, group: Ints, floor: float, result: Floats, like: Any) -> None:
    ends, order = np.zeros(group.max() + 2, np.int64), np.empty_like(group)
    for g in group:
        ends[g + 1] += 1
    ends = ends.cumsum()[:-1]
    for i, g in enumerate(group):
        order[ends[g]], ends[g] = i, ends[g] + 1
    one, zero, y = splat(1.0, like), splat(0.0, like), np.empty(len(like))
    for n in range(len(result)):
        above, below, begin = 0.0, 0.0, 0
        for end in ends:
            total = zero
            for i in range(begin, end):
                total = fma(one, load(z, n * stride + order[np.uint64(i)], like), total)
            store(y, 0, total)
            size, begin = abs(y[0]), end
            faint = size < floor
            above, below = above + size * (not faint), below + size * faint
            scaled, at = (
                fma(splat(1 / max(size, floor), like), total, zero),
                (2 * n + faint) * len(like),
            )
            for c in range(len(like)):
                store(result, at + c, fma(splat(y[c], like), scaled, load(result, at + c, like)))
        result[n, 0, 0, 0], result[n, 1, 0, 0] = above, below
