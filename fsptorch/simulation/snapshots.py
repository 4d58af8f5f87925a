"""The table of cells that an experiment might give."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError, LimitError, UnsuitedError
from fsptorch.fsp.method import FSP
from fsptorch.fsp.solve import solve_projected
from fsptorch.information.replicates import Replicates, as_replicates
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.values import as_whole
from fsptorch.moments.solution import solve_moments
from fsptorch.protocol.cells import Cells, Sample
from fsptorch.protocol.experiment import Experiment, as_experiments, readout
from fsptorch.simulation.paths import Gillespie, follow
from fsptorch.solving import as_method

MAX_CELLS = 10**8
_FEW_STATES, _LITTLE_WORK = 20_000, 1e9
# Given the index of a time, the observables' counts in its cells: (data set, cell, observable).
Draw = Callable[[int], Floats | Ints]


@torch.no_grad()
def simulate(
    model: Model,
    experiment: Experiment | Sequence[Experiment],
    theta: Theta | None = None,
    *,
    datasets: int | None = None,
    replicates: Replicates | None = None,
    seed: int = 0,
    method: Method | Gillespie | None = None,
    device: Device = None,
) -> Any:
    """Independent cells at each time, through the detectors, as `read_cells` would give them.

    Args:
        model: The reaction network.
        experiment: One, or a list, whose places from 1 become the conditions.
        theta: Parameter overrides by name: single values, or one for each data set.
        datasets: With a number, the result is a list of that many `Cells`, and else one.
        replicates: Makes each experiment of the list a replicate, with its own values.
        seed: Of all the draws.
        method: By default cells are drawn from `FSP()`. `Gillespie()` is exact too, and suits
            many species. A moment method is used only where the counts are too large for a
            quick FSP, and draws from a lognormal law.
        device: Where to solve.
    """
    experiments, count = (
        as_experiments(experiment, model),
        as_whole(1 if datasets is None else datasets, "datasets", 1),
    )
    method, days = (
        method if isinstance(method, Gillespie) else as_method(method),
        as_replicates(replicates),
    )
    batch = Batch.of(model, theta, "cpu" if isinstance(method, Gillespie) else device)
    if len(batch) not in (1, count):
        raise InputError(
            f"theta holds {len(batch)} samples. Give datasets={len(batch)}, one for each."
        )
    _check(experiments, count)
    random, found = (
        np.random.default_rng(as_whole(seed, "seed", 0, 2**32 - 1)),
        [list[Sample]() for _ in range(count)],
    )
    for number, each in enumerate(experiments, 1):
        own = _varied(batch, days, count, random) if days else batch
        each.observe.check_values(own)
        draw, values = _sampler(model, own, each, count, method, random), own.values.tolist()
        label = str(number) * (len(experiments) > 1)
        for i in np.flatnonzero(each.cells).tolist():
            one = Experiment([each.times[i]], each.cells[i], each.observe, each.inputs)
            for dataset, (samples, counts) in enumerate(zip(found, draw(i), strict=True)):
                seen = each.observe.draw(
                    counts, dict(zip(own.names, values[dataset % len(own)], strict=True)), random
                )
                rows = (samples[-1].rows[-1] if samples else 1) + 1 + np.arange(len(seen))
                samples.append(Sample(one, seen, rows, label, str(number) * bool(days)))
    tables = [Cells(tuple(samples)) for samples in found]
    return tables[0] if datasets is None else tables


def _check(experiments: Sequence[Experiment], datasets: int) -> None:
    cells = [n for each in experiments for n in each.cells]
    if not all(each.observe for each in experiments):
        raise InputError("the experiment does not say what is measured. Give it `observe`.")
    if not all(n.is_integer() for n in cells) or not any(cells):
        raise InputError("to be simulated, the cells must be whole numbers, and not all 0.")
    if sum(cells) * datasets > MAX_CELLS:
        raise LimitError(f"{sum(cells) * datasets:.3g} cells pass the limit of {MAX_CELLS:.0e}.")


def _varied(batch: Batch, days: Replicates, count: int, random: np.random.Generator) -> Batch:
    values = batch.values.expand(count, -1).clone()
    offsets = random.normal(0, [*days.spread.values()], (count, len(days.spread)))
    values[:, days.columns(batch.names)] *= values.new_tensor(offsets).exp()
    return replace(batch, values=values, shape=(count,))


def _sampler(
    model: Model,
    batch: Batch,
    experiment: Experiment,
    count: int,
    method: Method | Gillespie,
    random: np.random.Generator,
) -> Draw:
    matrix, members, view = (
        readout(experiment.observe, model.species),
        len(batch),
        experiment.observe,
    )
    sizes = [int(cells) * count // members for cells in experiment.cells]

    def by_paths(i: int) -> Ints:
        until = Experiment([experiment.times[i]], inputs=experiment.inputs)
        own = method if isinstance(method, Gillespie) else Gillespie()
        paths = follow(
            model, replace(batch, values=batch.values.cpu()), until, sizes[i], own, random
        )
        return (paths @ matrix.T).reshape(count, -1, len(view))

    def by_states(fsp: FSP) -> Draw:
        solution = solve_projected(Setup(model, batch, (), fsp), experiment)
        counts = solution.states.cpu().numpy() @ matrix.T
        chances = solution.probability.reshape(members, len(sizes), -1).cpu().numpy()
        return lambda i: np.stack(
            [random.choice(counts, sizes[i], p=p / p.sum()) for p in chances[:, i]]
        ).reshape(count, -1, len(view))

    if isinstance(method, Gillespie):
        return by_paths
    if isinstance(method, FSP):
        return by_states(method)
    with suppress(LimitError, UnsuitedError):
        return by_states(FSP(max_states=_FEW_STATES, max_work=_LITTLE_WORK / members))
    moments = solve_moments(Setup(model, batch, (), method), experiment)
    means = torch.stack([moments.mean(name) for name in view], -1).reshape(members, len(sizes), -1)
    pairs = torch.stack([moments.covariance(a, b) for a in view for b in view], -1)
    squares = pairs.reshape(*means.shape, -1).cpu().numpy()

    def by_moments(i: int) -> Floats | Ints:
        if (squares[:, i].diagonal(0, 1, 2) < 1).any():  # Rounding would spoil the moments.
            return by_paths(i)
        laws = zip(means[:, i].cpu().numpy(), squares[:, i], strict=True)
        cells = [_lognormal(*law, sizes[i], random) for law in laws]
        return np.stack(cells).reshape(count, -1, len(view))

    return by_moments


def _lognormal(mean: Floats, covariance: Floats, size: int, random: np.random.Generator) -> Floats:
    """Counts with those moments. A normal law would have to be cut at 0, which shifts them."""
    unrounded = covariance - np.eye(len(mean)) / 12
    spread = np.log1p((unrounded / np.outer(mean, mean)).clip(min=-0.999))
    centre = np.log(mean) - spread.diagonal() / 2
    return np.exp(random.multivariate_normal(centre, spread, size, check_valid="ignore")).round()
