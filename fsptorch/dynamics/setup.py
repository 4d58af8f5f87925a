"""What all parts of one solve share, whatever the method."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fsptorch.engine.devices import Budget
from fsptorch.engine.kernels import KernelName
from fsptorch.engine.operator import padded
from fsptorch.errors import InputError, LimitError
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model
from fsptorch.model.values import as_number, as_whole
from fsptorch.protocol.tree import Tree


@dataclass(frozen=True)
class Method:
    """A way to solve a model.

    Attributes:
        tolerance: The total (L1) error allowed in a distribution. Means and standard deviations
            are held to 10 times this and Fisher matrices to 100 times, in relative terms.
        memory: The working bytes to which batches are cut: by default 4 GiB, or on a GPU half of
            what is free. It does not count the result, and one member is never cut.
    """

    tolerance: float = 1e-6
    memory: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tolerance", as_number(self.tolerance, "tolerance"))
        if not 1e-10 <= self.tolerance <= 1e-3:
            raise InputError(f"tolerance must be from 1e-10 to 1e-3, not {self.tolerance:g}.")
        if self.memory is not None:
            object.__setattr__(self, "memory", as_whole(self.memory, "memory, in bytes,", 10**6))

    @property
    def body(self) -> KernelName:
        """Of the inner loops."""
        return "auto"


@dataclass(frozen=True)
class Setup:
    """A model at some parameter samples.

    Attributes:
        model: The reaction network.
        batch: The parameter samples.
        free: The parameters whose sensitivities are carried.
        method: The user's settings.
        budget: How the memory is shared.
    """

    model: Model
    batch: Batch
    free: Sequence[str]
    method: Method
    budget: Budget = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "budget", Budget.of(self.batch.values.device, self.method.memory))

    @property
    def width(self) -> int:
        """The columns of z: the values, their derivatives, and padding."""
        return padded(1 + len(self.free))

    @property
    def traces(self) -> bool:
        """Whether nonlinear ODEs run as instructions. A user's function could hide a step."""
        on_cpu = self.batch.values.device.type == "cpu"
        return on_cpu and self.method.body != "torch" and not self.model.functions

    def members(self, rows: int) -> int:
        """How many members with that many rows to integrate together."""
        return max(1, self.budget.block // (rows * self.width))

    def stalled(self, when: str, sample: int) -> LimitError:
        """The error for a sample whose steps fail however short they are."""
        return LimitError(
            f"the integration cannot meet its tolerance at {when} {self.batch.describe(sample)}. "
            "Look for a rate of extreme size, or one that is rough in time."
        )

    def job(self, tree: Tree) -> str:
        """A text by which processes can tell that they do the same work."""
        sizes = len(self.batch), len(tree.readings), tree.size
        return f"{self.model!r} {self.method!r} {self.batch.values.sum():.6g} {sizes}"
