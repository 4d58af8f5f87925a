"""Equations for the means and central moments, which are nonlinear.

With each rate expanded about the mean as Σ a_γ (x − μ)^γ,

    dm_α/dt = Σ weight · a_γ m_{β+γ} − Σ_i α_i m_{α−i} dμ_i/dt.

The LNA keeps, in each equation, only the terms of leading order in the size of the system.
"""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions, Scope
from fsptorch.dynamics.nonlinear import NonlinearSystem
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.stepping import routine_of
from fsptorch.dynamics.turns import has_bells, has_branches, has_kinks
from fsptorch.dynamics.watch import KINK, Watch
from fsptorch.engine.duals import as_columns, as_duals, as_rows
from fsptorch.engine.nonlinear.gauge import Gauge
from fsptorch.engine.nonlinear.stages import Field
from fsptorch.engine.operator import Ints
from fsptorch.engine.scalar.terms import Term
from fsptorch.moments.channels import Channels, check_size
from fsptorch.moments.closure import Lognormal, Normal
from fsptorch.moments.conservation import substitutes
from fsptorch.moments.equations import FLOOR, Equations
from fsptorch.moments.method import MomentMethod
from fsptorch.moments.monomials import (
    Basis,
    Power,
    Products,
    as_matrix,
    divisors,
    expansion,
    minus,
    plus,
)
from fsptorch.moments.program import Program
from fsptorch.moments.taylor import Value

_SENSITIVE = 0.02  # A Fisher matrix's weakest directions rest on small differences of derivatives.
_PAST = 1e-2  # Of a mean, which stands for its past variance.


class Central(Equations, NonlinearSystem):
    """The rows are 1, the means, and the central moments that the observed ones need."""

    def __init__(
        self, problem: Setup, channels: Channels, matrix: Ints, order: int, method: MomentMethod
    ) -> None:
        super().__init__(problem, channels, matrix, order)
        self.exact = not (channels.unclosed or method.linearised)
        self._linearised = method.linearised
        self._order = 10**6 if self.exact else method.order or method.needs
        self._degrees = [
            1 if method.linearised else self._order if powers is None else max(1, *map(sum, powers))
            for powers in channels.powers
        ]
        self._powers = [
            channels.powers_of(*each) or [] for each in zip(channels, self._degrees, strict=True)
        ]
        # Under the normal closure of order 2, the third central moments are zero as the first are.
        self._vanishing = {1, 3} if self._order == 2 and method.closure == "normal" else {1}
        self._whole = [powers is not None for powers in channels.powers]

        terms: dict[Power, list[tuple[int, Power, Power, int]]] = {}
        waiting = [beta for view in self.views for beta in view] + [
            channels.units[i] for i in channels.followed
        ]
        while waiting:
            if (alpha := waiting.pop()) not in terms:
                terms[alpha] = self._terms(alpha) if sum(alpha) <= self._order else []
                waiting += [term[2] for term in terms[alpha]] + [
                    beta for beta, _ in divisors(alpha)
                ]
                check_size(len(terms))
        self._basis = basis = Basis(terms, self.like)
        self.size = int((basis.degrees <= self._order).sum())
        self._closure = (Lognormal if method.closure == "lognormal" else Normal)(basis, self._order)
        self._view = self.like.new_tensor(as_matrix(self.views, basis))
        # In a conserved total, the rounding from when the counts varied never fades.
        self._gross = (self._view[self.squares] + _PAST * self._view[1 : 1 + len(matrix)]).T
        squares = (plus(channels.units[i], channels.units[i]) for i in channels.followed)
        propensities = [r.propensity for r in problem.model.reactions]
        self.gauge = Gauge(
            np.array([basis.get(alpha, 0) for alpha in squares], np.int64),
            np.array(list(basis)[: self.size]).take(channels.followed, 1),
            FLOOR,
            0.1 * method.tolerance,
            _SENSITIVE if problem.free else 1.0,
            has_bells(problem.model, propensities),
        )

        keys = sorted({term[:2] for own in terms.values() for term in own})
        number = {key: n for n, key in enumerate(keys)}
        gains = [(basis[a], number[c, g], basis[m], w) for a in terms for c, g, m, w in terms[a]]
        drifts = [
            (row, basis[one], basis[minus(alpha, one)], -alpha[i])
            for alpha, row in list(basis.items())[: self.size]
            for i, one in enumerate(channels.units)
            if alpha[i] and sum(alpha) > 2
        ]
        self._gains, self._drifts = (
            Products(each, self.size, self.like) for each in (gains, drifts)
        )
        self._program = self._expansion(keys)
        self.kinked = has_kinks(problem.model, propensities)
        self.routine = None
        if problem.traces:
            self.routine = routine_of(problem.model, problem.free, self._of_one, self.size, True)

    def with_floor(self, floor: float, watched: bool) -> "Central":
        """With those settings in its gauge."""
        other = copy.copy(self)
        other.gauge = self.gauge._replace(floor=floor, watched=watched)
        return other

    def _expansion(self, keys: list[tuple[int, Power]]) -> Program:
        """The coefficients a_γ of those channels, from the conditions and the means."""
        model, free, channels = self.problem.model, self.problem.free, self.channels
        given = {name: Term() for name in [*model.parameters, *model.inputs, *model.odes, "t"]}
        scope: dict[str, Value] = dict(given)
        for name in [*free, *model.odes] if free else ():  # These are duals.
            scope[name] = {channels.one: given[name]}
        means = {i: Term() for i in channels.followed}
        # A mean may dip below zero, as a dimer's does while A (A − 1) is negative.
        lifted = {i: Term(_lifted, mean) for i, mean in means.items()}
        rates = []
        for c, whole, degree in zip(channels, self._whole, self._degrees, strict=True):
            centre = lifted if not whole and has_branches(model, [c.rate]) else means
            rates.append(channels.expand(c, channels.variables(scope, centre), degree))
        return Program(given, list(means.values()), [rates[c][gamma] for c, gamma in keys] or [0.0])

    def _terms(self, alpha: Power) -> list[tuple[int, Power, Power, int]]:
        """Each channel, γ, β + γ and weight."""
        found = []
        for c, beta, weight in self.channels.terms(alpha):
            for gamma in self._powers[c]:
                degree = sum(beta) + sum(gamma)
                if self._linearised:
                    kept = sum(gamma) == sum(beta)
                else:
                    kept = self._whole[c] or degree <= self._order + 1
                    kept &= degree not in self._vanishing
                if kept:
                    found.append((c, gamma, plus(beta, gamma), weight))
        return found

    def _extended(self, rows: Tensor) -> Tensor:
        """With the moments above the order, along the first axis."""
        if self.size == len(self._basis):
            return rows
        rest = rows.new_zeros(len(self._basis) - self.size, *rows.shape[1:])
        return self._closure(torch.cat([rows, rest]).movedim(0, -1)).movedim(-1, 0)

    def fields(self, conditions: Conditions, parts: int) -> list[Field]:
        """f, for each equal part of the conditions."""
        given = {name: value[..., 0] for name, value in conditions.duals().items()}
        free = len(self.problem.free)
        zero = as_duals(self.like.new_zeros(len(conditions.sample), 1 + free), free)
        return [partial(self._field, each) for each in self._program.bound(given, zero, parts)]

    def _of_one(self, scope: Scope, rows: Tensor) -> Tensor:
        """The same for one member, without derivatives."""
        (coefficients,) = self._program.bound(scope, torch.zeros_like(rows[0]), 1)
        # As a plain number, the 1 takes no instructions.
        return self._field(coefficients, torch.cat([torch.ones_like(rows[:1]), rows[1:]]))

    def _field(self, coefficients: Callable[..., Tensor], rows: Tensor) -> Tensor:
        means, moments = rows[1 : 1 + len(self.channels.followed)], self._extended(rows)
        gains = self._gains(coefficients(*means), moments)
        return gains + self._drifts(gains, moments) if len(self._drifts.left) else gains

    @torch.no_grad()
    def sides(self, conditions: Conditions, values: Tensor) -> Tensor:
        """Those of the rates, at the means. A kink that reads no count makes no jump."""
        model, scope = self.problem.model, dict(conditions.scope)
        watch = Watch(values.shape[1])
        scope |= dict.fromkeys(model.variables, 0 * scope["t"])
        for row, i in enumerate(self.channels.followed, 1):
            name = model.variables[i]
            scope[name] = values[row, :, None].repeat(1, 2)  # Its readers are then 2 wide.
            if name in model.extrinsic:  # Its row is relative to its mean.
                scope[name] *= model.evaluate(model.extrinsic[name].formulas[:1], scope)[0]
        with watch:
            model.evaluate([reaction.propensity for reaction in model.reactions], scope)
        parts = [part for part, kind, _ in watch.parts if kind == KINK and part.shape[1] == 2]
        return torch.cat([0 * scope["t"], *(part[:, :1].sign() for part in parts)], 1)

    def ties(self) -> Tensor:
        """Those of conserved totals. The lognormal closure keeps only their means."""
        model, rows = self.problem.model, list(self._basis)[: self.size]
        matrix, ties = np.eye(len(model.variables)), np.zeros((self.size, self.size))
        species = [i for i in self.channels.followed if i < len(model.species)]
        for i, (_, weights) in substitutes(model, species).items():
            matrix[i, i], matrix[i, list(weights)] = 0, list(weights.values())
        for row, alpha in enumerate(rows):
            terms, kept = expansion(matrix, alpha), not isinstance(self._closure, Lognormal)
            if (kept or sum(alpha) == 1) and terms.keys() <= self._basis.keys():
                ties[row, [self._basis[beta] for beta in terms]] -= list(terms.values())
                ties[row, row] += 1
        return self.like.new_tensor(ties)

    def _flawed(self, z: Tensor) -> Tensor | bool:
        rows = np.append(np.arange(1 + len(self.gauge.squares)), self.gauge.squares)
        if float((values := z[:, rows, 0]).min()) >= 0:
            return False
        return (values < -1e-5 * self.scale(z)[:, rows].clamp_min(1)).any(1)

    def start(self, drive: Drive) -> Tensor:
        """Z at the model's start."""
        basis = self._basis
        duals = basis.moments(self.start_cumulants(drive, basis), central=True)
        z = as_columns(duals[..., : self.size], self.problem.width)
        return self.settle(drive.resting(), z) if self.problem.model.stationary else z

    def _observe(self, z: Tensor) -> tuple[Tensor, Tensor]:
        if self.seen.degrees[-1] <= min(self._order, 3):  # Those cumulants are central moments.
            return self._view[:, : self.size] @ z, z[..., 0].abs() @ self._gross[: self.size]
        moments = self._extended(as_rows(z, len(self.problem.free))).movedim(0, -1)
        found = self.seen.cumulants(moments @ self._view.T.to(moments.dtype), central=True)
        return as_columns(found, z.shape[2]), moments[0].real.abs() @ self._gross


def _lifted(mean: Tensor) -> Tensor:
    return mean.masked_fill(mean.real < 0, 0)
