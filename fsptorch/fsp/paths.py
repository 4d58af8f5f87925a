"""The likeliest path to each state, by the theory of large deviations.

A step along an axis multiplies the likelihood by forward / against, or by 1 if that is less.
`forward` is the total rate along the step, and `against` is hypot(the rate back, the path's
distance in that direction / horizon). That is exact for the tail of a birth and death process at
equilibrium, and for the Poisson tail of pure birth.

A path also pays for running askew to the drift b: |u| |b| − u · b for its recent heading u, in the
metric of the noise. An axis that flips quickly, as a promoter does, can be let go instead, and the
path then moves only in its share of the time.

The axes are the species, except that a fast reversible reaction gets one of its own. Otherwise
its rates, which nearly cancel, would hide the slow ones that decide how far the counts go.
"""

import math

import numba
import numpy as np

from fsptorch.engine.operator import Floats, Ints
from fsptorch.fsp.lattice import UNEXPLORED, Counts

_ASKEW = 0.85  # Paths go by one move at a time, so the full price would overstate it.
_MEMORY = 0.85  # Of the heading, from one move to the next.
_LEVEL = 2.0  # Likelihoods within this factor are taken in any order,
_BETTER = 1.05  # and one has to grow by this factor to be passed on again.
_UP, _DOWN, _PLACE, _HEADING = range(4)  # What is known of a state on each axis.
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")


class Search:
    """Dijkstra's, on a list of states that grows.

    Args:
        changes: (move, species).
        weight: (state,), the likelihood of each of the first states.
        horizon: How long a path may take.

    Attributes:
        best: (state,), the likelihood of each.
        rates: (state, move).
    """

    def __init__(self, changes: Counts, weight: Floats, horizon: float) -> None:
        self.best, self.rates = weight, np.empty((0, len(changes)))
        self._changes, self._horizon = changes, horizon
        self._arrays: tuple[np.ndarray, ...]
        self._arrays = self.rates, np.empty((0, changes.shape[1], 4)), np.empty(0, np.int64)

    def extend(self, states: Counts, rates: Floats) -> None:
        """Add states. The first ones decide the axes."""
        old, size = len(self.rates), len(self.rates) + len(states)
        if not old:
            self._axes = _axes(self._changes, rates.sum(0))
            self._steps = (self._changes @ self._axes).round(6)
        if size > len(self._arrays[0]):
            self._arrays = tuple(_roomier(each[:old], 3 * size) for each in self._arrays)
        all_rates, known, origin = self._arrays
        all_rates[old:size], origin[old:size] = rates, np.arange(old, size)
        _describe(known[old:size], states, rates, self._axes, self._steps)
        self.rates = all_rates[:size]
        self.best = np.append(self.best, np.zeros(size - len(self.best)))

    def spread(self, target: Counts, first: int, active: Ints, floor: float) -> tuple[Ints, int]:
        """Pass likelihood on from the active states, down to the floor.

        The targets, (state, move), count the states from `first`.

        Returns:
            The states above the floor that are left unexplored, and the number of all above it.
        """
        arrays = *self._arrays, self._steps, self.best
        return _spread(target, first, *arrays, active, floor, self._horizon)


def _roomier(rows: np.ndarray, room: int) -> np.ndarray:
    result = np.empty((room, *rows.shape[1:]), rows.dtype)
    result[: len(rows)] = rows
    return result


def _axes(changes: Counts, rates: Floats) -> Floats:
    """(species, axis), which turns counts into places."""
    back = (changes[:, None] == -changes).all(2) @ rates
    pairs = np.argsort(-np.minimum(rates, back))[: np.count_nonzero(back * rates)]
    candidates = np.concatenate([changes[pairs], np.eye(changes.shape[1])])
    return np.linalg.inv(candidates[_independent(candidates)])


@_compiled
def _independent(vectors: Floats) -> Ints:
    """Those that are no combination of earlier ones."""
    rest, chosen = vectors.copy(), np.zeros(len(vectors), np.bool_)
    for i in range(len(rest)):
        size = (rest[i] ** 2).sum()
        chosen[i] = size > 1e-12
        for j in range(i + 1, len(rest) if chosen[i] else 0):
            rest[j] -= rest[i] * ((rest[i] * rest[j]).sum() / size)
    return np.flatnonzero(chosen)


@_compiled
def _describe(known: Floats, counts: Counts, rates: Floats, axes: Floats, steps: Floats) -> None:
    for i in range(len(known)):
        for k in range(axes.shape[1]):
            up = down = place = 0.0
            for r in range(len(steps)):
                up += rates[i, r] * max(steps[r, k], 0.0)
                down -= rates[i, r] * min(steps[r, k], 0.0)
            for s in range(len(axes)):
                place += counts[i, s] * axes[s, k]
            known[i, k, _UP], known[i, k, _DOWN] = up, down
            known[i, k, _PLACE], known[i, k, _HEADING] = place, 0.0


@_compiled
def _spread(
    target: Counts,
    first: int,
    rates: Floats,
    known: Floats,
    origin: Ints,
    steps: Floats,
    best: Floats,
    active: Ints,
    floor: float,
    horizon: float,
) -> tuple[Ints, int]:
    queued, queue = np.zeros(len(best), np.bool_), np.empty(len(best) + 1, np.int64)
    queued[active], queue[: len(active)] = True, active
    head, tail, waiting = 0, len(active), len(active)
    level, highest, passed = np.inf, 0.0, 0
    share, heading = np.empty(steps.shape[1]), np.empty(steps.shape[1])
    while waiting:
        i, head = queue[head], head + 1 if head < len(best) else 0
        if best[i] < level:  # It goes round, until all that wait are below the level.
            queue[tail], tail = i, tail + 1 if tail < len(best) else 0
            highest, passed = max(highest, best[i]), passed + 1
            if passed >= waiting:
                level, highest, passed = highest / _LEVEL, 0.0, 0
            continue
        queued[i], waiting, passed = False, waiting - 1, 0
        _shares(target, first, known, steps, i, share)
        for r in range(len(steps)):
            j = target[i, r] - first
            if j < 0 or not rates[i, r] or best[j] * _BETTER >= best[i]:
                continue
            chance = _chance(known, steps, share, heading, origin[i], i, r, j, horizon)
            # The slight loss on every move makes a limited search fill near states first.
            reached = 0.999 * best[i] * chance
            if reached > max(_BETTER * best[j], floor):
                best[j], origin[j] = reached, origin[i]
                for k in range(len(heading)):
                    known[j, k, _HEADING] = heading[k]
                if not queued[j]:
                    queued[j], queue[tail], waiting = True, j, waiting + 1
                    tail = tail + 1 if tail < len(best) else 0
    unexplored = (target[:, :1] == UNEXPLORED).sum(1) > 0  # There may be no move at all.
    return np.flatnonzero((best > floor) & unexplored), int((best > floor).sum())


@numba.njit(inline="always")
def _shares(
    target: Counts, first: int, known: Floats, steps: Floats, i: int, share: Floats
) -> None:
    """On each axis that turns back after one step, the share of the time spent at state i."""
    for k in range(len(share)):
        away = _DOWN if known[i, k, _UP] > known[i, k, _DOWN] else _UP
        back, share[k] = known[i, k, 1 - away], 1.0
        for r in range(len(steps) if back > known[i, k, away] else 0):
            j = target[i, r] - first
            if (
                j >= 0
                and steps[r, k] * (1 - 2 * away) < 0
                and known[j, k, away] >= known[j, k, 1 - away]
            ):
                share[k] = known[j, k, away] / (known[j, k, away] + back)


@numba.njit(inline="always")
def _chance(
    known: Floats,
    steps: Floats,
    share: Floats,
    heading: Floats,
    seed: int,
    i: int,
    r: int,
    j: int,
    horizon: float,
) -> float:
    """Of move r, from state i to j on a path from the seed. It also sets the new heading."""
    length, along, pull, spare, free, turns = 0.0, 0.0, 0.0, 0.0, 1.0, 0
    for k in range(len(share)):
        heading[k] = _MEMORY * known[i, k, _HEADING] + (1 - _MEMORY) * steps[r, k]
        turns += steps[r, k] != 0
        noise = known[i, k, _UP] + known[i, k, _DOWN]
        if noise > 0:
            u, drift, metric = (
                abs(heading[k]),
                abs(known[i, k, _UP] - known[i, k, _DOWN]),
                1 / noise,
            )
            length, along = length + u * u * metric, along + u * drift * metric
            if steps[r, k] or share[k] == 1:
                pull += drift * drift * metric
            else:
                spare, free = spare + drift * drift * metric, free * share[k]
    held = _kept(_ASKEW * (math.sqrt(length * (pull + spare)) - along))
    loose = _kept(_ASKEW * (math.sqrt(length * pull) - along)) if spare else 0.0
    for k in range(len(share)):
        # A move along several axes does not pay for a step that other moves take back.
        if steps[r, k] == 0 or (turns > 1 and steps[r, k] * heading[k] < 0):
            continue
        side = _DOWN if steps[r, k] < 0 else _UP
        haste = max((known[j, k, _PLACE] - known[seed, k, _PLACE]) * (1 - 2 * side), 0.0) / horizon
        odds = known[i, k, side] / (math.sqrt(known[j, k, 1 - side] ** 2 + haste**2) + 1e-300)
        odds = min(odds, _multiplying(known, seed, i, j, k, side, horizon))
        odds = odds if abs(steps[r, k]) == 1 else odds ** abs(steps[r, k])
        held, loose = held * min(odds, 1.0), loose * min(free * odds, 1.0)
    return max(held, loose)


@numba.njit(inline="always")
def _multiplying(
    known: Floats, seed: int, i: int, j: int, k: int, side: int, horizon: float
) -> float:
    """A population that grows at the rate s has a geometric tail past its mean at the horizon."""
    drift = known[i, k, side] - known[i, k, 1 - side]
    s = known[j, k, side] - known[j, k, 1 - side] - drift
    if s <= 0 or drift <= 0:
        return np.inf
    first = max(known[seed, k, side] - known[seed, k, 1 - side], s)
    s = max(s, (drift - first) / (1 + abs(known[i, k, _PLACE] - known[seed, k, _PLACE])))
    late = math.exp(-s * horizon)
    return 1 - drift / known[i, k, side] * late if drift * late > first else np.inf


@numba.njit(inline="always")
def _kept(askew: float) -> float:
    """About exp(−askew), but with the slower fall that single jumps allow."""
    half = max(askew, 0.0) / 2
    return 1 / (math.sqrt(1 + half**2) + half) ** 2
