"""The default integrator."""

from dataclasses import dataclass
from functools import cached_property

from fsptorch.engine.collocation import Radau
from fsptorch.engine.extrapolation import Extrapolation
from fsptorch.engine.integrator import Integrator, Stepper
from fsptorch.engine.kernels import UsesKernel
from fsptorch.engine.magnus import Magnus
from fsptorch.engine.rational import ShiftInvert
from fsptorch.engine.runge_kutta import RungeKutta
from fsptorch.engine.series import Chebyshev


@dataclass(frozen=True)
class Automatic(UsesKernel, Integrator):
    """For each member and step, the method that is expected to cost least."""

    @cached_property
    def steppers(self) -> tuple[Stepper, ...]:
        """An explicit one and two implicit ones."""
        return Chebyshev(self.kernel), ShiftInvert(self.kernel), Extrapolation(self.kernel)

    def varying(self, dense: bool) -> tuple[Stepper, ...]:
        """Two that run in compiled code, and two for any device and any matrix."""
        kernel = self.kernel
        return RungeKutta(kernel), Extrapolation(kernel), Magnus(self), Radau(kernel, dense)
