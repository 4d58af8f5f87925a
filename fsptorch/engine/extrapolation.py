"""A Markov generator with a narrow band, by implicit Euler steps that are extrapolated to order 8.

A step is made in 1, 2, ... 8 parts at once, one way in each vector lane. The elimination never
subtracts, so each row can be held to a share of its own size, however small or stiff it is.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fsptorch.engine.integrator import FINEST, Offer, Outcome, Outlook, Request
from fsptorch.engine.kernels import band
from fsptorch.engine.kernels.recurrence import nanoseconds
from fsptorch.engine.operator import Floats, Operator
from fsptorch.engine.selfpaced import SelfPaced

_COSTLY = 1.5e6  # Nanoseconds in a step, from which a call is too dear to waste on a guess.
_TRAVEL = 30.0  # Widths by which z may move in one call. The set has to keep up with it.


@dataclass(frozen=True)
class Extrapolation(SelfPaced):
    """An implicit method on the CPU, for rates that vary and for the far tail of stiff models."""

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """Through all the stops in sight."""
        operator, varies = outlook.operator, outlook.rate is not None
        if not (
            outlook.relative
            and self._runs_on(operator)
            and (varies or outlook.tolerance < FINEST)  # Else the series serve better.
            and operator.envelope.widest <= band.WIDEST
            and len(_band(operator))
        ):
            return Offer(outlook.ahead[:, 0], np.full(len(rival), np.inf))
        pace = outlook.known_reach
        if not varies:
            pace = np.fmin(pace, _TRAVEL * outlook.calm)
        elif self._nanoseconds(operator) > _COSTLY:
            pace = outlook.wary_reach(_TRAVEL / 5)
        span = outlook.unfenced().span(pace)
        steps = -3 * np.log10(outlook.tolerance) + 2 * outlook.outputs(span)
        if outlook.tolerance < FINEST:  # The far tail may have to cross the set, a row in a step.
            steps += 0.7 * np.minimum(operator.size, -outlook.spectrum[0] / 2 * span)
        return Offer(span, steps * self._products(operator))

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """One step."""
        return self.offer(outlook, np.full(len(rho), np.inf)).cost

    def _products(self, operator: Operator) -> float:
        width, blocks = operator.envelope.widest, (operator.table.shape[2] + 2) // 4
        row = 8 * (6 + 2 * width + width**2 / 3 * (width > 4) + blocks * (5 + 2 * width))
        return row / nanoseconds(operator)

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        from fsptorch.engine.kernels.euler import advance  # Only this stepper loads it.

        operator, pieces = request.operator, self._pieces(request)
        if pieces is None:
            return self._failed(request, request.offsets[request.last] / 8)
        result = request.z.new_zeros(len(request.offsets), *request.z.shape[1:])
        banded, order = operator.banded, operator.envelope.order
        arguments = (
            (banded.source.numpy(), banded.slot.numpy(), _band(operator)),
            (operator.table.numpy(), request.matrix),
            (*pieces,),
            (request.begin, request.offsets, order, result.numpy()),
            request.z.index_select(1, torch.from_numpy(order)).numpy(),
            (request.relative, request.tolerance),
        )
        return self._run(request, partial(advance, *arguments), result)


def _band(operator: Operator) -> np.ndarray:
    if "band" not in operator.cache:
        banded, width = operator.banded, band.rounded(operator.envelope.widest)
        operator.cache["band"] = band.slots_of(banded.source.numpy(), banded.slot.numpy(), width)
    return operator.cache["band"]
