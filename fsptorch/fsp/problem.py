"""What all parts of one finite state projection share."""

from collections.abc import Callable
from dataclasses import dataclass

from fsptorch.dynamics.setup import Setup
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.method import FSP
from fsptorch.fsp.moves import Moves


@dataclass(frozen=True)
class Problem(Setup):
    """A model at some parameter samples, to be solved to a given accuracy.

    Attributes:
        moves: The model's.
        leak: The probability that a history may lose.
        step_tolerance: The integrator's error in one step.
        relative: What each probability may also be off by in one step, relative to itself.
        on_states: Told of each state set that is used.
    """

    method: FSP
    moves: Moves
    leak: float
    step_tolerance: float
    relative: float
    on_states: Callable[[Counts], None] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "moves", self.moves.within(self.leak))

    @property
    def noise(self) -> float:
        """A probability below this may be integration error."""
        return self.step_tolerance * 1e-3

    @property
    def faintest(self) -> float:
        """A lost probability below this is not divided by."""
        return self.leak * 1e-5
