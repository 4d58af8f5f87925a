"""Solve the master equation for one experiment."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.reversal import Loss
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats
from fsptorch.fsp.lattice import locate
from fsptorch.fsp.mixture import projected, settled
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.projection import StateTape
from fsptorch.fsp.snapshots import Snapshots
from fsptorch.fsp.solution import Solution, moment_doubt
from fsptorch.fsp.sweep import Reader, Sweep, Task
from fsptorch.fsp.walk import Effort
from fsptorch.protocol.experiment import Experiment, readout
from fsptorch.protocol.tree import Tree

SHARES = 1e-3, 1e-5, 0.03
Moment = tuple[str, int]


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
    tape, batch, kept = StateTape(problem, [experiment]), problem.batch, list[Snapshots]()
    with torch.inference_mode(False):
        sweep = Sweep([experiment], lambda task: _Distributions(task, kept, moment))
        effort = sweep.run(tape.problem)

    merged = Snapshots.merge(kept)
    readings = Tree(problem.model, [experiment]).readings[0]
    # A sample that was solved again appears twice, and the later one counts.
    rows = np.full((len(batch), max(readings) + 1), -1)
    np.maximum.at(rows, (merged.sample, merged.mark), np.arange(len(merged.mark)))
    assert rows.min() >= 0
    rows = rows[:, readings]
    order = np.lexsort(merged.states.T[::-1])
    states = merged.states[order]

    def loss_of(slope: Tensor, *_: object) -> Loss:
        places = locate(tape.space.states, states)
        return lambda time, z: (slope[:, time] * z[:, places, 0]).sum()

    probability = tape.attach(merged.z[rows[:, None, :, None], order, 0], tape.system, loss_of)
    return Solution(
        problem.model.species,
        batch.values.new_tensor(experiment.times),
        torch.from_numpy(states).to(merged.z.device, torch.int64),
        batch.unflatten(probability[:, 0]),
        batch.unflatten(merged.loss[rows, 0, 0]),
        effort,
        problem,
        partial(solution_of, problem, experiment),
        partial(Drive.readings, problem, experiment),
    )


class _Distributions(Reader):
    """Keeps the distributions whose total error, and the named moment, are within tolerance."""

    def __init__(self, task: Task, kept: list[Snapshots], moment: tuple[str, int] | None) -> None:
        self.task, self.kept, self.moment = task, kept, moment
        self.parts: list[tuple[Snapshots, Floats]] = []

    def __call__(self, snapshots: Snapshots) -> None:
        problem, p, lost = (
            self.task.problem,
            snapshots.z[..., 0].clamp_min(0),
            snapshots.loss[:, 0, 0],
        )
        doubt = (lost + problem.step_tolerance) / problem.method.tolerance
        if self.moment:
            counts = snapshots.states @ readout(self.moment[:1], problem.model.species)[0]
            doubt = doubt.maximum(
                moment_doubt(problem, p, lost, p.new_tensor(counts), self.moment[1])
            )
        self.parts.append((replace(snapshots, z=p[..., None]), doubt.cpu().numpy()))

    def finish(self) -> Floats:
        samples = self.task.samples
        worst = np.zeros(len(samples))
        for part, doubt in self.parts:
            np.maximum.at(worst, np.searchsorted(samples, part.sample), doubt)
        for part, _ in self.parts:
            settled = worst[np.searchsorted(samples, part.sample)] <= 1
            self.kept.append(part[np.flatnonzero(settled)])
        return np.tile(worst[:, None], (2, 1, 1))
