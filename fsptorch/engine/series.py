"""exp(hA) z as a polynomial in A, cut and checked by the size of its actual terms.

With the spectrum's real parts in [lo, hi], X = (A − centre) / radius and ρ = radius · h,
exp(hA) = e^{h · hi} exp(ρ (X − 1)). Uniformization sums that in about ρ products. Chebyshev
needs about 8 √ρ, but a generator is far from normal: its terms can grow by many orders, so
rounding stays harmless only up to some ρ, the `reach`. A longer step expands on an ellipse
instead of an interval, which damps each term by e^{−θ} and costs ρ tanh θ more products.
The two classic series are the ends of that family, θ = 0 and θ = ∞.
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

_OUTPUTS = 8  # One series serves this many times,
_CACHE = 10_000  # or as many as keep these numbers of a member in cache,
_PYTHON = 100_000  # or these of all members, beside which a step's Python costs little.
_OUTPUT = 0.2  # The cost of one more, in products for each term.
_FINEST_CHEBYSHEV = 1e-14  # Its terms cancel, so rounding bars anything finer.
_SHORTEST = 240.0  # In ρ. With less reach than this, a step is damped rather than shortened.
_FIRST_REACH = 330.0
_PEAK = 18.0  # The reach from a single state, times its growth squared.
_SAFE = 0.55  # The share that is trusted of the reach that the last step showed.
_RELAX, _EASE = 2.0, 0.85  # Damping hides the growth, so the reach and the growth drift by these.
_LONGEST_REACH = 250_000.0
_UNIFORM_REACH = 450.0
_UNIFORM = 3.0  # A damping that leaves too little of β for the terms to cancel.
_HOPELESS = 30.0  # A step is given up once its terms head for this many times what is allowed.
_SMALL = 20_000
_DIVERGENCE = 1e35  # A series whose terms outgrow the first by this much is given up.


@dataclass(frozen=True)
class _Series(UsesKernel, Stepper):
    @abstractmethod
    def _uniform(self, tolerance: float) -> bool: ...

    def _damping(self, pace: Outlook | Request, rho: Floats) -> Floats:
        """The least θ at which terms with that reach and growth are harmless at each ρ."""
        if self._uniform(pace.tolerance):
            return np.full(len(rho), np.inf)
        if not pace.growth.any():
            return pace.growth
        return pace.growth * np.sqrt((1 - _reach(pace) / (rho + 1e-300)).clip(min=0))

    def varying(self, dense: bool) -> tuple[Stepper, ...]:
        """Short constant parts, extrapolated."""
        return (Magnus(self),)

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """A step within the member's reach, unless that is very short."""
        lo, hi = outlook.spectrum
        rho = _reach(outlook).clip(min=_SHORTEST)
        # A positive bound may be far from sharp, and e^{h · hi} magnifies rounding.
        pace = 1 / np.maximum(np.maximum((hi - lo) / (2 * rho), hi / 3), 1e-300)
        numbers = outlook.operator.size * outlook.operator.table.shape[2]
        outputs = max(_OUTPUTS, _CACHE // numbers, _PYTHON // (numbers * len(pace)))
        span = outlook.span(np.minimum(pace, outlook.ahead[:, :outputs][:, -1]))
        rho = span * (hi - lo) / 2
        terms = ROUND + 11 * np.sqrt(rho) + rho * np.tanh(self._damping(outlook, rho))
        cost, operator = terms * (1 + _OUTPUT * outlook.outputs(span)), outlook.operator
        if operator.short and kernels.body(self.kernel, operator.table.device) == "numba":
            cost *= operator.short.source.numel() / operator.source.numel()
        return Offer(span, cost)

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """The fewest products that could cover each ρ."""
        if self._uniform(outlook.tolerance):
            return rho
        return 7 * np.maximum(rho**0.5, rho / _LONGEST_REACH**0.5)

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        if request.operator.floor is not None:  # The least of the rows must be right too.
            request = replace(request, tolerance=request.tolerance**2)
        lo, hi = (bound[request.matrix] for bound in request.operator.spectrum)
        radius = np.maximum((hi - lo) / 2, 1e-150 + 1e-3 * np.abs(hi))
        rho = radius * request.offsets[request.last]
        damping = self._damping(request, rho)
        beta = np.exp(-2 * damping)
        job, weights = _recurrence(request, radius, hi, beta)
        kernel = kernels.recurrence(self.kernel, request.z.device)
        allowed = max(request.tolerance, _FINEST_CHEBYSHEV) / ROUNDING + rho
        ceiling = np.where(damping < _UNIFORM, allowed, np.inf)
        products, sizes, converged = _sum(job, kernel, weights, beta, request.tolerance, ceiling)
        if self._uniform(request.tolerance):
            return Outcome(job.sums, converged, np.full(len(rho), _UNIFORM_REACH), products)

        limit = np.maximum(allowed / (30 * np.sqrt(rho + 1)), 30)
        factor, safe, growth = rounding(weights, sizes, products, limit, damping)
        accurate, reach = converged & (factor < ceiling), _reach(request)
        # A short step sees too few terms to vouch for a much longer one. But a small
        # problem's step costs mostly Python, so there it pays to try.
        bold = np.maximum(reach, (2.5 + _SMALL / request.z.numel()) * rho)
        longest = np.where(damping > 0, _RELAX * reach, bold)
        longest = np.where(accurate, longest, np.minimum(rho / 2, 0.8 * reach))
        growth = np.where(growth > 0, growth, _EASE * request.growth)
        growth = np.where(accurate, growth, np.maximum(growth, 0.05 + 1.2 * request.growth))
        reach = np.fmin(_SAFE * safe, longest).clip(1, _LONGEST_REACH)
        return Outcome(job.sums, accurate, reach, products, growth.clip(max=2 * _UNIFORM))


@dataclass(frozen=True)
class Chebyshev(_Series):
    """A Chebyshev series, damped where it would grow; uniformization where that is more exact."""

    def _uniform(self, tolerance: float) -> bool:
        return tolerance < _FINEST_CHEBYSHEV


@dataclass(frozen=True)
class Uniformization(_Series):
    """A sum of non-negative terms, so even tiny probabilities are right in relative terms."""

    def _uniform(self, tolerance: float) -> bool:
        return True


def _reach(pace: Outlook | Request) -> Floats:
    first = np.minimum(_FIRST_REACH, _PEAK / (pace.growth**2 + 1e-9))
    return np.where(pace.reach > 0, pace.reach, first)


def _recurrence(
    request: Request, radius: Floats, hi: Floats, beta: Floats
) -> tuple[Recurrence, Floats]:
    """Set up the series with its term 0 summed, and give each member's longest weights."""
    z, owner = request.z, request.owner
    rho = radius[owner] * request.offsets
    digits = np.log(_DIVERGENCE) - np.log(request.tolerance)
    most = rho * ((1 - beta) / (1 + beta))[owner] + np.sqrt(2 * digits * rho) + digits / 2
    most[request.last] = count = ROUND * (int(most.max()) // ROUND + 2)
    weights = series_weights(rho, beta[owner], most.astype(np.int64))
    # Kernels skip zero weights. These are below the rounding of the member's longest sum, however
    # large the terms grow; no fixed threshold would be safe.
    share = min(ROUNDING, request.tolerance)
    trim(weights, request.last[owner], share, np.exp(hi[owner] * request.offsets))
    gain = 1 + beta
    abc = np.array([gain / radius, gain * (1 - hi / radius), -beta]).T.copy()

    on_device = torch.from_numpy(weights).to(z.device)
    terms, sizes = (
        torch.stack([z, z.new_zeros(()).expand_as(z)], 1),
        z.new_zeros(len(hi), count + 1),
    )
    torch.linalg.vector_norm(z, 1, (1, 2), out=sizes.select(1, 0))
    sums = z.index_select(0, torch.from_numpy(owner).to(z.device))
    sums.mul_(on_device.select(1, 0).view(-1, 1, 1))
    coefficients = torch.from_numpy(abc).to(z.device)
    job = Recurrence(
        request.operator, request.matrix, coefficients, request.begin, on_device, terms, sums, sizes
    )
    return job, weights[request.last]


def _sum(
    job: Recurrence,
    kernel: Kernel,
    weights: Floats,
    beta: Floats,
    tolerance: float,
    ceiling: Floats,
) -> tuple[Ints, Floats, Mask]:
    """Add terms until the rest is negligible; `weights` are those of each member's longest sum.

    Returns:
        Each member's last term; the terms' relative sizes, with a forecast; whether it converged.
    """
    done, sizes = np.zeros(len(weights), np.int64), np.ones_like(weights)
    while True:
        needed = terms_needed(weights, sizes, done, beta, tolerance)
        converged = needed <= done
        hopeless = (needed >= weights.shape[1] - 1) | (
            (weights * sizes).max(1) > _HOPELESS * ceiling
        )
        target = np.where(converged | hopeless, done, needed)
        if (target == done).all():
            return done, sizes, converged
        kernel(job, done, target)
        done, sizes = target, job.sizes.cpu().numpy()
        with np.errstate(all="ignore"):  # Terms that overflow fail the step.
            sizes = sizes / np.maximum(sizes[:, :1], 1e-300)
