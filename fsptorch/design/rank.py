"""Score a space of designs over a prior."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fsptorch.design.choice import Knowledge
from fsptorch.design.objective import Objective
from fsptorch.design.ranking import Ranking, as_criterion
from fsptorch.design.space import as_space
from fsptorch.errors import InputError, LimitError, located, unknown
from fsptorch.fsp.method import FSP, as_method
from fsptorch.information.criteria import Criterion, D
from fsptorch.information.fisher import as_free, check_positive, unit_free_information
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior, as_prior
from fsptorch.model.values import as_tensor
from fsptorch.protocol.experiment import Experiment, as_experiments

_MOST_FAILED = 0.1  # With more of the prior left out, the average would be of another prior.


@torch.inference_mode(False)
def rank(
    model: Model,
    designs: Any,
    prior: Prior | Mapping[Any, Any] | None = None,
    *,
    criterion: Criterion | None = None,
    free: Sequence[str] | None = None,
    log: bool = True,
    earlier: Any = (),
    add_prior: bool = False,
    samples: int | None = None,
    seed: int = 0,
    method: FSP | None = None,
    progress: bool = False,
) -> Ranking:
    """Find which experiments would tell most about the parameters.

    Args:
        model: The reaction network.
        designs: A `Grid`, a list of experiments, or a dictionary of them by name.
        prior: A `Prior`, or what it takes. Without one, the model's values are taken as right.
        criterion: By default `D()`.
        free: The parameters to be estimated, by default all.
        log: Whether the criterion is of the information on ln θ, or on θ.
        earlier: What has been done: experiments, or Fisher matrices on the same scale.
        add_prior: Whether the criterion counts the prior's own information too.
        samples: How many to draw from the prior; see `Prior.sample`.
        seed: Of those samples.
        method: The solver's settings, by default `FSP()`.
        progress: Whether to show a progress bar, if on a terminal.
    """
    space, prior, method = as_space(designs), as_prior(prior), as_method(method)
    experiments, names = as_experiments(space, model), as_free(free, model)
    criterion = as_criterion(D() if criterion is None else criterion)
    criterion.directions(names)
    with located("earlier"):
        done, matrix = _as_earlier(earlier, model, len(names))
    for name in prior.names:
        if name not in model.parameters:
            raise InputError(f"prior: {unknown('parameter', name, model.parameters)}")
    theta = prior.sample(samples, seed)
    batch = Batch.of(model, theta)
    if log:
        check_positive(batch, names)
    units = batch.units(names)
    scale = units[..., None] * units[:, None]
    believed = _prior_information(prior, names, log, scale)

    failed: dict[int, str] = {}

    def leave_out(sample: int, error: LimitError) -> None:
        failed[sample] = str(error)
        if len(batch) == 1:
            raise error
        if len(failed) > _MOST_FAILED * len(batch):
            raise LimitError(
                f"more than {_MOST_FAILED:.0%} of the prior samples cannot be solved, so narrow "
                f"the prior or raise the limit. For one, {error}"
            )

    hidden = None if progress else True  # None leaves it to tqdm to look for a terminal.
    with tqdm(total=len(batch), unit="sample", disable=hidden, leave=False) as bar:
        information = unit_free_information(
            model, experiments + done, batch, names, method, progress=bar.update, failed=leave_out
        )
    known = information[:, len(space) :].sum(1) + matrix.to(scale) * (1 if log else scale)
    kept = np.delete(np.arange(len(batch)), list(failed)) if failed else slice(None)
    knowledge = Knowledge(names, batch.columns(names)[kept], believed[kept], known[kept])
    base = knowledge.earlier + knowledge.prior if add_prior else knowledge.earlier
    objective = Objective(
        criterion, names, information[kept, : len(space)], base, None if log else units[kept]
    )
    return Ranking(space, objective, knowledge, {n: v[kept] for n, v in theta.items()}, failed)


def _prior_information(prior: Prior, free: Sequence[str], log: bool, scale: Tensor) -> Tensor:
    """(sample, free, free), free of units. Fold changes call for logarithms, where they exist."""
    try:
        return prior.information(free).to(scale).expand_as(scale)
    except InputError:
        if log:
            raise
        return prior.information(free, log=False).to(scale) * scale


def _as_earlier(earlier: Any, model: Model, size: int) -> tuple[list[Experiment], Tensor]:
    """The experiments among them, and the sum of the matrices."""
    listed = isinstance(earlier, list | tuple) and all(
        isinstance(item, Experiment | Tensor | np.ndarray) for item in earlier
    )
    items = list(earlier) if listed else [earlier]
    experiments = [item for item in items if isinstance(item, Experiment)]
    total = torch.zeros(size, size, dtype=torch.float64, device="cpu")
    for item in items:
        if not isinstance(item, Experiment):
            matrix = as_tensor(item, "anything but an experiment").cpu()
            if matrix.shape != total.shape or not matrix.isfinite().all():
                raise InputError(
                    f"a Fisher matrix must be finite and {size} × {size}, a row for each free "
                    f"parameter; its shape is {(*matrix.shape,)}."
                )
            slack = 1e-6 * matrix.abs().max()
            if (matrix - matrix.T).abs().max() > slack or torch.linalg.eigvalsh(matrix)[0] < -slack:
                raise InputError("a Fisher matrix must be symmetric, with no negative eigenvalue.")
            total += matrix
    return as_experiments(experiments, model) if experiments else [], total
