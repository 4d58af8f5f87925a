"""Take a batch of linear systems through their output times, each member on its own clock."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.integrator import Integrator, Request
from fsptorch.engine.operator import Floats, Ints, Mask, Operator
from fsptorch.engine.threads import checkpoint
from fsptorch.errors import LimitError

_MOST_OUTPUTS = 8  # One series serves this many times; more would fall out of cache.
_MOST_FAILURES = 30


@dataclass(frozen=True)
class Attempt:
    """A step that has been computed but not yet taken.

    Attributes:
        members: (member,), those that had not finished.
        length: (member,), the step's length.
        accurate: (member,), whether the integrator met its tolerance.
        last: (member,), the output at the end of the step.
        z: (output, row, column).
        owner: (output,), a position in `members`.
        stop: (output,), which of the member's times this is, or -1 between them.
    """

    members: Ints
    length: Floats
    accurate: Mask
    last: Ints
    z: Tensor
    owner: Ints
    stop: Ints


class March:
    """The state of an integration. The caller may change `z` and the operator between steps.

    Args:
        z: (member, row, column) at time 0.
        times: (member, stop), ascending from 0 or more, filled up with infinity.
        integrator: How to take a step.
        tolerance: The error allowed in one step, relative to ‖z‖₁.
    """

    def __init__(self, z: Tensor, times: Floats, integrator: Integrator, tolerance: float) -> None:
        self.z, self.integrator, self.tolerance = z, integrator, tolerance
        self.times = np.concatenate([times, np.full((len(z), _MOST_OUTPUTS), np.inf)], 1)
        self.end = np.where(np.isfinite(times), times, 0).max(1)
        self.clock, self.reach = np.zeros((2, len(z)))
        self.next_stop, self.steps, self.products, self.failures = np.zeros((4, len(z)), np.int64)

    @property
    def live(self) -> Ints:
        """The members with a time still ahead."""
        return np.flatnonzero(np.isfinite(self.times[np.arange(len(self.z)), self.next_stop]))

    def attempt(self, operator: Operator, matrix: Ints) -> Attempt:
        """Compute one step for every live member; member m uses the operator's `matrix[m]`."""
        checkpoint()
        members = self.live
        matrix, reach = matrix[members], self.reach[members]
        pace = self.integrator.pace(operator, matrix, reach, self.tolerance)
        stops = self.next_stop[members, None] + np.arange(_MOST_OUTPUTS)
        offsets = self.times[members[:, None], stops] - self.clock[members, None]
        taken = offsets <= pace[:, None]
        # With no time in reach, go part of the way to the next in equal steps.
        between = ~taken[:, 0]
        offsets[between, 0] /= np.ceil(offsets[between, 0] / pace[between])
        stops[between, 0], taken[:, 0] = -1, True

        begin = np.concatenate([[0], taken.sum(1).cumsum()])
        z = self.z if len(members) == len(self.z) else self.z[members]
        request = Request(operator, matrix, z, offsets[taken], begin, reach, self.tolerance)
        outcome = self.integrator.step(request)
        self.reach[members] = outcome.reach
        self.products[members] += outcome.products
        self.failures[members] = np.where(outcome.accurate, 0, self.failures[members] + 1)
        if self.failures.max() > _MOST_FAILURES:
            raise LimitError("the integration overflows. Look for a rate of extreme size.")
        last = request.last
        length = request.offsets[last]
        return Attempt(
            members, length, outcome.accurate, last, outcome.z, request.owner, stops[taken]
        )

    def accept(self, attempt: Attempt, good: Mask) -> Ints:
        """Take the step for the good members, and list the outputs at the times they passed."""
        members, last = attempt.members[good], attempt.last[good]
        self.z[members] = attempt.z[last]
        self.steps[members] += 1
        stop = attempt.stop[last]
        later = self.clock[members] + attempt.length[good]
        self.clock[members] = np.where(stop >= 0, self.times[members, stop], later)
        self.next_stop[members] = np.where(stop >= 0, stop + 1, self.next_stop[members])
        return np.flatnonzero(good[attempt.owner] & (attempt.stop >= 0))


def integrate(
    operator: Operator, z: Tensor, times: Floats, integrator: Integrator, tolerance: float
) -> Tensor:
    """Solve dz[b]/dt = A[b] z[b]; `times` is (b, time), and the result (b, time, row, column)."""
    march = March(z.clone(), times, integrator, tolerance)
    result = torch.empty(*times.shape, *z.shape[1:], dtype=z.dtype, device=z.device)
    while len(march.live):
        attempt = march.attempt(operator, np.arange(len(z)))
        outputs = march.accept(attempt, attempt.accurate)
        result[attempt.members[attempt.owner[outputs]], attempt.stop[outputs]] = attempt.z[outputs]
    return result
