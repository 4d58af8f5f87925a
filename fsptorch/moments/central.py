"""Equations for the means and central moments, which are nonlinear. torchdiffeq solves them.

With each rate expanded about the mean as Σ a_γ (x − μ)^γ,

    dm_α/dt = Σ weight · a_γ m_{β+γ} − Σ_i α_i m_{α−i} dμ_i/dt.

The LNA keeps, in each equation, only the terms of leading order in the size of the system.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.nonlinear import NonlinearSystem
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.duals import as_columns, as_duals
from fsptorch.engine.operator import Ints
from fsptorch.moments.channels import Channels, check_size
from fsptorch.moments.closure import Lognormal, Normal
from fsptorch.moments.equations import FLOOR, Equations
from fsptorch.moments.method import MomentMethod
from fsptorch.moments.monomials import Basis, Power, Products, as_matrix, divisors, minus, plus
from fsptorch.moments.taylor import Value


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
        self._exponents = self.like.new_tensor(list(basis)[: self.size])[:, channels.followed]
        self._squares = [
            basis.get(plus(channels.units[i], channels.units[i]), 0) for i in channels.followed
        ]

        keys = [(c, gamma) for c, powers in enumerate(self._powers) for gamma in powers]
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

    def _terms(self, alpha: Power) -> list[tuple[int, Power, Power, int]]:
        """Each channel, γ, β + γ and weight."""
        found = []
        for c, beta, weight in self.channels.terms(alpha):
            for gamma in self._powers[c]:
                degree = sum(beta) + sum(gamma)
                if self._linearised:
                    kept = sum(gamma) == sum(beta)
                else:
                    kept = degree != 1 and (self._whole[c] or degree <= self._order + 1)
                if kept:
                    found.append((c, gamma, plus(beta, gamma), weight))
        return found

    def _extended(self, duals: Tensor) -> Tensor:
        """With the moments above the order."""
        if self.size == len(self._basis):
            return duals
        return self._closure(torch.nn.functional.pad(duals, (0, len(self._basis) - self.size)))

    def field(self, conditions: Conditions) -> Callable[[Tensor], Tensor]:
        """dz/dt as a function of z."""
        channels, free = self.channels, len(self.problem.free)
        scope: dict[str, Value] = {
            name: {channels.one: value} if value.is_complex() else value
            for name, value in conditions.duals().items()
        }

        def slope(z: Tensor) -> Tensor:
            duals = as_duals(z, free)
            means = duals[..., 1 : 1 + len(channels.followed)]
            means = means - means.real.clamp_max(0)  # A trial step may overshoot zero.
            values = channels.variables(
                scope, dict(zip(channels.followed, means.split(1, -1), strict=True))
            )
            coefficients = [duals[..., :0]]
            for channel, degree, powers in zip(channels, self._degrees, self._powers, strict=True):
                rate = channels.expand(channel, values, degree)
                coefficients += [rate[gamma].expand(*duals.shape[:2], 1) for gamma in powers]
            moments = self._extended(duals)
            gains = self._gains(torch.cat(coefficients, -1), moments)
            return as_columns(gains + self._drifts(gains, moments), z.shape[2])

        return slope

    def scale(self, z: Tensor) -> Tensor:
        """Each moment's own size, and that of the deviations in it."""
        deviations = z[:, self._squares, 0].abs().clamp_min(FLOOR).log() / 2
        return z.abs().sum(2) + (deviations @ self._exponents.T).exp() + FLOOR

    def _flawed(self, z: Tensor) -> Tensor:
        rows = [*range(1, 1 + len(self.channels.followed)), *self._squares]
        return (z[:, rows, 0] < -1e-5 * self.scale(z)[:, rows].clamp_min(1)).any(1)

    def start(self, drive: Drive) -> Tensor:
        """Z at the model's start."""
        basis = self._basis
        duals = basis.centred(basis.moments, self.start_cumulants(drive, basis))
        z = as_columns(duals[..., : self.size], self.problem.width)
        return self.settle(drive.resting(), z) if self.problem.model.stationary else z

    def _observe(self, z: Tensor) -> tuple[Tensor, Tensor]:
        moments = self._extended(as_duals(z, len(self.problem.free)))
        found = self.seen.centred(self.seen.cumulants, moments @ self._view.T.to(moments.dtype))
        return as_columns(found, z.shape[2]), moments[0].real.abs() @ self._view[self.squares].T
