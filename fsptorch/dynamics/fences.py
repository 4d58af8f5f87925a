"""What a fine scan of one member's rates shows: where steps must end, and any pole."""

from typing import Any

import numpy as np

from fsptorch.dynamics.watch import KINK
from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints, Mask

_CHANGE = 0.4  # Of a feature's range, between two fences.
_HUGE = 1e300


@compiled
def summary(
    times: Floats,
    first: int,
    size: int,
    crossed: Mask,
    kinds: Ints,
    features: Floats,
    rates: int,
    kinks: Floats,
    nudge: float,
) -> Any:
    """The fences; the time and the column of each kink or jump; and a pole's time, or NaN.

    Args:
        times: Of all members.
        first: This member's first among them.
        size: How many it has.
        crossed: (gap, column), whether the column crosses zero between two times.
        kinds: Of each column.
        features: (feature, time): the rates, and the terms of their sums.
        rates: How many.
        kinks: Those that were declared.
        nudge: The precision of a time.
    """
    grid, values = times[first : first + size], np.empty((len(features), size))
    for f in range(len(features)):
        for i, value in enumerate(features[f, first : first + size]):
            values[f, i] = min(max(value, -_HUGE), _HUGE) if value == value else 0.0
    zeros, columns, last = np.empty(size), np.empty(size, np.int64), -np.inf
    count = 0
    for gap in range(size - 1):
        worst, middle = -1, (grid[gap] + grid[gap + 1]) / 2
        for c in range(len(kinds)):
            if crossed[first + gap, c] and (worst < 0 or kinds[c] > kinds[worst]):
                worst = c
        if worst >= 0:
            if middle - last > nudge:  # An exact zero makes two changes, which are one landmark.
                zeros[count], columns[count], count = middle, worst, count + 1
            last = middle
    zeros, columns = zeros[:count], columns[:count]
    fences = np.concatenate((zeros, kinks, _quick(grid, values, nudge)))
    sharp = kinds[columns] >= KINK
    pole = _pole(grid, values[:rates], np.append(zeros, (grid[0], grid[-1])), nudge)
    return np.unique(fences), zeros[sharp], columns[sharp], pole


@compiled
def _quick(grid: Floats, features: Floats, nudge: float) -> Floats:
    """Fences on each quick change, with more around them at distances that grow fourfold."""
    change = np.zeros(len(grid) - 1)
    for values in features:
        low = high = values[0]
        for value in values:
            low, high = min(low, value), max(high, value)
        scale = 1 / max(high - low, 1e-9 * max(high, -low) + 1e-300)
        for i in range(len(change) * (high > low)):
            change[i] = max(change[i], abs(values[i + 1] - values[i]) * scale)
    marked, total = np.zeros(len(grid), np.bool_), 0.0
    marked[0] = marked[-1] = True
    for i in range(len(change)):
        own = change[i] / _CHANGE * (grid[i + 1] - grid[i] > nudge)
        marked[i] |= np.floor(total + own) > np.floor(total)
        marked[i + 1], total = marked[i + 1] or own > 1, total + own
    points = grid[marked]
    fences = list(points[1:-1])
    for i in range(1, len(points) - 1):
        before, after = points[i] - points[i - 1], points[i + 1] - points[i]
        step = 4 * (before if before < after else -after)
        while abs(step) < max(before, after) / 2:
            fences.append(points[i] + step)
            step *= 4
    return np.array(fences)


@compiled
def _pole(grid: Floats, rates: Floats, suspects: Floats, nudge: float) -> float:
    """The first of those times near which a rate grows at least as 1 / distance."""
    pole = np.inf
    for time in suspects:
        for side in -nudge, nudge:
            close, far = (
                _size(grid, rates, time + 1e2 * side),
                _size(grid, rates, time + 1e6 * side),
            )
            if close > 1e3 * far and far > 0 and close * nudge > 1e-9:
                pole = min(pole, time)
    return pole if pole < np.inf else np.nan


@compiled
def _size(grid: Floats, rates: Floats, time: float) -> float:
    """Of the largest rate, interpolated; 0 off the grid."""
    if not grid[0] < time < grid[-1]:
        return 0.0
    i = np.searchsorted(grid, time)
    before, after = np.abs(rates[:, i - 1]).max(), np.abs(rates[:, i]).max()
    return before + (after - before) * ((time - grid[i - 1]) / (grid[i] - grid[i - 1]))
