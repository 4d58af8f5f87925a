"""The errors that are allowed where the rows are 1, some means, and their central moments."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints

_FEW = 40  # Steps whose errors cannot add up to much.
_FINEST = 1e-13
_STRIDE = 3.0  # Poisson deviations. A step's stages then lie less than one apart.


class Gauge(NamedTuple):
    """A row's error is judged by its own size, plus that of the deviations in it.

    Attributes:
        squares: (variable,), the row of each variance.
        exponents: (row, variable).
        floor: A smaller moment is held to the accuracy of one of this size, or a variance to
            what its root needs.
        tolerance: The share of that size which one of a few steps may be off.
        first: The share of the tolerance that the first steps get.
        narrow: Whether a rate may have a bell in a count, which a long step could pass over.
        watched: Whether to look for a regrowth.
    """

    squares: Ints
    exponents: Ints
    floor: float
    tolerance: float
    first: float
    narrow: bool
    watched: bool = False


@register_jitable
def allowed(gauge: Gauge, steps: int) -> float:
    """The tolerance after that many steps. It is ever finer, as an oscillator forgets no error."""
    return max(gauge.tolerance * min(_FEW / (steps + 1), gauge.first), _FINEST)


@compiled
def deviations(gauge: Gauge, values: Floats) -> Floats:
    """What is added to each row's own size; both are (row, member)."""
    found, deviation = np.ones(values.shape), np.empty(values.shape[1])
    # A rate such as N − X is rounded in proportion to the mean, however small the variance.
    rounding = 1e-16 / allowed(gauge, 0)
    for i, square in enumerate(gauge.squares):
        for m in range(len(deviation)):
            variance = abs(values[square, m])
            least = min(1e-2 * np.sqrt(variance) + 1e-4 * gauge.floor, gauge.floor)
            deviation[m] = np.sqrt(max(variance, least + rounding * abs(values[1 + i, m])))
        for row in range(len(found)):
            for _ in range(gauge.exponents[row, i]):
                for m in range(len(deviation)):
                    found[row, m] *= deviation[m]
    for row in range(len(found)):
        for m in range(len(deviation) if gauge.exponents[row].sum() > 2 else 0):
            found[row, m] += gauge.floor
    return found


@compiled
def strides(gauge: Gauge, before: Floats, after: Floats) -> Floats:
    """(member,), how far a step has moved the means, as if it were its error over the tolerance."""
    found = np.zeros(before.shape[2])
    for row in range(1, 1 + len(gauge.squares) * gauge.narrow):
        for m in range(len(found)):
            old, new = before[row, 0, m], after[row, 0, m]
            share = abs(new - old) / (_STRIDE * (1 + np.sqrt(min(abs(old), abs(new)))))
            found[m] = max(found[m], min(share, 1e6) ** 8 if share > 0 else 0.0)
    return found


@compiled
def regrown(gauge: Gauge, before: Floats, after: Floats) -> int:
    """A member with a mean that regrows from below the floor, or −1; for (row, column, member).

    That magnifies the absolute error which was allowed there. It magnifies the noise too: after a
    trough at m₀, the variance is about m² / m₀. A mean that passes through 0 is so at one end only,
    and one that is fed in large bursts has a variance that grows only as it does itself.
    """
    for i, square in enumerate(gauge.squares):
        for m in range(before.shape[2] if gauge.watched and square else 0):
            rise = abs(after[1 + i, 0, m] / before[1 + i, 0, m])
            noisy = rise > 1 and abs(after[square, 0, m] / before[square, 0, m]) > rise**1.5
            for y in before, after:
                mean, floor = abs(y[1 + i, 0, m]), gauge.floor
                noisy &= abs(y[square, 0, m]) > mean * (100 + 10 * mean / floor) + 1e-3 * floor
            if noisy:
                return m
    return -1
