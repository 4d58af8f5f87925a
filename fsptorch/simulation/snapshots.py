"""The table of cells that an experiment might give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fsptorch.dynamics.setup import Method
from fsptorch.engine.devices import Device
from fsptorch.errors import InputError, LimitError
from fsptorch.information.replicates import Replicates, as_replicates
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.values import as_seed, as_whole
from fsptorch.protocol.cells import Cells, Sample
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.simulation.paths import Gillespie
from fsptorch.simulation.samplers import Sampler
from fsptorch.solving import as_method

MAX_DATASETS = 100_000
MAX_CELLS = 10**8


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
            many species. A moment method takes whichever of those is quick, and its own moments
            where that saves much work.
        device: Where to solve.
    """
    experiments = as_experiments(experiment, model)
    count = as_whole(1 if datasets is None else datasets, "datasets", 1, MAX_DATASETS)
    method = method if isinstance(method, Gillespie) else as_method(method)
    days = as_replicates(replicates)
    batch = Batch.of(model, theta, "cpu" if isinstance(method, Gillespie) else device)
    if len(batch) not in (1, count):
        raise InputError(
            f"theta holds {len(batch)} samples. Give datasets={len(batch)}, one for each."
        )
    _check(experiments, count)
    random = np.random.default_rng(as_seed(seed))
    found = [list[Sample]() for _ in range(count)]
    for number, each in enumerate(experiments, 1):
        own = _varied(batch, days, count, random) if days else batch
        each.observe.check_values(own)
        sizes = [int(cells) * count // len(own) for cells in each.cells]
        draw, values = Sampler(model, own, each, sizes, random).by(method), own.values.tolist()
        label = str(number) * (len(experiments) > 1)
        for i in np.flatnonzero(each.cells).tolist():
            one = Experiment([each.times[i]], each.cells[i], each.observe, each.inputs)
            drawn = draw(i).astype(np.float64).reshape(count, -1, len(each.observe))
            for dataset, (samples, counts) in enumerate(zip(found, drawn, strict=True)):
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
