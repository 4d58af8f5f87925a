"""A Markov generator with a narrow band, by implicit Euler steps that are extrapolated to order 8.

A step is made in 1, 2, ... 8 parts at once, one way in each vector lane. The elimination never
subtracts, so each row can be held to a share of its own size, however small or stiff it is.
A step costs less than a call from Python, so the kernel chooses its own, through many stops.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fsptorch.engine.integrator import Offer, Outcome, Outlook, Request, Stepper
from fsptorch.engine.kernels import UsesKernel, band
from fsptorch.engine.kernels.recurrence import nanoseconds
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.pieces import Pieces
from fsptorch.engine.threads import checkpoint, share

_FINE = 1e-13  # With constant rates, the series serve better down to this tolerance.
_TRAVEL = 30.0  # Widths by which z may move in one call. The set has to keep up with it.
_MOST_STEPS = 100_000
_WORK_PER_CALL = 1e8  # In nanoseconds. Compiled code cannot be interrupted.


@dataclass(frozen=True)
class Extrapolation(UsesKernel, Stepper):
    """An implicit method on the CPU, for rates that vary and for the far tail of stiff models."""

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """Through all the stops in sight."""
        operator, varies = outlook.operator, outlook.rate is not None
        if not (
            outlook.relative
            and (varies or outlook.tolerance < _FINE)
            and self.kernel in ("auto", "numba")
            and operator.table.device.type == "cpu"
            and operator.envelope.widest <= band.WIDEST
            and len(_band(operator))
        ):
            return Offer(outlook.ahead[:, 0], np.full(len(rival), np.inf))
        pace = (
            outlook.known_reach if varies else np.fmin(outlook.known_reach, _TRAVEL * outlook.calm)
        )
        span = outlook.unfenced().span(pace)
        if varies:  # The other steppers for varying rates spend more than this on Python alone.
            return Offer(span, np.zeros(len(span)))
        steps = -3 * np.log10(outlook.tolerance) + 2 * outlook.outputs(span)
        # The far tail may have to cross the whole set, about a row in a step.
        steps += 0.7 * np.minimum(operator.size, -outlook.spectrum[0] / 2 * span)
        return Offer(span, steps * _products(operator))

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """One step."""
        return self.offer(outlook, np.full(len(rho), np.inf)).cost

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        from fsptorch.engine.kernels.euler import advance  # Only this stepper loads it.

        operator, span, count = request.operator, request.offsets[request.last], len(request.z)
        pieces = (
            Pieces.of(request.window, 0.1 * request.relative, request.tolerance)
            if request.window
            else Pieces.constant(span, request.z.shape[2])
        )
        result = request.z.new_zeros(len(request.offsets), *request.z.shape[1:])
        if pieces is None:
            return Outcome(result, np.zeros(count, bool), span / 8, np.zeros(count, np.int64))
        banded, order = operator.banded, operator.envelope.order
        arguments = (
            (banded.source.numpy(), banded.slot.numpy(), _band(operator)),
            (operator.table.numpy(), request.matrix),
            (pieces.slots, pieces.begin, pieces.edges, pieces.series),
            (request.begin, request.offsets, order, result.numpy()),
            request.z.index_select(1, torch.from_numpy(order)).numpy(),
            (request.relative, request.tolerance),
        )
        # Each member's clock, next length, next output, and steps so far.
        state = np.stack([0 * span, span + (span == 0), request.begin[:-1], 0 * span], 1)
        cost = _nanoseconds(operator) * operator.size

        def work(members: Ints) -> None:
            while len(members):
                checkpoint()
                advance(*arguments, state, members, 1 + int(_WORK_PER_CALL / cost))
                going = (state[:, 2] <= request.last) & (state[:, 3] < _MOST_STEPS)
                members = members[(going & (state[:, 1] > 0))[members]]

        share(work, np.full(count, 20 * cost))
        accurate = state[:, 2] > request.last
        products = (state[:, 3] * _products(operator)).astype(np.int64)
        return Outcome(result, accurate, np.where(accurate, np.inf, span / 8), products)


def _band(operator: Operator) -> np.ndarray:
    if "band" not in operator.cache:
        banded, width = operator.banded, band.rounded(operator.envelope.widest)
        operator.cache["band"] = band.slots_of(banded.source.numpy(), banded.slot.numpy(), width)
    return operator.cache["band"]


def _nanoseconds(operator: Operator) -> float:
    """For each row in one step."""
    width, blocks = operator.envelope.widest, (operator.table.shape[2] + 2) // 4
    return 8 * (6 + 2 * width + width**2 / 3 * (width > 4) + blocks * (5 + 2 * width))


def _products(operator: Operator) -> float:
    return _nanoseconds(operator) / nanoseconds(operator)
