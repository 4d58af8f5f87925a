"""Solve a model by any method."""

from typing import Any, overload

from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device
from fsptorch.errors import InputError
from fsptorch.fsp.method import FSP
from fsptorch.fsp.solution import Solution
from fsptorch.fsp.solve import solve_projected
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.start import Stationary
from fsptorch.moments.method import MomentMethod
from fsptorch.moments.solution import MomentSolution, solve_moments
from fsptorch.protocol.experiment import Experiment, as_experiment


def as_method(method: Method | None) -> Method:
    """The given method, or the default."""
    if method is not None and not isinstance(method, FSP | MomentMethod):
        raise InputError(
            "method must be ft.FSP(), ft.SampleMoments(), ft.Gaussian() or ft.LNA(), "
            f"not {method!r:.80}."
        )
    return method or FSP()


@overload
def solve(
    model: Model,
    experiment: Experiment,
    theta: Theta | None = None,
    *,
    method: FSP | None = None,
    device: Device = None,
) -> Solution: ...
@overload
def solve(
    model: Model,
    experiment: Experiment,
    theta: Theta | None = None,
    *,
    method: MomentMethod,
    device: Device = None,
) -> MomentSolution: ...
def solve(
    model: Model,
    experiment: Experiment,
    theta: Theta | None = None,
    *,
    method: Method | None = None,
    device: Device = None,
) -> Solution | MomentSolution:
    """The distribution of the model's state, or its moments, at each of the experiment's times.

    Args:
        model: The reaction network.
        experiment: Its `times` and `inputs` are used.
        theta: Parameter overrides by name. Their shapes broadcast to the batch shape.
        method: By default `FSP()`. The others give moments.
        device: Where to work; by default where the tensors in `theta` are.
    """
    experiment, method = as_experiment(experiment, model), as_method(method)
    setup = Setup(model, Batch.of(model, theta, device), (), method)
    return (solve_projected if isinstance(method, FSP) else solve_moments)(setup, experiment)


@overload
def stationary(
    model: Model, theta: Theta | None = None, *, method: FSP | None = None, device: Device = None
) -> Solution: ...
@overload
def stationary(
    model: Model, theta: Theta | None = None, *, method: MomentMethod, device: Device = None
) -> MomentSolution: ...
def stationary(
    model: Model, theta: Theta | None = None, *, method: Any = None, device: Device = None
) -> Solution | MomentSolution:
    """The solution after an endless wait with the inputs at rest, without a time axis.

    It is the limit from the model's start. The arguments are those of `solve`.
    """
    if isinstance(model, Model) and not model.stationary:
        model = model.replace(initial=Stationary(model.__getstate__()["initial"]))
    return solve(model, Experiment([0]), theta, method=method, device=device).without_time()
