"""What the march asks of an integrator."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Mask, Operator


@dataclass(frozen=True)
class Request:
    """One step for a batch of members, each with its own output times.

    Attributes:
        operator: The matrices.
        matrix: (member,), the matrix of each member.
        z: (member, row, column) at the start of the step.
        offsets: (output,), times from the start, ascending within a member.
        begin: (member + 1,); member m owns outputs `begin[m]` to `begin[m + 1] - 1`.
        reach: (member,), what the integrator returned after the member's last step; 0 at first.
        tolerance: The error allowed in this step, relative to ‖z‖₁.
    """

    operator: Operator
    matrix: Ints
    z: Tensor
    offsets: Floats
    begin: Ints
    reach: Floats
    tolerance: float

    @property
    def owner(self) -> Ints:
        """The member of each output."""
        return np.repeat(np.arange(len(self.matrix)), np.diff(self.begin))

    @property
    def last(self) -> Ints:
        """The final output of each member."""
        return self.begin[1:] - 1


@dataclass(frozen=True)
class Outcome:
    """The answer to a `Request`.

    Attributes:
        z: (output, row, column).
        accurate: (member,); a member that is not takes the step again, shorter.
        reach: (member,), to hand back with the next request.
        products: (member,), the operator products spent.
    """

    z: Tensor
    accurate: Mask
    reach: Floats
    products: Ints


class Integrator(ABC):
    """A way to advance dz/dt = A z with A constant."""

    @abstractmethod
    def pace(self, operator: Operator, matrix: Ints, reach: Floats, tolerance: float) -> Floats:
        """The longest step that each member should try."""

    @abstractmethod
    def least_products(self, rho: Floats, tolerance: float) -> Floats:
        """The fewest products that could cover each ρ, half the spectrum's width times the time."""

    @abstractmethod
    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
