"""The second job of the kernels: solving with I − γA."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Operator

ROUND = 8  # Terms come in multiples of this, and are added to the sums together.


@dataclass(frozen=True)
class Series:
    """Weighted sums of u_k, where u_1 = (2 R − 1) u_0 and u_{k+1} = (4 R − 2) u_k − u_{k-1}.

    R is `Resolvent.solve`.

    Attributes:
        factor: (member,).
        begin: (member + 1,); member m owns sums `begin[m]` to `begin[m + 1] - 1`.
        weights: (sum, term, 2), for column 0 and for the others.
        terms: (member, 2, row, column), the latest two, with u_k at k % 2. At first only u_0.
        order: (row,), the row of the sums to which each row of the terms goes.
        sums: (sum, row, column). The first round overwrites them.
    """

    factor: Ints
    begin: Ints
    weights: Floats
    terms: Tensor
    order: Ints
    sums: Tensor


class Resolvent(ABC):
    """The factors of I − γA, for some pairs of a matrix and a γ. All columns share them.

    Nothing is pivoted, so γA must be small or A a generator: then the diagonal dominates.

    Args:
        operator: The matrices, with their rows already in the order of `operator.envelope`.
        matrix: (factor,).
        gamma: (factor,).
    """

    def __init__(self, operator: Operator, matrix: Ints, gamma: Floats) -> None:
        self.operator, self.matrix, self.gamma = operator, matrix, gamma

    @staticmethod
    @abstractmethod
    def costs(operator: Operator, members: int, band: float) -> tuple[float, float, float]:
        """A factorisation and a term, in operator products per member; and a factor's bytes.

        The band is the mean number of entries on one side of the diagonal.
        """

    @abstractmethod
    def solve(self, factor: Ints, z: Tensor, out: Tensor) -> None:
        """Set `out[m]` to (I − γA)⁻¹ z[m], after adding γ (∂A/∂θ_c) z[m, :, 0] to each column c.

        Given (R p, ∂p/∂θ) with R = (I − γA)⁻¹, that makes (R R p, ∂(R p)/∂θ) in one pass.
        """

    def extend(self, job: Series, first: Ints, last: Ints) -> None:
        """Add terms `first[m]` to `last[m] - 1` of each member m."""
        owner = np.arange(len(first)).repeat(np.diff(job.begin))
        place, terms = np.argsort(job.order), job.terms.unbind(1)
        job.sums[np.flatnonzero(first[owner] == 0)] = 0
        new = torch.empty_like(terms[0].contiguous())
        for k in range(first[first < last].min(), last.max()):
            due = (first <= k) & (k < last)
            if k:
                current, other = terms[1 - k % 2], terms[k % 2]
                self.solve(job.factor, current.contiguous(), new)
                new = 4 * new - 2 * current - other if k > 1 else 2 * new - current
                other[np.flatnonzero(due)] = new[np.flatnonzero(due)]
            columns = np.arange(new.shape[2]).clip(max=1)
            weights = new.new_tensor(job.weights[:, k][:, None, columns] * due[owner, None, None])
            job.sums.add_((weights * terms[k % 2][:, place][owner]).where(weights != 0, 0))
