"""Whether the fitted model could have given the data.

Each sample is held to several tests. A test's distance is divided by the one that sampling alone
would pass in one data set of 20, over all the tests, so a misfit above 1 is evidence against it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import torch

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats, Ints
from fsptorch.fsp.solve import solve_projected
from fsptorch.inference.estimate import Fit, as_fit
from fsptorch.inference.evidence import place_of
from fsptorch.inference.projected import Projected
from fsptorch.information.statistics import places_of
from fsptorch.moments.monomials import up_to
from fsptorch.moments.sweep import Solver
from fsptorch.protocol.cells import Sample, joined, protocol
from fsptorch.protocol.detection import Detection
from fsptorch.protocol.experiment import readout
from fsptorch.protocol.view import View

if TYPE_CHECKING:
    import pandas as pd

_CHANCE = 0.05
_RAREST = 10


@dataclass(frozen=True, eq=False)
class Match:
    """One sample beside the model.

    Attributes:
        sample: Its cells.
        curves: For each observable, outcomes and their fitted probabilities or densities.
        misfit: Of its worst test.
        worst: That test, in words.
        ranks: By the FSP, (observable, cell): the share of the model's cells below each.
    """

    sample: Sample
    curves: list[tuple[Floats, Floats]]
    misfit: float
    worst: str
    ranks: Floats | None = None


@dataclass(frozen=True, eq=False)
class Adequacy:
    """What `check_fit` gives.

    Attributes:
        matches: One for each sample.
        overall: The misfit of all the cells together, which small samples cannot show.
        rarest: The least likely cells, each in words with its ln p. For the moment methods that is
            under a normal law.
    """

    matches: list[Match]
    overall: float
    rarest: list[tuple[str, float]]

    @property
    def misfits(self) -> list[Match]:
        """The samples that sampling alone does not explain, worst first."""
        return sorted((m for m in self.matches if m.misfit > 1), key=lambda m: -m.misfit)

    @property
    def fits(self) -> bool:
        """Whether nothing speaks against the model."""
        return not self.misfits and self.overall <= 1

    @property
    def verdict(self) -> str:
        """In a sentence."""
        if self.overall > 1 and not self.misfits:
            return (
                f"The model does not fit: all samples together have a misfit of {self.overall:.1f}."
            )
        if not self.misfits:
            return "The model fits: no sample is further from it than sampling alone explains."
        return (
            f"The model does not fit: {len(self.misfits)} of {len(self.matches)} samples are "
            f"further from it than sampling explains, by up to {self.misfits[0].misfit:.1f} times."
        )

    def to_frame(self) -> "pd.DataFrame":
        """A row for each sample."""
        import pandas as pd  # Slow to import, and only tables need it.

        return pd.DataFrame(
            {key: getattr(m.sample, key) for key in ("source", "condition", "replicate", "time")}
            | {"cells": len(m.sample.values), "misfit": m.misfit, "worst": m.worst}
            for m in self.matches
        )

    def __repr__(self) -> str:
        rows = [f"{m.sample}: {m.misfit:.1f}, {m.worst}" for m in self.misfits[:_RAREST]]
        cells = [f"least likely: {cell}, ln p = {log:.1f}" for cell, log in self.rarest[:3]]
        return "\n  ".join([self.verdict, *rows, *cells])


@torch.no_grad()
def check_fit(fit: Fit) -> Adequacy:
    """Compare each sample with the fitted model, and find the least likely cells.

    By the FSP, the tests are Kolmogorov and Smirnov's for each observable, one of each variance and
    covariance, and one of the rarest cell. By moments, they are of the means and the covariances.
    """
    target, logs = as_fit(fit).target, dict[Sample, Floats]()
    every, days = target.setup(fit.x[None], ()), target.days
    chance = _CHANCE / sum(
        len(s.values.T) * (len(s.values.T) + 3) / 2 + 1 for s in fit.data.samples
    )
    matches: dict[Sample, Match] = {}
    for day, part in enumerate(fit.best.dataset * days + np.arange(days)):
        setup = replace(every, batch=replace(every.batch, values=every.batch.values[[day]]))
        groups: dict[object, list[Sample]] = {}
        for sample in target.parts[part]:
            groups.setdefault(protocol(sample), []).append(sample)
        for samples in groups.values():
            if isinstance(target.likelihood, Projected):
                own = _by_distributions(setup, samples, chance, target.settings.outliers)
            else:
                own = _by_moments(setup, samples, chance, logs)
            matches |= dict(zip(samples, own, strict=True))
        if isinstance(target.likelihood, Projected):
            target.likelihood(setup, np.array([part]), logs=logs)
    cells = [(s, i, logs[s][i]) for s in fit.data.samples for i in np.argsort(logs[s])[:_RAREST]]
    rarest = [
        (place_of(s, i), float(log)) for s, i, log in sorted(cells, key=lambda c: c[2])[:_RAREST]
    ]
    found = [_with_rarest(matches[s], logs[s], chance) for s in fit.data.samples]
    ranks = np.sort(np.concatenate([[], *(m.ranks[0] for m in found if m.ranks is not None)]))
    overall = _from_even(ranks) / _allowed(len(ranks) or 1, chance, target.settings.outliers)
    return Adequacy(found, overall, rarest)


def _from_even(ranks: Floats) -> float:
    """The furthest that ascending ranks are from an even spacing."""
    even = (np.arange(len(ranks)) + 0.5) / max(len(ranks), 1)
    return float(np.abs(ranks - even).max(initial=0))


def _allowed(cells: int, chance: float, outliers: float) -> float:
    """Massart's bound on the gap between cumulative distributions, and what outliers may add."""
    return float(np.sqrt(np.log(2 / chance) / (2 * cells)) + outliers)


def _with_rarest(match: Match, logs: Floats, chance: float) -> Match:
    """The outcomes that are as unlikely as p hold at most p times their number, or their range."""
    if match.ranks is None:
        return match
    ranges = [
        np.ptp([*seen[[0, -1]], *own]) + 1
        for (seen, _), own in zip(match.curves, match.sample.values.T, strict=True)
    ]
    misfit = float((logs.min() + np.log(ranges).sum()) / np.log(chance / len(logs)))
    words = f"row {match.sample.rows[logs.argmin()]} is too unlikely, with ln p = {logs.min():.1f}"
    return replace(match, misfit=misfit, worst=words) if misfit > max(match.misfit, 1) else match


def _by_distributions(
    setup: Setup, samples: Sequence[Sample], chance: float, outliers: float
) -> Iterator[Match]:
    experiment, random = joined(samples), np.random.default_rng(int(samples[0].fingerprint, 16))
    view, solution = experiment.observe, solve_projected(setup, experiment)
    counts = solution.states.cpu().numpy() @ readout(view, setup.model.species).T
    p, shown = solution.probability, list[tuple[Ints, Floats, Floats]]()
    for axis, name in enumerate(view):
        # The identity gives what each count is seen as.
        own, place = np.unique(counts[:, axis], return_inverse=True)
        detection = Detection(View.of({name: view.chains[axis]}), setup.batch, ())
        each, (seen,) = detection.everywhere(
            p.new_ones(len(own)).diag()[..., None], own[:, None], 0
        )
        shown.append((place, each[..., 0].cpu().numpy(), seen))
    for sample, weights in zip(samples, p.cpu().numpy(), strict=True):
        values, tests, curves = sample.tally[0][sample.tally[1]], [], []
        ranks, variances = [], []
        for name, column, continuous, (place, law, seen) in zip(
            view, values.T, view.continuous, shown, strict=True
        ):
            fitted: Floats = law.T @ np.bincount(place, weights)
            gap = _largest_gap(np.sort(column), seen, fitted, continuous)
            allowed = _allowed(len(column), chance, outliers)
            ranks.append(_ranks(column, seen, fitted, continuous, random))
            variances.append(fitted @ (seen - fitted @ seen) ** 2)
            tests.append(
                (gap / allowed, f"the distribution of {name} is off by {gap:.1%} of the cells")
            )
            curves.append((seen, fitted / (seen[1] - seen[0] if continuous else 1)))
        means = np.stack([(law @ seen)[place] for place, law, seen in shown], 1)
        covariance = np.atleast_2d(np.cov(means.T, aweights=weights, ddof=0))
        np.fill_diagonal(covariance, variances)
        tests += [] if outliers else _covariance_tests(view, values, covariance, chance)
        yield Match(sample, curves, *max(tests), np.array(ranks))


def _ranks(
    cells: Floats, seen: Floats, fitted: Floats, continuous: bool, random: np.random.Generator
) -> Floats:
    """If the model is right they are uniform, since ties are broken at random."""
    if continuous:
        return np.interp(cells, seen, fitted.cumsum() - fitted / 2)
    below = np.append(0, fitted.cumsum())
    low, high = (below[np.searchsorted(seen, cells + half)] for half in (-0.5, 0.5))
    return low + random.random(len(cells)) * (high - low)


def _largest_gap(cells: Floats, seen: Floats, fitted: Floats, continuous: bool) -> float:
    """Between the cumulative distributions. The cells are in order."""
    if continuous:
        below = np.interp(cells, seen, fitted.cumsum() - fitted / 2)
        return _from_even(below) + 0.5 / len(cells)
    points = np.union1d(seen, cells)
    below = np.append(0, fitted.cumsum())[np.searchsorted(seen, points, "right")]
    return float(np.abs(below - np.searchsorted(cells, points, "right") / len(cells)).max())


def _covariance_tests(
    view: View, values: Floats, fitted: Floats, chance: float
) -> list[tuple[float, str]]:
    apart, tests = values - values.mean(0), []
    for i, j in combinations_with_replacement(range(len(view)), 2) if len(values) > 30 else ():
        products = apart[:, i] * apart[:, j]
        # A sample without its rare large cells looks surer than it is, so its spread is scaled up.
        short = max(fitted[i, j] / max(products.mean(), 1e-300), 1) if i == j else 1
        spread = max(
            products.std() * short,
            (fitted[i, i] * fitted[j, j]) ** 0.5,
            fitted[i, j] ** 0.5 if i == j else 0,
        )
        what = f"variance of {view[i]}" if i == j else f"covariance of {view[i]} and {view[j]}"
        tests.append(
            _test(what, products.mean(), fitted[i, j], 1.2 * spread / len(values) ** 0.5, chance)
        )
    return tests


def _test(what: str, seen: float, fitted: float, error: float, chance: float) -> tuple[float, str]:
    misfit = abs(seen - fitted) / (max(error, 1e-9) * -NormalDist().inv_cdf(chance / 2))
    return float(misfit), f"the {what} is {seen:.4g}, and in the model {fitted:.4g}"


def _by_moments(
    setup: Setup, samples: Sequence[Sample], chance: float, logs: dict[Sample, Floats]
) -> Iterator[Match]:
    experiment, found = joined(samples), list[torch.Tensor]()
    view, count = experiment.observe, len(experiment.observe)
    solver = Solver(setup, [experiment], readout(view, setup.model.species), 2)
    solver.run(
        lambda _, cumulants: found.append(cumulants[0, solver.tree.readings[0]]), Listeners()
    )
    seen = Detection(view, setup.batch, ()).cumulants(found[0], up_to(count, 2), [0])
    for sample, cumulants in zip(samples, seen[..., 0].cpu().numpy(), strict=True):
        means = cumulants[places_of(count, 1)]
        covariance = cumulants[places_of(count, 2)].reshape(count, -1)
        values, spreads = sample.values, np.sqrt(covariance.diagonal().clip(min=1e-12))
        tests = [
            _test(f"mean of {name}", column.mean(), mean, spread / len(column) ** 0.5, chance)
            for name, column, mean, spread in zip(view, values.T, means, spreads, strict=True)
        ]
        tests += _covariance_tests(view, values, covariance, chance)
        apart, z = values - means, np.linspace(-5, 5, 201)
        distance = (apart @ np.linalg.pinv(covariance, 1e-12, hermitian=True) * apart).sum(1)
        logs[sample] = -distance / 2 - np.log(spreads * (2 * np.pi) ** 0.5).clip(min=0).sum()
        bell = np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5
        curves = [
            (mean + z * spread, bell / spread) for mean, spread in zip(means, spreads, strict=True)
        ]
        yield Match(sample, curves, *max(tests))
