"""What each method expects an experiment to tell, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device
from fsptorch.errors import InputError, LimitError, UnsuitedError
from fsptorch.fsp.method import FSP
from fsptorch.information.fisher import as_free, check_positive, unit_free_information
from fsptorch.information.uncertainty import covariance
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.moments.method import LNA, Closure, Gaussian, SampleMoments
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.solving import as_method

_MODEST = 200_000  # States, so that a comparison does not wait minutes for the FSP.


@dataclass(frozen=True, eq=False)
class Comparison:
    """The standard errors that each method expects.

    Attributes:
        free: The parameters.
        log: Whether the errors are those of ln θ, which are relative errors, or of θ.
        errors: By method, (*batch, free); infinite for what cannot be learned.
        information: By method, (*batch, free, free), as `fisher` gives it.
        failed: By method, why it has no answer.
    """

    free: tuple[str, ...]
    log: bool
    errors: Mapping[str, Tensor]
    information: Mapping[str, Tensor]
    failed: Mapping[str, str]

    def __repr__(self) -> str:
        batched = any(errors.ndim > 1 for errors in self.errors.values())
        columns = [["", *self.free]]
        for name, errors in self.errors.items():
            typical = errors.reshape(-1, len(self.free)).median(0).values.tolist()
            columns.append(
                [name, *(f"{e:.3g}" if e < float("inf") else "unknown" for e in typical)]
            )
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        head = (
            f"Expected standard error of {'ln ' * self.log}θ{', median over the batch' * batched}"
        )
        rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        return "\n  ".join([head, *rows, *(f"{name}: {why}" for name, why in self.failed.items())])


def compare(
    model: Model,
    experiment: Experiment | Sequence[Experiment],
    theta: Theta | None = None,
    *,
    free: Sequence[str] | None = None,
    log: bool = True,
    closure: Closure | None = None,
    methods: Mapping[str, Method] | None = None,
    device: Device = None,
) -> Comparison:
    """The errors that each method expects from an experiment, or from several together.

    Args:
        model: The reaction network.
        experiment: One, or a list whose information is added.
        theta: Parameter overrides by name.
        free: The parameters to be estimated, by default all.
        log: Whether the errors are of ln θ, or of θ.
        closure: For the default moment methods, if the equations do not close.
        methods: By name, in place of all the default ones.
        device: Where to work.
    """
    experiments = as_experiments(experiment, model)
    batch, names = Batch.of(model, theta, device), as_free(free, model)
    if log:
        check_positive(batch, names)
    if methods is None:
        methods = {
            "FSP": FSP(max_states=_MODEST, max_work=1e10),
            "sample moments": SampleMoments(closure=closure),
            "sample means": SampleMoments(closure=closure, means_only=True),
            "Gaussian": Gaussian(closure=closure),
            "LNA": LNA(),
        }
    elif closure or not isinstance(methods, Mapping) or not methods:
        raise InputError(
            'methods must be a dictionary, such as {"LNA": ft.LNA()}, with any closure inside.'
        )
    units = batch.units(names) ** (not log)
    errors, information, failed = {}, {}, {}
    for name, method in methods.items():
        try:
            found = unit_free_information(
                Setup(model, batch, names, as_method(method)), experiments, Listeners()
            ).sum(1)
        except (LimitError, UnsuitedError) as error:
            failed[str(name)] = str(error)
            continue
        errors[str(name)] = batch.unflatten(
            covariance(found).diagonal(dim1=1, dim2=2).sqrt() * units
        )
        information[str(name)] = batch.unflatten(found / (units[..., None] * units[:, None]))
    return Comparison(names, log, errors, information, failed)
