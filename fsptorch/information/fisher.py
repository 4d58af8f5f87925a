"""The Fisher information matrix of an experiment."""

from collections.abc import Sequence

from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device, within_memory
from fsptorch.errors import InputError, LimitError
from fsptorch.fsp.method import FSP
from fsptorch.information.outcomes import outcome_information
from fsptorch.information.statistics import moment_information
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.values import as_selection
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.solving import as_method

_MOST_NUMBERS = 10**9


def fisher(
    model: Model,
    experiment: Experiment | Sequence[Experiment],
    theta: Theta | None = None,
    *,
    free: Sequence[str] | None = None,
    log: bool = True,
    method: Method | None = None,
    device: Device = None,
) -> Tensor:
    """F = Σ_times cells · Σ_outcomes (∂p/∂θ)(∂p/∂θ)ᵀ / p, or its like for moments.

    Args:
        model: The reaction network.
        experiment: One, or a list. Times and protocols that they share are solved once.
        theta: Parameter overrides by name. Their shapes broadcast to the batch shape.
        free: The parameters to be estimated, by default all, in the model's order.
        log: Whether F is for ln θ, and so free of units, or for θ itself.
        method: By default `FSP()`; or `SampleMoments()`, `Gaussian()` or `LNA()`.
        device: Where to work; by default where the tensors in `theta` are.

    Returns:
        (*batch, free, free), or for a list (*batch, experiment, free, free).
    """
    experiments = as_experiments(experiment, model)
    batch, names = Batch.of(model, theta, device), as_free(free, model)
    if log:
        check_positive(batch, names)
    information = unit_free_information(
        Setup(model, batch, names, as_method(method)), experiments, Listeners()
    )
    if not log:
        units = batch.units(names)[:, None]
        information = information / (units[..., None] * units[..., None, :])
    return batch.unflatten(information[:, 0] if isinstance(experiment, Experiment) else information)


def unit_free_information(
    setup: Setup, experiments: Sequence[Experiment], listeners: Listeners
) -> Tensor:
    """F for the parameters in `Batch.units`, as (sample, experiment, free, free)."""
    model, batch, free = setup.model, setup.batch, setup.free
    if not all(experiment.observe for experiment in experiments):
        raise InputError(
            "the experiment does not say what is measured. Give it `observe`, "
            f"a list of species from: {', '.join(model.species)}."
        )
    if len(batch) * len(experiments) * len(free) ** 2 > _MOST_NUMBERS:
        raise LimitError(
            f"{len(batch):,} samples × {len(experiments):,} designs × {len(free)}² parameters pass "
            f"the limit of {_MOST_NUMBERS:.0e} numbers. Use fewer samples, or a coarser grid."
        )
    solve = outcome_information if isinstance(setup.method, FSP) else moment_information
    with within_memory():
        return solve(setup, experiments, listeners)


def as_free(free: Sequence[str] | None, model: Model) -> tuple[str, ...]:
    """The names of the free parameters."""
    given = list(model.parameters) if free is None else free
    return as_selection(given, "free", "parameter", model.parameters)


def check_positive(batch: Batch, free: Sequence[str]) -> None:
    """Refuse a free parameter that has no logarithm."""
    for sample, column in (batch.columns(free) <= 0).nonzero()[:1].tolist():
        raise InputError(
            f'"{free[column]}" has no logarithm {batch.describe(sample)}. '
            "Leave it out of `free`, or make it positive. A design can also set `log` to false."
        )
