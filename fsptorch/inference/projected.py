"""The FSP likelihood, Σ n ln p, solved as finely as its least likely cell needs.

A lost probability ε can raise Σ n ln p by at most ε times the largest n / p. That factor, summed
over the snapshots, sets the leak that is allowed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.reversal import Loss
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.kernels.gram import gram
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import LimitError
from fsptorch.fsp.mixture import projected, settled
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.projection import StateTape
from fsptorch.fsp.snapshots import Snapshots
from fsptorch.fsp.sweep import Reader, Sweep, Task
from fsptorch.inference.evidence import LEAST, Evidence, Scores, place_of
from fsptorch.inference.tallies import Tally
from fsptorch.information.outcomes import outcomes
from fsptorch.model.batch import Batch
from fsptorch.protocol.cells import Sample
from fsptorch.protocol.detection import Detection
from fsptorch.protocol.experiment import Experiment, readout

_FINEST = 1e-9 * LEAST
_MOST_ERROR = 1e5  # Times the tolerance. With very many cells, a relative error would be too much.
_RELATIVE = 3.0  # The error estimated for a step, over that allowed to each cell's probability.
_MISSED = 0.1  # A cell's information that may be lost. Near a rate's 0, little p carries much.
_STEPS = 30  # The leak, over the error of a step.
_LONGEST_ADJOINT = 1e10  # The largest n / p for which the adjoint pass is accurate.


class Projected:
    """The likelihood of some evidence."""

    def __init__(self, evidence: Evidence, outliers: float) -> None:
        self.evidence, size = evidence, (len(evidence.parts), evidence.spots)
        self.tallies = {v: Tally(v, own, *size, outliers) for v, own in evidence.placed.items()}
        self.cells = np.array([sum(len(s.values) for s in part) for part in evidence.parts])

    def __call__(
        self,
        setup: Setup,
        part: Ints,
        hints: Floats | None = None,
        bar: Floats | None = None,
        logs: dict[Sample, Floats] | None = None,
    ) -> Scores:
        """Score each member against its part.

        Args:
            setup: The members, and the parameters whose derivatives are wanted.
            part: (member,).
            hints: From an earlier call at nearby parameters.
            bar: (member,); one that is sure to fall below it is marked, without more work.
            logs: For one member, it gets each sample's ln p, (cell,).
        """
        bar = np.full(len(part), -np.inf) if bar is None else bar

        def change(old: Scores, new: Scores) -> Floats:
            before, after = (each.value.numpy(force=True) for each in (old, new))
            both = np.isfinite(before + after)
            apart = np.abs(np.where(both, after, 0) - np.where(both, before, 0))
            return apart / _allowed(setup, np.where(both, after, 1))

        return settled(
            setup,
            lambda level: self._solve(setup, level, part, hints, bar, logs),
            _combined,
            change,
        )

    def _solve(
        self,
        setup: Setup,
        level: int,
        part: Ints,
        hints: Floats | None,
        bar: Floats,
        logs: dict[Sample, Floats] | None,
    ) -> Scores:
        experiments = self.evidence.experiments
        observed = [name for view in self.tallies for name in view]
        wanted, cells = readout(observed, setup.model.species).sum(0) > 0, self.cells[part].max()
        share = float(_allowed(setup, cells) / cells / setup.method.tolerance)
        leak = share / 10  # As if one cell in each sample were ten times too rare.
        tape = StateTape(
            projected(setup, (leak, leak / _STEPS, _RELATIVE * share), wanted, level), experiments
        )
        scores = Scores.zeros(setup)
        job = _Job(self, part, bar, scores, logs)
        # Sensitivities need autograd, whatever the caller's mode.
        with torch.inference_mode(False):
            listeners = Listeners(failed=scores.give_up)
            sweep = Sweep(experiments, partial(_Reader, job), listeners, _FINEST)
            if hints is None or np.isnan(hints).all():
                sweep.run(tape.problem)
            else:
                leaks, states = np.where(np.isnan(hints), np.nanmedian(hints, 0), hints).T
                sweep.run_as_before(tape.problem, leaks, states)
        scores.hints[list(sweep.spread), 1] = list(sweep.spread.values())
        if not tape.wanted:
            return scores
        if (
            tape.problem.method.tolerance / np.nanmin(scores.hints[:, 0], initial=1)
            > _LONGEST_ADJOINT
        ):
            raise LimitError(
                "with cells so far out in the tail, there are gradients only in the model's "
                "parameters. Give `outliers`, or detach the other tensors."
            )
        # The adjoint pass takes a slope for each experiment, and here they all have the same.
        copies = scores.value[:, None].expand(-1, len(experiments))
        carried = tape.attach(
            0 * copies.nan_to_num(0, 0, 0),
            lambda s: tape.system(replace(s, free=())),
            partial(self._loss, tape, part),
        )
        return replace(scores, value=scores.value + carried.sum(1))

    def _loss(
        self,
        tape: StateTape,
        part: Ints,
        slope: Tensor,
        experiment: Experiment,
        samples: Ints,
        batch: Batch,
    ) -> Loss:
        tally, space = self.tallies[experiment.observe], tape.space
        first = self.evidence.first[self.evidence.experiments.index(experiment)]
        counts = space.inner_states @ readout(tally.view, tape.problem.model.species).T
        detection = Detection(tally.view, batch, ())

        def loss(time: int, z: Tensor) -> Tensor:
            line, total = (first + time) * tally.parts + part[samples], z.new_zeros(())
            for found in tally.find(detection, z[:, : space.inner], counts, samples, line):
                weight = slope[found.owner] * z.new_tensor(tally.weight[found.entry])
                total = total + weight @ found.z[:, 0].clamp_min(LEAST).log()
            return total

        return loss


def _allowed(setup: Setup, value: Floats) -> Floats:
    return setup.method.tolerance * np.abs(value).clip(1e-3, _MOST_ERROR)


def _combined(levels: Sequence[Scores], weights: Floats) -> Scores:
    value, gradient = (
        torch.stack([getattr(each, key) for each in levels], -1)
        @ levels[0].value.new_tensor(weights)
        for key in ("value", "gradient")
    )
    # The coarse levels have shorter tails, so they may rule out a cell that the last allows.
    last, sound = levels[-1], value.isfinite()
    gradient = gradient.where(sound[:, None], last.gradient)
    return replace(last, value=value.where(sound, last.value), gradient=gradient)


@dataclass(frozen=True)
class _Job:
    """What the readers of one sweep share."""

    likelihood: Projected
    part: Ints
    bar: Floats
    scores: Scores
    logs: dict[Sample, Floats] | None


class _Reader(Reader):
    """Reduces each snapshot to its share of the scores, and to what it could be off by."""

    def __init__(self, job: _Job, task: Task) -> None:
        self.job, self.task, evidence = job, task, job.likelihood.evidence
        self.certain = np.zeros(evidence.spots, bool)
        self.copies: list[tuple[Tally, Ints]] = []
        for experiment, first, readings in zip(
            evidence.experiments, evidence.first, task.tree.readings, strict=True
        ):
            spots = np.full(task.tree.size, -1)
            spots[readings] = first + np.arange(len(readings))
            self._add(job.likelihood.tallies[experiment.observe], spots)
            model = task.problem.model
            self.certain[first] = experiment.times[0] == experiment.start and not model.stationary
        shape, width = (len(task.samples), evidence.spots), task.problem.width
        # The value, its ceiling, n / p, and that times the loss; the least p, and its entry.
        self.numbers, self.rarest = np.zeros((4, *shape)), np.full((2, *shape), np.inf)
        self.matrices = job.scores.value.new_zeros(*shape, 1 + width, width)
        self.missed = np.zeros(len(task.samples))

    def _add(self, tally: Tally, spots: Ints) -> None:
        """Protocols that begin alike share readings, so a reading may serve several spots."""
        for other, known in self.copies:
            if other is tally and not ((known >= 0) & (spots >= 0)).any():
                known[spots >= 0] = spots[spots >= 0]
                return
        self.copies.append((tally, spots))

    def __call__(self, snapshots: Snapshots) -> None:
        for tally, spots in self.copies:
            if part := snapshots.marked(spots[snapshots.mark]):
                self._read(tally, part)

    def _read(self, tally: Tally, snapshots: Snapshots) -> None:
        problem, z, sample = self.task.problem, snapshots.z, snapshots.sample
        line = snapshots.mark * tally.parts + self.job.part[sample]
        counts = snapshots.states @ readout(tally.view, problem.model.species).T
        detection = Detection(tally.view, problem.batch, problem.free)
        lost = snapshots.loss[:, 0, 0].cpu().numpy()
        np.maximum.at(self.missed, np.searchsorted(self.task.samples, sample), snapshots.missed)
        numbers, rarest = np.zeros((4, len(z))), np.full((2, len(z)), np.inf)
        matrices = z.new_zeros(len(z), *self.matrices.shape[2:])
        for found in tally.find(detection, z, counts, sample, line):
            owner, weight, peak = found.owner, tally.weight[found.entry], found.peak or 1.0
            p = found.z[:, 0].cpu().numpy().clip(min=1e-300)
            first = np.flatnonzero(np.diff(owner, prepend=-1))
            astray = (lost[owner] + problem.step_tolerance) * ~self.certain[snapshots.mark[owner]]
            ceiling = p + peak * astray
            with np.errstate(over="ignore"):
                steepest = (np.add if found.peak else np.maximum).reduceat(weight * peak / p, first)
            sums = np.add.reduceat(weight * np.log([p, ceiling]), first, 1)
            numbers[:3, owner[first]] = *sums, steepest.clip(max=1e300)
            least = np.lexsort((ceiling, owner))[first] if ceiling.min() < LEAST else first
            rarest[:, owner[first]] = ceiling[least], found.entry[least]
            if problem.free:
                terms = found.z * z.new_tensor(weight / p.clip(min=LEAST))[:, None]
                matrices[:, 0].index_add_(0, torch.from_numpy(owner).to(z.device), terms)
            if self.job.logs is not None:
                self._keep(tally, found.entry, np.log(p))
        numbers[2] *= ~self.certain[snapshots.mark]
        numbers[3] = numbers[2] * lost
        for own, rows, outcome in outcomes(detection, z, counts, sample) if problem.free else ():
            cells = z.new_tensor((1 - tally.outliers) * tally.cells[line[own]])[:, None, None]
            matrices[own, 1:] = cells * gram(rows, outcome, problem.step_tolerance).sum(1)
        at = np.searchsorted(self.task.samples, sample), snapshots.mark
        self.numbers[:, *at], self.rarest[:, *at], self.matrices[at] = numbers, rarest, matrices

    def _keep(self, tally: Tally, entry: Ints, logs: Floats) -> None:
        assert self.job.logs is not None
        known = np.full(len(tally.weight), np.nan)
        known[entry] = logs
        for sample, entries in tally.entries.items():
            if not np.isnan(known[entries[0]]):
                self.job.logs[sample] = known[entries][sample.tally[1]]

    def finish(self) -> Floats:
        problem, samples, scores = self.task.problem, self.task.samples, self.job.scores
        value, ceiling, steepest, error = self.numbers.sum(2)
        allowed, free = _allowed(problem, ceiling), slice(1, 1 + len(problem.free))
        doubt = np.stack([error, steepest * problem.step_tolerance]).clip(max=1e290) / allowed
        doubt[0] = np.maximum(doubt[0], self.missed / _MISSED)
        ruled_out = self.rarest[0].min(1) < LEAST
        for i in np.flatnonzero(ruled_out):
            scores.failed[int(samples[i])] = self._reason(problem, int(i))
        decided = ruled_out | (ceiling < self.job.bar[samples])
        value[decided], doubt[:, decided] = -np.inf, 0
        sums = self.matrices.sum(1)
        scores.value[samples], scores.gradient[samples] = sums.new_tensor(value), sums[:, 0, free]
        scores.information[samples] = sums[:, 1:][:, free, free]
        scores.hints[samples, 0] = (0.1 * allowed / steepest.clip(min=1)).clip(10 * _FINEST, 1e-6)
        return doubt[..., None].repeat(len(self.task.experiments), 2)

    def _reason(self, problem: Problem, member: int) -> str:
        spot = int(self.rarest[0, member].argmin())
        tally = next(tally for tally, spots in self.copies if spot in spots)
        entry = int(self.rarest[1, member, spot])
        sample, own = next((s, own) for s, own in tally.entries.items() if entry in own)
        cell = place_of(sample, int((own[sample.tally[1]] == entry).argmax()))
        fix = "If it is a stray, give `outliers`."
        if self.certain[spot]:
            fix = "At that time all cells are in the initial state. Use a stationary start."
        return (
            f"{cell} is impossible, or less likely than {LEAST:.0e}, "
            f"{problem.batch.describe(self.task.samples[member])}. {fix}"
        )
