"""Find the parameters that explain the data best."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from fsptorch.dynamics.setup import Method
from fsptorch.engine.devices import Device, as_device
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import Error, InputError, LimitError, unknown
from fsptorch.fsp.method import FSP
from fsptorch.inference.beliefs import Beliefs
from fsptorch.inference.estimate import Fit
from fsptorch.inference.evidence import place_of
from fsptorch.inference.scoring import Budget, climb
from fsptorch.inference.target import Points, Settings, Target, by_day
from fsptorch.information.fisher import as_free, check_positive
from fsptorch.information.replicates import Replicates, as_replicates
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior, as_prior, lognormal
from fsptorch.model.values import as_seconds, as_whole
from fsptorch.moments.method import LNA
from fsptorch.progress import clock
from fsptorch.protocol.cells import Cells, Sample, as_samples
from fsptorch.solving import as_method

MAX_STARTS = 10_000
_FOLD = 4  # Without a prior, 95% of the starts lie within this factor of the model's value.
_MODEST_WORK, _MODEST_STATES = 2e9, 50_000  # What a start gets at first.
_GRACE = 3.0  # Seconds past the deadline for scoring the starts, without which there is no fit.
_LATE = "the time ran out before it was solved. Give more `seconds`."
_STRAY = 100  # Times what nine cells in ten stay below.
_TOGETHER = 1000  # Data sets.


def fit(
    model: Model,
    data: Cells | Sequence[Cells],
    prior: Prior | Mapping[Any, Any] | None = None,
    *,
    starts: int | Theta = 8,
    **options: Any,
) -> Fit:
    """The maximum of the likelihood, or with a prior that of the posterior of ln θ.

    The arguments are those of `fit_each`, for one data set, or a list that is fitted together.
    """
    (found,) = fit_each(model, [data], prior, starts=starts, **options)
    if found.failed:
        raise LimitError(f"no start of the fit can be scored. For the first, {found.failed}")
    return found


def fit_each(
    model: Model,
    datasets: Sequence[Cells | Sequence[Cells]],
    prior: Prior | Mapping[Any, Any] | None = None,
    *,
    free: Sequence[str] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    starts: int | Theta = 1,
    replicates: Replicates | None = None,
    outliers: float = 0.0,
    iterations: int = 200,
    seconds: float | None = None,
    seed: int = 0,
    method: Method | None = None,
    device: Device = None,
    progress: bool = False,
    **others: Any,
) -> list[Fit]:
    """Fit many data sets, each by itself, in one batch. One that cannot be fitted says `failed`.

    Args:
        model: The reaction network. Its values are the first start.
        datasets: Each from `read_cells`, or a list of such.
        prior: A `Prior`, or what it takes, on any of the free parameters.
        free: The parameters to be estimated, by default all.
        bounds: (low, high) by name; by default 10,000 times each way from the model's value.
        starts: How many, drawn from the prior or about the model's values; or their values by name.
        replicates: What varies between the data's replicates.
        outliers: As for `log_likelihood`.
        iterations: The most steps from each start.
        seconds: After this long, the best so far is taken.
        seed: Of the starts.
        method: As for `log_likelihood`.
        device: Where to work.
        progress: Whether to show it, if on a terminal.
        others: Are refused.
    """
    for name in others:
        raise InputError(unknown("argument", name, fit_each.__kwdefaults__ or ()))
    if not isinstance(datasets, Sequence) or not datasets:
        raise InputError(f"datasets must be a list of data sets, not {datasets!r:.80}.")
    every, prior = [as_samples(data, model) for data in datasets], as_prior(prior)
    for data, samples in zip(datasets, every, strict=True):
        _check_new(samples, prior, not isinstance(data, Cells))
    views = {sample.experiment.observe for samples in every for sample in samples}
    beliefs = Beliefs(
        model, as_free(free, model), prior, bounds, [view.parameters for view in views]
    )
    settings = Settings(
        as_replicates(replicates), outliers, as_method(method), as_device(device, prior.tensors)
    )
    logs, fits = _starts(beliefs, starts, seed), dict[int, Fit]()
    deadline = clock() + as_seconds(seconds)
    with tqdm(unit="step", disable=None if progress else True, leave=False) as bar:

        def tell(best: float) -> None:
            bar.set_postfix_str(f"ln L = {best:.2f}", refresh=False)
            bar.update()

        budget = Budget(as_whole(iterations, "iterations", 0), deadline, tell)
        size = max(_TOGETHER // len(logs), 1)
        days = np.array([len(by_day(samples, settings)) for samples in every])
        alike = [np.flatnonzero(days == count) for count in np.unique(days)]
        for group in (part for own in alike for part in np.split(own, range(size, len(own), size))):
            target = Target(beliefs, [every[i] for i in group], settings)
            first = np.pad(logs, [(0, 0), (0, len(target.low) - logs.shape[1])])
            x = np.tile(first, (len(group), 1))
            points = _scored(target, x, np.arange(len(group)).repeat(len(logs)), budget)
            status = climb(target, points, budget)
            members = np.arange(len(x)).reshape(len(group), len(logs))
            for i, own in zip(group.tolist(), members, strict=True):
                fits[i] = Fit(target, points[own], status[own], seed)
    return [fits[i] for i in range(len(every))]


def _scored(target: Target, x: Floats, dataset: Ints, budget: Budget) -> Points:
    """At the starts. One that rules out a cell, or is costly, goes to where the moments fit."""
    method = target.settings.method
    if not isinstance(method, FSP):
        return target(x, dataset)
    work, states = min(method.max_work, _MODEST_WORK), min(method.max_states, _MODEST_STATES)
    modest = target.by(replace(method, max_work=work, max_states=states))
    points = target.nowhere(x, dataset, LimitError(_LATE))
    with Budget(deadline=budget.deadline + _GRACE).enforced():
        points = modest(x, dataset)
    if len(lost := np.flatnonzero(np.isinf(points.value))):
        with suppress(Error), budget.enforced():  # Then the start's own reason stands.
            rough = target.by(LNA())
            moved = rough(x[lost], dataset[lost])
            climb(rough, moved, Budget(50, budget.deadline), rivals=False)
            if (changed := (moved.x != x[lost]).any(1)).any():
                again = modest(moved.x[changed], moved.dataset[changed])
                sound = np.isfinite(again.value)
                points[lost[changed][sound]] = again[sound]
    # If no start of a data set is cheap, the model is large.
    begun = np.isin(dataset, dataset[np.isfinite(points.value)])
    if len(rest := np.flatnonzero(points.limited & ~begun)):
        points.reason[rest] = _LATE
        with budget.enforced():
            points[rest] = target(x[rest], dataset[rest])
        for i in rest[points.limited[rest]]:
            points.reason[i] += _suspect(target.datasets[dataset[i]])
    return points


def _suspect(samples: Sequence[Sample]) -> str:
    """A sentence on a cell that is far out, since the solve has to follow the tail to it."""
    for sample in samples:
        usual = np.quantile(np.abs(sample.values), 0.9, axis=0, method="lower")
        if (far := (sample.values > _STRAY * (1 + usual)).any(1)).any():
            cell = place_of(sample, int(far.argmax()))
            return f" But first see whether {cell} is a stray, and if so give `outliers`."
    return ""


def _starts(beliefs: Beliefs, starts: int | Theta, seed: int) -> Floats:
    """(start, free), as logarithms."""
    model, free, prior = beliefs.model, beliefs.free, beliefs.prior
    if isinstance(starts, Mapping):
        for name in starts.keys() - {*free}:
            raise InputError(f"starts: {unknown('free parameter', name, free)}")
        batch = Batch.of(model, starts, "cpu")
        check_positive(batch, free)
        as_whole(len(batch), "the number of starts", 1, MAX_STARTS)
        return np.log(batch.columns(free).numpy(force=True)).clip(beliefs.low, beliefs.high)
    count = as_whole(starts, "starts", 1, MAX_STARTS)
    around = Prior(
        {n: lognormal(math.exp(x), _FOLD) for n, x in zip(free, beliefs.start, strict=True)}
    )
    draws = around.sample(count, seed)
    for name, values in prior.sample(min(count, prior.rows or count), seed).items():
        draws[name] = values.cpu()[torch.arange(count) % len(values)]
    logs = np.log(np.stack([draws[name].numpy() for name in free], 1))
    logs[0] = beliefs.start
    return logs.clip(beliefs.low, beliefs.high)


def _check_new(samples: Sequence[Sample], prior: Prior, listed: bool) -> None:
    """Refuse cells that the prior has counted, or an earlier table of a list."""
    known = {mark for learned in prior.learned for mark in learned.cells}
    for sample in samples if known or listed else ():
        if not known.isdisjoint(sample.marks.tolist()):
            raise InputError(
                f"the cells of the sample ({sample}) are also in another table, or in the fit that "
                "the prior comes from, so they would count twice. Give each cell once."
            )
        known.update(sample.marks[:100].tolist() if listed else ())
