"""Guess which states the probability will reach. A poor guess costs time, never accuracy.

Likelihood spreads from seed states, best first. A move multiplies it by the smaller root q of

    against · q² − (forward + against + holding) · q + forward = 0,

where `forward` is the total rate along the move, and `against` is hypot(the rate back, the path's
distance in that direction / horizon). That is exact for the tail of a birth and death process at
equilibrium, and for the Poisson tail of pure birth. `holding` is the rate at which a path loses
likelihood by keeping other species away from where they drift: (√backward − √forward)² for each.
If those change quickly, it is cheaper to let them go, and move only in their share of the time.
"""

import heapq
import math
from collections.abc import Callable

import numba
import numpy as np

from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.fsp.lattice import UNEXPLORED, Counts, explore

_FIRST_CANDIDATES = 2500
_HOLDING = 0.3  # Paths go by one move at a time, so the full price would overstate it.
_FIRST_DEPTH = 150
_DEEPEST = 50_000  # It doubles with each round, and rounds can creep along a frontier.
_MOST_CANDIDATES = 12  # Per state that may be chosen.


def predict(
    states: Counts,
    weight: Floats,
    closed: int,
    centre: Counts,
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
        centre: The likeliest state.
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
    count, depth = max(_FIRST_CANDIDATES, len(states) // 2), _FIRST_DEPTH
    while True:
        states, _, found = explore(states, edge, changes, depth, count)
        found[: len(target)] = np.maximum(found[: len(target)], target)
        target = found
        known = np.concatenate([known, rates(states[len(known) :])])
        position = (states - centre).astype(np.float64) @ (directions.T / horizon)
        chosen, edge = _spread(target, known, overlap, position, weight, closed, most)
        if not len(edge) or len(states) - closed > _MOST_CANDIDATES * most or depth > _DEEPEST:
            return states[chosen]
        count, depth = max(count, len(states) - closed), 2 * depth


def completed(states: Counts, changes: Counts) -> Counts:
    """The states, each in all the forms of its promoters, unless that would double them.

    A form that is left at once holds little probability, but much can pass through it.
    """
    scarce = states.max(0) <= 2
    switches = changes[(changes[:, ~scarce] == 0).all(1) & (changes.sum(1) == 0)]
    found = explore(states, np.arange(len(states)), switches, 8, len(states))[0]
    return found if len(found) < 2 * len(states) else states


@numba.njit(cache=True, nogil=True)
def _spread(
    target: Counts,
    rates: Floats,
    overlap: Floats,
    position: Floats,
    weight: Floats,
    closed: int,
    most: int,
) -> tuple[Mask, Ints]:
    """Dijkstra's search for the `most` likeliest states, and those of them left unexplored."""
    moves = len(overlap)
    forward, backward, entry = np.zeros((3, len(target), moves))
    for i in range(len(target)):
        for q in range(moves):
            if target[i, q] >= 0:
                entry[target[i, q], q] = rates[i, q]
            for r in range(moves):
                forward[i, r] += rates[i, q] * max(overlap[q, r], 0.0)
                backward[i, r] -= rates[i, q] * min(overlap[q, r], 0.0)
    strain, edge = np.empty(moves), np.zeros(len(target), np.bool_)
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
        for r in range(moves):
            resisted = position[i, r] > 0 and backward[i, r] > forward[i, r]
            strain[r] = (
                (math.sqrt(backward[i, r]) - math.sqrt(forward[i, r])) ** 2 if resisted else 0
            )
        for r in range(moves):
            j = target[i, r]
            edge[i] |= j == UNEXPLORED
            if j >= closed and rates[i, r] > 0 and best[j] < best[i]:
                holding, share = 0.0, 1.0
                for q in range(moves):
                    if strain[q] and overlap[q, r] == 0:
                        holding += _HOLDING * strain[q]
                        share *= entry[i, q] / (entry[i, q] + backward[i, q])
                haste = max(position[j, r] - position[origin[i], r], 0.0)
                against = math.sqrt(backward[j, r] ** 2 + haste**2)
                total = forward[i, r] + against + holding
                root = math.sqrt(max(total**2 - 4 * forward[i, r] * against, 0.0))
                chance = max(
                    2 / (total + root), share / max(against, share * forward[i, r], 1e-300)
                )
                # The slight loss on every move makes a limited search fill near states first.
                reached = best[i] * 0.999 * forward[i, r] * chance
                if reached > best[j]:
                    best[j], origin[j] = reached, origin[i]
                    heapq.heappush(queue, (-reached, int(np.int64(j))))
    return chosen, np.flatnonzero(edge)
