"""Draw the true counts of an experiment's cells, by each method."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.automatic import Automatic
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import LimitError, UnsuitedError
from fsptorch.fsp.method import FSP
from fsptorch.fsp.solve import solve_projected
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model
from fsptorch.moments.method import MomentMethod
from fsptorch.moments.solution import solve_moments
from fsptorch.protocol.experiment import Experiment, readout
from fsptorch.simulation.paths import Gillespie, follow

# Given the index of a time, the observables' counts in its cells: (member, cell, observable).
Draw = Callable[[int], Floats | Ints]
_FEW_STATES, _LITTLE_WORK = 20_000, 1e9
_POOL = 5000  # Paths, which give a variance's own scatter to about a tenth.
_FEW_EVENTS = 2e9  # In all the paths: some seconds.
_NARROW = 1 / 3  # The standard deviation, over the mean, up to which a normal law may stand in.


@dataclass(frozen=True)
class Sampler:
    """One experiment's cells.

    Attributes:
        model: The reaction network.
        batch: Its parameters.
        experiment: Its times, inputs and observables.
        sizes: How many cells each member needs at each time.
        random: The source of all the draws.
    """

    model: Model
    batch: Batch
    experiment: Experiment
    sizes: list[int]
    random: np.random.Generator

    def by(self, method: Method | Gillespie) -> Draw:
        """A moment method only says that the counts may be large, so exact ways are tried first."""
        if isinstance(method, Gillespie):
            return lambda i: self._paths([self.experiment.times[i]], self.sizes[i], method)[:, :, 0]
        if isinstance(method, FSP):
            return self._states(method)
        assert isinstance(method, MomentMethod)
        members, small = len(self.batch), FSP(integrator=Automatic(method.kernel))
        with suppress(LimitError, UnsuitedError):
            return self._states(
                replace(small, max_states=_FEW_STATES, max_work=_LITTLE_WORK / members)
            )
        means, squares = self._moments(method)
        with suppress(LimitError):
            brief = Gillespie(max(_FEW_EVENTS // (members * min(sum(self.sizes), _POOL)), 1))
            return self._pooled(means, squares, brief)
        variances = squares.diagonal(0, 2, 3)
        if ((variances > (_NARROW * means) ** 2) | ((variances > 1e-9) & (variances < 9))).any():
            return self._pooled(means, squares, Gillespie())

        def normal(i: int) -> Floats:
            draw = self.random.multivariate_normal
            laws = zip(means[:, i], squares[:, i], strict=True)
            cells = np.stack([draw(*law, self.sizes[i], check_valid="ignore") for law in laws])
            return cells.round().clip(min=0)

        return normal

    @property
    def _readout(self) -> Ints:
        return readout(self.experiment.observe, self.model.species).T

    def _paths(self, times: list[float], count: int, method: Gillespie) -> Ints:
        """(member, path, time, observable)."""
        until = Experiment(times, inputs=self.experiment.inputs)
        batch = replace(self.batch, values=self.batch.values.cpu())
        return follow(self.model, batch, until, count, method, self.random) @ self._readout

    def _states(self, method: FSP) -> Draw:
        solution = solve_projected(Setup(self.model, self.batch, (), method), self.experiment)
        counts = solution.states.cpu().numpy() @ self._readout
        chances = solution.probability.reshape(len(self.batch), len(self.sizes), -1).cpu().numpy()
        return lambda i: np.stack(
            [self.random.choice(counts, self.sizes[i], p=p / p.sum()) for p in chances[:, i]]
        )

    def _moments(self, method: Method) -> tuple[Floats, Floats]:
        """The means, (member, time, observable), and the covariances."""
        solution = solve_moments(Setup(self.model, self.batch, (), method), self.experiment)
        view, shape = self.experiment.observe, (len(self.batch), len(self.sizes), -1)
        means = torch.stack([solution.mean(name) for name in view], -1).reshape(shape)
        pairs = torch.stack([solution.covariance(a, b) for a in view for b in view], -1)
        return means.cpu().numpy(), pairs.reshape(*means.shape, -1).cpu().numpy()

    def _pooled(self, means: Floats, squares: Floats, method: Gillespie) -> Draw:
        """A path for each cell; or if that takes many, cells drawn again and again from a few."""
        few = sum(self.sizes) <= _POOL
        pool = self._paths([*self.experiment.times], min(sum(self.sizes), _POOL), method)

        def draw(i: int) -> Floats | Ints:
            if few:
                return pool[:, sum(self.sizes[:i]) : sum(self.sizes[: i + 1]), i]
            weights = [*map(_weights, pool[:, :, i], means[:, i], squares[:, i])]
            if any(own is None for own in weights):
                return self.by(Gillespie())(i)
            pairs = zip(pool[:, :, i], weights, strict=True)
            return np.stack([self.random.choice(own, self.sizes[i], p=p) for own, p in pairs])

        return draw


def _weights(cells: Ints, mean: Floats, covariance: Floats) -> Floats | None:
    """The most even ones that give cells those moments, or all data sets would share a bias.

    None if the cells are further from the moments than chance explains, as under a poor closure.
    """
    scale, (i, j) = np.sqrt(covariance.diagonal().clip(min=1e-9)), np.triu_indices(len(mean))
    z, correlation = (cells - mean) / scale, covariance / np.outer(scale, scale)
    excess = np.concatenate([z, z[:, i] * z[:, j] - correlation[i, j]], 1)
    # What a regression on the excesses leaves of 1 is orthogonal to each of them.
    excess[:, np.abs(excess).max(0) < 1e-3] = 0  # A certain count.
    left = 1 - excess @ np.linalg.lstsq(excess, np.ones(len(cells)), rcond=1e-4)[0]
    if len(cells) - left.sum() > 20 + 2 * excess.shape[1]:  # It is χ².
        return None
    weights: Floats = left.clip(min=0)
    return weights / weights.sum()
