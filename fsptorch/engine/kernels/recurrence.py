"""The one job that every kernel does."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fsptorch.engine.operator import Ints, Operator

# Terms come in multiples of this: the two term buffers alternate, and sums are updated on every
# third term, when a row holds three consecutive terms at once.
ROUND = 6
UNROLLED = 24  # A row with more entries, as bursts make, is a loop of any length.


@dataclass(frozen=True)
class Recurrence:
    """Weighted sums of the terms u_{k+1} = (a A + b) u_k + c u_{k-1}, for a batch of members.

    A kernel computes terms `first[m] + 1` to `last[m]` of each member m, both multiples of
    `ROUND`. It adds `weights[q, k] * u_k` to each of the member's sums q and records ‖u_k‖₁.

    Attributes:
        operator: The matrices.
        matrix: (member,), the matrix of each member.
        abc: (member, 3).
        begin: (member + 1,); member m owns sums `begin[m]` to `begin[m + 1] - 1`.
        weights: (sum, term).
        terms: (member, 2, row, column); u_k is kept at position k % 2.
        sums: (sum, row, column).
        sizes: (member, term).
    """

    operator: Operator
    matrix: Ints
    abc: Tensor
    begin: Ints
    weights: Tensor
    terms: Tensor
    sums: Tensor
    sizes: Tensor


Kernel = Callable[[Recurrence, Ints, Ints], None]


def nanoseconds(operator: Operator) -> float:
    """For each row of a product on the CPU."""
    columns = operator.table.shape[2]
    return operator.source.shape[1] * {1: 0.2, 2: 0.5}.get(columns, max(columns / 8, 1))
