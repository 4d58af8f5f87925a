"""Solve the master equation for one experiment."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.devices import Device
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError
from fsptorch.fsp.gradient import Tape
from fsptorch.fsp.lattice import Counts, locate
from fsptorch.fsp.method import FSP, as_method
from fsptorch.fsp.moves import Moves
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.reversal import Loss
from fsptorch.fsp.snapshots import Snapshots
from fsptorch.fsp.solution import Solution, moment_doubt
from fsptorch.fsp.sweep import Reader, Sweep, Task
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.start import Stationary
from fsptorch.protocol.experiment import Experiment, as_experiments, readout
from fsptorch.protocol.tree import Tree


def solve(
    model: Model,
    experiment: Experiment,
    theta: Theta | None = None,
    *,
    method: FSP | None = None,
    device: Device = None,
) -> Solution:
    """The distribution of the model's state at each of the experiment's times.

    Args:
        model: The reaction network.
        experiment: Its `times` and `inputs` are used.
        theta: Parameter overrides by name. Their shapes broadcast to the batch shape.
        method: The settings, by default `FSP()`.
        device: Where to work; by default where the tensors in `theta` are.
    """
    return solution_of(*as_problem(model, experiment, theta, method, device))


def stationary(
    model: Model, theta: Theta | None = None, *, method: FSP | None = None, device: Device = None
) -> Solution:
    """The distribution after an endless wait with the inputs at rest, without a time axis.

    It is the limit from the model's start. The arguments are those of `solve`.
    """
    if isinstance(model, Model) and not model.stationary:
        model = model.replace(initial=Stationary(model.__getstate__()["initial"]))
    found = solve(model, Experiment([0]), theta, method=method, device=device)
    return _without_time(found)


def _without_time(found: Solution) -> Solution:
    return replace(
        found,
        times=found.times[0] + torch.inf,
        probability=found.probability[..., 0, :],
        lost_mass=found.lost_mass[..., 0],
        _sharpened=partial(_sharpened_at_rest, found),
    )


def _sharpened_at_rest(found: Solution, moment: tuple[str, int]) -> Solution:
    return _without_time(found._sharpened(moment))


def as_problem(
    model: Model, experiment: Experiment, theta: Theta | None, method: FSP | None, device: Device
) -> tuple[Problem, Experiment]:
    """Check the arguments of a solve without sensitivities."""
    experiments = as_experiments(experiment, model)
    if not isinstance(experiment, Experiment):
        raise InputError("expected one experiment, not a list. Make one call for each.")
    method, batch = as_method(method), Batch.of(model, theta, device)
    leak = 1e-3 * method.tolerance
    return Problem(Moves(model, batch), batch, (), method, leak, 1e-2 * leak), experiments[0]


def solution_of(
    problem: Problem, experiment: Experiment, moment: tuple[str, int] | None = None
) -> Solution:
    """Solve, so finely that a species' mean (0) or variance (1) is right too, if one is named."""
    tape, batch, kept = Tape(problem, [experiment]), problem.batch, list[Snapshots]()
    with torch.inference_mode(False):
        sweep = Sweep([experiment], lambda task: _Distributions(task, kept, moment))
        effort = sweep.run(tape.problem)

    merged = Snapshots.merge(kept)
    readings = Tree(problem.moves.model, [experiment]).readings[0]
    rows = np.lexsort((merged.mark, merged.sample)).reshape(len(batch), -1)[:, readings]
    order = np.lexsort(merged.states.T[::-1])
    states = merged.states[order]

    def loss_of(slope: Tensor, _: int, __: Experiment, samples: Ints, inner: Counts) -> Loss:
        own, places = slope[samples], locate(inner, states)
        return lambda time, z: (own[:, time] * z[:, places, 0]).sum()

    return Solution(
        problem.moves.model.species,
        batch.values.new_tensor(experiment.times),
        torch.from_numpy(states).to(merged.z.device, torch.int64),
        batch.unflatten(tape.attach(merged.z[rows[..., None], order, 0], loss_of)),
        batch.unflatten(merged.loss[rows, 0, 0]),
        effort,
        problem,
        partial(solution_of, problem, experiment),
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
            counts = snapshots.states @ readout(self.moment[:1], problem.moves.model.species)[0]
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
