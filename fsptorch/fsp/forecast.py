"""A low estimate of what a solve will need, from the linear noise approximation.

It is used only to refuse a hopeless model early, so it errs on the side of going on.
"""

import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from fsptorch.engine.operator import Floats
from fsptorch.fsp.lattice import Counts

Rates = Callable[[float, Floats], Floats]  # From the time ahead, and some states.
_MOST_EVALUATIONS = 1500
_RADIUS = 4.5  # In standard deviations. A real state set reaches beyond 6.


def forecast(
    state: Counts, changes: Counts, rates: Rates, duration: float
) -> Iterator[tuple[Floats, float, float]]:
    """Along the mean path from a state, yield the mean, the states and the work until then.

    A product moves probability by one reaction, so the work is at least states × distance.
    """
    from scipy.integrate import LSODA  # Slow to import, and seldom needed.

    size = len(state)
    probes = np.concatenate([np.zeros((1, size)), np.eye(size) / 2, -np.eye(size) / 2])

    def slope(ahead: float, y: Floats) -> Floats:
        rate = rates(ahead, (y[:size] + probes).clip(min=0))
        drift = rate @ changes
        spread = y[size:].reshape(size, size) @ (drift[1 : 1 + size] - drift[1 + size :])
        noise = (changes.T * rate[0]) @ changes
        return np.concatenate([drift[0], (spread + spread.T + noise).ravel()])

    path = LSODA(slope, 0, np.append(state, np.zeros(size**2)), duration, rtol=1e-3, atol=1e-2)
    work, states, stride = 0.0, 1.0, np.abs(changes).max(0).clip(min=1)
    while path.status == "running" and path.nfev < _MOST_EVALUATIONS:
        before = path.y[:size].copy()
        with warnings.catch_warnings(action="ignore"):
            path.step()
        if not np.isfinite(path.y).all():
            return
        mean, covariance = path.y[:size], path.y[size:].reshape(size, size)
        work += states * (np.abs(mean - before) / stride).max()
        states = _states(mean.clip(min=0) / stride, covariance / np.outer(stride, stride))
        yield mean, states, work


def _states(mean: Floats, covariance: Floats) -> float:
    """The volume of an ellipsoid, in those directions that are several states wide.

    A narrower one counts for less than its entropy, as if only its likeliest counts were kept.
    """
    # Near a saddle or a cycle the approximation overstates the spread, without bound.
    variance = covariance.diagonal().clip(min=1e-12)
    shrink = np.sqrt(np.minimum(1, np.maximum(mean, (mean / 3) ** 2) / variance))
    variances = np.linalg.eigvalsh(covariance * np.outer(shrink, shrink))
    axes = _RADIUS * np.sqrt(variances[variances > 4])
    narrow = (3 * np.sqrt(variances[(variances > 0.6) & (variances <= 4)])).prod()
    return float(math.pi ** (len(axes) / 2) / math.gamma(len(axes) / 2 + 1) * axes.prod() * narrow)
