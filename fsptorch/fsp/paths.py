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

A short-lived intermediate is seldom seen but often passed through. So a move into or out of one
has at least its odds against all the other moves.
"""

import math
from typing import Any

import numba
import numpy as np

from fsptorch.engine.compiled import compiled, uncounted
from fsptorch.engine.kernels.lanes import prefetch
from fsptorch.engine.operator import Floats, Ints
from fsptorch.fsp import agenda
from fsptorch.fsp.lattice import UNEXPLORED, Counts

_ASKEW = 0.85  # Paths go by one move at a time, so the full price would overstate it.
_MEMORY = 0.85  # Of the heading, from one move to the next.
_SOONER = 1.4  # The change in a rate that marks an intermediate.
_BETTER = 1.05  # A likelihood has to grow by this factor to be passed on again.
_FIRST_ROOM = 25_000  # Memory costs nothing until it is touched.
_FASTEST = 1e30  # Single precision keeps rates in cache, but needs a unit and this limit.
_UP, _DOWN, _PLACE, _HEADING = range(4)  # What is known of a state on each axis,
_METRIC, _DRIFT, _SHARE = range(3)  # and, before the heading, of the one that is being left.


class Search:
    """Dijkstra's, on a list of states that grows.

    Args:
        changes: (move, species).
        weight: (state,), the likelihood of each of the first states.
        horizon: How long a path may take.
        room: How many states are expected.

    Attributes:
        best: (state,), the likelihood of each.
        rates: (state, move), in single precision.
        horizon: In the same unit of time as those.
    """

    def __init__(self, changes: Counts, weight: Floats, horizon: float, room: int) -> None:
        self.best, self.rates = weight, np.empty((0, len(changes)), np.float32)
        self._changes, self.horizon, self._room = changes, horizon, room

    def extend(self, states: Counts, rates: Floats) -> None:
        """Add states. The first ones decide the axes and the unit."""
        old, size = len(self.rates), len(self.rates) + len(states)
        if not old:
            self._axes, self._steps = _frame(self._changes, np.ones(len(rates)) @ rates)
            self._unit = 1 / (rates.max(initial=0) + 1 / self.horizon)
            self.horizon /= self._unit
            known = np.empty((0, self._steps.shape[1], 4), np.float32)
            self._arrays: tuple[Any, ...] = self.rates, known, np.empty(0, np.int32), self.best
        if size > len(self._arrays[0]):
            room = max(2 * size, self._room, _FIRST_ROOM)
            self._arrays = tuple(_roomier(each[: len(self.best)], room) for each in self._arrays)
            self._agenda = agenda.empty(room)
        frame = self._axes, self._steps, self._unit
        _describe(*self._arrays, old, len(self.best), states, rates, *frame)
        self.rates, self.best = self._arrays[0][:size], self._arrays[3][:size]

    def spread(self, target: Counts, active: Ints, floor: float) -> tuple[Ints, int]:
        """Pass likelihood on from the active states, down to the floor.

        Returns:
            The states above the floor that are left unexplored, and how many rose above it.
        """
        arrays = *self._arrays[:3], self._steps, self.best
        edge = np.empty(len(self.best), np.int64)
        work = self._agenda, edge, np.empty((self._steps.shape[1], 4))
        unexplored, risen = _spread(target, *arrays, work, active, floor, self.horizon)
        return edge[:unexplored], risen


def _roomier(rows: np.ndarray, room: int) -> np.ndarray:
    result = np.empty((room, *rows.shape[1:]), rows.dtype)
    result[: len(rows)] = rows
    return result


def _frame(changes: Counts, rates: Floats) -> tuple[Floats, Floats]:
    """(species, axis), which turns counts into places; and (move, axis), the steps.

    A conserved total is no axis.
    """
    axes = _axes(changes, rates)
    steps = (changes @ axes).round(6)
    moving = steps.any(0)
    return axes.compress(moving, 1), steps.compress(moving, 1)


@compiled
def _axes(changes: Counts, rates: Floats) -> Floats:
    """Each reversible move, fastest first, takes the place of the last species that it can."""
    size, speed = changes.shape[1], np.zeros(len(changes))
    for r in range(len(changes)):
        for q in range(len(changes)):
            if not (changes[r] + changes[q]).any():
                speed[r] = min(speed[r] + rates[q], rates[r])
    axes, taken = np.eye(size), np.zeros(size, np.bool_)
    while speed.any():
        r, step, own = int(speed.argmax()), np.zeros(size), -1
        speed[r] = 0
        for k in range(size):
            for s in range(size):
                step[k] += changes[r, s] * axes[s, k]
            own = k if abs(step[k]) > 1e-6 and not taken[k] else own
        for s in range(size if own >= 0 else 0):  # A pivot of Gauss and Jordan's.
            pivot, taken[own] = axes[s, own] / step[own], True
            for k in range(size):
                axes[s, k] = pivot if k == own else axes[s, k] - pivot * step[k]
    return axes


@compiled
def _describe(
    all_rates: Floats,
    known: Floats,
    origin: Counts,
    best: Floats,
    old: int,
    weighted: int,
    counts: Counts,
    rates: Floats,
    axes: Floats,
    steps: Floats,
    unit: float,
) -> None:
    """Enter new states after the old ones. The first so many already have their likelihood."""
    best[weighted : old + len(counts)] = 0
    rise, fall = np.maximum(steps, 0), np.maximum(-steps, 0)
    for n in range(len(counts)):
        i = np.uint64(old + n)
        origin[i] = i
        for r in range(len(steps)):
            all_rates[i, r] = min(rates[n, r] * unit, _FASTEST)
        for k in range(axes.shape[1]):
            up = down = place = 0.0
            for r in range(len(steps)):
                up, down = up + all_rates[i, r] * rise[r, k], down + all_rates[i, r] * fall[r, k]
            for s in range(len(axes)):
                place += counts[n, s] * axes[s, k]
            known[i, k, _UP], known[i, k, _DOWN] = up, down
            known[i, k, _PLACE], known[i, k, _HEADING] = place, 0.0


@uncounted
def _spread(
    target: Counts,
    rates: Floats,
    known: Floats,
    origin: Counts,
    steps: Floats,
    best: Floats,
    work: Any,
    active: Ints,
    floor: float,
    horizon: float,
) -> tuple[int, int]:
    waiting, edge, here = work
    level = unexplored = risen = 0
    for n in range(len(active) if len(steps) else 0):
        level = max(level, agenda.put(waiting, active[n], best[active[n]]))
    while level:
        following = agenda.take(waiting, level)
        if following < 0:
            level -= 1
            continue
        i = np.uint64(following)
        _foresee(target, rates, known, best, agenda.upcoming(waiting, level))
        _survey(target, known, steps, i, here)
        for r in range(len(steps)):
            j = np.uint64(target[i, r])
            if target[i, r] < 0 or not rates[i, r] or best[j] * _BETTER >= best[i]:
                continue
            # The slight loss on every move makes a limited search fill near states first.
            reached, least = 0.999 * best[i], max(_BETTER * best[j], floor)
            seed = np.uint64(origin[i])
            chance = _chance(known, steps, here, seed, i, r, j, horizon, least / reached)
            reached *= max(chance, _in_passing(rates, known, seed, i, r, j, horizon))
            if reached > least:
                new = best[j] <= floor
                best[j], origin[j], risen = reached, origin[i], risen + new
                for k in range(len(here)):
                    known[j, k, _HEADING] = here[k, _HEADING]
                if target[j, 0] != UNEXPLORED:
                    agenda.put(waiting, np.int64(j), reached)
                elif new:
                    edge[unexplored], unexplored = j, unexplored + 1
    return unexplored, risen


@numba.njit(inline="always")
def _foresee(target: Counts, rates: Floats, known: Floats, best: Floats, states: Any) -> None:
    """The order is not that of memory, so what the next two states need is asked for early."""
    soon, later = states
    prefetch(target, later)
    prefetch(rates, later)
    prefetch(known, later)
    for r in range(target.shape[1]):
        prefetch(target, target[soon, r])
        prefetch(best, target[soon, r])
        prefetch(known, target[soon, r])


@numba.njit(inline="always")
def _survey(target: Counts, known: Floats, steps: Floats, i: int, here: Floats) -> None:
    """What all moves from state i have in common.

    On an axis that turns back after one step, the share is that of the time spent at this state.
    """
    for k in range(len(here)):
        up, down = known[i, k, _UP], known[i, k, _DOWN]
        here[k, _METRIC] = 1 / (up + down) if up + down > 0 else 0.0
        here[k, _DRIFT], here[k, _SHARE] = abs(up - down), 1.0
        away, toward = np.uint64(up > down), np.uint64(up <= down)
        for r in range(len(steps) if up != down else 0):
            j = np.uint64(target[i, r])
            if (
                steps[r, k] * (up - down) > 0
                and target[i, r] >= 0
                and known[j, k, away] >= known[j, k, toward]
            ):
                here[k, _SHARE] = known[j, k, away] / (known[j, k, away] + max(up, down))


@numba.njit(inline="always")
def _chance(
    known: Floats,
    steps: Floats,
    here: Floats,
    seed: int,
    i: int,
    r: int,
    j: int,
    horizon: float,
    least: float,
) -> float:
    """Of move r, from state i to j on a path from the seed, if it can be above the least.

    It also sets the new heading.
    """
    turns, free, held, loose = 0, 1.0, 1.0, 1.0
    for k in range(len(here)):
        here[k, _HEADING] = _MEMORY * known[i, k, _HEADING] + (1 - _MEMORY) * steps[r, k]
        turns, free = turns + (steps[r, k] != 0), free * (1 if steps[r, k] else here[k, _SHARE])
    for k in range(len(here)):
        # A move along several axes does not pay for a step that other moves take back.
        if steps[r, k] == 0 or (turns > 1 and steps[r, k] * here[k, _HEADING] < 0):
            continue
        side = _DOWN if steps[r, k] < 0 else _UP
        haste = max((known[j, k, _PLACE] - known[seed, k, _PLACE]) * (1 - 2 * side), 0.0) / horizon
        back = np.float64(known[j, k, 1 - side])
        odds = known[i, k, side] / (math.sqrt(back**2 + haste**2) + 1e-300)
        odds = min(odds, _multiplying(known, seed, i, j, k, side, horizon))
        odds = odds if abs(steps[r, k]) == 1 else odds ** abs(steps[r, k])
        held, loose = held * min(odds, 1.0), loose * min(free * odds, 1.0)
    if held <= least:
        return 0.0
    length, along, pull, spare = 0.0, 0.0, 0.0, 0.0
    for k in range(len(here)):
        u, drift, metric = abs(here[k, _HEADING]), here[k, _DRIFT], here[k, _METRIC]
        length, along = length + u * u * metric, along + u * drift * metric
        if steps[r, k] or here[k, _SHARE] == 1:
            pull += drift * drift * metric
        else:
            spare += drift * drift * metric
    held *= _kept(_ASKEW * (math.sqrt(length * (pull + spare)) - along))
    return max(held, loose * _kept(_ASKEW * (math.sqrt(length * pull) - along))) if spare else held


@numba.njit(inline="always")
def _in_passing(
    rates: Floats, known: Floats, seed: int, i: int, r: int, j: int, horizon: float
) -> float:
    """The odds of the move, if the next comes much sooner, or it uses up what it needs. Else 0."""
    leaving = later = distance = 0.0
    for q in range(rates.shape[1]):
        leaving, later = leaving + rates[i, q], later + rates[j, q]
    if later < _SOONER * leaving and rates[j, r] * _SOONER > rates[i, r]:
        return 0.0
    for k in range(known.shape[1]):
        distance = max(distance, abs(known[j, k, _PLACE] - known[seed, k, _PLACE]))
    against = math.sqrt((leaving - rates[i, r]) ** 2 + (distance / horizon) ** 2)
    return min(rates[i, r] / against, 1.0)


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
    return (math.sqrt(1 + half**2) - half) ** 2
