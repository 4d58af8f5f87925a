"""The methods that need only moments, and so suit any counts."""

from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal, get_args

from fsptorch.dynamics.setup import Method
from fsptorch.engine.kernels import KernelName, UsesKernel
from fsptorch.errors import InputError, unknown
from fsptorch.model.values import as_whole

Closure = Literal["normal", "lognormal"]
MAX_ORDER = 12


@dataclass(frozen=True)
class MomentMethod(Method):
    """Solves for moments, and takes the information in sample means and covariances.

    Attributes:
        closure: For equations that do not close, the law that gives the moments above `order`.
            Equations that do close are solved exactly, whatever this says.
        order: The highest that is solved for under a closure; by default `needs`.
        kernel: The body of the inner loops; "auto" is the fastest for the device.
    """

    _: KW_ONLY
    closure: Closure | None = None
    order: int | None = None
    kernel: KernelName = field(default="auto", repr=False)
    linearised: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        UsesKernel(self.kernel)
        if self.closure not in (None, *get_args(Closure)):
            raise InputError(unknown("closure", self.closure, get_args(Closure)))
        if self.order is not None:
            object.__setattr__(self, "order", as_whole(self.order, "order", 2, MAX_ORDER))
            if self.closure is None:
                raise InputError(
                    "order says where a closure cuts. Name a closure, or leave it out."
                )

    @property
    def body(self) -> KernelName:
        """Of the inner loops."""
        return self.kernel

    @property
    def needs(self) -> int:
        """The highest order of moment in its Fisher matrix."""
        return 2


@dataclass(frozen=True)
class Gaussian(MomentMethod):
    """The true mean and covariance, in the formula for Gaussian data."""


@dataclass(frozen=True)
class LNA(MomentMethod):
    """The linear noise approximation: Gaussian noise about the solution of the rate equations."""

    linearised: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.closure:
            raise InputError("the LNA takes no closure. Use ft.Gaussian(closure=...).")


@dataclass(frozen=True)
class SampleMoments(MomentMethod):
    """What the sample means, variances and covariances tell, whatever the distribution.

    Attributes:
        means_only: Whether to use the means alone.
    """

    _: KW_ONLY
    means_only: bool = False

    @property
    def needs(self) -> int:
        """The noise in a sample variance depends on moments up to the fourth."""
        return 2 if self.means_only else 4
