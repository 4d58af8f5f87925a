"""The pieces of an adjoint pass: λ backward in time, and the gradient of a loss in A's table.

With dz/dt = A z and dλ/dt = −Aᵀ λ, a change in A changes the loss by ∫ λᵀ δA z dt.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.varying import Varying

Item = TypeVar("Item")
NODES = 8  # Per panel.
_GRADING = 4.0  # Gauss's rule then integrates any decaying exponential to about 1e-8.
_FAN = 16  # Checkpoints at each level of `in_reverse`.


def in_reverse(
    items: Sequence[Item],
    z: Tensor,
    advance: Callable[[Item, Tensor], Tensor],
    pull: Callable[[Item, Tensor], None],
) -> None:
    """Call `pull` with each item and the z before it, last first, from a few checkpoints."""
    if len(items) == 1:
        return pull(items[0], z)
    size = -(-len(items) // _FAN)
    parts, checkpoints = [items[i : i + size] for i in range(0, len(items), size)], [z]
    for part in parts[:-1]:
        for item in part:
            z = advance(item, z)
        checkpoints.append(z)
    for part in reversed(parts):
        in_reverse(part, checkpoints.pop(), advance, pull)
    return None


def graded(length: float, rate: float) -> Floats:
    """Distances from a time after which z, or before which λ, has transients up to that rate."""
    count = np.log(max(length * rate, 1)) / np.log(_GRADING)
    return length / _GRADING ** np.arange(1, int(count) + 1)


def quadrature(edges: Floats) -> tuple[Floats, Floats]:
    """Times and weights, (member, node), for panels (member, edge). The edges have no weight."""
    x, w = np.polynomial.legendre.leggauss(NODES)
    width = np.diff(edges)[..., None]
    times = edges[:, :-1, None] + width * np.append(0, (1 + x) / 2)
    weights = width * np.append(0, w / 2)
    times, weights = (a.reshape(len(edges), -1) for a in (times, weights))
    return np.concatenate([times, edges[:, -1:]], 1), np.pad(weights, [(0, 0), (0, 1)])


def table_gradient(operator: Operator, adjoint: Tensor, z: Tensor) -> Tensor:
    """The gradient of λᵀ A z in the table, (n, slot, column), for λ and z (n, row, column)."""
    gradient = z.new_zeros(len(z), *operator.table.shape[1:])
    for source, slot in zip(operator.source.T.long(), operator.slot.T.long(), strict=True):
        neighbour = z.index_select(1, source)
        each = adjoint * neighbour[..., :1]
        if z.shape[2] > 1:
            each[..., 0] = (adjoint * neighbour).sum(-1)
        gradient.index_add_(1, slot, each)
    return gradient


class Pairs:
    """The transpose of a system with sensitivities, as one that the kernels can run.

    In the transpose every column drives column 0. So each column c becomes a member of its own,
    with λ_c first and, as its only "sensitivity", the part of λ_0 that λ_c drives.

    Args:
        count: The number of sensitivities.
    """

    def __init__(self, count: int) -> None:
        self.count, self.size = count, max(count, 1)

    def table(self, table: Tensor) -> Tensor:
        """(matrix · pair, slot, 2)."""
        if not self.count:
            return table
        slopes = table[..., 1 : 1 + self.count].mT
        return torch.stack([table[:, None, :, 0].expand_as(slopes), slopes], -1).flatten(0, 1)

    def varying(self, own: Varying) -> Varying:
        """For the pairs, from one for the members whose matrices have been through `table`."""

        def distinct(pairs: Ints, times: Floats) -> tuple[Ints, Floats, Ints]:
            # The pairs of a member often ask for the same time.
            keys, place = np.unique(
                np.stack([pairs // self.size, times]), axis=1, return_inverse=True
            )
            return keys[0].astype(np.int64), keys[1], place.ravel() * self.size + pairs % self.size

        def matrices(pairs: Ints, times: Floats) -> Operator:
            members, times, place = distinct(pairs, times)
            return own.matrices(members, times).take(place)

        def rates(pairs: Ints, times: Floats) -> tuple[Ints, Tensor]:
            assert own.rates is not None
            members, times, place = distinct(pairs, times)
            slots, table = own.rates(members, times)
            return slots, self.table(table)[place]

        if not self.count:
            return own
        fences, rate, halts = (a.repeat(self.size, 0) for a in (own.fences, own.rate, own.halts))
        return Varying(matrices, fences, own.nudge, rate, halts, own.rates and rates)

    def split(self, adjoint: Tensor) -> Tensor:
        """(member · pair, row, 2)."""
        if not self.count:
            return adjoint.clone()
        own = adjoint[..., 1 : 1 + self.count].mT
        shared = (adjoint[:, None, :, 0] / self.count).expand_as(own)
        return torch.stack([own, shared], -1).flatten(0, 1)

    def join(self, pairs: Tensor, width: int) -> Tensor:
        """(member, time, row, column), from (member · pair, time, row, 2)."""
        if not self.count:
            return pairs
        pairs = pairs.unflatten(0, (-1, self.count))
        adjoint = pairs.new_zeros(len(pairs), *pairs.shape[2:4], width)
        adjoint[..., 0] = pairs[..., 1].sum(1)
        adjoint[..., 1 : 1 + self.count] = pairs[..., 0].movedim(1, -1)
        return adjoint
