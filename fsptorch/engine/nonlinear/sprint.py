"""Explicit steps through all the stops in compiled code, with each member at its own pace."""

import numpy as np

from fsptorch.engine.compiled import compiled
from fsptorch.engine.nonlinear.control import GROWTH, following, judge, magnitude, toward
from fsptorch.engine.nonlinear.dormand_prince import tableau
from fsptorch.engine.nonlinear.gauge import Gauge, allowed, deviations
from fsptorch.engine.operator import Floats
from fsptorch.engine.scalar.listing import Listing
from fsptorch.engine.scalar.stages import LANES, forward
from fsptorch.engine.threads import checkpoint, in_ranges

_MOST_STEPS = 200  # Beside one for each stop,
_STEADY_STEPS = 5000  # and these more in proportion to the progress.


def sprint(
    f: Listing, y: Floats, fixed: Floats, spans: Floats, gauge: Gauge, kinked: bool
) -> Floats | None:
    """y after each span of time; None if it takes so many steps that implicit ones may pay.

    Args:
        f: Of a `Routine`.
        y: (row, column, member).
        fixed: (input, member), without the length.
        spans: (span, member).
        gauge: Of the errors.
        kinked: As for `Control`.
    """
    path, weights = np.empty((len(spans), *y.shape)), np.add(*tableau(False)[1:])

    def work(begin: int, end: int) -> bool:
        for first in range(LANES * begin, LANES * end, LANES):
            checkpoint()
            if not _run(f, weights, y, fixed, spans, gauge, kinked, first, path):
                return False
        return True

    # An instruction for one member costs about a thirtieth of a row in a product, 300 times.
    return path if all(in_ranges(work, -(-y.shape[2] // LANES), 10 * LANES * len(f.code))) else None


@compiled
def _run(
    f: Listing,
    weights: Floats,
    start: Floats,
    inputs: Floats,
    spans: Floats,
    gauge: Gauge,
    kinked: bool,
    first: int,
    path: Floats,
) -> bool:
    """One vector of members. The length among each one's fixed inputs is that of its step."""
    y, spans = start[:, :, first : first + LANES].copy(), spans[:, first : first + LANES]
    rows, columns, count = y.shape
    fixed, out = np.zeros((1, len(inputs) + 1, count)), np.empty((3, rows, columns, count))
    fixed[0, :-1], h = inputs[:, first : first + LANES], fixed[0, -1]
    stop, steps, whole = np.zeros(count, np.int64), np.zeros(count, np.int64), spans.sum(0)
    left, passed, growth = spans[0].copy(), np.zeros(count), np.full(count, GROWTH)
    size, pace, turn = magnitude(y) + deviations(gauge, y[:, 0].copy()), 0.01 * left, 0
    while True:
        for m in range(count):
            while not left[m] and stop[m] < len(spans):
                path[stop[m], :, :, first + m] = y[:, :, m]
                stop[m] += 1
                left[m] = spans[stop[m], m] if stop[m] < len(spans) else 0.0
                pace[m] = pace[m] or 0.01 * left[m]
            h[m] = toward(left[m], pace[m])
            if left[m] and turn > _MOST_STEPS + stop[m] + _STEADY_STEPS * passed[m] / whole[m]:
                return False
        if not left.any():
            return True
        out[:], turn = 0, turn + 1
        forward(f, weights, y.reshape(-1, count), fixed, out.reshape(3, -1, count), 0, count)
        ahead = magnitude(out[0]) + deviations(gauge, out[0, :, 0].copy())
        for m, error in enumerate(judge(out, size, ahead, kinked, 1e100)):
            error /= allowed(gauge, steps[m])
            pace[m], growth[m] = following(h[m], pace[m], error, growth[m])
            if error <= 1 and left[m]:
                left[m], passed[m], steps[m] = left[m] - h[m], passed[m] + h[m], steps[m] + 1
                for i in range(rows):
                    size[i, m] = ahead[i, m]
                    for c in range(columns):
                        y[i, c, m] = out[0, i, c, m]
