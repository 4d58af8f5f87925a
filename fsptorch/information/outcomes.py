"""The FSP Fisher information, Σ s sᵀ / p over the outcomes that can be told apart."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.reversal import Loss
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.kernels.gram import gram
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import ModelError
from fsptorch.fsp.lattice import distinct
from fsptorch.fsp.mixture import projected, settled
from fsptorch.fsp.projection import StateTape
from fsptorch.fsp.snapshots import Snapshots, added
from fsptorch.fsp.sweep import Reader, Sweep, Task
from fsptorch.model.batch import Batch
from fsptorch.protocol.detection import Detection
from fsptorch.protocol.experiment import Experiment, readout
from fsptorch.protocol.view import View

# Accuracy is promised along directions that hold this share of the largest eigenvalue.
WEAKEST = 1e-8
_UNSEEN = 30  # A faint outcome is divided by the noise, and its true p may be far lower.
_SHARES = 0.2, 3e-4, 1.0
_DETECTED = 200_000  # Numbers that go through the detectors at once, which may multiply them.


def outcome_information(
    setup: Setup, experiments: Sequence[Experiment], listeners: Listeners
) -> Tensor:
    """(sample, experiment, free, free), for the parameters in `Batch.units`."""
    observed = list({text for experiment in experiments for text in experiment.observe})
    wanted, size = readout(observed, setup.model.species).sum(0) > 0, len(setup.free)

    def solve(level: int) -> Tensor:
        tape = StateTape(projected(setup, _SHARES, wanted, level), experiments)
        # Sensitivities need autograd, whatever the caller's mode.
        with torch.inference_mode(False):
            result = setup.batch.values.new_zeros(len(setup.batch), len(experiments), size, size)
            Sweep(
                experiments, lambda task: OutcomeReader(task, experiments, result), listeners
            ).run(tape.problem)
            result[0] *= listeners.crew.leads  # Every process solved it.
            listeners.crew.add_up(result)
        return tape.attach(result, tape.system, partial(_loss, tape))

    @torch.no_grad()
    def change(old: Tensor, new: Tensor) -> Floats:
        units = setup.batch.units(setup.free)[:, None]
        share = _relative(new, new - old, units)
        error = (share * share.mT).sum((2, 3)).abs().sqrt().amax(1)
        # A sample that passed a limit is left out, and need not settle.
        error = error.where(new.flatten(1).any(1), 0)
        return error.cpu().numpy() / (100 * setup.method.tolerance)

    return settled(
        setup, solve, lambda each, w: torch.stack(list(each), -1) @ each[0].new_tensor(w), change
    )


class OutcomeReader(Reader):
    """Reduces each snapshot to small matrices as it arrives, and sums those for each experiment.

    Args:
        task: The samples and experiments being solved.
        experiments: All the experiments.
        result: (sample, experiment, free, free), to fill. Parameters are in `Batch.units`.
    """

    def __init__(self, task: Task, experiments: Sequence[Experiment], result: Tensor) -> None:
        self.task, self.result = task, result
        self.experiments = [experiments[e] for e in task.experiments]
        # A view is one snapshot, observed in one way.
        self.view: dict[View, Ints] = {}
        self.terms: list[Ints] = []
        count = 0
        for experiment, readings in zip(self.experiments, task.tree.readings, strict=True):
            if experiment.observe not in self.view:
                self.view[experiment.observe] = np.full(task.tree.size, -1)
            view = self.view[experiment.observe]
            for reading in readings:
                if view[reading] < 0:
                    view[reading], count = count, count + 1
            self.terms.append(view[readings])
        width = task.problem.width
        # Per cell: the information, and what lost and what unresolved probability might hold.
        self.matrices = result.new_zeros(len(task.samples), count, 3, width, width)

    def __call__(self, snapshots: Snapshots) -> None:
        """Take in some readings."""
        problem = self.task.problem
        for observe, view in self.view.items():
            if not (part := snapshots.marked(view[snapshots.mark])):
                continue
            detection = Detection(observe, problem.batch, problem.free)
            counts = part.states @ readout(observe, problem.model.species).T
            for own, z, outcome in outcomes(detection, part.z, counts, part.sample):
                group = part[own]
                self._check_finite(group, z, outcome)
                # The faintest outcomes stand for the error of not dividing by their true p.
                clear, faint = gram(z, outcome, problem.noise).unbind(1)
                rows = np.searchsorted(self.task.samples, group.sample)
                self.matrices[rows, group.mark] = torch.stack(
                    [clear + faint, group.loss, _UNSEEN * faint], 1
                )

    def _check_finite(self, part: Snapshots, z: Tensor, outcome: Ints) -> None:
        """A parameter at 0 can make an impossible outcome possible: then s ≠ 0 where p = 0."""
        batch, free = self.task.problem.batch, self.task.problem.free
        at_zero = batch.columns(free)[part.sample] == 0
        if at_zero.any():
            z = added(z, outcome)
            opened = ((z[..., 1 : 1 + len(free)] != 0) & (z[..., :1] == 0)).any(1)
            opened |= part.loss.diagonal(dim1=1, dim2=2)[:, 1 : 1 + len(free)] > 1e-3
            for row, column in (opened & at_zero).nonzero().tolist():
                raise ModelError(
                    f'the information on "{free[column]}" is infinite at 0, because any other '
                    f"value allows counts that 0 forbids, {batch.describe(part.sample[row])}. "
                    "Give it a small positive value, or leave it out of `free`."
                )

    def finish(self) -> Floats:
        """Store the experiments' matrices, and estimate their error over the allowed one."""
        problem, samples = self.task.problem, self.task.samples
        cells = self.result.new_tensor([n for e in self.experiments for n in e.cells])
        owner = np.repeat(np.arange(len(self.terms)), [len(views) for views in self.terms])
        sums = self.matrices.new_zeros(len(samples), len(self.terms), *self.matrices.shape[2:])
        terms = self.matrices[:, np.concatenate(self.terms)] * cells[:, None, None, None]
        sums.index_add_(1, torch.from_numpy(owner).to(sums.device), terms)
        free = slice(1, 1 + len(problem.free))
        matrices = sums[..., free, free].movedim(2, 0)
        information = (matrices[0] + matrices[0].mT) / 2
        self.result[samples[:, None], self.task.experiments] = information

        astray = (sums[:, :, 1:, 0, 0] / sums[:, :, :1, 0, 0].clamp_min(1e-300)).movedim(2, 0)
        units = problem.batch.units(problem.free)[samples, None]
        error = _relative_error(information, matrices[1:], astray, units)
        return (error / (100 * problem.method.tolerance)).cpu().numpy()


def outcomes(
    detection: Detection, z: Tensor, counts: Ints, sample: Ints
) -> Iterator[tuple[Ints, Tensor, Ints]]:
    """For groups of snapshots: their places, their z, and the outcome that each row adds to.

    What looks alike has to be added up before the division by p.
    """
    if not any(detection.view.chains):
        yield np.arange(len(z)), z, distinct(counts.astype(np.int32))[1]
        return
    size = max(_DETECTED // z[0].numel(), 1)
    for group in detection.groups(sample):
        for own in np.split(group, range(size, len(group), size)):
            seen = detection.everywhere(z[own], counts, sample[own[0]])[0].flatten(1, -2)
            yield own, seen, np.arange(seen.shape[1])


def _loss(
    tape: StateTape, slope: Tensor, experiment: Experiment, samples: Ints, batch: Batch
) -> Loss:
    """Σ slope · F as a function of each snapshot, for the adjoint pass."""
    problem, space = tape.problem, tape.space
    counts = space.inner_states @ readout(experiment.observe, problem.model.species).T
    detection = Detection(experiment.observe, batch, problem.free)

    def loss(time: int, z: Tensor) -> Tensor:
        total = z.new_zeros(())
        for own, rows, outcome in outcomes(detection, z[:, : space.inner], counts, samples):
            seen = added(rows, outcome)
            p, s = seen[..., :1], seen[..., 1 : 1 + len(problem.free)]
            # 1 / p, but fading smoothly where p is only noise.
            weighted = s * (p / (p**2 + (10 * problem.noise) ** 2))
            total = total + (slope[own] * (weighted.mT @ s)).sum()
        return experiment.cells_at(time, z) * total

    return loss


def _relative_error(information: Tensor, at_risk: Tensor, lost: Tensor, units: Tensor) -> Tensor:
    """Estimate the largest relative error of the information along any direction.

    The lost paths' own information is missing, and had they returned they would have shifted the
    rest by a cross term, which Cauchy and Schwarz bound.
    """
    own = _relative(information, at_risk, units).diagonal(dim1=-2, dim2=-1).sum(-1).abs()
    return own + 2 * (own * lost * information.shape[-1]).sqrt()


def _relative(information: Tensor, other: Tensor, units: Tensor) -> Tensor:
    """A matrix with the eigenvalues of F⁻¹ other.

    Directions weaker than the promise, on both the log and the linear scale, are raised to it.
    """
    diagonal = information.diagonal(dim1=-2, dim2=-1)
    linear = (diagonal / units**2).amax(-1, keepdim=True) * units**2
    floor = WEAKEST * torch.minimum(diagonal.amax(-1, keepdim=True), linear)
    floor = floor + 1e-13 * diagonal + 1e-300
    scale = (diagonal + floor).rsqrt()
    scale = scale[..., None] * scale[..., None, :]
    return torch.linalg.solve_ex((information + floor.diag_embed()) * scale, other * scale)[0]
