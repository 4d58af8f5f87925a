"""Where the mean counts come to rest, from far and wide. A mode may lie behind a deep valley."""

from collections.abc import Callable

import numpy as np

from fsptorch.dynamics.jets import Conditions
from fsptorch.engine.operator import Floats
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.moves import Moves
from fsptorch.fsp.rates import move_rates

_STARTS = 24
_FARTHEST = 1e5
ENDLESS = 1e10
_MOST_STEPS = 600

Rates = Callable[[Floats], Floats]


def attractors(moves: Moves, conditions: Conditions, first: Counts, probability: Floats) -> Floats:
    """(matrix, point, species), given the start. Empty if the rates are linear and stable.

    A count that grows without bound ends above `ENDLESS`.
    """
    count, size = len(conditions.sample), len(moves.model.species)
    matrix = np.arange(count).repeat(_STARTS)

    def rates(x: Floats) -> Floats:
        """For (..., point, species)."""
        flat = x.reshape(-1, size).clip(min=0)
        found = move_rates(moves, conditions, np.resize(matrix, len(flat)))(flat)
        return found.reshape(*x.shape[:-1], len(moves))

    if not moves:
        return np.zeros((count, 0, size))
    random = np.random.default_rng(0)
    chosen = first[random.choice(len(first), _STARTS, p=probability / probability.sum())]
    flow = _Flow(moves.steps, rates)
    starts = np.tile(chosen * 1.0, (count, 1))
    if moves.model.is_linear([r.propensity for r in moves.model.reactions]) and flow.plain(starts):
        return np.zeros((count, 0, size))
    starts = flow.scattered(starts, random)
    if flow.plain(starts):
        return np.zeros((count, 0, size))
    return flow.follow(starts).reshape(count, _STARTS, size)


class _Flow:
    """The rate equations, in the directions that conservation laws leave free."""

    def __init__(self, steps: Counts, rates: Rates) -> None:
        self.steps, self.rates = steps, rates
        self.basis = np.linalg.svd(steps)[2][: np.linalg.matrix_rank(steps)]

    def scattered(self, x: Floats, random: np.random.Generator) -> Floats:
        """Repeat each move that can happen a random number of times."""
        for _ in range(3):
            for m, step in enumerate(self.steps):
                repeats = np.resize(np.floor(_FARTHEST ** random.uniform(-0.7, 1, _STARTS)), len(x))
                most = np.where(step < 0, x // np.abs(step).clip(min=1), np.inf).min(1)
                x += np.outer(np.minimum(repeats, most) * (self.rates(x)[:, m] > 0), step)
        return x

    def _linearised(self, x: Floats, share: float, *others: Floats) -> tuple[Floats, ...]:
        """The drift and its Jacobian; and the rates, there and at other points."""
        nudges, size = share * (1 + x.T[..., None]), x.shape[1]
        found = self.rates(np.concatenate([x + nudges * np.eye(size)[:, None], [x, *others]]))
        toward = self.steps @ self.basis.T
        slopes = (found[:size] - found[size]) / nudges @ toward
        return found[size] @ toward, np.moveaxis(slopes, 0, -1) @ self.basis.T, found[size:]

    def plain(self, x: Floats) -> bool:
        """Whether the rates are linear, and every count that can rise is drawn back."""
        other = np.roll(x.reshape(-1, _STARTS, x.shape[1]), 1, 1).reshape(x.shape)
        far = np.stack([other, x + np.random.default_rng(0).uniform(0, 100, x.shape)])
        drift, jacobian, rates = self._linearised(x, 1, *far, *(x + far) / 2)
        here, halfway = rates[0], rates[3:]
        if (np.abs(here + rates[1:3] - 2 * halfway) > 2e-9 * halfway).any():
            return False
        stuck = (jacobian @ np.linalg.pinv(jacobian, 1e-12) @ drift[..., None])[..., 0] - drift
        growth, fastest = np.linalg.eigvals(jacobian).real.max(1), np.abs(jacobian).max((1, 2))
        return bool(
            (np.abs(stuck).max(1) <= 1e-9 * here.max(1)).all() and (growth <= 1e-9 * fastest).all()
        )

    def follow(self, x: Floats) -> Floats:
        """By implicit Euler steps, each point with its own length, which any stiffness allows."""
        identity, last = np.eye(len(self.basis)), np.zeros_like(x)
        haste, live = self.rates(x).max(1) + 1e-100, np.ones(len(x), bool)
        for _ in range(_MOST_STEPS):
            drift, jacobian, _ = self._linearised(x, 1e-7)
            slowest = 1e-13 * np.abs(jacobian).max((1, 2)) + 1e-100
            haste = np.maximum(haste, slowest)
            system = haste[:, None, None] * identity - jacobian
            # A step long enough to turn the determinant would run against an unstable direction.
            sound = np.linalg.slogdet(system)[0] > 0
            system[~sound] = identity
            step = np.linalg.solve(system, drift[..., None])[..., 0] @ self.basis
            change = (np.abs(step) / (1 + x)).max(1)
            good = live & sound & (change < 0.5) & (x + step > -1e-3).all(1)
            back = (step * last / (1 + x) ** 2).sum(1) < 0  # As across a threshold.
            x[good], last[good] = (x + step)[good].clip(min=0), step[good]
            live &= ~(good & (change < 1e-5) & (back | (haste <= slowest))) & (x.max(1) < ENDLESS)
            haste = np.where(
                live, haste * np.where(good & ~back, (3 * change).clip(0.03, 1), 4), haste
            )
            if not live.any():
                break
        return x
