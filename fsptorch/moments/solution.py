"""The solved moments of one experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.gradient import Tape
from fsptorch.dynamics.jets import Scope
from fsptorch.dynamics.reversal import Loss
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Ints
from fsptorch.errors import InputError, UnsuitedError
from fsptorch.model.network import Model
from fsptorch.model.values import as_texts
from fsptorch.moments.equations import FLOOR
from fsptorch.moments.method import MAX_ORDER
from fsptorch.moments.monomials import Basis, expansion, power
from fsptorch.moments.sweep import Solver
from fsptorch.protocol.experiment import Experiment, readout

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class MomentSolution:
    """The moments at each of an experiment's times. Each result is (*batch, time).

    Wherever a species is asked for, a sum such as "nuc + cyto" will do. A mean or a variance may
    also be that of a definition which is linear in the species.

    Attributes:
        species: The model's species.
        times: (time,), in the order given.
        equations: How many were solved.
        approximation: The one that was made, or None if the moments are exact.
    """

    species: tuple[str, ...]
    times: Tensor
    equations: int
    approximation: str | None
    _basis: Basis
    _cumulants: Tensor
    _higher: Callable[[Ints, int], tuple[Solver, Tensor]]
    _model: Model
    _given: Callable[[], Scope]

    def mean(self, species: str) -> Tensor:
        """The mean."""
        if not (line := self._line(species)):
            return self.cumulant(species)
        return sum((w * self.mean(name) for name, w in line[1].items()), line[0])

    def variance(self, species: str) -> Tensor:
        """The variance."""
        if not (line := self._line(species)):
            return self.cumulant(species, species).clamp_min(0)
        pairs = product(line[1].items(), repeat=2)
        return sum(
            (v * w * self.cumulant(a, b) for (a, v), (b, w) in pairs), 0 * line[0]
        ).clamp_min(0)

    def _line(self, name: str) -> tuple[Tensor, dict[str, Tensor]] | None:
        """A definition's constant, and its weight on each species."""
        model = self._model
        if not isinstance(name, str) or name not in model.definitions:
            return None
        formula, reads = model.definitions[name], model.closure([name])
        if not model.is_linear([formula]) or reads & {*model.extrinsic}:
            raise UnsuitedError(f'"{name}" is not linear in the species. Solve with ft.FSP().')
        names, scope = [each for each in self.species if each in reads], self._given()
        units = scope["t"].new_tensor(np.eye(len(names), len(names) + 1, 1))
        values = (
            model.evaluate([formula], scope | dict(zip(names, units, strict=True)))[0]
            + 0 * scope["t"]
        )
        constant, *others = values.reshape(*self._cumulants.shape[:-1], -1).unbind(-1)
        return constant, {each: value - constant for each, value in zip(names, others, strict=True)}

    def to_frame(self) -> "pd.DataFrame":
        """The means and variances: a row for each batch member, time and species."""
        import pandas as pd  # Slow to import, and only tables need it.

        times = self.times.reshape(-1).tolist()
        members = range(self._cumulants[..., 0].numel() // len(times))
        rows = pd.MultiIndex.from_product(
            [members, times, self.species], names=["member", "time", "species"]
        )
        columns = {
            f.__name__: torch.stack([*map(f, self.species)], -1).numpy(force=True).ravel()
            for f in (self.mean, self.variance)
        }
        frame = pd.DataFrame(columns, rows).reset_index()
        return frame if self._cumulants.ndim > 1 + self.times.ndim else frame.drop(columns="member")

    def covariance(self, one: str, other: str) -> Tensor:
        """The covariance."""
        return self.cumulant(one, other)

    def cumulant(self, *species: str) -> Tensor:
        """The joint cumulant; "P", "P", "P" gives the third. Above the second, it solves again."""
        return self._moment(species, False)

    def central_moment(self, *species: str) -> Tensor:
        """The mean of the product of the deviations from the means. Likewise."""
        return self._moment(species, True)

    def _moment(self, given: Sequence[str], central: bool) -> Tensor:
        names = as_texts(given, "species")
        if not 1 <= len(names) <= MAX_ORDER:
            raise InputError(f"name a species from 1 to {MAX_ORDER} times, not {len(names)}.")
        if len(names) <= 2:
            terms = expansion(readout(names, self.species), (1,) * len(names))
            value = self._cumulants[..., [self._basis[beta] for beta in terms]]
            value = value @ value.new_tensor(list(terms.values()))
            return 0 * value if central and len(names) == 1 else value
        different = list(dict.fromkeys(names))
        solver, values = self._higher(readout(different, self.species), len(names))
        basis = solver.equations.seen
        values = basis.moments(values, central=True) if central else values
        found = values[..., basis[power(len(different), *map(different.index, names))]]
        return found if self.times.ndim else found[..., 0]

    def marginal(self, *species: str) -> Tensor:
        """Only the FSP has distributions."""
        raise UnsuitedError("moments give no distribution. Solve with method=ft.FSP().")

    def without_time(self) -> "MomentSolution":
        """At the first time, taken as an endless wait."""
        return replace(self, times=self.times[0] + torch.inf, _cumulants=self._cumulants[..., 0, :])

    def __repr__(self) -> str:
        batch = tuple(self._cumulants.shape[: -1 - self.times.ndim])
        when = f"at {len(self.times)} time(s)" if self.times.ndim else "at rest"
        return (
            f"Moments of {', '.join(self.species)} {when}{f', batch {batch}' if batch else ''}\n"
            f"  {self.equations:,} equations, {self.approximation or 'exact'}"
        )


def solve_moments(setup: Setup, experiment: Experiment) -> MomentSolution:
    """Solve for the means and covariances of all the species."""
    higher, species = partial(_cumulants, setup, experiment), setup.model.species
    solver, cumulants = higher(np.eye(len(species), dtype=np.int64), 2)
    equations, method = solver.equations, solver.method
    closure = f"{method.closure} closure above order {method.order or method.needs}"
    approximation = (
        None if equations.exact else closure if method.closure else "linear noise approximation"
    )
    times = cumulants.new_tensor(experiment.times)
    return MomentSolution(
        species,
        times,
        equations.size - 1,
        approximation,
        equations.seen,
        cumulants,
        higher,
        setup.model,
        partial(Drive.readings, setup, experiment),
    )


def _cumulants(
    setup: Setup, experiment: Experiment, matrix: Ints, order: int
) -> tuple[Solver, Tensor]:
    """(*batch, time, power)."""
    tape = Tape(setup, [experiment])
    with torch.inference_mode(False):
        solver = Solver(tape.problem, [experiment], matrix, order, scarce=True)
        shape = len(setup.batch), 1, len(experiment.times), len(solver.equations.seen)
        result = tape.problem.batch.values.new_zeros(shape)

        def store(samples: Ints, cumulants: Tensor) -> None:
            result[samples, 0] = cumulants[:, solver.tree.readings[0], :, 0]

        solver.run(store, Listeners())

    def loss_of(slope: Tensor, *_: object) -> Loss:
        return lambda time, z: (slope[:, time] * solver.equations.observe(z, True)[..., 0]).sum()

    def forward(sensitive: Setup, slope: Tensor) -> tuple[Tensor, Tensor]:
        found, effect = slope.new_zeros(2, len(slope), len(sensitive.free))

        def weigh(samples: Ints, cumulants: Tensor) -> None:
            z = cumulants[:, solver.tree.readings[0]].flatten(1, 2)
            slopes = z[..., 1 : 1 + len(sensitive.free)]
            found[samples] = (slope[samples].flatten(1)[:, None] @ slopes)[:, 0]
            effect[samples] = (slopes.abs() / (z[..., :1].abs() + FLOOR)).amax(1)

        Solver(sensitive, [experiment], matrix, order, thorough=True, scarce=True).run(
            weigh, Listeners()
        )
        return found, effect

    return solver, setup.batch.unflatten(tape.attach(result, solver.system, loss_of, forward)[:, 0])
