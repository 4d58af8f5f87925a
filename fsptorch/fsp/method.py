"""The settings of the finite state projection."""

from dataclasses import dataclass, field

from fsptorch.engine.automatic import Automatic
from fsptorch.engine.integrator import Integrator
from fsptorch.errors import InputError
from fsptorch.model.values import as_number, as_whole


@dataclass(frozen=True)
class FSP:
    """Solve the master equation on a state set that is found along the way.

    Attributes:
        tolerance: The total (L1) error allowed in a distribution. Means and standard deviations
            are held to 10 times this and Fisher matrices to 100 times, in relative terms.
        integrator: `Automatic()`, or one of `Chebyshev()`, `ShiftInvert()`, `Uniformization()`
            and `Torchdiffeq()`.
        max_states: A member that needs more states than this at one time is refused.
        max_work: So is one that needs more than this many states × matrix products.
        memory: The working bytes to which batches are cut: by default 4 GiB, or on a GPU half of
            what is free. It does not count the result, and one member is never cut.
    """

    tolerance: float = 1e-6
    integrator: Integrator = field(default_factory=Automatic)
    max_states: int = 2_000_000
    max_work: float = 1e11
    memory: float | None = None

    def __post_init__(self) -> None:
        if not 1e-10 <= as_number(self.tolerance, "tolerance") <= 1e-3:
            raise InputError(f"tolerance must be from 1e-10 to 1e-3, not {self.tolerance:g}.")
        if not isinstance(self.integrator, Integrator):
            raise InputError(
                "integrator must be an object such as ft.Automatic() or ft.Torchdiffeq(), "
                f"not {self.integrator!r}."
            )
        object.__setattr__(self, "max_states", as_whole(self.max_states, "max_states", 1))
        as_whole(self.max_work, "max_work", 1)
        if self.memory is not None:
            as_whole(self.memory, "memory, in bytes,", 10**6)


def as_method(method: FSP | None) -> FSP:
    """The given method, or the default."""
    if method is not None and not isinstance(method, FSP):
        raise InputError(f"method must be ft.FSP(...), not {method!r}.")
    return method or FSP()
