"""torchdiffeq's adaptive methods, as an independent check on the series."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np
from torch import Tensor

from fsptorch.engine.integrator import Offer, Outcome, Outlook, Request, Stepper
from fsptorch.engine.operator import Floats, Operator
from fsptorch.engine.threads import checkpoint
from fsptorch.engine.varying import Window
from fsptorch.errors import InputError, LimitError, unknown

Scheme = Literal["dopri5", "dopri8", "bosh3"]
_FINEST = 1e-17


@dataclass(frozen=True)
class Torchdiffeq(Stepper):
    """An explicit Runge-Kutta method from torchdiffeq. Far slower than the default.

    Attributes:
        scheme: The name of the method in torchdiffeq.
    """

    scheme: Scheme = "dopri5"

    def __post_init__(self) -> None:
        if self.scheme not in get_args(Scheme):
            raise InputError(unknown("scheme", self.scheme, get_args(Scheme)))

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """A few hundred of torchdiffeq's own steps, so that a repeated one costs little."""
        lo, hi = outlook.spectrum
        radius = np.maximum(np.maximum(-lo, hi), 1e-300)
        span = outlook.span(1000 / radius)
        return Offer(span, 2 * radius * span)

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """Stability alone costs an explicit method about this many."""
        return 2 * rho

    def step(self, request: Request) -> Outcome:
        """Integrate the batch from each output to the next."""
        if request.tolerance < _FINEST:
            raise LimitError(
                "this result depends on probabilities too small for a Runge-Kutta method. "
                "Use the default integrator."
            )
        z, counts = request.z.clone(), np.diff(request.begin)
        outputs = z.new_empty(len(request.offsets), *z.shape[1:])
        clock, products = np.zeros(len(z)), np.zeros(len(z), np.int64)
        for j in range(counts.max()):
            members = np.flatnonzero(counts > j)
            due = request.begin[members] + j
            spans = request.offsets[due] - clock[members]
            if request.window is None:
                matrices = partial(_constant, request.operator.take(request.matrix[members]))
            else:
                matrices = partial(_varying, request.window[members], clock[members], spans)
            end, spent = self._advance(matrices, z[members], z.new_tensor(spans), request.tolerance)
            outputs[due] = z[members] = end
            clock[members] = request.offsets[due]
            products[members] += spent
        return Outcome(outputs, np.ones(len(z), bool), request.reach, products)

    def _advance(
        self, matrices: Callable[[Tensor], Operator], z: Tensor, spans: Tensor, tolerance: float
    ) -> tuple[Tensor, int]:
        """Run each member over its own span, as one system on the unit interval."""
        from torchdiffeq import odeint  # Slow to import, and seldom used.

        products = 0

        def slope(u: Tensor, y: Tensor) -> Tensor:
            nonlocal products
            products += 1
            checkpoint()
            return spans[:, None, None] * (matrices(u) @ y)

        interval = z.new_tensor([0.0, 1.0])
        # The default norm averages over the batch, which would dilute one member's error.
        options = {"norm": lambda error: error.abs().max(), "step_t": interval[1:]}
        rtol, atol = max(100 * tolerance, 1e-13), tolerance / 100
        path = odeint(slope, z, interval, rtol=rtol, atol=atol, method=self.scheme, options=options)
        return path[-1], products


def _constant(operator: Operator, share: Tensor) -> Operator:
    return operator


def _varying(window: Window, clock: Floats, spans: Floats, share: Tensor) -> Operator:
    return window.at((clock + spans * float(share))[:, None])
