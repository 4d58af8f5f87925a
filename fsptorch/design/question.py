"""What is to be learned, about which prior samples, and what is known already."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fsptorch.design.choice import Knowledge
from fsptorch.design.days import Repeats
from fsptorch.design.objective import Objective
from fsptorch.dynamics.crew import Crew, Listeners
from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device, as_device
from fsptorch.errors import InputError, LimitError, located, unknown
from fsptorch.information.criteria import Criterion, D, as_criterion
from fsptorch.information.fisher import as_free, check_positive, unit_free_information
from fsptorch.information.replicates import Replicates, as_replicates
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model, as_model
from fsptorch.model.prior import Prior, as_prior
from fsptorch.model.values import as_tensor
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.solving import as_method

_MOST_FAILED = 0.1  # With more of the prior left out, the average would be of another prior.


@dataclass(frozen=True)
class Answer:
    """The information of some experiments, on the samples that could be solved.

    Attributes:
        theta: Those samples, by name.
        failed: The reason, by number, for each of the others.
    """

    objective: Objective
    knowledge: Knowledge
    theta: dict[str, Tensor]
    failed: dict[int, str]


@dataclass(frozen=True)
class Question:
    """The arguments that `rank`, `search` and `allocate` share. See `rank`."""

    model: Model
    prior: Prior
    criterion: Criterion
    free: tuple[str, ...]
    log: bool
    earlier: tuple[list[Experiment], Tensor]
    replicates: Replicates | None
    add_prior: bool
    samples: int | None
    seed: int
    method: Method
    device: torch.device

    @classmethod
    def of(
        cls,
        model: Model,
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
        for_rank: bool = False,
        **others: Any,
    ) -> "Question":
        """Check them. The defaults are those that `rank` shows."""
        for name in others:
            raise InputError(unknown("argument", name, [field.name for field in fields(cls)]))
        model, prior = as_model(model), as_prior(prior)
        names = as_free(free, model)
        criterion = as_criterion(D() if criterion is None else criterion)
        criterion.directions(names)
        with located("earlier"):
            done = _as_earlier(earlier, model, len(names))
            _check_new(done[0], prior)
        for name in prior.names:
            if name not in model.parameters:
                raise InputError(f"prior: {unknown('parameter', name, model.parameters)}")
        if replicates is not None and not for_rank:
            raise InputError(
                "only `rank` weighs replicates. Find the experiment, and then rank it."
            )
        place = as_device(device, prior.tensors)
        return cls(
            model,
            prior,
            criterion,
            names,
            log,
            done,
            as_replicates(replicates),
            bool(prior.learned) if add_prior is None else add_prior,
            samples,
            seed,
            as_method(method),
            place,
        )

    @cached_property
    def theta(self) -> dict[str, Tensor]:
        """The prior samples."""
        return self.prior.sample(self.samples, self.seed)

    @cached_property
    def setup(self) -> Setup:
        """The model at those."""
        batch = Batch.of(self.model, self.theta, self.device)
        if self.log:
            check_positive(batch, self.free)
        return Setup(self.model, batch, self.free, self.method)

    def answer(
        self,
        experiments: Sequence[Experiment],
        crew: Crew | None = None,
        progress: bool = False,
        repeats: Repeats | None = None,
    ) -> Answer:
        """Solve for those experiments, and the earlier ones."""
        (done, matrix), batch = self.earlier, self.setup.batch
        units = batch.units(self.free)
        scale = units[..., None] * units[:, None]
        believed = self._prior_information(scale)
        information, failed = self._solve([*experiments, *done], crew or Crew(), progress)
        own, known = information[:, : len(experiments)], information[:, len(experiments) :]
        if self.replicates:
            own, known = self._by_days(own, repeats), self.replicates.shared(known, self.free)
        known = known.sum(1) + matrix.to(scale) * (1 if self.log else scale)
        if self.add_prior and self.prior.learned:  # What a fit has learned came from experiments.
            believed, known = 0 * believed, known + believed
        kept = np.delete(np.arange(len(batch)), list(failed)) if failed else slice(None)
        knowledge = Knowledge(
            self.free, batch.columns(self.free)[kept], believed[kept], known[kept]
        )
        base = knowledge.earlier + knowledge.prior if self.add_prior else knowledge.earlier
        objective = Objective(
            self.criterion, self.free, own[kept], base, None if self.log else units[kept]
        )
        used = {name: values.to(scale.device)[kept] for name, values in self.theta.items()}
        return Answer(objective, knowledge, used, failed)

    def _by_days(self, own: Tensor, repeats: Repeats | None) -> Tensor:
        """What the designs tell of the values that the replicates share."""
        assert self.replicates
        if repeats is None:
            return self.replicates.shared(own, self.free)
        scale, count = (own.new_tensor(a)[:, None, None] for a in (repeats.scale, repeats.count))
        return count * self.replicates.shared(scale * own[:, repeats.source], self.free)

    def _solve(
        self, experiments: Sequence[Experiment], crew: Crew, progress: bool
    ) -> tuple[Tensor, dict[int, str]]:
        """All the matrices, and the samples that were left out."""
        samples, failed = len(self.setup.batch), dict[int, str]()

        def leave_out(sample: int, error: LimitError | str) -> None:
            failed[sample] = str(error)
            if samples == 1:
                raise LimitError(error)
            if len(failed) > _MOST_FAILED * samples:
                raise LimitError(
                    f"more than {_MOST_FAILED:.0%} of the prior samples cannot be solved, so "
                    f"narrow the prior or raise the limit. For one, {error}"
                )

        hidden = None if progress and crew.leads else True  # With None, tqdm looks for a terminal.
        with (
            tqdm(total=samples, unit="sample", disable=hidden, leave=False) as bar,
            crew.together(),
        ):
            listeners = Listeners(lambda done: bar.update(max(done - bar.n, 0)), leave_out, crew)
            information = unit_free_information(self.setup, experiments, listeners)
            reports = crew.gather(failed)
        for report in reports:
            for sample, reason in list(report.items()):
                leave_out(sample, reason)
        return information, dict(sorted(failed.items()))

    def _prior_information(self, scale: Tensor) -> Tensor:
        """(sample, free, free), free of units. Fold changes call for logarithms, if they exist."""
        try:
            return self.prior.information(self.free).to(scale).expand_as(scale)
        except InputError:
            if self.log:
                raise
            return self.prior.information(self.free, log=False).to(scale) * scale


def _check_new(earlier: Sequence[Experiment], prior: Prior) -> None:
    fitted = [outline for learned in prior.learned for outline in learned.experiments]
    for times, done in (experiment.outline for experiment in earlier):
        if any(done == other and {*times} <= {*known} for known, other in fitted):
            raise InputError(
                "the prior comes from a fit to this experiment, so it would count twice. "
                "Leave it out of `earlier`, or if it was run again, fit its data too."
            )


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
