"""Score a space of designs over a prior."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fsptorch.design.days import Repeats
from fsptorch.design.question import Question
from fsptorch.design.ranking import Ranking
from fsptorch.design.space import as_space
from fsptorch.dynamics.crew import Ranks
from fsptorch.dynamics.setup import Method
from fsptorch.engine.devices import Device
from fsptorch.information.criteria import Criterion
from fsptorch.information.replicates import Replicates
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior
from fsptorch.protocol.experiment import as_experiments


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
    replicates: Replicates | None = None,
    add_prior: bool | None = None,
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
        replicates: What varies between days. Each experiment, earlier ones too, has its own.
        add_prior: Whether the criterion counts the prior's own information too. By default it
            does if the prior comes from a fit.
        samples: How many to draw from the prior; see `Prior.sample`.
        seed: Of those samples.
        method: As for `fisher`.
        device: Where to work; by default where the tensors in `prior` are.
        group: A torch.distributed process group to share the samples. All of its processes make
            the same call, and get the whole ranking.
        progress: Whether to show a progress bar, if on a terminal.
    """
    space = as_space(designs)
    experiments = as_experiments(space, model)
    question = Question.of(
        model,
        prior,
        criterion=criterion,
        free=free,
        log=log,
        earlier=earlier,
        replicates=replicates,
        add_prior=add_prior,
        samples=samples,
        seed=seed,
        method=method,
        device=device,
        for_rank=True,
    )
    repeats, crew = Repeats.of(space, question.replicates), None if group is None else Ranks(group)
    answer = question.answer(experiments, crew, progress, repeats)
    space = repeats.space if repeats else space
    return Ranking(space, answer.objective, answer.knowledge, answer.theta, answer.failed)
