"""Score a space of designs over a prior."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fsptorch.design.choice import Knowledge
from fsptorch.design.objective import Objective
from fsptorch.design.ranking import Ranking, as_criterion
from fsptorch.design.space import as_space
from fsptorch.dynamics.crew import Crew, Listeners, Ranks
from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device, as_device
from fsptorch.errors import InputError, LimitError, located, unknown
from fsptorch.information.criteria import Criterion, D
from fsptorch.information.fisher import as_free, check_positive, unit_free_information
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior, as_prior
from fsptorch.model.values import as_tensor
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.solving import as_method

_MOST_FAILED = 0.1  # With more of the prior left out, the average would be of another prior.


@torch.inference_mode(False)
@torch.no_grad()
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
    method: Method | None = None,
    device: Device = None,
    group: Any = None,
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
        method: As for `fisher`.
        device: Where to work; by default where the tensors in `prior` are.
        group: A torch.distributed process group to share the samples. All of its processes make
            the same call, and get the whole ranking.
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
    batch = Batch.of(model, theta, as_device(device, prior.tensors))
    if log:
        check_positive(batch, names)
    units = batch.units(names)
    scale = units[..., None] * units[:, None]
    believed = _prior_information(prior, names, log, scale)

    crew = Crew() if group is None else Ranks(group)
    solve = partial(unit_free_information, Setup(model, batch, names, method), experiments + done)
    information, failed = _share(solve, len(batch), crew, progress)
    known = information[:, len(space) :].sum(1) + matrix.to(scale) * (1 if log else scale)
    kept = np.delete(np.arange(len(batch)), list(failed)) if failed else slice(None)
    knowledge = Knowledge(names, batch.columns(names)[kept], believed[kept], known[kept])
    base = knowledge.earlier + knowledge.prior if add_prior else knowledge.earlier
    objective = Objective(
        criterion, names, information[kept, : len(space)], base, None if log else units[kept]
    )
    used = {name: values.to(scale.device)[kept] for name, values in theta.items()}
    return Ranking(space, objective, knowledge, used, failed)


def _share(
    solve: Callable[..., Tensor], samples: int, crew: Crew, progress: bool
) -> tuple[Tensor, dict[int, str]]:
    """Solve with the crew, and return all the matrices and the samples that were left out."""
    failed: dict[int, str] = {}

    def leave_out(sample: int, error: LimitError | str) -> None:
        failed[sample] = str(error)
        if samples == 1:
            raise LimitError(error)
        if len(failed) > _MOST_FAILED * samples:
            raise LimitError(
                f"more than {_MOST_FAILED:.0%} of the prior samples cannot be solved, so narrow "
                f"the prior or raise the limit. For one, {error}"
            )

    hidden = None if progress and crew.leads else True  # With None, tqdm looks for a terminal.
    with tqdm(total=samples, unit="sample", disable=hidden, leave=False) as bar, crew.together():
        information = solve(
            Listeners(lambda done: bar.update(max(done - bar.n, 0)), leave_out, crew)
        )
        reports = crew.gather(failed)
    for report in reports:
        for sample, reason in list(report.items()):
            leave_out(sample, reason)
    return information, dict(sorted(failed.items()))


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
