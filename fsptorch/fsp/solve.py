"""Solve the master equation for one experiment."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.reversal import Loss
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats, Ints, padded
from fsptorch.errors import Error
from fsptorch.fsp.lattice import Counts, Lattice, distinct, locate
from fsptorch.fsp.mixture import projected, settled
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.projection import StateTape
from fsptorch.fsp.snapshots import Snapshots, added
from fsptorch.fsp.solution import Solution, moment_doubt
from fsptorch.fsp.sweep import Reader, Sweep, Task
from fsptorch.fsp.walk import Effort
from fsptorch.protocol.experiment import Experiment, readout
from fsptorch.protocol.tree import Tree

SHARES = 1e-3, 1e-5, 0.03
Moment = tuple[str, int]
Reduction = Callable[[Snapshots], Tensor]  # What is kept in place of their z.
_MISSED = 1e-12  # The (Σ |s|)² that a gradient may leave out.
_LOST = 1e-9  # The usual leak. Times the lost Σ s² / p, it bounds the lost (Σ |s|)².
_MOST_AT_ONCE = 2e5  # Numbers in a block. A larger one mostly shows at the first guess.
_MOST_SENSITIVITIES = 4e6  # Of one member. Beyond, the adjoint pass needs less memory.


def solve_projected(setup: Setup, experiment: Experiment, moment: Moment | None = None) -> Solution:
    """Solve, so finely that a species' mean (0) or variance (1) is right too, if one is named."""

    def change(one: Solution, other: Solution) -> Floats:
        apart = _combined(setup, [one, other], np.array([1, -1])).probability.abs().sum(-1)
        return apart.numpy(force=True).reshape(len(setup.batch), -1).max(1) / setup.method.tolerance

    found = settled(
        setup,
        lambda level: solution_of(projected(setup, SHARES, None, level), experiment, moment),
        partial(_combined, setup),
        change,
    )
    sharpened = partial(solve_projected, setup, experiment)
    # An extrapolation may dip below zero.
    p = found.probability.clamp_min(0) if setup.model.extrinsic else found.probability
    return replace(found, probability=p, _sharpened=sharpened)


def _combined(setup: Setup, solutions: Sequence[Solution], weights: Floats) -> Solution:
    """A weighted sum, over the model's own species."""
    last, count = solutions[-1], len(setup.model.species)
    states, place = torch.cat([each.states[:, :count] for each in solutions]).unique(
        dim=0, return_inverse=True
    )
    parts = torch.cat(
        [each.probability * w for each, w in zip(solutions, weights, strict=True)], -1
    )
    return replace(
        last,
        species=setup.model.species,
        states=states,
        probability=parts.new_zeros(*parts.shape[:-1], len(states)).index_add(-1, place, parts),
        lost_mass=torch.stack([s.lost_mass for s in solutions], -1)
        @ parts.new_tensor(abs(weights)),
        effort=sum((each.effort for each in solutions), Effort()),
    )


def solution_of(problem: Problem, experiment: Experiment, moment: Moment | None = None) -> Solution:
    """Solve one problem, with any hidden species in view."""
    tape, batch = StateTape(problem, [experiment]), problem.batch
    with torch.inference_mode(False):
        early = _with_sensitivities(tape, experiment, moment)
        kept, effort = early or _solved(tape.problem, experiment, moment, _distributions)
    readings = np.array(Tree(problem.model, [experiment]).readings[0])
    states, p, lost = _assembled(kept, len(batch), readings)

    def loss_of(slope: Tensor, *_: object) -> Loss:
        places = locate(tape.space.states, states)
        return lambda time, z: (slope[:, time] * z[:, places, 0]).sum()

    def forward(sensitive: Problem, slope: Tensor) -> tuple[Tensor, Tensor]:
        weights = added(slope[:, 0], readings)
        reduce = partial(_weighed, states, weights)
        if early:
            parts = [replace(part, z=reduce(part)) for part in kept]
        else:
            parts = _solved(replace(sensitive, on_states=None), experiment, moment, reduce)[0]
        found = weights.new_zeros(*weights.shape[:2], 3, sensitive.width)
        for part in parts:
            found[part.sample, part.mark] = part.z
        found = found[..., 1 : 1 + len(sensitive.free)]
        gradient, effect, missed = found.unbind(2)
        return gradient.sum(1), effect.amax(1) * (missed.amax(1) < _MISSED)

    affordable = effort.states * len(batch.tracked or batch.names) < _MOST_SENSITIVITIES
    probability = tape.attach(p[:, None], tape.system, loss_of, forward if affordable else None)
    return Solution(
        problem.model.species,
        batch.values.new_tensor(experiment.times),
        torch.from_numpy(states).to(p.device, torch.int64),
        batch.unflatten(probability[:, 0]),
        batch.unflatten(lost),
        effort,
        problem,
        partial(solution_of, problem, experiment),
        partial(Drive.readings, problem, experiment),
    )


def _with_sensitivities(
    tape: StateTape, experiment: Experiment, moment: Moment | None
) -> tuple[list[Snapshots], Effort] | None:
    """The whole readings, if a gradient is wanted and they are few. That spares a second solve."""
    problem, numbers = tape.problem, min(_MOST_AT_ONCE, _MOST_SENSITIVITIES / len(experiment.times))
    most = numbers / (len(problem.batch) * padded(1 + len(tape.free)))
    if tape.free and most > 50:
        method = replace(problem.method, max_states=min(int(most), problem.method.max_states))
        with suppress(Error):  # The distributions alone may still be had.
            sensitive = replace(problem, free=tape.free, method=method)
            return _solved(sensitive, experiment, moment, lambda snapshots: snapshots.z)
    return None


def _solved(
    problem: Problem, experiment: Experiment, moment: Moment | None, reduce: Reduction
) -> tuple[list[Snapshots], Effort]:
    """The reduced readings. A sample that was solved again may appear twice: the later counts."""
    kept: list[Snapshots] = []
    return kept, Sweep([experiment], lambda task: _Settled(task, kept, moment, reduce)).run(problem)


def _distributions(snapshots: Snapshots) -> Tensor:
    return snapshots.z[..., :1].clone()  # Without the halo.


def _weighed(states: Counts, weights: Tensor, snapshots: Snapshots) -> Tensor:
    """(snapshot, 3, column): z summed with its weights, which are (sample, reading, state).

    Then its size; and the square of what lies off those states, where a rate of 0 would lead.
    """
    places, z = locate(states, snapshots.states), snapshots.z
    known = weights.new_tensor(places >= 0)
    own = weights[snapshots.sample, snapshots.mark][:, places] * known
    off = ((1 - known) @ z.abs()) ** 2 + _LOST * snapshots.loss.diagonal(dim1=1, dim2=2)
    return torch.stack([(own[:, None] @ z)[:, 0], z.abs().sum(1), off], 1)


def _assembled(
    parts: list[Snapshots], samples: int, readings: Ints
) -> tuple[Counts, Tensor, Tensor]:
    """All their states, in order; p, (sample, time, state); and the lost mass, (sample, time)."""
    states = parts[0].states
    if any(part.states is not states for part in parts):
        lists = {id(part.states): part.states for part in parts}
        states = distinct(np.concatenate([*lists.values()]))[0]
    states, count = states[np.lexsort(states.T[::-1])], readings.max() + 1
    p = parts[0].z.new_empty(samples * count, len(states))
    lost, filled = p.new_empty(len(p)), np.zeros(len(p), bool)
    index = Lattice(states, states[:0])
    for part in parts:
        filled[own := part.sample * count + part.mark] = True
        rows = torch.from_numpy(own).to(p.device)
        p.index_copy_(0, rows, added(part.z[..., :1], index.find(part.states), len(states))[..., 0])
        lost.index_copy_(0, rows, part.loss[:, 0, 0])
    assert filled.all()
    p.clamp_min_(0)
    times = slice(None) if np.array_equal(readings, np.arange(count)) else readings
    return states, p.view(samples, count, -1)[:, times], lost.view(samples, count)[:, times]


class _Settled(Reader):
    """Keeps the readings whose total error, and the named moment, are within tolerance."""

    def __init__(
        self, task: Task, kept: list[Snapshots], moment: Moment | None, reduce: Reduction
    ) -> None:
        self.task, self.kept, self.moment, self.reduce = task, kept, moment, reduce
        self.parts: list[tuple[Snapshots, Floats]] = []

    def __call__(self, snapshots: Snapshots) -> None:
        problem, lost = self.task.problem, snapshots.loss[:, 0, 0]
        doubt = (lost + problem.step_tolerance) / problem.method.tolerance
        if self.moment:
            p = snapshots.z[..., 0].clamp_min(0)
            counts = snapshots.states @ readout(self.moment[:1], problem.model.species)[0]
            doubt = doubt.maximum(
                moment_doubt(problem, p, lost, p.new_tensor(counts), self.moment[1])
            )
        self.parts.append((replace(snapshots, z=self.reduce(snapshots)), doubt.cpu().numpy()))

    def finish(self) -> Floats:
        samples = self.task.samples
        worst = np.zeros(len(samples))
        for part, doubt in self.parts:
            np.maximum.at(worst, np.searchsorted(samples, part.sample), doubt)
        for part, _ in self.parts:
            if len(settled := np.flatnonzero(worst[np.searchsorted(samples, part.sample)] <= 1)):
                self.kept.append(part[settled])
        return np.tile(worst[:, None], (2, 1, 1))
