"""Where the mean counts come to rest, from far and wide. A mode may lie behind a deep valley."""

import warnings
from collections.abc import Callable

import numpy as np

from fsptorch.dynamics.jets import Conditions
from fsptorch.engine.operator import Floats
from fsptorch.errors import ModelError
from fsptorch.fsp.moves import Moves
from fsptorch.fsp.rates import move_rates

_STARTS = 24
_FARTHEST = 1e5
_ENDLESS = 1e10
_MOST_EVALUATIONS = 2500


def attractors(moves: Moves, conditions: Conditions) -> Floats:
    """(matrix, point, species). Empty if the rates are linear and stable, or never come to rest.

    Raises:
        ModelError: If the counts can grow without bound.
    """
    count, size = len(conditions.sample), len(moves.model.species)
    matrix = np.arange(count).repeat(_STARTS)

    def rates(x: Floats) -> Floats:
        return move_rates(moves, conditions, matrix, x.reshape(-1, size).clip(min=0))

    starts = _far_states(moves, rates, len(matrix))
    if not moves or _plain(moves, rates, starts):
        return np.zeros((count, 0, size))
    from scipy.integrate import LSODA  # Slow to import, and seldom needed.

    horizon = 100 * _ENDLESS / rates(starts)[rates(starts) > 0].min(initial=1e30)
    path = LSODA(
        lambda _, x: (rates(x) @ moves.steps).ravel(),
        0,
        starts.ravel(),
        horizon,
        atol=1e-3,
        lband=size - 1,
        uband=size - 1,
    )
    while path.status == "running" and path.nfev < _MOST_EVALUATIONS:
        with warnings.catch_warnings(action="ignore"):
            path.step()
        if not path.y.max() < _ENDLESS:
            point, species = divmod(int(path.y.argmax()), size)
            raise ModelError(
                f"there is no stationary distribution: {moves.model.species[species]} can grow "
                f"without bound {conditions.batch.describe(conditions.sample[matrix[point]])}. "
                "Give it a decay, or start from counts."
            )
    return path.y.reshape(count, _STARTS, size)[:, : _STARTS * (path.status == "finished")]


def _far_states(moves: Moves, rates: Callable[[Floats], Floats], count: int) -> Floats:
    """Repeat each move that can happen a random number of times, which keeps conserved totals."""
    first, probability = moves.start()
    random = np.random.default_rng(0)
    x = np.tile(
        first[random.choice(len(first), _STARTS, p=probability)] * 1.0, (count // _STARTS, 1)
    )
    for _ in range(3):
        for m, step in enumerate(moves.steps):
            repeats = np.floor(_FARTHEST ** random.uniform(-0.7, 1, _STARTS))
            most = np.where(step < 0, x // np.abs(step).clip(min=1), np.inf).min(1)
            x += (np.minimum(np.tile(repeats, count // _STARTS), most) * (rates(x)[:, m] > 0))[
                :, None
            ] * step
    return x


def _plain(moves: Moves, rates: Callable[[Floats], Floats], x: Floats) -> bool:
    """Whether the rates are linear, and every count that can rise is drawn back."""
    here, away = rates(x), np.random.default_rng(0).uniform(0, 50, x.shape)
    if not np.allclose(here + rates(x + 2 * away), 2 * rates(x + away), rtol=1e-9, atol=0):
        return False
    jacobian = np.stack([(rates(x + unit) - here) @ moves.steps for unit in np.eye(x.shape[1])], -1)
    drift = (here @ moves.steps)[..., None]
    stuck = np.abs(jacobian @ np.linalg.pinv(jacobian, 1e-13) @ drift - drift).max((1, 2))
    growth = np.linalg.eigvals(jacobian).real.max(1)
    return bool(
        (stuck <= 1e-9 * here.max(1)).all()
        and (growth <= 1e-9 * np.abs(jacobian).max((1, 2))).all()
    )
