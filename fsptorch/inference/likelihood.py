"""The log-likelihood of measured cells."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.gradient import with_gradient
from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device
from fsptorch.errors import InputError
from fsptorch.inference.evidence import Evidence
from fsptorch.inference.normal import Normal
from fsptorch.inference.projected import Projected
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.values import as_number
from fsptorch.moments.method import MomentMethod
from fsptorch.protocol.cells import Cells, Sample, as_samples
from fsptorch.solving import as_method

Likelihood = Projected | Normal


def log_likelihood(
    model: Model,
    data: Cells | Sequence[Cells],
    theta: Theta | None = None,
    *,
    outliers: float = 0.0,
    method: Method | None = None,
    device: Device = None,
) -> Tensor:
    """Σ ln p over the cells, as (*batch,). It is −∞ if a cell's p is below 1e-280.

    Args:
        model: The reaction network.
        data: From `read_cells`; a list is taken together.
        theta: Parameter overrides by name. Their shapes broadcast to the batch shape.
        outliers: The share of the cells that are strays, spread evenly over the data's range.
        method: By default `FSP()`. `Gaussian()` and `LNA()` take the cells as normal, and
            `SampleMoments()` each sample's means and covariances.
        device: Where to work; by default where the tensors in `theta` are.
    """
    samples, method = as_samples(data, model), as_method(method)
    batch = Batch.of(model, theta, device)
    # Their sensitivities cost less than an adjoint pass, and stay right in the far tail.
    free = [name for name, value in (theta or {}).items() if _asks(value)]
    setup = Setup(model, replace(batch, values=batch.values.detach()), free, method)
    scores = likelihood_of([samples], method, outliers)(setup, np.zeros(len(batch), np.int64))
    for error in scores.unsolved.values():
        raise error
    slope = scores.gradient.where(scores.value.isfinite()[:, None], 0) / setup.batch.units(free)
    return batch.unflatten(with_gradient(scores.value, batch.columns(free), slope))


def likelihood_of(parts: Sequence[Sequence[Sample]], method: Method, outliers: float) -> Likelihood:
    """By that method."""
    outliers = as_number(outliers, "outliers")
    if not 0 <= outliers < 0.5:
        raise InputError(f"outliers must be a share from 0 to below 0.5, not {outliers:g}.")
    if isinstance(method, MomentMethod):
        return Normal(Evidence(parts), outliers, method)
    return Projected(Evidence(parts), outliers)


def _asks(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
