"""The master equation's matrix, for use outside fsptorch."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive, Exposure
from fsptorch.dynamics.scrutiny import upstream_of
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.devices import Device
from fsptorch.errors import InputError
from fsptorch.fsp.lattice import Counts, distinct, locate
from fsptorch.fsp.method import FSP
from fsptorch.fsp.mixture import projected
from fsptorch.fsp.rates import build_operator
from fsptorch.fsp.solve import SHARES, solution_of
from fsptorch.fsp.states import StateSet
from fsptorch.fsp.stationary import initial
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.model.values import as_number
from fsptorch.protocol.experiment import Experiment, as_experiment


@dataclass(frozen=True, eq=False)
class Generator:
    """dp/dt = matrix @ p. A column adds up to minus the rate of leaving the state set.

    Attributes:
        species: The model's species.
        states: (state, species), int64.
        matrix: (*batch, state, state), sparse COO; entry [i, j] is the rate from state j to i.
        start: (*batch, state), the initial distribution.
    """

    species: tuple[str, ...]
    states: Tensor
    matrix: Tensor
    start: Tensor


@torch.no_grad()
def generator(
    model: Model,
    experiment: Experiment,
    theta: Theta | None = None,
    *,
    at: float = 0.0,
    method: FSP | None = None,
    device: Device = None,
) -> Generator:
    """The generator on all the states that the experiment visits, which do not depend on `at`.

    Args:
        model: The reaction network.
        experiment: Its `times` and `inputs` decide the states.
        theta: Parameter overrides by name. Their shapes broadcast to the batch shape.
        at: The matrix has the rates that hold from this time on.
        method: The settings, by default `FSP()`.
        device: Where to work; by default where the tensors in `theta` are.
    """
    experiment, method = as_experiment(experiment, model), FSP() if method is None else method
    if not isinstance(method, FSP):
        raise InputError(f"method must be ft.FSP(...), not {method!r:.80}.")
    if model.extrinsic:
        raise InputError("a model with extrinsic rates has no one generator. Make them parameters.")
    problem = projected(Setup(model, Batch.of(model, theta, device), (), method), SHARES)
    at, batch, visited = as_number(at, "at"), problem.batch, list[Counts]()
    solution_of(replace(problem, on_states=visited.append), experiment)
    samples, until = (
        np.arange(len(batch)),
        Experiment([max(at, *experiment.times)], inputs=experiment.inputs),
    )
    upstream = upstream_of(problem, until, samples) if model.odes else None
    exposure = Exposure(experiment, experiment.pieces(at), experiment.start, at, upstream)
    drive = Drive(problem, [exposure], samples)
    first = initial(problem, drive)
    inner = distinct(np.concatenate([first.states, *visited]))[0]
    space = StateSet(problem.moves, inner, batch.values.device)
    operator, _ = build_operator(space, drive.at(samples, np.full(len(batch), at)))

    row, column, slot = operator.entries()
    inside = row < space.inner
    values = operator.table[:, slot[inside], 0]
    member, entry = values.nonzero(as_tuple=True)
    axes = torch.unravel_index(member, batch.shape) if batch.shape else ()
    with torch.sparse.check_sparse_tensor_invariants():  # Torch 2.11 warns despite the keyword.
        matrix = torch.sparse_coo_tensor(
            torch.stack([*axes, row[inside][entry], column[inside][entry]]),
            values[member, entry],
            (*batch.shape, space.inner, space.inner),
            device=values.device,
        )
    states = space.inner_states
    start = values.new_zeros(len(batch), space.inner)
    start[:, locate(states, first.states)] = first.z[..., 0]
    counts = torch.from_numpy(states).to(values.device, torch.int64)
    return Generator(model.species, counts, matrix.coalesce(), batch.unflatten(start))
