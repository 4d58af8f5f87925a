"""Totals that no reaction changes, and that are the same in every cell."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from fsptorch.engine.operator import Ints
from fsptorch.model.network import Model


def _directions(model: Model) -> Ints:
    """(direction, species): every way in which two cells can differ."""
    states = model.initial.states(model.species)[0]
    bursts = [[name == r.burst[0] for name in model.species] for r in model.reactions if r.burst]
    return np.vstack([model.stoichiometry, states - states[0], *bursts])


def independent(model: Model, matrix: Ints) -> Ints:
    """The rows of (sum, species) that are not tied to earlier ones."""
    moves = _directions(model) @ matrix.T
    if np.linalg.matrix_rank(moves) == len(matrix):
        return np.arange(len(matrix))
    ranks = [np.linalg.matrix_rank(moves[:, : i + 1]) for i in range(len(matrix))]
    return np.flatnonzero(np.diff(ranks, prepend=0))


def substitutes(model: Model, species: Sequence[int]) -> dict[int, tuple[float, dict[int, float]]]:
    """Those of the species that earlier ones fix, each as a constant and their weights."""
    units = np.eye(len(model.species), dtype=np.int64)[list(species)]
    kept, moves = [species[i] for i in independent(model, units)], _directions(model)
    start, found = model.initial.states(model.species)[0][0], {}
    for i in set(species) - set(kept):
        fitted = np.linalg.lstsq(moves[:, kept], moves[:, i], rcond=None)[0]
        exact = (Fraction(weight).limit_denominator(10**6) for weight in fitted)
        weights = {j: float(weight) for j, weight in zip(kept, exact, strict=True) if weight}
        found[i] = float(start[i] - sum(w * start[j] for j, w in weights.items())), weights
    return found
