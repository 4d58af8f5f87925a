"""exp(hA) z as a polynomial in A, cut and checked by the size of its actual terms.

With the spectrum's real parts in [lo, hi], X = (A − centre) / radius and ρ = radius · h,
exp(hA) = e^{h · hi} exp(ρ (X − 1)). Uniformization sums that in about ρ products. Chebyshev
needs about 8 √ρ, but a generator is far from normal: its terms can grow by many orders, so the
step is limited to the ρ (the `reach`) at which rounding in the largest terms stays harmless.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import torch

from fsptorch.engine import kernels
from fsptorch.engine.cutoff import rounding, terms_needed
from fsptorch.engine.integrator import (
    ROUNDING,
    Offer,
    Outcome,
    Outlook,
    Request,
    Stepper,
)
from fsptorch.engine.kernels import UsesKernel
from fsptorch.engine.kernels.recurrence import ROUND, Kernel, Recurrence
from fsptorch.engine.magnus import Magnus
from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.engine.weights import series_weights, trim

_OUTPUTS = 8  # One series serves this many times, or as many as keep these numbers in cache:
_OUTPUT = 0.2  # The cost of one more, in products for each term.
_CACHE = 10_000
_FINEST_CHEBYSHEV = 1e-14  # Its terms cancel, so rounding bars anything finer.
_FIRST_REACH = 300.0
_LEAST_REACH = 80.0  # Below this, Chebyshev takes more products per unit time than uniformization.
_LONGEST_REACH = 250_000.0
_SMALL = 20_000
_UNIFORM_REACH = 400.0
_DIVERGENCE = 1e35  # A series whose terms outgrow the first by this much is given up.


@dataclass(frozen=True)
class _Series(UsesKernel, Stepper):
    @abstractmethod
    def _uses_chebyshev(self, reach: Floats, tolerance: float) -> Mask: ...

    def varying(self, dense: bool) -> tuple[Stepper, ...]:
        """Short constant parts, extrapolated."""
        return (Magnus(self),)

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """A step within the member's reach."""
        lo, hi = outlook.spectrum
        reach = np.where(outlook.reach > 0, outlook.reach, _FIRST_REACH)
        chebyshev = self._uses_chebyshev(reach, outlook.tolerance)
        rho = np.where(chebyshev, reach, _UNIFORM_REACH)
        # A positive bound may be far from sharp, and e^{h · hi} magnifies rounding.
        pace = 1 / np.maximum(np.maximum((hi - lo) / (2 * rho), hi / 3), 1e-300)
        outputs = max(_OUTPUTS, _CACHE // (outlook.operator.size * outlook.operator.table.shape[2]))
        span = outlook.span(np.minimum(pace, outlook.ahead[:, :outputs][:, -1]))
        rho = span * (hi - lo) / 2
        terms = ROUND + 11 * np.sqrt(rho) + rho * ~chebyshev
        return Offer(span, terms * (1 + _OUTPUT * outlook.outputs(span)))

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """The fewest products that could cover each ρ."""
        chebyshev = self._uses_chebyshev(np.array([_LONGEST_REACH]), outlook.tolerance)
        return np.where(chebyshev, 7 * np.maximum(rho**0.5, rho / _LONGEST_REACH**0.5), rho)

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        if request.operator.floor is not None:  # The least of the rows must be right too.
            request = replace(request, tolerance=request.tolerance**2)
        reach = np.where(request.reach > 0, request.reach, _FIRST_REACH)
        chebyshev = self._uses_chebyshev(reach, request.tolerance)
        job, rho, weights = _recurrence(request, chebyshev)
        kernel = kernels.recurrence(self.kernel, request.z.device)
        products, sizes, converged = _sum(job, kernel, weights, chebyshev, request.tolerance)

        allowed = max(request.tolerance, _FINEST_CHEBYSHEV) / ROUNDING + rho
        limit = np.maximum(allowed / (30 * np.sqrt(rho + 1)), 30)
        factor, safe = rounding(weights, sizes, products, limit)
        accurate = converged & (factor < np.where(chebyshev, allowed, np.inf))
        # A short step sees too few terms to vouch for a much longer one. But a small
        # problem's step costs mostly Python, so there it pays to try.
        boldness = 2 + _SMALL / request.z.numel()
        longest = np.where(accurate, np.maximum(reach, boldness * rho), rho / 2)
        reach = np.where(chebyshev, np.fmin(0.85 * safe, longest), 1.5 * reach)
        return Outcome(job.sums, accurate, np.clip(reach, 10, _LONGEST_REACH), products)


@dataclass(frozen=True)
class Chebyshev(_Series):
    """A Chebyshev series, or uniformization where that is cheaper or more exact."""

    def _uses_chebyshev(self, reach: Floats, tolerance: float) -> Mask:
        return (reach >= _LEAST_REACH) & (tolerance >= _FINEST_CHEBYSHEV)


@dataclass(frozen=True)
class Uniformization(_Series):
    """A sum of non-negative terms, so even tiny probabilities are right in relative terms."""

    def _uses_chebyshev(self, reach: Floats, tolerance: float) -> Mask:
        return np.zeros(len(reach), bool)


def _recurrence(request: Request, chebyshev: Mask) -> tuple[Recurrence, Floats, Floats]:
    """Set up the series with its term 0 summed, and give each member's ρ and longest weights."""
    z, owner = request.z, request.owner
    lo, hi = (bound[request.matrix] for bound in request.operator.spectrum)
    radius = np.maximum((hi - lo) / 2, 1e-150 + 1e-3 * np.abs(hi))
    rho = radius[owner] * request.offsets
    longest = rho[request.last]
    digits = np.log(_DIVERGENCE) - np.log(request.tolerance)
    most = np.where(chebyshev, 0, longest) + np.sqrt(2 * digits * longest) + digits / 2
    count = ROUND * (int(most.max()) // ROUND + 2)
    weights = series_weights(rho, chebyshev[owner], count)
    # Kernels skip zero weights. These are below the rounding of the member's longest sum, however
    # large the terms grow; no fixed threshold would be safe.
    share = min(ROUNDING, request.tolerance)
    trim(weights, request.last[owner], share, np.exp(hi[owner] * request.offsets))
    gain = 1.0 + chebyshev
    abc = np.stack([gain / radius, gain * (1 - hi / radius), 1 - gain], 1)

    on_device = torch.from_numpy(weights).to(z.device)
    terms = z.new_empty(len(z), 2, *z.shape[1:])
    terms[:, 0], terms[:, 1] = z, 0
    sizes = z.new_zeros(len(z), count + 1)
    sizes[:, 0] = torch.linalg.vector_norm(z, 1, (1, 2))
    sums = z.index_select(0, torch.from_numpy(owner).to(z.device)).mul_(on_device[:, 0, None, None])
    coefficients = torch.from_numpy(abc).to(z.device)
    job = Recurrence(
        request.operator, request.matrix, coefficients, request.begin, on_device, terms, sums, sizes
    )
    return job, longest, weights[request.last]


def _sum(
    job: Recurrence, kernel: Kernel, weights: Floats, chebyshev: Mask, tolerance: float
) -> tuple[Ints, Floats, Mask]:
    """Add terms until the rest is negligible; `weights` are those of each member's longest sum.

    Returns:
        Each member's last term; the terms' relative sizes, with a forecast; whether it converged.
    """
    done, sizes = np.zeros(len(weights), np.int64), np.ones_like(weights)
    while True:
        needed = terms_needed(weights, sizes, done, chebyshev, tolerance)
        converged = needed <= done
        target = np.where(converged | (needed >= weights.shape[1] - 1), done, needed)
        if (target == done).all():
            return done, sizes, converged
        kernel(job, done, target)
        done, sizes = target, job.sizes.cpu().numpy()
        with np.errstate(all="ignore"):  # Terms that overflow fail the step.
            sizes = sizes / np.maximum(sizes[:, :1], 1e-300)
