"""The settings of the finite state projection."""

from dataclasses import dataclass, field

from fsptorch.dynamics.setup import Method
from fsptorch.engine.automatic import Automatic
from fsptorch.engine.integrator import Integrator
from fsptorch.engine.kernels import KernelName, UsesKernel
from fsptorch.errors import InputError
from fsptorch.model.values import as_whole


@dataclass(frozen=True)
class FSP(Method):
    """Solve the master equation on a state set that is found along the way.

    Attributes:
        integrator: `Automatic()`, or one of `Chebyshev()`, `ShiftInvert()`, `Uniformization()`
            and `Torchdiffeq()`.
        max_states: A member that needs more states than this at one time is refused.
        max_work: So is one that needs more than this many states × matrix products.
    """

    integrator: Integrator = field(default_factory=Automatic)
    max_states: int = 2_000_000
    max_work: float = 1e11

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.integrator, Integrator):
            raise InputError(
                "integrator must be an object such as ft.Automatic() or ft.Torchdiffeq(), "
                f"not {self.integrator!r}."
            )
        object.__setattr__(self, "max_states", as_whole(self.max_states, "max_states", 1))
        as_whole(self.max_work, "max_work", 1)

    @property
    def body(self) -> KernelName:
        """Of the inner loops."""
        return self.integrator.kernel if isinstance(self.integrator, UsesKernel) else "auto"
