"""Moment equations that close. They are linear, and the engine solves them.

If no rate is more than linear, the unknowns are cumulants, which are then linear too and do not
cancel however large the counts. Otherwise they are raw moments.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from math import factorial, prod

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions, Formula, OnRead, Scope, jets
from fsptorch.dynamics.linear import LinearSystem
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.dense import RowByRow
from fsptorch.engine.duals import as_columns, as_duals
from fsptorch.engine.operator import Floats, Ints, Mask, Operator, reachable
from fsptorch.engine.rest import Unbounded, limit
from fsptorch.errors import ModelError
from fsptorch.moments.channels import Channels, check_size
from fsptorch.moments.equations import FLOOR, Equations
from fsptorch.moments.monomials import Basis, Power, as_matrix, by_degree, plus
from fsptorch.moments.symmetry import Row, representatives


class Closed(Equations, LinearSystem):
    """Only the moments that the observed ones need.

    Attributes:
        duration: The longest time that it will run.
        rows: The number of each unknown. The first is the constant 1.
        view: (power seen, row), the observed moments in terms of them.
        raw: Whether they are raw moments.
    """

    duration: float

    def __init__(self, problem: Setup, channels: Channels, matrix: Ints, order: int) -> None:
        super().__init__(problem, channels, matrix, order)
        self.integrator = RowByRow(problem.method.body)
        self.tolerance = max(1e-5 * problem.method.tolerance, 1e-13)
        self.raw = not channels.affine
        keys = [(c, gamma) for c, powers in enumerate(channels.powers) for gamma in powers or ()]
        self._coefficients = {key: number for number, key in enumerate(keys)}
        equations: dict[Power, Row] = {}
        waiting = [beta for view in self.views for beta in view]
        while waiting:
            if (alpha := waiting.pop()) not in equations:
                equations[alpha] = self._equation(alpha)
                waiting += equations[alpha]
                check_size(len(equations))
        same = representatives(equations, keys, channels)
        self.rows = {alpha: i for i, alpha in enumerate(by_degree(set(same.values())))}
        self.size, self._basis = len(self.rows), Basis(self.rows, self.like)
        self._numbers = {alpha: self.rows[other] for alpha, other in same.items()}
        self.view = self.like.new_tensor(as_matrix(self.views, self._numbers)[:, : self.size])
        self._assemble({alpha: equations[alpha] for alpha in self.rows})

    def _equation(self, alpha: Power) -> Row:
        row: dict[Power, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for c, beta, weight in self.channels.terms(alpha):
            for gamma in self.channels.powers[c] or ():
                # A constant has no joint cumulant with anything.
                if self.raw or any(gamma) or not any(beta):
                    row[plus(beta, gamma)][self._coefficients[c, gamma]] += weight
        return row

    def _assemble(self, equations: dict[Power, Row]) -> None:
        """Entries that are always equal share a slot."""
        slots: dict[tuple[tuple[int, int], ...], int] = {(): 0}
        entries = [
            (
                self.rows[alpha],
                self._numbers[beta],
                slots.setdefault(tuple(sorted(sum_.items())), len(slots)),
            )
            for alpha, row in equations.items()
            for beta, sum_ in row.items()
        ]
        self._mixture = self.like.new_tensor(
            as_matrix([dict(s) for s in slots], range(len(self._coefficients)))
        )
        row, column, slot = np.reshape(entries, (-1, 3)).T.astype(np.int64)
        rows, columns, places = (
            torch.from_numpy(a).to(self.like.device) for a in (row, column, slot)
        )
        self._pattern = replace(
            Operator.from_entries(self.size, rows, columns, places, self.like[:0]), floor=FLOOR
        )

        first = 1 + sum(sum(alpha) == 1 for alpha in self.rows)
        own, self._jacobian = (row < first) & (column < first), np.zeros((len(slots), first, first))
        np.add.at(self._jacobian, (slot[own], row[own], column[own]), 1)
        # Only entries within a loop move an eigenvalue. Scaled by α!, their columns add up to
        # zero where the reactions only convert, which makes Gershgorin's bounds sharp.
        reach = reachable(self.size, row, column)
        self._order = np.argsort(-reach.sum(1), kind="stable")
        scale = np.array([float(prod(map(factorial, alpha))) for alpha in self.rows])
        self._centres, self._radii = np.zeros((2, len(slots), self.size))
        np.add.at(self._centres, (slot[row == column], column[row == column]), 1)
        weight = reach[column, row] * (row != column) * scale[column] / scale[row]
        np.add.at(self._radii, (slot, column), weight)

    def operator(self, conditions: Conditions, graph: bool = False) -> Operator:
        """A with its derivatives."""
        model, channels = self.problem.model, self.channels
        formulas = []
        for c, gamma in self._coefficients:
            means = [n for law in model.extrinsic.values() for n in law.formulas[0].names]
            reads = model.closure([*channels[c].rate.names, *means])
            formulas.append(Formula(reads, 1, partial(self._coefficient, c, gamma)))
        none = conditions.given.new_zeros(len(conditions.sample), 0, 1 + len(conditions.free))
        found = torch.cat([none, *jets(conditions, formulas, graph)], 1)
        for member, number in (~found.isfinite().all(2)).nonzero()[:1].tolist():
            place = channels[list(self._coefficients)[number][0]].place
            raise ModelError(
                f"{place}: the propensity or its derivative is not finite "
                f"{conditions.batch.describe(conditions.sample[member])}. "
                "Look for a division by zero, an overflow or a NaN."
            )
        table = self._mixture @ torch.nn.functional.pad(
            found, (0, self.problem.width - found.shape[2])
        )
        return self._pattern.with_table(table, self._bounds(table[..., 0].numpy(force=True)))

    def _coefficient(self, c: int, gamma: Power, scope: Scope, on_read: OnRead) -> Tensor:
        channels = self.channels
        return channels.expand(channels[c], channels.variables(scope), None, on_read)[gamma]

    def _bounds(self, values: Floats) -> Floats:
        """The lower one leaves A − centre no negative diagonal, so fading rows stay accurate."""
        centre, radius = values @ self._centres, np.abs(values) @ self._radii
        hi = (centre + radius).max(1)
        hi = np.where(hi > 1e-13 * np.abs(centre).max(1), hi, 0)
        lo = np.minimum((centre - radius).min(1), 2 * centre.min(1) - hi)
        if not self.raw and hi.any():  # Every eigenvalue is a sum of those for the means.
            means = (
                np.linalg.eigvals(np.tensordot(values, self._jacobian, 1)) * self.seen.degrees.max()
            )
            lo, hi = -2 * np.abs(means).max(1), means.real.max(1)
            hi = np.where(hi > -1e-13 * lo, hi, 0)
        return np.stack([np.minimum(lo, -1 / max(self.duration, 1e-30)), hi])

    def start(self, drive: Drive) -> Tensor:
        """Z at the model's start."""
        problem, basis = self.problem, self._basis
        duals = self.start_cumulants(drive, basis)
        duals = basis.moments(duals) if self.raw else duals
        z = as_columns(duals[..., [basis[alpha] for alpha in self.rows]], problem.width)
        if not problem.model.stationary:
            return z
        conditions = drive.resting().at(np.arange(len(z)), drive.spans[:, 0])
        try:
            return limit(
                self.operator(conditions, torch.is_grad_enabled()),
                z,
                self._order,
                problem.budget.room,
            )
        except Unbounded as unbounded:
            raise ModelError(
                "there is no stationary start: the moments grow without bound "
                f"{problem.batch.describe(drive.samples[unbounded.member])}. "
                "Give each species a decay, or start from counts."
            ) from None

    def _observe(self, z: Tensor) -> tuple[Tensor, Tensor]:
        found, gross = self.view @ z, z[..., 0].abs() @ self.view[self.squares].abs().T
        if not self.raw:
            return found, gross
        cumulants = as_columns(
            self.seen.cumulants(as_duals(found, len(self.problem.free))), z.shape[2]
        )
        # Each order of a raw moment loses a factor of mean / deviation when it is centred.
        share, order = cumulants[:, self.squares, 0].abs() / gross, self.seen.degrees.max()
        least = self.tolerance / (100 * self.problem.method.tolerance)
        if (lost := ((share > 1e-13) & (share ** (order / 2) < least)).any(1)).any():
            raise Cancellation(lost.cpu().numpy())
        return cumulants, 1e-4 * gross


class Cancellation(Exception):  # noqa: N818
    """The counts vary too little for raw moments, in the z that are marked."""

    def __init__(self, marked: Mask) -> None:
        self.marked = marked
