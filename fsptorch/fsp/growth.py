"""Guess which states the probability will reach. A poor guess costs time, never accuracy.

The likeliest paths (`paths`) mark out generous candidates. A few Gauss–Seidel sweeps then estimate
the traffic through each, which is what would leak if it were left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints
from fsptorch.fsp import paths
from fsptorch.fsp.lattice import Counts, Lattice

_FEWEST = 300  # States to explore in a round,
_ROUND = 10  # or this times the root of those reached, which weighs its Python against its waste.
_MOST_CANDIDATES = 12  # Per state that may be chosen.
_MOST_NUMBERS = 2 * 10**7  # Candidates × (moves + species), which bounds the memory.
_GENEROUS = 1e5  # Paths this much less likely than the allowed leak are followed,
_FROM_HALO = 1e4  # or this much if they start from a halo, since they are shorter.
_SWEEPS = 12  # Between two looks at how many states are busy.
_MOST_LOOKS = 10
_WORTH_SWEEPS = 1500  # With fewer states than this, it is cheaper to take
_UNSWEPT = 100.0  # this margin.


@dataclass(frozen=True)
class Guess:
    """Where the probability starts, and how it moves.

    Attributes:
        states: (state, species), distinct.
        closed: The first so many states are neither entered nor returned.
        changes: (move, species).
        rates: Gives the rates, (state, move), of any states.
        horizon: How long the probability has to spread.
        most: A limit on the states other than seeds.
    """

    states: Counts
    closed: int
    changes: Counts
    rates: Callable[[Counts], Floats]
    horizon: float
    most: int

    def likely(self, weight: Floats) -> Counts:
        """The states whose weight passes 1, given that of each open state."""
        lattice, _, best = self._follow(weight)
        return lattice.states[best > 0]

    def needed(self, weight: Floats) -> Counts:
        """The states outside which about 1 would leak, given what starts in each open state."""
        weight, margin = weight.clip(max=1e280), _FROM_HALO if self.closed else _GENEROUS
        lattice, search, best = self._follow(margin * weight)
        rows = np.flatnonzero(best > 0)
        rates = search.rates.take(rows, 0)
        exits = rates @ np.ones(rates.shape[1]) + 1 / search.horizon
        traffic = best[rows] / margin
        if not self.closed:  # All the time is spent somewhere.
            traffic *= search.horizon * (weight.sum() / (traffic / exits).sum())
        if len(rows) > _WORTH_SWEEPS:
            source = np.pad(weight, (0, len(best) - len(weight)))[rows]
            _sweep(*_inflows(lattice.target, rows, rates, exits), source, traffic)
        else:
            traffic *= _UNSWEPT
        order = np.argsort(traffic)
        return lattice.states.take(rows[order[traffic[order].cumsum() > 1]], 0)

    def _follow(self, weight: Floats) -> tuple[Lattice, paths.Search, Floats]:
        """The lattice, the search, and the likelihood of each open state if it passes."""
        seeds = edge = np.flatnonzero(weight > 1)
        count, floor, reached, most = 0, 1.0, len(seeds), self.most + len(seeds)
        lattice = Lattice(self.states, self.changes, 8 * _FEWEST + len(self.states), self.closed)
        room = min(_MOST_CANDIDATES * most, _MOST_NUMBERS // (1 + sum(self.changes.shape)))
        search = paths.Search(self.changes, weight, self.horizon, min(2 * len(self.states), room))
        while True:
            count = max(count, _FEWEST, int(_ROUND * reached**0.5))
            lattice.explore(edge, count, count)
            new = lattice.states[len(search.rates) :]
            search.extend(new, self.rates(new))
            edge, risen = search.spread(lattice.target, edge, floor)
            if (reached := reached + risen) > most:
                floor, reached = np.partition(search.best, -most)[-most], most
                edge = edge[search.best[edge] > floor]
            if not len(edge) or len(search.best) - len(weight) > room:
                break
            # States are explored before it is known which are wanted, so rounds that waste shrink.
            count = int(1.25 * count * (risen / max(len(new), 1)) ** 0.7)
        best = search.best * (search.best > floor)
        best[seeds] = search.best[seeds]
        return lattice, search, best


def completed(states: Counts, changes: Counts) -> Counts:
    """The states, each in all the forms of its promoters, unless that would double them.

    A form that is left at once holds little probability, but much can pass through it.
    """
    scarce = states.max(0) <= 2
    lattice = Lattice(states, changes[(changes[:, ~scarce] == 0).all(1) & (changes.sum(1) == 0)])
    lattice.explore(np.arange(len(states)), 8, len(states))
    return lattice.states if len(lattice.states) < 2 * len(states) else states


@compiled
def _inflows(target: Counts, rows: Ints, rates: Floats, exits: Floats) -> tuple[Any, Any]:
    """For those rows and each move, which of them it comes from, and its share of that traffic."""
    place = np.full(len(target) + 2, -1, np.int32)  # The last two are for no state at all.
    place[rows] = np.arange(len(rows))
    origin, share = np.zeros(rates.shape, np.uint32), np.zeros(rates.shape, np.float32)
    for i in range(len(rows)):
        for r in range(rates.shape[1]):
            j = place[target[rows[i], r]]
            if j >= 0:
                origin[j, r], share[j, r] = i, rates[i, r] / exits[i]
    return origin, share


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _sweep(origin: Ints, share: Floats, source: Floats, traffic: Floats) -> None:
    """Give each state the traffic that reaches it, outward and back again."""
    busy = np.inf
    for look in range(_MOST_LOOKS):
        for turn in range(_SWEEPS):
            for k in range(len(origin)):
                j = np.uint64(len(origin) - 1 - k if turn % 2 else k)
                total = source[j]
                for r in range(origin.shape[1]):
                    total += share[j, r] * traffic[origin[j, r]]
                traffic[j] = total
        before, busy = busy, (traffic > 1e-3).sum()
        if look > 1 and abs(busy - before) < 0.015 * busy:
            break
