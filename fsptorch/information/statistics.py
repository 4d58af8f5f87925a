"""The information in sample means, variances and covariances: F = Dᵀ C⁻¹ D for each cell.

D holds the statistics' derivatives and C their covariance, which in joint cumulants is

    Cov(m_i, m_j) = κ_ij,  Cov(m_i, s_jk) = κ_ijk,
    Cov(s_ij, s_kl) = κ_ijkl + κ_ik κ_jl + κ_il κ_jk.

That is Ruess et al.'s Eq 4, and with the means alone their Eq 3. Without κ_ijk and κ_ijkl it is
the formula for Gaussian data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.gradient import Tape
from fsptorch.dynamics.reversal import Loss
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Ints
from fsptorch.engine.pivots import whiten
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model
from fsptorch.moments.conservation import independent
from fsptorch.moments.method import MomentMethod, SampleMoments
from fsptorch.moments.monomials import power, up_to
from fsptorch.moments.sweep import Solver
from fsptorch.protocol.detection import Detection
from fsptorch.protocol.experiment import Experiment, readout
from fsptorch.protocol.view import View

_DEPENDENT = 1e-11  # A statistic with less than this share of its variance to itself.


def moment_information(
    setup: Setup, experiments: Sequence[Experiment], listeners: Listeners
) -> Tensor:
    """(sample, experiment, free, free), for the parameters in `Batch.units`."""
    ways: dict[View, list[int]] = {}
    for number, experiment in enumerate(experiments):
        ways.setdefault(experiment.observe, []).append(number)
    parts = [_information(setup, [experiments[e] for e in own], listeners) for own in ways.values()]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts, 1)[:, np.argsort(np.concatenate(list(ways.values())))]


def _information(setup: Setup, experiments: Sequence[Experiment], listeners: Listeners) -> Tensor:
    """For experiments that observe alike."""
    method, free, tape = setup.method, len(setup.free), Tape(setup, experiments)
    assert isinstance(method, MomentMethod)
    statistics = Statistics.of(tape.problem, experiments[0].observe)
    with torch.inference_mode(False):  # Sensitivities need autograd, whatever the caller's mode.
        solver = Solver(tape.problem, experiments, statistics.matrix, method.needs)
        result = tape.problem.batch.values.new_zeros(len(setup.batch), len(experiments), free, free)
        readings = np.concatenate(solver.tree.readings)
        cells = result.new_tensor([n for e in experiments for n in e.cells])[:, None, None]
        owner = torch.from_numpy(
            np.arange(len(experiments)).repeat([len(e.times) for e in experiments])
        )

        def store(samples: Ints, cumulants: Tensor) -> None:
            each, flaw = statistics(cumulants.flatten(0, 1), samples)
            for row in (~(flaw < 1e-4)).nonzero()[:1, 0].tolist():
                raise solver.equations.impossible(
                    "third and fourth moments", samples[row // solver.tree.size], None
                )
            terms = each.unflatten(0, (len(samples), -1))[:, readings] * cells
            result[samples] = result[samples].index_add_(1, owner.to(result.device), terms)

        solver.run(store, listeners)
        listeners.crew.add_up(result)

    def loss_of(slope: Tensor, experiment: Experiment, samples: Ints, batch: Batch) -> Loss:
        own = Statistics.of(replace(setup, batch=batch), experiment.observe)
        return lambda time, z: (
            experiment.cells_at(time, z)
            * (slope * own(solver.equations.observe(z), samples)[0]).sum()
        )

    return tape.attach(result, solver.system, loss_of)


@cache
def places_of(count: int, order: int) -> Ints:
    """Where each entry of the tensor of cumulants of that order lies among the powers."""
    number = {alpha: i for i, alpha in enumerate(up_to(count, order))}
    return np.array([number[power(count, *each)] for each in product(range(count), repeat=order)])


@lru_cache(maxsize=8)
def _matrix(model: Model, view: View) -> Ints:
    matrix = readout(view, model.species)
    if any(view.chains):  # A detector's noise unties its observable.
        return matrix
    rows = independent(model, matrix)
    return matrix[rows if len(rows) else [0]]


@dataclass(frozen=True)
class Statistics:
    """Those of one way of observing.

    Attributes:
        matrix: (observable, species), without those that conservation laws tie to others.
        detection: The detectors of those observables.
    """

    matrix: Ints
    detection: Detection
    method: MomentMethod

    @classmethod
    def of(cls, setup: Setup, view: View) -> "Statistics":
        """For that setup's method."""
        assert isinstance(setup.method, MomentMethod)
        return cls(
            _matrix(setup.model, view), Detection(view, setup.batch, setup.free), setup.method
        )

    def __call__(self, cumulants: Tensor, samples: Ints | slice) -> tuple[Tensor, Tensor]:
        """F from the cumulants, (sample · n, power, column); and how far C is from a covariance."""
        count = len(self.matrix)
        seen = self.detection.cumulants(cumulants, up_to(count, self.method.needs), samples)
        return per_cell(seen, count, len(self.detection.free), self.method)


def per_cell(
    cumulants: Tensor, count: int, free: int, method: MomentMethod
) -> tuple[Tensor, Tensor]:
    """The same, from the cumulants of what that many observables show."""
    n, order = len(cumulants), method.needs
    places = [
        torch.from_numpy(places_of(count, k)).to(cumulants.device) for k in range(1, order + 1)
    ]
    means, second = (cumulants.index_select(1, each)[..., : 1 + free] for each in places[:2])
    covariance = second[..., 0].view(n, count, count)
    identity = torch.eye(count, dtype=means.dtype, device=means.device).expand(n, -1, -1)
    # In white variables, nearly dependent species do not square the condition number.
    white, flaw = whiten(
        covariance, identity, covariance.diagonal(dim1=1, dim2=2), 100 * _DEPENDENT
    )
    slopes = white @ means[..., 1:]
    if not (isinstance(method, SampleMoments) and method.means_only):
        i, j = np.tri(count).T.nonzero()
        pairs = (white[:, i, :, None] * white[:, j, None, :]).flatten(2)
        rest, noise = pairs @ second[..., 1:], means.new_tensor(1.0 + (i == j))
        if order > 2:
            third, fourth = (
                cumulants[..., 0].gather(1, each.expand(n, -1)).view(n, count**2, -1)
                for each in places[2:]
            )
            noise = (pairs.detach().any(2) * noise).diag_embed() + pairs @ fourth @ pairs.mT
            third, scale = pairs @ third @ white.mT, noise.diagonal(dim1=1, dim2=2).clamp_min(1)
            # Only what the means do not already tell.
            rest, left = whiten(noise - third @ third.mT, rest - third @ slopes, scale, _DEPENDENT)
            flaw = flaw.maximum(left)
        else:
            rest = rest * noise[:, None].rsqrt()
        slopes = torch.cat([slopes, rest], 1)
    return slopes.mT @ slopes, flaw
