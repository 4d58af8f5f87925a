"""exp(hA) z as a polynomial in R = (I − γA)⁻¹, whose degree does not depend on the fastest rate.

R has its real spectrum in (0, 1], and exp(hA) = f(R) with f(r) = exp((h / γ)(1 − 1 / r)). About
thirty terms of f's Chebyshev series serve any stiffness, and f(0) = 0 makes the step L-stable.
What limits a step is how far z travels: then the terms grow, as they do in `series`.

The terms cancel, which leaves in each row a noise in proportion to that row's largest term. For a
finer tolerance than that, a step must be so short that each row stands well above its own noise.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine import kernels
from fsptorch.engine.collocation import Radau
from fsptorch.engine.integrator import (
    ROUNDING,
    Offer,
    Outcome,
    Outlook,
    Request,
    Stepper,
)
from fsptorch.engine.kernels import UsesKernel
from fsptorch.engine.kernels.resolvent import Resolvent
from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.engine.threads import checkpoint

_USUAL_TERMS = 38
_MOST_TERMS = 96
_ROUND = 8  # Terms that are kept, to be added to the sums by one matrix product.
_TIME_RATIO = 50  # One series serves times this far apart.
_FINEST = 1e-13  # To which the series is summed.
_CLEARANCE = 1e-3  # Below that, the least share of a row's largest term that its result must keep.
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
        least = Offer(span, np.full(len(span), 4.0 * _USUAL_TERMS))
        wanted = np.isinf(rival) | (~np.isnan(outlook.calm) & (rival > least.price))
        if not wanted.any():
            return Offer(span, np.full(len(span), np.inf))
        body = kernels.resolvent(self.kernel, outlook.operator.table.device)
        factorise, solve, size = body.costs(
            outlook.operator, len(span), outlook.operator.envelope.width
        )
        wanted &= size * len(span) <= outlook.room / 2
        sharing = np.bincount(outlook.matrix)[outlook.matrix]
        cost = factorise / np.sqrt(sharing) + _USUAL_TERMS * solve
        return Offer(span, np.where(wanted, cost, np.inf))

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
        keys, factor = np.unique(keys, return_inverse=True)
        gamma = 2.0 ** ((keys % 8192 - 4096) / 2)

        z, envelope = request.z, request.operator.envelope
        body = kernels.resolvent(self.kernel, z.device)
        resolvent = body(request.operator.banded, keys // 8192, gamma)
        column = np.arange(len(owner)) - request.begin[owner]
        weights = np.zeros((2, len(z), column.max() + 1, _MOST_TERMS))
        weights[:, owner, column] = _weights(offsets / gamma[factor][owner])
        order, place = (torch.from_numpy(a).to(z.device) for a in (envelope.order, envelope.place))
        sums, terms, growth = _sum(
            resolvent, factor, z.index_select(1, order), weights, request.tolerance
        )

        result = sums.flatten(0, 1)
        if len(result) > len(owner):
            result = result[owner * sums.shape[1] + column]
        result = result.index_select(1, place)
        result[np.flatnonzero(offsets == 0)] = z[owner[offsets == 0]]
        accurate = growth <= 1
        stretch = np.where(accurate, np.clip(growth.clip(min=1e-30) ** -0.5, 1.5, 100), 1 / 3)
        factorise, solve, _ = body.costs(request.operator, len(z), envelope.width)
        products = np.full(len(z), int(factorise * len(keys) / len(z) + solve * terms))
        return Outcome(result, accurate, stretch * longest, products)


def _weights(sigma: Floats) -> Floats:
    """Chebyshev coefficients of f(r) and of f(r) / r, for each h / γ; (2, σ, term)."""
    points = 2 * _MOST_TERMS
    sigma, which = np.unique(sigma, return_inverse=True)
    r = np.cos(np.pi / 2 * np.arange(points) / points) ** 2
    f = np.exp(np.where(sigma > 0, sigma, 24)[:, None] * (1 - 1 / r))
    weights = 2 * np.fft.irfft(np.stack([f, f / r]), 2 * points)[..., :_MOST_TERMS]
    weights[..., 0] /= 2
    return weights[:, which]


def _sum(
    resolvent: Resolvent, factor: Ints, z: Tensor, weights: Floats, tolerance: float
) -> tuple[Tensor, int, Floats]:
    """Add terms until the rest is negligible for every member that can still succeed.

    Column 0 runs one factor of R ahead, as `Resolvent.solve` wants, so it is weighted by f / r.

    Returns:
        The sums, (member, output, row, column); the number of terms; and each member's largest
        term over the largest that rounding allows, which is infinite if it did not converge.
    """
    terms = z.new_empty(_ROUND, *z.shape)
    resolvent.solve(factor, z, terms[0])
    terms[0, ..., 1:] = z[..., 1:]
    sums = z.new_zeros(len(z), weights.shape[2], z[0].numel())
    leading = z.new_zeros(len(z), weights.shape[2], z.shape[1])
    on_device = torch.from_numpy(weights).to(z.device)
    # A coefficient passes through zero now and then, so its neighbour vouches for it.
    bound = np.abs(weights).max((0, 2))
    bound = np.maximum(bound, np.roll(bound, -1, 1) * (np.arange(_MOST_TERMS) < _MOST_TERMS - 1))
    unit = torch.linalg.vector_norm(z, 1, (1, 2)).clamp_min(1e-300)
    growth, settled = np.zeros(len(z)), np.zeros(len(z), bool)
    fine, peak = tolerance < _FINEST, z.new_zeros(z.shape[:2])
    for done in range(0, _MOST_TERMS, _ROUND):
        checkpoint()
        for k in range(max(done, 1), done + _ROUND):
            new, current, previous = (terms[(k - back) % _ROUND] for back in range(3))
            resolvent.solve(factor, current, new)
            new.mul_(4 if k > 1 else 2).sub_(
                torch.add(previous, current, alpha=2) if k > 1 else current
            )
        now = on_device[..., done : done + _ROUND] * torch.from_numpy(~settled).to(z)[:, None, None]
        sums.baddbmm_(now[0], terms.flatten(2).transpose(0, 1))
        leading.baddbmm_(now[1], terms[..., 0].transpose(0, 1))
        size = (terms[-2:].abs().sum((2, 3)).amax(0) / unit).cpu().numpy()
        if fine:
            peak = peak.maximum(terms.abs().sum(3).amax(0))
        rest = bound[:, done + _ROUND - 1 :]
        settled, growth = _judge(size, rest, settled, growth, max(tolerance, _FINEST))
        if (settled | (growth > 1)).all():
            break
    result = sums.view(*sums.shape[:2], *z.shape[1:])
    result[..., 0] = leading
    if fine:
        drowned = (peak[:, None] - result.abs().sum(3) / _CLEARANCE).clamp_min(0).sum(2)
        drowned = (drowned * on_device[0].any(2)).amax(1) / unit
        settled &= drowned.cpu().numpy() * _FINEST <= tolerance
        growth = growth.clip(min=0.3)
    return result, done + _ROUND, np.where(settled, growth, np.inf)


def _judge(
    size: Floats, bound: Floats, settled: Mask, growth: Floats, tolerance: float
) -> tuple[Mask, Floats]:
    """Which members have converged, given their latest term's size and the weights from it on."""
    size = np.nan_to_num(size, nan=1e100).clip(max=1e100)
    growth = np.where(settled, growth, np.maximum(growth, size * ROUNDING / tolerance))
    left = size * (3 * bound[:, 1:_ROUND].sum(1) + 1e-3 * bound[:, 0])
    return settled | (left < tolerance), growth
