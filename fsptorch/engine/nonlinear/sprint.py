"""Explicit steps through all the stops in compiled code, with each member at its own pace."""

import numpy as np

from fsptorch.engine.compiled import compiled, uncounted
from fsptorch.engine.nonlinear.control import GROWTH, following, judge, magnitude, toward
from fsptorch.engine.nonlinear.dormand_prince import tableau
from fsptorch.engine.nonlinear.gauge import Gauge, allowed, deviations, regrown, strides
from fsptorch.engine.operator import Floats
from fsptorch.engine.scalar.listing import Listing
from fsptorch.engine.scalar.stages import LANES, forward
from fsptorch.engine.threads import checkpoint, in_ranges

_WIDTH = 32  # Members that are under way together.
_BLOCK = 512  # Members between two looks for an interrupt.
_MOST_STEPS = 200  # Beside one for each stop,
_STEADY_STEPS = 1500  # and these more in proportion to the progress;
_FEW_MEMBERS = 50  # more still for about so few, whose implicit steps are mostly Python.


def sprint(
    f: Listing, y: Floats, fixed: Floats, spans: Floats, gauge: Gauge, kinked: bool
) -> Floats | None:
    """The y after each span of time; None after a regrowth, or if implicit steps may pay.

    Args:
        f: Of a `Routine`.
        y: (row, column, member).
        fixed: (1, input, member), without the length.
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
    (rows, columns, members), count = start.shape, min(last - first, _WIDTH)
    y, out = np.zeros((rows, columns, count)), np.empty((3, rows, columns, count))
    fixed, steady = np.zeros((1, inputs.shape[1] + 1, count)), 1 + _FEW_MEMBERS / (LANES + members)
    member, stop, turns = np.zeros((3, count), np.int64)
    left, pace, growth, passed, whole = np.zeros((5, count))
    h, after, stop[:] = fixed[0, -1], out[0], len(spans)
    while True:
        for n in range(count):
            while not left[n] and (stop[n] < len(spans) or first < last):
                if stop[n] < len(spans):
                    _copy(y, n, path[stop[n]], member[n])
                    stop[n] += 1
                else:
                    _copy(start, first, y, n)
                    _copy(inputs, first, fixed, n)
                    member[n], whole[n], first = first, spans[:, first].sum(), first + 1
                    stop[n], turns[n], pace[n], passed[n], growth[n] = 0, 0, 0, 0, GROWTH
                left[n] = spans[stop[n], member[n]] if stop[n] < len(spans) else 0.0
                pace[n] = pace[n] or 0.01 * left[n]
            h[n], turns[n] = toward(left[n], pace[n]), turns[n] + 1
            most = _MOST_STEPS + stop[n] + steady * _STEADY_STEPS * passed[n] / whole[n]
            if left[n] and turns[n] > most:
                return False
        if not left.any():
            return True
        out[:] = 0
        forward(f, weights, y.reshape(-1, count), fixed, out.reshape(3, -1, count), 0, count)
        if regrown(gauge, y, after) >= 0:
            return False
        size = magnitude(after) + deviations(gauge, after[:, 0].copy())
        moved = strides(gauge, y, after)
        for n, error in enumerate(judge(out, size, size, kinked, 1e100)):
            error = max(error / allowed(gauge, turns[n]), moved[n])
            pace[n], growth[n] = following(h[n], pace[n], error, growth[n])
            if error <= 1:
                left[n], passed[n] = left[n] - h[n], passed[n] + h[n]
                _copy(after, n, y, n)


@uncounted
def _copy(source: Floats, m: int, target: Floats, n: int) -> None:
    """From one place on the last axis to another. Numba takes seconds to compile slices for it."""
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j, n] = source[i, j, m]
