"""Likelihoods that need only moments: of normal cells, or of a sample's means and covariances.

In the second, those statistics are normal, with the covariance of `information.statistics`, exact
for the number of cells.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.gradient import Tape
from fsptorch.dynamics.reversal import Loss
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.pivots import whiten
from fsptorch.errors import InputError, UnsuitedError
from fsptorch.inference.evidence import Evidence, Scores
from fsptorch.information.statistics import per_cell, places_of
from fsptorch.model.batch import Batch
from fsptorch.moments.method import MomentMethod, SampleMoments
from fsptorch.moments.monomials import up_to
from fsptorch.moments.sweep import Solver
from fsptorch.protocol.cells import Sample
from fsptorch.protocol.detection import Detection
from fsptorch.protocol.experiment import Experiment, readout
from fsptorch.protocol.view import View

_DEPENDENT = 1e-9


@dataclass(frozen=True)
class _Summaries:
    """Of one view, as (part, spot, ...): the cells, their means, and their covariances."""

    view: View
    cells: Floats
    means: Floats
    scatter: Floats

    @classmethod
    def of(cls, view: View, evidence: Evidence) -> "_Summaries":
        shape, lines = (len(evidence.parts), evidence.spots), dict[tuple[int, int], list[Floats]]()
        for sample, spot, part in evidence.placed[view]:
            lines.setdefault((part, spot), []).append(sample.values)
        found = cls(view, *(np.zeros((*shape, *[len(view)] * rank)) for rank in range(3)))
        for line, own in lines.items():
            values = np.concatenate(own)
            found.cells[line], found.means[line] = len(values), values.mean(0)
            found.scatter[line] = np.cov(values.T, ddof=0)
        return found


class Normal:
    """The likelihood of some evidence."""

    def __init__(self, evidence: Evidence, outliers: float, method: MomentMethod) -> None:
        if outliers:
            raise UnsuitedError("only the FSP allows for outliers. Gate them out with `where`.")
        self.evidence, self.method = evidence, method
        self.summaries = [_Summaries.of(view, evidence) for view in evidence.placed]
        if method.needs > 2 and any((each.cells == 1).any() for each in self.summaries):
            raise InputError("a sample of one cell has no variance. Use ft.Gaussian() or ft.FSP().")

    def __call__(
        self, setup: Setup, part: Ints, hints: Floats | None = None, bar: Floats | None = None
    ) -> Scores:
        """Score each member against its part. It has no use for the hints or the bar."""
        scores = Scores.zeros(setup)
        carried = sum(self._add(setup, part, each, scores) for each in self.summaries)
        scores.value = scores.value + carried
        return scores

    def _add(self, setup: Setup, part: Ints, data: _Summaries, scores: Scores) -> Tensor:
        """Add one view's share. The result is zero, and carries the adjoint's gradients."""
        evidence, order, free = self.evidence, self.method.needs, len(setup.free)
        own = [i for i, e in enumerate(evidence.experiments) if e.observe == data.view]
        experiments = [evidence.experiments[i] for i in own]
        spots = [evidence.first[i] + np.arange(len(evidence.experiments[i].times)) for i in own]
        tape, powers = Tape(setup, experiments), up_to(len(data.view), order)

        def terms(seen: Tensor, samples: Ints, at: Ints) -> Tensor:
            given = (a[part[samples][:, None], at] for a in (data.cells, data.means, data.scatter))
            cells, means, scatter = (seen.new_tensor(a).flatten(0, 1) for a in given)
            found = log_density(seen, cells, means, scatter, self.method)
            return found.where(cells > 0, 0).view(len(samples), -1)

        def store(samples: Ints, cumulants: Tensor) -> None:
            at = np.concatenate(spots)
            seen = detection.cumulants(cumulants[:, readings].flatten(0, 1), powers, samples)
            with torch.set_grad_enabled(bool(free)):
                point = seen[..., 0].clone().requires_grad_(bool(free))
                each = terms(point, samples, at)
            scores.value[samples] += each.detach().sum(1)
            for member, spot in (~each.isfinite()).nonzero().tolist():
                scores.failed[int(samples[member])] = self._reason(
                    data.view, at[spot], setup, samples[member]
                )
            if free:
                (slope,) = torch.autograd.grad(each, point, each.isfinite().double())
                shares = slope.nan_to_num()[:, None] @ seen[..., 1 : 1 + free]
                scores.gradient[samples] += shares.view(len(samples), -1, free).sum(1)
                cells = seen.new_tensor(data.cells[part[samples][:, None], at])
                matrices = per_cell(seen, len(data.view), free, self.method)[0]
                matrices = cells[..., None, None] * matrices.unflatten(0, cells.shape)
                scores.information[samples] += matrices.sum(1)

        def loss_of(slope: Tensor, experiment: Experiment, samples: Ints, batch: Batch) -> Loss:
            at, shown = spots[experiments.index(experiment)], Detection(data.view, batch, ())

            def loss(time: int, z: Tensor) -> Tensor:
                seen = shown.cumulants(solver.equations.observe(z)[..., :1], powers, samples)
                return slope @ terms(seen[..., 0], samples, at[[time]])[:, 0].nan_to_num(0, 0, 0)

            return loss

        # Sensitivities need autograd, whatever the caller's mode.
        with torch.inference_mode(False):
            matrix = readout(data.view, setup.model.species)
            solver = Solver(tape.problem, experiments, matrix, order, thorough=True)
            readings = np.concatenate(solver.tree.readings)
            detection = Detection(data.view, tape.problem.batch, setup.free)
            solver.run(store, Listeners(failed=scores.give_up))
        zeros = scores.gradient.new_zeros(len(part), len(experiments))
        return tape.attach(zeros, lambda s: solver.system(replace(s, free=())), loss_of).sum(1)

    def _reason(self, view: View, spot: int, setup: Setup, member: int) -> str:
        sample: Sample = next(s for s, own, _ in self.evidence.placed[view] if own == spot)
        return (
            f"the cells of the sample ({sample}) vary or lie where the model allows nothing, "
            f"{setup.batch.describe(member)}. If they begin empty in it, use a stationary start."
        )


def log_density(
    cumulants: Tensor, cells: Tensor, means: Tensor, scatter: Tensor, method: MomentMethod
) -> Tensor:
    """(n,), from the cumulants (n, power) and each sample's statistics."""
    n, count = means.shape
    kappa = [
        cumulants[:, places_of(count, k)].view(n, *[count] * k) for k in range(1, method.needs + 1)
    ]
    apart, cells = means - kappa[0], cells.clamp_min(1)
    if not isinstance(method, SampleMoments):
        return cells * _normal(kappa[1], scatter + apart[:, :, None] * apart[:, None], means)
    covariance, cells = kappa[1], cells[:, None, None]
    if not method.means_only:
        i, j = np.triu_indices(count)
        correction = cells / (cells - 1).clamp_min(1)
        pairs = kappa[1][:, i[:, None], i] * kappa[1][:, j[:, None], j]
        pairs = pairs + kappa[1][:, i[:, None], j] * kappa[1][:, j[:, None], i]
        third, fourth = kappa[2][:, i, j], kappa[3][:, i, j][:, :, i, j] + correction * pairs
        covariance = torch.cat(
            [torch.cat([covariance, third.mT], 2), torch.cat([third, fourth], 2)], 1
        )
        apart = torch.cat([apart, (correction * scatter - kappa[1])[:, i, j]], 1)
    return _normal(covariance / cells, apart[:, :, None] * apart[:, None], means)


def _normal(covariance: Tensor, square: Tensor, size: Tensor) -> Tensor:
    """The mean log density of deviations with that mean square.

    A variable that others fix has no density. It is left out if the data agree, and else gives −∞.
    """
    identity = square.new_ones(square.shape[1]).diag().expand_as(square)
    variances = covariance.diagonal(dim1=1, dim2=2)
    white = whiten(covariance, identity, variances, _DEPENDENT)[0]
    present, units = white.detach().any(2), variances.detach().where(variances > 0, 1).sqrt()
    kept = white.detach().any(1)
    # Rows and columns that are left out are paired by ones, which leave the determinant alone.
    row_number, column_number = (~present).cumsum(1) * ~present, (~kept).cumsum(1).where(~kept, -1)
    spare = row_number[:, :, None] == column_number[:, None]
    determinant = torch.linalg.slogdet(white * units[:, None] + spare).logabsdet
    scaling = determinant - (units.log() * kept).sum(1)
    distance = (white @ square * white).sum((1, 2))
    with torch.no_grad():
        rest = identity - covariance @ white.mT @ white
        unexplained = (rest @ square * rest).sum(2) * ~kept
        allowed = 1e-6 * variances * (1 + distance[:, None]) + 1e-12 * (1 + size**2).amax(1, True)
        ruled_out = (unexplained > allowed).any(1)
    density = scaling - (distance + math.log(2 * math.pi) * present.sum(1).double()) / 2
    return density.where(~ruled_out, -math.inf)
