"""A varying Markov generator, or its transpose, by Dormand and Prince's steps of order 8.

Only the varying rates are set anew for each stage. The diagonal keeps the values that it was built
with, and each varying entry gets a twin on the diagonal, which takes out what the entry has gained.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fsptorch.engine.integrator import FINEST, Offer, Outcome, Outlook, Request
from fsptorch.engine.kernels import dopri
from fsptorch.engine.kernels.products import by_rows
from fsptorch.engine.kernels.runs import LANES, Runs
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.pieces import Pieces
from fsptorch.engine.selfpaced import SelfPaced

_SHORTEST = 150.0  # Rate × time in one call. The set has to keep up with z,
_WORK = 4e5  # but this, times the rows, costs little more than the call.
_STEEP = 4.0  # A call is made shorter if the rates rise so far that it would cost this much more.


@dataclass(frozen=True)
class RungeKutta(SelfPaced):
    """An explicit method on the CPU, for rates that vary but are not stiff."""

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """Through as many stops as the fastest rate allows."""
        operator, rate = outlook.operator, -outlook.spectrum[0] / 2
        size = 8 * dopri.VECTORS * operator.size * operator.table.shape[2]
        if not self._suits(outlook) or size > outlook.room / 2:
            return Offer(outlook.ahead[:, 0], np.full(len(rival), np.inf))
        pace = np.minimum(outlook.known_reach, _longest(operator) / (rate + 1e-300))
        span = outlook.unfenced().span(pace)
        steps = rate * span / dopri.STABLE + outlook.outputs(span) - np.log10(outlook.tolerance)
        return Offer(span, steps * self._products(operator), scouts=True)

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """Stability alone costs this many."""
        cost = self._products(outlook.operator) if self._suits(outlook) else np.inf
        return (1 + rho / dopri.STABLE) * cost

    def _suits(self, outlook: Outlook) -> bool:
        return outlook.readable and self._runs_on(outlook.operator)

    def _products(self, operator: Operator) -> float:
        return 2.0 * dopri.STAGES

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        assert request.window is not None
        span, pieces = request.offsets[request.last], self._pieces(request)
        if pieces is None:
            return self._failed(request, span / 8)
        if (rise := _events(pieces) / _longest(request.operator)).max() > _STEEP:
            return self._failed(request, span / np.where(rise > _STEEP, np.fmin(rise, 30), 1))

        job, result = (
            _job(request, pieces.slots, request.window.varying.transposed),
            request.z[request.owner],
        )
        outputs = request.begin, request.offsets, result.flatten(1).numpy()
        fine = request.tolerance < FINEST  # The far tail has to be right.
        tolerances = request.relative * fine, request.tolerance, result.shape[2]
        outcome = self._run(
            request, partial(dopri.advance, job, pieces, outputs, tolerances), result
        )
        request.window.varying.rate[request.window.members] = job.fastest
        return outcome


def _job(request: Request, slots: Ints, transposed: bool) -> dopri.Job:
    """Given the slots that vary."""
    (count, _, width), table = request.z.shape, request.operator.table[request.matrix]
    pattern, twins = _twinned(request.operator, slots, transposed)
    built = table.numpy().take(slots, 1).reshape(count, len(slots) * width)
    leaving = -table.numpy()[..., 0].take(pattern.slot.numpy()[:, 0], 1)
    table = torch.cat([table, table.new_zeros(count, len(slots), width)], 1)
    number = np.full(table.shape[1:], -1)
    moving = np.append(slots, np.arange(-len(slots), 0))
    number[moving] = np.arange(len(moving) * width).reshape(len(moving), width)
    if width == 1:
        runs = Runs.of(pattern)
        layout = runs.packed, runs.shape, LANES
        values, number = runs.values(table), number.take(runs.slots)
    else:
        layout, values = (*by_rows(pattern, width, unroll=False), 0), table.numpy()
    places, z = np.flatnonzero(number >= 0), request.z.flatten(1).numpy().copy()
    varying = values.reshape(count, -1), places, number.take(places)
    return dopri.Job(*layout, *varying, built, leaving, twins, np.zeros(count), z)


def _longest(operator: Operator) -> float:
    return max(_SHORTEST, _WORK / operator.size)


def _events(pieces: Pieces) -> Floats:
    """For each member, about the integral of its largest varying rate."""
    largest = pieces.series[:, :, 0, 0].max(1, initial=0)
    return np.add.reduceat(largest * np.diff(pieces.edges)[:, 0], pieces.begin[:-1])


def _twinned(operator: Operator, slots: Ints, transposed: bool) -> tuple[Operator, Ints]:
    """The pattern with the twins, whose slots follow the table's; and those of each row.

    These are (row, twin), as places in `slots`, and filled up with −1.
    """
    if "twinned" not in operator.cache:
        number, size = np.full(operator.table.shape[1], -1), operator.size
        number[slots] = np.arange(len(slots))
        entries = number[operator.slot.numpy().T]
        present = entries >= 0
        column = present.nonzero()[1] if transposed else operator.source.numpy().T[present]
        entries = entries[present]
        order = np.argsort(column, kind="stable")
        column, entries = column[order], entries[order]
        turn = np.arange(len(column)) - np.searchsorted(column, column)
        twins = np.full((size, turn.max(initial=-1) + 1), -1)
        twins[column, turn] = entries
        own = operator.source[:, :1].expand(twins.shape)
        slot = torch.from_numpy((twins + len(number)) * (twins >= 0)).int()
        indices = torch.cat([operator.source, own], 1), torch.cat([operator.slot, slot], 1)
        operator.cache["twinned"] = Operator(*indices, operator.table[:0]), twins
    return operator.cache["twinned"]
