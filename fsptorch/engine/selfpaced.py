"""Steppers whose steps cost less than a call from Python, so that the kernel chooses its own."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fsptorch.engine.integrator import Outcome, Request, Stepper
from fsptorch.engine.kernels import UsesKernel, body
from fsptorch.engine.kernels.pace import LENGTH, OUTPUT, STEPS
from fsptorch.engine.kernels.recurrence import nanoseconds
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.pieces import Pieces
from fsptorch.engine.threads import checkpoint, share

_MOST_STEPS = 100_000
_WORK_PER_CALL = 1e8  # In nanoseconds. Compiled code cannot be interrupted.

Advance = Callable[[Floats, Ints, int], None]  # Given the states, some members, and the most steps.


@dataclass(frozen=True)
class SelfPaced(UsesKernel, Stepper):
    """For a Markov generator on the CPU. One request may pass many stops and fences."""

    def _runs_on(self, operator: Operator) -> bool:
        return body(self.kernel, operator.table.device) == "numba"

    @abstractmethod
    def _products(self, operator: Operator) -> float:
        """What one of the kernel's steps costs."""

    def _nanoseconds(self, operator: Operator) -> float:
        return self._products(operator) * nanoseconds(operator) * operator.size

    def _pieces(self, request: Request) -> Pieces | None:
        if request.window:
            relative = 0.1 * request.relative or 1e3 * request.tolerance
            return Pieces.of(request.window, relative, request.tolerance)
        return Pieces.constant(request.offsets[request.last], request.z.shape[2])

    def _failed(self, request: Request, reach: Floats) -> Outcome:
        z, none = request.z[request.owner], np.zeros(len(reach), np.int64)
        return Outcome(z, none > 0, reach, none)

    def _run(self, request: Request, advance: Advance, result: Tensor) -> Outcome:
        """Call the kernel until it has filled the result."""
        span, products = request.offsets[request.last], self._products(request.operator)
        state = np.stack([0 * span, span + (span == 0), request.begin[:-1], 0 * span], 1)
        cost = self._nanoseconds(request.operator)

        def work(members: Ints) -> None:
            while len(members):
                checkpoint()
                advance(state, members, 1 + int(_WORK_PER_CALL / cost))
                going = (state[:, OUTPUT] <= request.last) & (state[:, STEPS] < _MOST_STEPS)
                members = members[(going & (state[:, LENGTH] > 0))[members]]

        share(work, np.full(len(span), 20 * cost))
        accurate, spent = state[:, OUTPUT] > request.last, state[:, STEPS] * products
        return Outcome(
            result, accurate, np.where(accurate, np.inf, span / 8), spent.astype(np.int64)
        )
