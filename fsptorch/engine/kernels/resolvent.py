"""The second job of the kernels: solving with I − γA."""

from abc import ABC, abstractmethod

from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Operator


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
