"""Where the cells start."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsptorch.errors import InputError
from fsptorch.model.values import MAX_COUNT, as_mapping, as_numbers


class StateTable:
    """A fixed starting distribution, which carries no sensitivity to the parameters.

    Args:
        counts: For each species, its count in every row. Species left out are 0.
        probability: The probability of each row. They must add up to 1.
    """

    def __init__(self, counts: Mapping[str, Any], probability: Any) -> None:
        weights = np.array(as_numbers(probability, "probability"))
        if (weights < 0).any():
            raise InputError(f"the probability in row {np.argmax(weights < 0) + 1} is negative.")
        if abs(weights.sum() - 1) > 1e-6:
            raise InputError(
                f"the probabilities add up to {weights.sum():.8g}, not 1. "
                "If they are weights or rounded, divide them by their sum."
            )
        self.probability = weights / weights.sum()
        self.counts = {
            name: _column(name, column, len(weights))
            for name, column in as_mapping(counts, "counts").items()
        }

    def states(self, species: Sequence[str]) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """The distinct possible states, as (state, species), and their probabilities."""
        absent = np.zeros(len(self.probability), np.int32)
        rows = np.stack([self.counts.get(name, absent) for name in species], 1)
        if len(rows) == 1:
            return rows, self.probability
        possible = self.probability > 0
        states, row = np.unique(rows[possible], axis=0, return_inverse=True)
        return states, np.bincount(row.ravel(), self.probability[possible]).astype(np.float64)

    def __repr__(self) -> str:
        return f"StateTable({len(self.probability)} states of {', '.join(self.counts)})"


def _column(name: str, column: Any, rows: int) -> NDArray[np.int32]:
    counts = np.array(as_numbers(column, f'the count of "{name}"'))
    if len(counts) != rows:
        raise InputError(
            f'"{name}" has {len(counts)} counts for {rows} state(s). For a distribution, give '
            "ft.StateTable one count of each species and one probability per state."
        )
    bad = (counts < 0) | (counts > MAX_COUNT) | (counts != np.round(counts))
    if bad.any():
        where = f" in row {bad.argmax() + 1}" * (rows > 1)
        raise InputError(
            f'the count of "{name}"{where} is {counts[bad][0]:.12g}. '
            f"Counts are whole numbers from 0 to {MAX_COUNT:,}."
        )
    return counts.astype(np.int32)


class Stationary:
    """The distribution after an endless wait, with the inputs at rest and `t` held at the start.

    It depends on the parameters, and carries their sensitivities.

    Args:
        start: Counts, or a `StateTable`, from which that is reached. They fix conserved totals.
    """

    def __init__(self, start: Mapping[str, Any] | StateTable | None = None) -> None:
        self.start = start

    def __repr__(self) -> str:
        return f"Stationary({self.start!r})"
