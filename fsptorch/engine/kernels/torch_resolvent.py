"""Banded elimination in plain torch, for any device: the band as a block tridiagonal matrix."""

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.kernels.resolvent import Resolvent
from fsptorch.engine.operator import Floats, Ints, Operator

_LEAST_BLOCK = 32  # Smaller blocks would only make more calls.


def _block(operator: Operator) -> int:
    reach = int((operator.envelope.last - np.arange(operator.size)).max())
    return min(max(reach, _LEAST_BLOCK), operator.size)


class Body(Resolvent):
    """Keeps, for each block row, the inverse of its pivot block and that times its neighbours."""

    def __init__(self, operator: Operator, matrix: Ints, gamma: Floats) -> None:
        super().__init__(operator, matrix, gamma)
        size, table = _block(operator), operator.table
        count = -(-operator.size // size)
        row = torch.arange(operator.size, device=table.device)[:, None]
        place = row * 3 * size + operator.source - (row // size - 1) * size
        values = table[..., 0][matrix][:, operator.slot] * table.new_tensor(gamma)[:, None, None]
        blocks = table.new_zeros(len(matrix), count * size * 3 * size)
        blocks.index_add_(1, place.flatten(), values.flatten(1))
        self._blocks = blocks.view(len(matrix), count, size, 3, size).permute(1, 3, 0, 2, 4)
        identity = torch.eye(size, dtype=table.dtype, device=table.device)
        before = torch.zeros_like(self._blocks[0, 0])
        for lower, middle, upper in self._blocks:
            middle.copy_(torch.linalg.inv_ex(identity - middle - lower @ before).inverse)
            lower.copy_(middle @ lower)
            before = upper.copy_(middle @ upper)

    @staticmethod
    def costs(operator: Operator, members: int, band: float) -> tuple[float, float, float]:
        """From the numbers moved and the arithmetic; not measured."""
        size, columns = max(1.5 * band, _LEAST_BLOCK), operator.table.shape[2]
        solve = 3 + size / columns
        # Each block row takes several calls, in which a GPU does a million rows of a product.
        calls = 1e6 * (2 + operator.size / size) / max(operator.size * members, 30_000)
        return solve * size / 4 + 3 * calls, solve + calls, 24 * operator.size * size

    def solve(self, factor: Ints, z: Tensor, out: Tensor) -> None:
        """Forward, then back."""
        count, _, _, size, _ = self._blocks.shape
        p = torch.zeros_like(z)
        p[..., 0] = z[..., 0]
        coupling = self.operator.take(self.matrix[factor]) @ p
        coupling[..., 0] = 0
        right = z + z.new_tensor(self.gamma[factor])[:, None, None] * coupling
        y = list(
            torch.nn.functional.pad(right, (0, 0, 0, count * size - z.shape[1])).split(size, 1)
        )
        index = torch.as_tensor(factor, device=z.device)
        for i, (lower, inverse, _) in enumerate(self._blocks):
            y[i] = inverse[index] @ y[i] + (lower[index] @ y[i - 1] if i else 0)
        for i in reversed(range(count - 1)):
            y[i] = y[i] + self._blocks[i, 2][index] @ y[i + 1]
        out.copy_(torch.cat(y, 1)[:, : z.shape[1]])
