"""The Fisher information matrix of an experiment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsptorch.errors import InputError
from fsptorch.fsp.method import FSP, as_method
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.states import Moves
from fsptorch.fsp.sweep import Sweep
from fsptorch.information.outcomes import OutcomeReader
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.values import as_selection
from fsptorch.protocol.experiment import Experiment, as_experiments, readout


def fisher(
    model: Model,
    experiment: Experiment | Sequence[Experiment],
    theta: Theta | None = None,
    *,
    free: Sequence[str] | None = None,
    log: bool = True,
    method: FSP | None = None,
) -> Tensor:
    """F = Σ_times cells · Σ_outcomes (∂p/∂θ)(∂p/∂θ)ᵀ / p.

    Args:
        model: The reaction network.
        experiment: One, or a list. Times and protocols that they share are solved once.
        theta: Parameter overrides by name. Their shapes broadcast to the batch shape.
        free: The parameters to be estimated, by default all, in the model's order.
        log: Whether F is for ln θ, and so free of units, or for θ itself.
        method: The settings, by default `FSP()`.

    Returns:
        (*batch, free, free), or for a list (*batch, experiment, free, free).
    """
    experiments = as_experiments(experiment, model)
    batch, names = Batch.of(model, theta), as_free(free, model)
    if log:
        check_positive(batch, names)
    information = unit_free_information(model, experiments, batch, names, as_method(method))
    if not log:
        units = batch.units(names)[:, None]
        information = information / (units[..., None] * units[..., None, :])
    return batch.unflatten(information[:, 0] if isinstance(experiment, Experiment) else information)


@torch.inference_mode(False)  # Sensitivities need autograd, whatever the caller's mode.
def unit_free_information(
    model: Model,
    experiments: Sequence[Experiment],
    batch: Batch,
    free: Sequence[str],
    method: FSP,
    **listeners: Any,
) -> Tensor:
    """F for the parameters in `Batch.units`, as (sample, experiment, free, free).

    The listeners are `Sweep`'s `progress` and `failed`.
    """
    if not all(experiment.observe for experiment in experiments):
        raise InputError(
            "the experiment does not say what is measured. Give it `observe`, "
            f"a list of species from: {', '.join(model.species)}."
        )
    result = batch.values.new_zeros(len(batch), len(experiments), len(free), len(free))
    sweep = Sweep(experiments, lambda task: OutcomeReader(task, experiments, result), **listeners)
    observed = list({text for experiment in experiments for text in experiment.observe})
    moves = Moves(model, readout(observed, model.species).sum(0) > 0)
    sweep.run(Problem(moves, batch, free, method, 1e-2 * method.tolerance))
    return result


def as_free(free: Sequence[str] | None, model: Model) -> tuple[str, ...]:
    """The names of the free parameters."""
    given = list(model.parameters) if free is None else free
    return as_selection(given, "free", "parameter", model.parameters)


def check_positive(batch: Batch, free: Sequence[str]) -> None:
    """Refuse a free parameter that has no logarithm."""
    for sample, column in (batch.columns(free) <= 0).nonzero()[:1].tolist():
        raise InputError(
            f'"{free[column]}" has no logarithm {batch.describe(sample)}. '
            "Leave it out of `free`, make it positive, or set `log` to false."
        )
