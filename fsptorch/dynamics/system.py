"""Equations on a fixed set of rows, which can be run forward and pulled back.

z is (member, row, column): the values, their derivatives in the free parameters, and padding.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats


@dataclass(frozen=True)
class Collector:
    """Takes scalars that depend on the variables whose gradient is wanted.

    Attributes:
        add: Adds a scalar's gradient to the result. Given a leaf too, it returns the one in that.
        largest: The largest entry of a scalar's gradient, which is not added.
    """

    add: Callable[..., Tensor]
    largest: Callable[[Tensor], float]


class Leg(ABC):
    """A system under one drive, with a member for each of its matrices. Times are (member, n)."""

    drive: Drive

    @abstractmethod
    def forward(self, z: Tensor, times: Floats) -> Tensor:
        """Z at each time, (member, n, row, column), from z at the first."""

    @abstractmethod
    def panels(self, z: Tensor) -> tuple[Floats, Tensor]:
        """The edges of the parts in which to go back, and z at the end."""

    @abstractmethod
    def pull(
        self, z: Tensor, adjoint: Tensor, edges: Floats, collector: Collector
    ) -> tuple[Floats, Tensor, Tensor]:
        """Go back over some panels, given z before and λ after them.

        Returns:
            Times that include the edges; and z and λ at each.
        """


class System(ABC):
    """The equations of one method.

    Attributes:
        problem: The model and its parameters.
        size: The number of rows.
    """

    problem: Setup
    size: int

    @abstractmethod
    def start(self, drive: Drive) -> Tensor:
        """Z at the beginning of the drive's one exposure."""

    @abstractmethod
    def slope(self, conditions: Conditions, z: Tensor) -> Tensor:
        """dz/dt."""

    @abstractmethod
    def leg(self, drive: Drive) -> Leg:
        """The system under that drive."""

    def pull_start(self, drive: Drive, z: Tensor, adjoint: Tensor, collector: Collector) -> None:
        """Pass λ at the start, which is z, on to the variables."""
        with torch.enable_grad():
            collector.add((self.start(drive) * adjoint).sum())
