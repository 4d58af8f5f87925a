"""Where to cut a series, and how long a step its rounding allows, from the sizes of its terms."""

import math

import numba
import numpy as np

from fsptorch.engine.kernels.recurrence import ROUND
from fsptorch.engine.operator import Floats, Ints, Mask


@numba.njit(nogil=True, cache=True)
def terms_needed(
    weights: Floats, sizes: Floats, done: Ints, chebyshev: Mask, tolerance: float
) -> Ints:
    """The term after which the rest of each member's series is negligible.

    Args:
        weights: (member, term).
        sizes: (member, term), relative to term 0. Those past `done` are overwritten by a forecast.
        done: (member,), the last term computed.
        chebyshev: (member,).
        tolerance: For the sum of the weighted sizes of the terms left out.
    """
    needed = np.empty_like(done)
    for m in range(len(done)):
        _forecast(sizes[m], done[m], chebyshev[m])
        # Uniformization takes many short steps, whose errors all have one sign.
        k, rest = weights.shape[1], 0.0
        while k > 1 and rest < tolerance * (1 if chebyshev[m] else 1e-4):
            k -= 1
            rest += weights[m, k] * sizes[m, k]
        needed[m] = ROUND * -(-k // ROUND)
    return needed


@numba.njit(cache=True)
def _forecast(sizes: Floats, done: int, chebyshev: bool) -> None:
    """Let later terms grow as the last few did. At first expect what a normal matrix gives."""
    now = before = 1e-300
    for back in range(min(done, ROUND // 2)):
        now, before = max(now, sizes[done - back]), max(before, sizes[done - back - ROUND // 2])
    growth = max(now / before, 1.0) ** (2 / ROUND)
    for k in range(done + 1, len(sizes)):
        now = min(now * growth, 1e260)
        sizes[k] = now if done else 1 + k * chebyshev


@numba.njit(nogil=True, cache=True)
def rounding(weights: Floats, sizes: Floats, done: Ints, limit: Floats) -> tuple[Floats, Floats]:
    """The factor by which each series magnified rounding, and a safe ρ for a Chebyshev step.

    At that ρ, weights of about exp(−k² / 2ρ) hold every term's growth under the limit.
    """
    factor, safe = np.zeros(len(done)), np.full(len(done), np.inf)
    for m in range(len(done)):
        tail = 0.0
        for k in range(weights.shape[1] - 1, -1, -1):
            tail += weights[m, k]
            if k <= done[m]:
                factor[m] += sizes[m, k] * tail
            if sizes[m, k] > limit[m] * (k + 1):
                excess = math.log(sizes[m, k] / (limit[m] * (k + 1)))
                safe[m] = min(safe[m], (k + 1) ** 2 / (2 * excess + 1e-300))
    return factor, safe
