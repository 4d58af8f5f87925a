"""Guess which states the probability will reach. A poor guess costs time, never accuracy.

Likelihood spreads from seed states, best first. A move multiplies it by

    min(1, forward / hypot(backward, distance / horizon)),

where `forward` and `backward` are the total rates along and against the move, and `distance` is
how far the path has come in that direction. That is exact for the tail of a birth and death
process at equilibrium, and for the Poisson tail of pure birth.
"""

import heapq
import math
from collections.abc import Callable

import numba
import numpy as np

from fsptorch.engine.operator import Floats, Mask
from fsptorch.fsp.lattice import UNEXPLORED, Counts, explore

_FIRST_CANDIDATES = 6000
_FIRST_DEPTH = 150
_MOST_CANDIDATES = 12  # Per state that may be chosen.


def predict(
    states: Counts,
    weight: Floats,
    closed: int,
    changes: Counts,
    rates: Callable[[Counts], Floats],
    horizon: float,
    most: int,
) -> Counts:
    """The seeds, and the states likely to be reached from them.

    Args:
        states: (state, species), distinct.
        weight: (state,), probability over the threshold of interest. Seeds are those above 1.
        closed: The first so many states are neither entered nor returned.
        changes: (move, species).
        rates: Gives the rates, (state, move), of any states.
        horizon: How long the probability has to spread.
        most: A limit on the states other than seeds.
    """
    directions = changes / (changes**2).sum(1, keepdims=True)
    overlap = changes @ directions.T
    edge = np.arange(closed, len(states))
    most += int((weight > 1).sum())
    target = np.full((len(states), len(changes)), UNEXPLORED, np.int32)
    known = np.empty((0, len(changes)))
    count, depth = max(_FIRST_CANDIDATES, most), _FIRST_DEPTH
    while True:
        states, _, found = explore(states, edge, changes, depth, count)
        found[: len(target)] = np.maximum(found[: len(target)], target)
        target = found
        known = np.concatenate([known, rates(states[len(known) :])])
        forward, backward = known @ overlap.clip(min=0), known @ -overlap.clip(max=0)
        forward[known == 0] = 0
        position = states @ directions.T / horizon
        chosen = _spread(target, forward, backward, position, weight, closed, most)
        edge = np.flatnonzero(chosen & (target == UNEXPLORED).any(1))
        if not len(edge) or len(states) - closed > _MOST_CANDIDATES * most:
            return states[chosen]
        count, depth = max(count, len(states) - closed), 2 * depth


@numba.njit(cache=True, nogil=True)
def _spread(
    target: Counts,
    forward: Floats,
    backward: Floats,
    position: Floats,
    weight: Floats,
    closed: int,
    most: int,
) -> Mask:
    """Dijkstra's search for the `most` likeliest states."""
    best, origin = np.ones(len(target)), np.arange(len(target))
    chosen = np.zeros(len(target), np.bool_)
    queue = [(0.0, 0)][:0]
    for i in range(len(weight)):
        if weight[i] > 1:
            best[i], chosen[i] = weight[i], True
            heapq.heappush(queue, (-weight[i], i))
    count = len(queue)
    while queue and count < most:
        likelihood, i = heapq.heappop(queue)
        if -likelihood < best[i]:
            continue
        count += not chosen[i]
        chosen[i] = True
        for r in range(target.shape[1]):
            j = target[i, r]
            if j >= closed and forward[i, r] > 0 and best[j] < best[i]:
                haste = max(position[j, r] - position[origin[i], r], 0.0)
                against = math.sqrt(backward[j, r] ** 2 + haste**2)
                # The slight loss on every move makes a limited search fill near states first.
                reached = best[i] * 0.999 * forward[i, r] / max(against, forward[i, r])
                if reached > best[j]:
                    best[j], origin[j] = reached, origin[i]
                    heapq.heappush(queue, (-reached, np.int64(j)))
    return chosen
