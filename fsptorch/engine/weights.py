"""Coefficients of the series for exp(ρ (X − 1)), each accurate in relative terms.

The terms are u_{k+1} = (1 + β) X u_k − β u_{k−1}, and with x = 2 ρ √β / (1 + β) their weights are

    (2 (k + 1) / x) e^{−ρ} I_{k+1}(x) / √β^k.

At β = 1 that is Chebyshev's series of the second kind, and at β = 0 Poisson's law: uniformization.
Relative accuracy matters because terms can grow by many orders while the weights fall.
"""

import math

import numpy as np

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints


@compiled
def series_weights(rho: Floats, beta: Floats, terms: Ints) -> Floats:
    """For each ρ and its β, the weights of terms 0 to its number of terms, as (ρ, term)."""
    weights = np.zeros((len(rho), terms.max() + 1))
    for q in range(len(rho)):
        _weigh(rho[q], beta[q], weights[q, : terms[q] + 1])
    return weights


@compiled
def trim(weights: Floats, longest: Ints, share: float, factor: Floats) -> None:
    """Zero each weight below that share of the one in a later row, and scale the rest."""
    for q in range(len(weights)):
        own, other = weights[q], weights[longest[q]]
        for k in range(len(own)):
            own[k] = 0 if own[k] < max(share * other[k], 1e-305) else own[k] * factor[q]


@compiled
def _weigh(rho: float, beta: float, weights: Floats) -> None:
    # Miller's backward recurrence gives each weight over the one before. SciPy's `ive` costs as
    # much as the solve.
    y, ratio, mode = rho / (1 + beta), 0.0, 0
    for k in range(int(math.sqrt(len(weights) ** 2 + 40 * beta * rho)) + 10, 0, -1):
        ratio = y / (k + 1 + y * beta * ratio)
        if k < len(weights):
            weights[k] = ratio * (k + 1) / k
            mode = k if not mode and weights[k] > 1 else mode
    weight = 1.0  # From the largest outward, so that none overflows.
    for k in range(mode, 0, -1):
        weights[k], weight = weight, weight / weights[k]
    weights[0] = weight
    term = total = 0.0
    for k in range(len(weights)):
        if k > mode:
            weights[k] *= weights[k - 1] * (weights[k - 1] > 1e-290)
        term = 1 + beta * term  # At X = 1, where the series is 1.
        total += weights[k] * term
    weights *= 1 / total
