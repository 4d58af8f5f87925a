"""Solve the master equation for one experiment."""

from dataclasses import replace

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
from fsptorch.fsp.solution import Solution, moments
from fsptorch.fsp.sweep import Reader, Sweep, Task
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.start import Stationary
from fsptorch.protocol.experiment import Experiment, as_experiments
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
    problem, experiment = as_problem(model, experiment, theta, method, device)
    tape = Tape(problem, [experiment])
    solution = solution_of(tape.problem, experiment)

    def loss_of(slope: Tensor, _: int, __: Experiment, samples: Ints, states: Counts) -> Loss:
        rows = locate(states, solution.states.cpu().numpy().astype(np.int32))
        slope = slope.reshape(-1, *slope.shape[-2:])[samples]
        return lambda time, z: (slope[:, time] * z[:, rows, 0]).sum()

    return replace(solution, probability=tape.attach(solution.probability, loss_of))


def stationary(
    model: Model, theta: Theta | None = None, *, method: FSP | None = None, device: Device = None
) -> Solution:
    """The distribution after an endless wait with the inputs at rest, without a time axis.

    It is the limit from the model's start. The arguments are those of `solve`.
    """
    if isinstance(model, Model) and not model.stationary:
        model = model.replace(initial=Stationary(model.__getstate__()["initial"]))
    found = solve(model, Experiment([0]), theta, method=method, device=device)
    probability, lost = found.probability[..., 0, :], found.lost_mass[..., 0]
    return replace(found, times=found.times[0] + torch.inf, probability=probability, lost_mass=lost)


def as_problem(
    model: Model, experiment: Experiment, theta: Theta | None, method: FSP | None, device: Device
) -> tuple[Problem, Experiment]:
    """Check the arguments of a solve without sensitivities."""
    experiments = as_experiments(experiment, model)
    if not isinstance(experiment, Experiment):
        raise InputError("expected one experiment, not a list. Make one call for each.")
    method, batch = as_method(method), Batch.of(model, theta, device)
    return Problem(Moves(model, batch), batch, (), method, 1e-4 * method.tolerance), experiments[0]


@torch.inference_mode(False)
def solution_of(problem: Problem, experiment: Experiment) -> Solution:
    """Solve, and put the distributions in the order of the batch and the times."""
    model, batch = problem.moves.model, problem.batch
    kept: list[Snapshots] = []
    effort = Sweep([experiment], lambda task: _Distributions(task, kept)).run(problem)

    merged = Snapshots.merge(kept)
    readings = Tree(model, [experiment]).readings[0]
    rows = np.lexsort((merged.mark, merged.sample)).reshape(len(batch), -1)[:, readings]
    order = np.lexsort(merged.states.T[::-1])
    return Solution(
        model.species,
        batch.values.new_tensor(experiment.times),
        torch.from_numpy(merged.states[order]).to(merged.z.device, torch.int64),
        batch.unflatten(merged.z[rows[..., None], order, 0]),
        batch.unflatten(merged.loss[rows, 0, 0]),
        effort,
    )


class _Distributions(Reader):
    """Keeps the distributions whose total error, means and variances are within tolerance."""

    def __init__(self, task: Task, kept: list[Snapshots]) -> None:
        self.task, self.kept = task, kept
        self.parts: list[tuple[Snapshots, Floats]] = []

    def __call__(self, snapshots: Snapshots) -> None:
        problem, z = self.task.problem, snapshots.z
        tolerance, p = problem.method.tolerance, z[..., 0].clamp_min(0)
        lost = snapshots.loss[:, 0, 0]
        astray = lost + problem.step_tolerance
        doubt = astray / tolerance
        for counts in torch.from_numpy(snapshots.states.T).to(z):
            mean, variance = moments(p, counts)
            # What went astray would be about as far from the mean as the set's edge, or beyond.
            far = 1.5 * ((counts - mean[:, None]).abs() * (z[..., 0] != 0)).amax(1) + (lost > 0)
            # Near zero, the standard deviation is held to an absolute error.
            slack = 10 * tolerance * variance.sqrt() + 1e-3 * tolerance
            allowed = slack * torch.maximum(variance.sqrt(), slack)
            doubt = doubt.maximum(astray * far**2 / allowed)
            doubt = doubt.maximum(astray * far / (10 * tolerance * mean + 1e-3 * tolerance))
        self.parts.append((replace(snapshots, z=p[..., None]), doubt.cpu().numpy()))

    def finish(self) -> Floats:
        samples = self.task.samples
        worst = np.zeros(len(samples))
        for part, doubt in self.parts:
            np.maximum.at(worst, np.searchsorted(samples, part.sample), doubt)
        for part, _ in self.parts:
            settled = worst[np.searchsorted(samples, part.sample)] <= 1
            self.kept.append(part[np.flatnonzero(settled)])
        return worst[:, None]
