"""Where to cut a series, and how long a step its rounding allows, from the sizes of its terms."""

import math

import numpy as np

from fsptorch.engine.compiled import compiled
from fsptorch.engine.kernels.recurrence import ROUND
from fsptorch.engine.operator import Floats, Ints

_WINDOW = 18  # Terms over which growth is measured,
_STEEP = 2.5  # and the factor that no power of k gives.


@compiled
def terms_needed(
    weights: Floats, sizes: Floats, done: Ints, beta: Floats, tolerance: float
) -> Ints:
    """The term after which the rest of each member's series is negligible.

    Args:
        weights: (member, term).
        sizes: (member, term), relative to term 0. Those past `done` are overwritten by a forecast.
        done: (member,), the last term computed.
        beta: (member,), as in `weights`.
        tolerance: For the sum of the weighted sizes of the terms left out.
    """
    needed = np.empty_like(done)
    for m in range(len(done)):
        _forecast(sizes[m], done[m], beta[m])
        # Toward uniformization, the errors of all steps have one sign.
        k, rest, allowed = weights.shape[1], 0.0, tolerance * 1e-4 ** ((1 - beta[m]) ** 2)
        while k > 1 and rest < allowed:
            k -= 1
            rest += weights[m, k] * sizes[m, k]
        needed[m] = ROUND * -(-k // ROUND)
    return needed


@compiled
def _forecast(sizes: Floats, done: int, beta: float) -> None:
    """Let later terms grow as the last few did. At first expect what a normal matrix gives."""
    now = before = 1e-300
    for back in range(min(done, ROUND // 2)):
        now, before = max(now, sizes[done - back]), max(before, sizes[done - back - ROUND // 2])
    growth = max(now / before, 1.0) ** (2 / ROUND)
    for k in range(done + 1, len(sizes)):
        now = min(now * growth, 1e260)
        sizes[k] = now if done else 1 + beta * sizes[k - 1]


@compiled
def rounding(
    weights: Floats, sizes: Floats, done: Ints, limit: Floats, damping: Floats
) -> tuple[Floats, Floats, Floats]:
    """How the terms of each series grew, given the damping θ that it had.

    Returns:
        The factor by which it magnified rounding; a safe ρ without damping, at which weights of
        about exp(−k² / 2ρ) hold every term under the limit; and the steepest growth in a term
        without damping, or 0 if none was seen.
    """
    factor, safe, rate = np.zeros(len(done)), np.full(len(done), np.inf), np.zeros(len(done))
    for m in range(len(done)):
        tail, steepest = 0.0, _STEEP
        for k in range(weights.shape[1] - 1, -1, -1):
            tail += weights[m, k]
            if k <= done[m]:
                factor[m] += sizes[m, k] * tail
            if _WINDOW <= k <= done[m] and sizes[m, k] > 30 * min(k, 1 / (damping[m] + 1e-9)):
                steepest = max(steepest, min(sizes[m, k], 1e300) / sizes[m, k - _WINDOW])
            if sizes[m, k] > limit[m] * (k + 1):
                excess = math.log(sizes[m, k] / (limit[m] * (k + 1))) + damping[m] * k
                safe[m] = min(safe[m], (k + 1) ** 2 / (2 * excess + 1e-300))
        if steepest > _STEEP:
            rate[m] = damping[m] + math.log(steepest) / _WINDOW
    return factor, safe, rate
