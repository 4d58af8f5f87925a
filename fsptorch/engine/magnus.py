"""Varying rates by the steppers for constant ones: the exponential midpoint rule, extrapolated.

The step is made in 1, 2, 3 and 4 parts, each with A frozen at its middle. The rule is symmetric,
so its error is a series in h², and the four results give order 8 and an estimate of the error.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fsptorch.engine.integrator import Integrator, Offer, Outcome, Outlook, Request, Stepper, judge
from fsptorch.engine.march import March
from fsptorch.engine.operator import Floats, Ints

_PARTS = np.arange(1, 5)
_MIDDLES = np.concatenate([(np.arange(n) + 0.5) / n for n in _PARTS])
_TRAVEL = 0.25  # Widths by which z can be expected to move in a step.
_OVERHEAD = 8e5  # Of Python in a step, in rows × products.


def _to_zero(parts: Ints) -> Floats:
    """The weights that extrapolate in 1 / parts² to 0."""
    return np.linalg.solve(np.vander(1.0 / parts**2, increasing=True).T, np.eye(len(parts))[0])


_BEST = _to_zero(_PARTS)
_WEIGHTS = np.stack([_BEST, _BEST - np.append(0, _to_zero(_PARTS[1:]))])


@dataclass(frozen=True)
class Magnus(Stepper):
    """For rates that vary but are not stiff, or whose factors would be too large.

    Attributes:
        frozen: Makes each part.
    """

    frozen: Integrator

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """As far as has worked, up to the next stop."""
        span = outlook.span(np.minimum(outlook.wary_reach(_TRAVEL), outlook.ahead[:, 0]))
        rho = -outlook.spectrum[0] / 2 * span
        overhead = _OVERHEAD / (outlook.operator.size * len(span))
        return Offer(span, overhead + 12 * len(_MIDDLES) + 70 * np.sqrt(rho) + rho / 2)

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """As for one constant stretch."""
        return 7 * np.sqrt(rho)

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        assert request.window is not None
        size, span = len(request.z), request.offsets[request.last]
        operator = request.window.at(span[:, None] * _MIDDLES)
        chains = request.z[None].repeat(len(_PARTS), 1, 1, 1)
        products = np.zeros(size, np.int64)
        for part in range(len(_PARTS)):
            parts = _PARTS[part:, None]
            matrix = parts * (parts - 1) // 2 + part + len(_MIDDLES) * np.arange(size)
            times = (span / parts).reshape(-1, 1)
            march = March(chains[part:].flatten(0, 1), times, self.frozen, request.tolerance)
            chains[part:] = march.finish(operator, matrix.ravel()).view_as(chains[part:])
            products += march.products.reshape(-1, size).sum(0)
        z, error = torch.tensordot(chains.new_tensor(_WEIGHTS), chains, 1)
        # The estimate is of order 6, and the result far better.
        accurate, reach = judge(request, error, z, lambda e: e**0.75, 7)
        return Outcome(z[request.owner], accurate, reach, products)
