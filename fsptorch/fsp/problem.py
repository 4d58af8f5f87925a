"""What all parts of one solve share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fsptorch.engine.devices import Budget
from fsptorch.engine.operator import padded
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.method import FSP
from fsptorch.fsp.moves import Moves
from fsptorch.model.batch import Batch


@dataclass(frozen=True)
class Problem:
    """A model at some parameter samples, to be solved to a given accuracy.

    Attributes:
        moves: The model.
        batch: The parameter samples.
        free: The parameters whose sensitivities are carried.
        method: The user's settings.
        leak: The probability that a history may lose.
        step_tolerance: The integrator's error in one step.
        on_states: Told of each state set that is used.
        budget: How the memory is shared.
    """

    moves: Moves
    batch: Batch
    free: Sequence[str]
    method: FSP
    leak: float
    step_tolerance: float
    on_states: Callable[[Counts], None] | None = None
    budget: Budget = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", Budget.of(self.batch.values.device, self.method.memory))

    @property
    def noise(self) -> float:
        """A probability below this may be integration error."""
        return self.step_tolerance * 1e-3

    @property
    def faintest(self) -> float:
        """A lost probability below this is not divided by."""
        return self.leak * 1e-5

    @property
    def width(self) -> int:
        """The columns of z: p, its derivatives, and padding."""
        return padded(1 + len(self.free))

    def members(self, states: int) -> int:
        """How many members with that many states to integrate together."""
        return max(1, self.budget.block // (states * self.width))
