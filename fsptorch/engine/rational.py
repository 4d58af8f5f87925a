"""exp(hA) z as a polynomial in R = (I − γA)⁻¹, whose degree does not depend on the fastest rate.

R has its real spectrum in (0, 1], and exp(hA) = f(R) with f(r) = exp((h / γ)(1 − 1 / r)). About
thirty terms of f's Chebyshev series serve any stiffness, and f(0) = 0 makes the step L-stable.
What limits a step is how far z travels: then the terms grow, as they do in `series`.

The terms cancel, which leaves in each row a noise in proportion to that row's largest term. For a
finer tolerance than that, a step must be so short that each row stands well above its own noise.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine import kernels
from fsptorch.engine.collocation import Radau
from fsptorch.engine.compiled import compiled
from fsptorch.engine.integrator import (
    ROUNDING,
    Offer,
    Outcome,
    Outlook,
    Request,
    Stepper,
)
from fsptorch.engine.kernels import UsesKernel
from fsptorch.engine.kernels.resolvent import ROUND, Resolvent, Series
from fsptorch.engine.operator import Floats, Ints

_USUAL_TERMS = 38
_MOST_TERMS = 96
_TIME_RATIO = 25  # One series serves times this far apart.
_FINEST = 1e-13  # To which the series is summed.
_CLEARANCE = 1e-3  # Below that, the least share of a row's largest term that its result must keep.
_SMALL = 300  # Rows in all. A failed step on so few costs too little to wait.
_OUTPUT = 0.1  # The cost of one more output, in products for each term.
_RISK = 2.7  # On the cost, since its steps fail more often than explicit ones.
_CYCLES = 2.0  # And more so where the explicit terms grow, as its own then do.
_TRAVEL = 6.0  # A step may last as long as z lately took to move by this many widths.


@dataclass(frozen=True)
class ShiftInvert(UsesKernel, Stepper):
    """An implicit method on a banded factorisation, for stiff models and long waits."""

    def varying(self, dense: bool) -> tuple[Stepper, ...]:
        """Collocation, on the same kind of factors."""
        return (Radau(self.kernel, dense),)

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """A step as long as z's pace suggests, within what has been seen to work."""
        first = np.where(outlook.ahead > 0, outlook.ahead, np.inf).min(1)
        pace = np.fmin(_TRAVEL * outlook.calm, _TIME_RATIO * first)
        pace = np.minimum(pace, outlook.known_reach)
        # A positive bound on the spectrum has to stay far from the pole of R.
        span = outlook.span(np.minimum(pace, 1 / np.maximum(outlook.spectrum[1], 1e-300)))
        # With a rival, wait until z's pace is known, and seek no ordering for a lost cause.
        small = outlook.operator.size * len(span) < _SMALL
        wanted = np.isinf(rival) | ~np.isnan(outlook.calm) | small
        if wanted.any():
            wanted &= (
                rival > Offer(span, self._cost(outlook, span, outlook.operator.least_band)).price
            )
        if not wanted.any():
            return Offer(span, np.full(len(span), np.inf))
        cost = self._cost(outlook, span, outlook.operator.envelope.width)
        return Offer(span, np.where(wanted, cost, np.inf))

    def _cost(self, outlook: Outlook, span: Floats, band: float) -> Floats:
        body = kernels.resolvent(self.kernel, outlook.operator.table.device)
        factorise, solve, size = body.costs(outlook.operator, len(span), band)
        if size * len(span) > outlook.room / 2:
            return np.full(len(span), np.inf)
        sharing = np.bincount(outlook.matrix)[outlook.matrix]
        cost = factorise / np.sqrt(sharing) + _USUAL_TERMS * (
            solve + _OUTPUT * outlook.outputs(span)
        )
        return (_RISK + _CYCLES * outlook.growth**2) * cost

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """One step."""
        return self.offer(outlook, np.full(len(rho), np.inf)).cost

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        offsets, owner, longest = request.offsets, request.owner, request.offsets[request.last]
        shortest = np.minimum.reduceat(np.where(offsets > 0, offsets, np.inf), request.begin[:-1])
        ideal = np.where(
            longest > 0, np.minimum(shortest, longest) ** 0.4 * longest**0.6 / 24, 1e-200
        )
        # Round values let members with one matrix share its factors.
        keys = request.matrix * 8192 + (2 * np.log2(ideal)).round().astype(np.int64) + 4096
        keys, factor = _different(keys)
        gamma = 2.0 ** ((keys % 8192 - 4096) / 2)

        z, envelope = request.z, request.operator.envelope
        body = kernels.resolvent(self.kernel, z.device)
        resolvent = body(request.operator.banded, keys // 8192, gamma)
        start = z.index_select(1, torch.from_numpy(envelope.order).to(z.device))
        terms, ahead = z.new_zeros(len(z), 2, *z.shape[1:]), torch.empty_like(z)
        # Column 0 runs one factor of R ahead, as `solve` wants, so it is weighted by f / r.
        resolvent.solve(factor, start, ahead)
        terms[:, 0], terms[:, 0, :, 0] = start, ahead[..., 0]
        weights, result = (
            _weights(offsets / gamma[factor][owner]),
            z.new_empty(len(owner), *z.shape[1:]),
        )
        job = Series(factor, request.begin, weights, terms, envelope.order, result)
        done, growth = _sum(resolvent, job, z, request.tolerance)

        if not offsets.all():
            result[np.flatnonzero(offsets == 0)] = z[owner[offsets == 0]]
        accurate = growth <= 1
        stretch = np.where(accurate, np.clip(growth.clip(min=1e-30) ** -0.5, 1.5, 100), 1 / 3)
        factorise, solve, _ = body.costs(request.operator, len(z), envelope.width)
        products = (factorise * len(keys) / len(z) + solve * done).astype(np.int64)
        return Outcome(result, accurate, stretch * longest, products)


def _weights(sigma: Floats) -> Floats:
    """Chebyshev coefficients of f(r) / r and of f(r), for each h / γ; (σ, term, 2)."""
    r, transform = _nodes()
    sigma, which = _different(sigma)
    f = np.exp(np.where(sigma > 0, sigma, 24)[:, None] * (1 - 1 / r))
    return (f @ transform).reshape(len(f), -1, 2).take(which, 0)


@cache
def _nodes() -> tuple[Floats, Floats]:
    """Chebyshev's points but r = 0, where f is 0; and the map from f there to the weights."""
    points = 2 * _MOST_TERMS
    r = np.cos(np.pi / 2 * np.arange(points) / points) ** 2
    transform = 2 * np.fft.irfft(np.eye(points), 2 * points)[:, :_MOST_TERMS]
    transform[:, 0] /= 2
    return r, np.stack([transform / r[:, None], transform], 2).reshape(points, -1)


def _different(values: np.ndarray) -> tuple[np.ndarray, Ints]:
    """Those, and the place of each value among them."""
    if len(values) == 1:  # `np.unique` takes as long as several terms.
        return values, np.zeros(1, np.int64)
    return np.unique(values, return_inverse=True)


@compiled
def _left(weights: Floats, begin: Ints) -> Floats:
    """(member, round), what is left of its sums after each, if the terms are of size 1."""
    left = np.zeros((len(begin) - 1, _MOST_TERMS // ROUND))
    for m in range(len(left)):
        bound = np.zeros(_MOST_TERMS + ROUND + 1)
        for own in weights[begin[m] : begin[m + 1]]:
            for k in range(_MOST_TERMS):
                bound[k] = max(bound[k], abs(own[k, 0]), abs(own[k, 1]))
        for k in range(_MOST_TERMS):
            # A coefficient passes through zero now and then, so its neighbour vouches for it.
            bound[k] = max(bound[k], bound[k + 1]) if bound[k] else 0.0
        for n in range(left.shape[1]):
            first = ROUND * (n + 1)
            left[m, n] = 3 * bound[first : first + ROUND - 1].sum() + 1e-3 * bound[first - 1]
    return left


def _sum(resolvent: Resolvent, job: Series, z: Tensor, tolerance: float) -> tuple[Ints, Floats]:
    """Add terms until the rest is negligible for every member that can still succeed.

    Returns:
        Each member's number of terms; and its largest term over the largest that rounding
        allows, which is infinite if it did not converge.
    """
    left = _left(job.weights, job.begin)
    fine, allowed = tolerance < _FINEST, max(tolerance, _FINEST)
    unit = torch.linalg.vector_norm(z, 1, (1, 2)).clamp_min(1e-300)
    done, size, growth = np.zeros(len(z), np.int64), np.ones(len(z)), np.zeros(len(z))
    peak = job.terms[:, 0].abs().sum(2) if fine else None
    while True:
        enough = (size[:, None] * left < allowed) & (
            ROUND * np.arange(1, left.shape[1] + 1) >= done[:, None]
        )
        target = np.where(enough.any(1), ROUND * (1 + enough.argmax(1)), _MOST_TERMS)
        settled = enough.any(1) & (target == done)
        target = np.where(growth > 1, done, np.minimum(target, done + ROUND) if fine else target)
        if (target == done).all():
            break
        resolvent.extend(job, done, target)
        done, size = target, (job.terms.abs().sum((2, 3)).amax(1) / unit).cpu().numpy()
        size = np.fmin(size, 1e100)
        growth = np.maximum(growth, size * ROUNDING / allowed)
        if peak is not None:
            peak = peak.maximum(job.terms.abs().sum(3).amax(1))
    if peak is not None:
        peak = peak[:, np.argsort(job.order)][np.arange(len(z)).repeat(np.diff(job.begin))]
        drowned = (peak - job.sums.abs().sum(2) / _CLEARANCE).clamp_min(0).sum(1).cpu().numpy()
        worst = np.maximum.reduceat(drowned, job.begin[:-1]) / unit.cpu().numpy()
        settled &= worst * _FINEST <= tolerance
        growth = growth.clip(min=0.3)
    return done, np.where(settled, growth, np.inf)
