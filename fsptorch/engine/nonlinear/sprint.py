"""Explicit steps through all the stops in compiled code, with each member at its own pace."""

import numpy as np

from fsptorch.engine.compiled import compiled
from fsptorch.engine.nonlinear.control import GROWTH, following, judge, magnitude, toward
from fsptorch.engine.nonlinear.dormand_prince import tableau
from fsptorch.engine.nonlinear.gauge import Gauge, allowed, deviations, regrown
from fsptorch.engine.operator import Floats
from fsptorch.engine.scalar.listing import Listing
from fsptorch.engine.scalar.stages import forward
from fsptorch.engine.threads import checkpoint, in_ranges

_WIDTH = 32  # Members that are under way together.
_BLOCK = 512  # Members between two looks for an interrupt.
_MOST_STEPS = 200  # Beside one for each stop,
_STEADY_STEPS = 5000  # and these more in proportion to the progress.


def sprint(
    f: Listing, y: Floats, fixed: Floats, spans: Floats, gauge: Gauge, kinked: bool
) -> Floats | None:
    """The y after each span of time; None after a regrowth, or if implicit steps may pay.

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
        for first in range(begin, end, _BLOCK):
            checkpoint()
            last = min(first + _BLOCK, end)
            if not _run(f, weights, y, fixed, spans, gauge, kinked, first, last, path):
                return False
        return True

    # Each instruction runs some 300 times, at a thirtieth of the cost of a row in a product.
    return path if all(in_ranges(work, y.shape[2], 10 * len(f.code))) else None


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
    last: int,
    path: Floats,
) -> bool:
    """Those members. The length among a lane's fixed inputs is that of its step.

    A lane whose member is through takes the next, so that none waits for a slow one.
    """
    (rows, columns, _), count = start.shape, min(last - first, _WIDTH)
    y, out = np.zeros((rows, columns, count)), np.empty((3, rows, columns, count))
    fixed, (member, stop, turns) = (
        np.zeros((1, len(inputs) + 1, count)),
        np.zeros((3, count), np.int64),
    )
    left, pace, growth, passed = np.zeros((4, count))
    h, stop[:], whole = fixed[0, -1], len(spans), spans.sum(0)
    while True:
        for n in range(count):
            while not left[n] and (stop[n] < len(spans) or first < last):
                if stop[n] < len(spans):
                    path[stop[n], :, :, member[n]] = y[:, :, n]
                    stop[n] += 1
                else:
                    y[:, :, n], fixed[0, :-1, n] = start[:, :, first], inputs[:, first]
                    member[n], first, growth[n] = first, first + 1, GROWTH
                    stop[n] = turns[n] = pace[n] = passed[n] = 0
                left[n] = spans[stop[n], member[n]] if stop[n] < len(spans) else 0.0
                pace[n] = pace[n] or 0.01 * left[n]
            h[n], turns[n] = toward(left[n], pace[n]), turns[n] + 1
            most = _MOST_STEPS + stop[n] + _STEADY_STEPS * passed[n] / whole[member[n]]
            if left[n] and turns[n] > most:
                return False
        if regrown(gauge, y) >= 0:
            return False
        if not left.any():
            return True
        out[:] = 0
        forward(f, weights, y.reshape(-1, count), fixed, out.reshape(3, -1, count), 0, count)
        size = magnitude(out[0]) + deviations(gauge, out[0, :, 0].copy())
        for n, error in enumerate(judge(out, size, size, kinked, 1e100)):
            error /= allowed(gauge, turns[n])
            pace[n], growth[n] = following(h[n], pace[n], error, growth[n])
            if error <= 1:
                left[n], passed[n] = left[n] - h[n], passed[n] + h[n]
                for i in range(rows):
                    for c in range(columns):
                        y[i, c, n] = out[0, i, c, n]
