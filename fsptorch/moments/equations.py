"""What all moment equations share: their start, and the cumulants of what is observed."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, reduce
from math import comb, factorial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import formula_of, jets
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.system import System
from fsptorch.engine.duals import as_duals
from fsptorch.engine.operator import Ints
from fsptorch.engine.pivots import whiten
from fsptorch.errors import Error, LimitError, ModelError
from fsptorch.moments.channels import Channels
from fsptorch.moments.monomials import Basis, expansion, power, up_to

FLOOR = 1e-7  # In molecules. A smaller moment is held to the accuracy of one of this size.
_FAINT = 1e-12  # A variance below this is no variation.
_CANCELLED = 1e-9  # Nor is one below this share of the terms that add up to it.


class Equations(System):
    """Those needed for the joint cumulants of some observables.

    Args:
        problem: The model and its parameters.
        channels: Its generator.
        matrix: (observable, species).
        order: The highest that is wanted.

    Attributes:
        seen: The powers of the observables, up to the order.
        views: Each of those in powers of the variables.
        exact: Whether nothing is approximated.
    """

    exact = True

    def __init__(self, problem: Setup, channels: Channels, matrix: Ints, order: int) -> None:
        self.problem, self.channels, self.like = problem, channels, channels.like
        self.matrix = np.pad(matrix * 1.0, [(0, 0), (0, len(problem.model.extrinsic))])
        offsets = np.zeros(len(matrix))
        for i, (constant, weights) in channels.replaced.items():
            offsets += constant * matrix[:, i]
            self.matrix[:, list(weights)] += np.outer(matrix[:, i], list(weights.values()))
            self.matrix[:, i] = 0
        self._offsets = self.like.new_tensor(offsets)
        self.seen = Basis(up_to(len(matrix), order), self.like)
        self.views = [expansion(self.matrix, alpha) for alpha in self.seen]
        self.squares = [self.seen[power(len(matrix), i, i)] for i in range(len(matrix))]

    @abstractmethod
    def _observe(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The cumulants, and for each variance the summed sizes of its terms."""

    def observe(self, z: Tensor, scarce: bool = False) -> Tensor:
        """The cumulants, (n, power seen, column), without variances that are only noise.

        With `scarce`, a faint variance stays if it is like its mean, as a rare species' is.
        """
        return self.denoised(*self._observe(z), scarce)

    def denoised(self, cumulants: Tensor, gross: Tensor, scarce: bool = False) -> Tensor:
        """The same, from what `_observe` gives."""
        means, variances = cumulants[:, 1 : 1 + len(self.matrix), 0], cumulants[:, self.squares, 0]
        noise = variances.abs() <= _FAINT + _CANCELLED * gross
        if scarce and noise.any():
            noise &= ~((1e-3 * means < variances) & (variances < 1e3 * means))
        if self.channels.replaced:
            means += self._offsets
        if not noise.any():
            return cumulants
        involves = self.like.new_tensor(
            [alpha if sum(alpha) > 1 else (0,) * len(alpha) for alpha in self.seen]
        )
        return cumulants.where((noise.double() @ involves.T == 0)[..., None], 0)

    def check(self, z: Tensor, cumulants: Tensor, samples: Ints, times: Sequence[float]) -> None:
        """Refuse means and covariances that no counts can have; (sample, time, power)."""
        count, flat = len(self.matrix), cumulants.flatten(0, 1)
        pairs = [self.seen[power(count, i, j)] for i in range(count) for j in range(count)]
        covariance, variances = flat[:, pairs].view(-1, count, count), flat[:, self.squares].abs()
        means = flat[:, 1 : 1 + count]
        scale = variances + FLOOR + 1e-5 * means.abs()
        flaw = whiten(covariance, covariance[..., :0], scale, _CANCELLED)[1]
        negative = (means < -FLOOR - 1e-6 * variances.sqrt()).any(1)
        for row in (negative | ~(flaw < 1e-5) | self._flawed(z)).nonzero()[:1, 0].tolist():
            what = "a mean" if negative[row] else "a mean or a covariance"
            raise self.impossible(what, samples[row // len(times)], times[row % len(times)])

    def _flawed(self, z: Tensor) -> Tensor | bool:
        """(n,), whether something that is not observed is impossible."""
        return False

    def impossible(self, what: str, sample: int, time: float | None) -> Error:
        """The error for moments that no distribution has."""
        when = "" if time is None else f"at t = {time:g} "
        text = f"{what} that no counts can have, {when}{self.problem.batch.describe(sample)}."
        if self.exact:
            return ModelError(f"the model gives {text} Look for a propensity that can be negative.")
        return LimitError(
            f"the approximation gives {text} Use another closure or order, or ft.FSP()."
        )

    def start_cumulants(self, drive: Drive, basis: Basis) -> Tensor:
        """Of the starting counts and the extrinsic rates, as duals (·, member, power)."""
        model, free = self.problem.model, len(self.problem.free)
        count, members = len(model.species), np.arange(len(drive.spans))
        states, probability = model.initial.states(model.species)
        mean, central = probability @ states, np.zeros(len(basis))
        for alpha, i in basis.items():
            if not any(alpha[count:]) and (len(states) > 1 or not i):
                central[i] = probability @ ((states - mean) ** alpha[:count]).prod(1)
            if sum(alpha[:count]) == sum(alpha) == 1:
                central[i] = mean[alpha.index(1)]
        cumulants = self.like.new_tensor(central)
        if len(states) > 1:
            cumulants = basis.cumulants(cumulants, central=True)
        z = self.like.new_zeros(len(members), len(basis), 1 + free)
        z[..., 0] = cumulants
        duals = as_duals(z, free).clone()
        if not model.extrinsic:
            return duals
        formulas = [formula_of(model, law.spread) for law in model.extrinsic.values()]
        spreads = jets(drive.at(members, drive.spans[:, 0]), formulas, torch.is_grad_enabled())
        for i, (law, spread) in enumerate(
            zip(model.extrinsic.values(), spreads, strict=True), count
        ):
            rows = [row for alpha, row in basis.items() if alpha[i] == sum(alpha) > 0]
            if rows:
                duals[..., rows] = _unit_cumulants(law.law, as_duals(spread, free), len(rows))
        return duals


def _unit_cumulants(law: str, variance: Tensor, order: int) -> Tensor:
    """From the first to that order, for a mean of 1; the variance is (..., 1)."""
    found = []
    for n in range(1, order + 1):
        terms = [0] * (n - 1) + [factorial(n - 1)] if law == "gamma" else _connected(n)
        found.append(
            reduce(lambda total, c: total * variance + float(c), terms[::-1], 0 * variance)
        )
    return torch.cat(found, -1)


@cache
def _connected(n: int) -> list[int]:
    """A lognormal's n-th cumulant in powers of its variance. Whole numbers cancel exactly."""

    def moment(n: int) -> Any:
        return np.array([comb(comb(n, 2), k) for k in range(comb(n, 2) + 1)], object)

    terms = moment(n)
    for k in range(1, n):
        product = np.convolve(np.array(_connected(k), object), moment(n - k))
        terms[: len(product)] -= comb(n - 1, k - 1) * product
    return terms.tolist()
