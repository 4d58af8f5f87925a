"""Choose several experiments. A design may be chosen more than once."""

from dataclasses import replace
from itertools import chain, combinations_with_replacement
from math import comb

import numpy as np
import torch
from torch import Tensor

from fsptorch.design.objective import CHUNK, Objective
from fsptorch.engine.operator import Ints

_MOST_SETS = 2_000_000  # That are listed, in order to prove a set the best.
_MOST_SCORED = 3_000_000  # Sets × samples scored during that proof.
_ROUND = 10_000  # Sets × samples scored between two bounds.


def greedy(objective: Objective, count: int) -> tuple[Objective, Ints]:
    """Add, each time, the design that helps most given those already chosen."""
    chosen = np.empty(0, np.int64)
    for _ in range(count):
        sets = _extended(objective, chosen)
        objective = objective.sighted(sets)
        chosen = sets[int(objective.scores(sets).argmax())]
    return objective, chosen


def simultaneous(objective: Objective, count: int) -> tuple[Objective, Ints, bool]:
    """The best set found, and whether every other set was ruled out."""
    objective, start = greedy(objective, count)
    # Another set may inform a direction that the greedy one leaves blind.
    for blind in range(min(objective.hopeless, objective.blind), objective.blind + 1):
        keener = replace(objective, blind=blind)
        chosen, proven = _best_from(keener, start)
        if keener.sighted(chosen[None]).blind <= blind:
            break
    return keener, np.sort(chosen), proven


def _extended(objective: Objective, chosen: Ints) -> Ints:
    """The chosen designs with each design in turn."""
    singles = objective.singles
    return np.concatenate([np.tile(chosen, (len(singles), 1)), singles], 1)


def _best_from(objective: Objective, chosen: Ints) -> tuple[Ints, bool]:
    designs, count = len(objective.singles), len(chosen)
    if comb(designs + count - 1, count) > _MOST_SETS:
        return _exchange(objective, chosen), False
    every = chain.from_iterable(combinations_with_replacement(range(designs), count))
    chosen, proven = _branch_and_bound(
        objective, np.fromiter(every, np.int64).reshape(-1, count), chosen
    )
    return chosen if proven else _exchange(objective, chosen), proven


def _exchange(objective: Objective, chosen: Ints) -> Ints:
    """Swap one design at a time for the best in its place, until no swap helps."""
    best, unchanged = objective.scores(chosen[None])[0], 0
    while unchanged < len(chosen):
        sets = _extended(objective, chosen[1:])
        score, index = objective.scores(sets).max(0)
        if score > best:
            chosen, best, unchanged = sets[int(index)], score, 1
        else:
            chosen, unchanged = np.roll(chosen, -1), unchanged + 1
    return chosen


def _branch_and_bound(objective: Objective, sets: Ints, chosen: Ints) -> tuple[Ints, bool]:
    """Score the sets with the highest bounds, and bound the rest again, until none is left."""
    samples = len(objective.base)
    best, pivot = objective.scores(chosen[None])[0], chosen
    bounds = best.new_full((len(sets),), torch.inf)
    for _ in range(_MOST_SCORED // max(_ROUND, samples)):
        bounds = torch.fmin(bounds, _upper_bounds(objective, pivot, sets))
        order = bounds.topk(min(len(sets), max(_ROUND // samples, 1))).indices
        tried = sets[order.cpu().numpy()]
        score, index = objective.scores(tried).max(0)
        pivot = tried[int(index) if score > best else 0]
        if score > best:
            best, chosen = score, pivot
        bounds[order] = -torch.inf
        left = bounds > best
        sets, bounds = sets[left.cpu().numpy()], bounds[left]
        if not len(sets):
            return chosen, True
    return chosen, False


@torch.inference_mode(False)
def _upper_bounds(objective: Objective, pivot: Ints, sets: Ints) -> Tensor:
    """The merit is concave in F, so its tangent at a set lies above it, and is a sum by design."""
    if objective.blind:  # Leaving out eigenvalues spoils concavity.
        return objective.base.new_full((len(sets),), torch.inf)
    with torch.enable_grad():
        at = (objective.total(pivot[None]) + objective.ridge).requires_grad_()
        merit = objective.merit_of(at)
        (slope,) = torch.autograd.grad(merit.sum(), at)
    worth = torch.einsum("sij,sdij->sd", slope[:, 0], objective.information)
    offset = merit.detach() - worth[:, pivot].sum(1, keepdim=True)
    if objective.criterion.average == "default":  # A mean of sums is the sum of the means.
        worth, offset = worth.mean(0, keepdim=True), offset.mean(0, keepdim=True)
    parts = np.array_split(sets, 1 + sets.size * len(worth) // CHUNK)
    return torch.cat([objective.criterion.score(offset + worth[:, part].sum(2)) for part in parts])
