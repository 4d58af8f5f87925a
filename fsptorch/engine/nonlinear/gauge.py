"""The errors that are allowed where the rows are 1, some means, and their central moments."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints

_FEW = 40  # Steps whose errors cannot add up to much.
_FINEST = 1e-13


class Gauge(NamedTuple):
    """A row's error is judged by its own size, plus that of the deviations in it.

    Attributes:
        squares: (variable,), the row of each variance.
        exponents: (row, variable).
        floor: A variance counts as at least this.
        tolerance: The share of that size which one of a few steps may be off.
        first: The share of the tolerance that the first steps get.
    """

    squares: Ints
    exponents: Ints
    floor: float
    tolerance: float
    first: float


@register_jitable
def allowed(gauge: Gauge, steps: int) -> float:
    """The tolerance after that many steps. It is ever finer, as an oscillator forgets no error."""
    return max(gauge.tolerance * min(_FEW / (steps + 1), gauge.first), _FINEST)


@compiled
def deviations(gauge: Gauge, values: Floats) -> Floats:
    """What is added to each row's own size; both are (row, member)."""
    found = np.ones(values.shape)
    for i, square in enumerate(gauge.squares):
        deviation = np.sqrt(np.maximum(np.abs(values[square]), gauge.floor))
        for row in range(len(found)):
            for _ in range(gauge.exponents[row, i]):
                for m in range(len(deviation)):
                    found[row, m] *= deviation[m]
    return found + gauge.floor
