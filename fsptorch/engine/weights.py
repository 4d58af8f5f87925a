"""Coefficients of the two series for exp(ρ (X − 1)), each accurate in relative terms.

    Chebyshev:      Σ_k (2 (k + 1) / ρ) e^{−ρ} I_{k+1}(ρ) U_k(X),  U_k of the second kind
    uniformization: Σ_k e^{−ρ} ρ^k / k! X^k

Relative accuracy matters because terms can grow by many orders while the weights fall.
"""

import math

import numba
import numpy as np

from fsptorch.engine.operator import Floats, Ints, Mask


@numba.njit(nogil=True, cache=True)
def series_weights(rho: Floats, chebyshev: Mask, terms: int) -> Floats:
    """The weights of terms 0 to `terms` for each ρ, as (ρ, term)."""
    weights = np.zeros((len(rho), terms + 1))
    for q in range(len(rho)):
        if rho[q] == 0:
            weights[q, 0] = 1.0
        elif chebyshev[q]:
            _bessel(rho[q], weights[q])
        else:
            _poisson(rho[q], weights[q])
    return weights


@numba.njit(nogil=True, cache=True)
def trim(weights: Floats, longest: Ints, share: float, factor: Floats) -> None:
    """Zero each weight below that share of the one in a later row, and scale the rest."""
    for q in range(len(weights)):
        own, other = weights[q], weights[longest[q]]
        for k in range(len(own)):
            own[k] = 0 if own[k] < max(share * other[k], 1e-305) else own[k] * factor[q]


@numba.njit(cache=True)
def _bessel(rho: float, weights: Floats) -> None:
    # Miller's backward recurrence for I_{k+1} / I_k; SciPy's `ive` costs as much as the solve.
    ratio = 0.0
    for k in range(int(math.sqrt(len(weights) ** 2 + 40 * rho)) + 10, 0, -1):
        ratio = rho / (2 * (k + 1) + rho * ratio)
        if k < len(weights):
            weights[k] = ratio * (k + 1) / k
    weights[0] = total = 1.0
    for k in range(1, len(weights)):
        weights[k] *= weights[k - 1]
        total += weights[k] * (k + 1)  # U_k(1) = k + 1, and the series is 1 at X = 1.
    for k in range(len(weights)):
        weights[k] /= total


@numba.njit(cache=True)
def _poisson(rho: float, weights: Floats) -> None:
    mode = int(rho)
    weights[mode] = total = 1.0
    for k in range(mode + 1, len(weights)):
        weights[k] = weights[k - 1] * (rho / k)
        total += weights[k]
    for k in range(mode, 0, -1):
        weights[k - 1] = weights[k] * (k / rho)
        total += weights[k - 1]
    for k in range(len(weights)):
        weights[k] /= total
