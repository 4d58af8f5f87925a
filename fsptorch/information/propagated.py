"""Fisher matrices for many switching patterns on one time grid, from stored propagators.

It needs cumulants that close, and rates that are constant between switches. The state is the
cumulants, followed by the derivatives of those up to the second.
"""

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive, Exposure
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.kernels.chain import Chain
from fsptorch.engine.operator import Ints, reachable
from fsptorch.information.statistics import Statistics
from fsptorch.moments.closed import Closed
from fsptorch.moments.method import MomentMethod
from fsptorch.moments.sweep import Solver
from fsptorch.protocol.experiment import Experiment

RADIX = 16  # A wait is made of one propagator for each digit of its number of steps.
_MOST_ROWS = 500


def number(setting: int, place: int, digit: int, places: int) -> int:
    """That of the propagator over digit × RADIX^place steps, under that setting of the inputs."""
    return (setting * places + place) * (RADIX - 1) + digit - 1


class Propagated:
    """For one way of observing. Make it with `of`."""

    @torch.no_grad()
    def __init__(
        self,
        equations: Closed,
        statistics: Statistics,
        settings: list[Experiment],
        step: float,
        places: int,
    ) -> None:
        self._equations, self._statistics, setup = equations, statistics, equations.problem
        samples, size, free = np.arange(len(setup.batch)), equations.size, len(setup.free)
        low = sum(sum(alpha) <= 2 for alpha in equations.rows)
        # The state's entries, as rows and columns of z.
        rows = np.concatenate([np.arange(size), np.tile(np.arange(1, low), free)])
        columns = np.concatenate([np.zeros(size, np.int64), 1 + np.arange(free).repeat(low - 1)])
        exposures = [Exposure(each, each.pieces(0), 0, 0, None) for each in settings]
        start = equations.start(Drive(setup, exposures[:1], samples))[:, rows, columns]
        basis = equations.like.new_zeros(len(rows), size, 1 + free)
        basis[np.arange(len(rows)), rows, columns] = 1
        view = equations.view @ basis
        shown = np.flatnonzero(view.flatten(1).any(1).cpu().numpy())
        self._view = view[shown]

        same, driven = (
            torch.from_numpy(mask).to(basis.device)
            for mask in (columns[:, None] == columns, (columns[:, None] > 0) & (columns == 0))
        )
        steps = []
        for exposure in exposures:
            conditions = Drive(setup, [exposure], samples).at(samples, np.zeros(len(samples)))
            dense = equations.operator(conditions).dense()
            matrix = (
                dense[:, rows[:, None], rows, 0] * same
                + dense[:, rows[:, None], rows, columns[:, None]] * driven
            )
            steps.append(step * matrix)
        entries = (torch.stack(steps) != 0).any(0).any(0).cpu().numpy().nonzero()
        row, column = reachable(len(rows), *entries).nonzero()
        table = []
        for matrix in steps:
            unit = torch.linalg.matrix_exp(matrix)
            for _ in range(places):
                power = unit
                for _ in range(RADIX - 1):
                    table.append(power[:, row, column])
                    power = power @ unit
                unit = power
        self._chain = Chain(
            row, column, torch.stack(table, 1).contiguous(), start.contiguous(), shown
        )

    @classmethod
    def of(
        cls, setup: Setup, settings: list[Experiment], step: float, places: int
    ) -> "Propagated | None":
        """Given an experiment that holds each setting from 0; None if the model does not suit."""
        if not isinstance(setup.method, MomentMethod) or setup.model.varies:
            return None
        statistics = Statistics.of(setup, settings[0].observe)
        equations = Solver(setup, settings, statistics.matrix, setup.method.needs).equations
        if not isinstance(equations, Closed) or equations.raw or equations.size > _MOST_ROWS:
            return None
        matrices = len(setup.batch) * len(settings) * (setup.width + places * RADIX / 2)
        if 8 * matrices * equations.size**2 >= setup.budget.room:
            return None
        return cls(equations, statistics, settings, step, places)

    def __call__(self, samples: slice, programs: Ints, outputs: Ints, count: int) -> Tensor:
        """F for each cell, (sample, output, free, free). The arguments are as for `Chain.run`."""
        y = self._chain.run(samples, programs, outputs, count)
        flat, view, equations = y.flatten(0, 1), self._view, self._equations
        cumulants = (flat @ view.flatten(1)).view(len(flat), *view.shape[1:])
        gross = flat.abs() @ view[:, equations.squares, 0].abs()
        return self._statistics(equations.denoised(cumulants, gross), samples)[0].unflatten(
            0, y.shape[:2]
        )
