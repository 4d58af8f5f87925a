"""The model as a sum of channels: L ψ = Σ rate(x) Σ_δ w(δ) ∂^δ ψ / δ!.

For a reaction, w(δ) is its change to the power δ. A burst of mean b is a series of channels, the
j-th with b^j in its rate and the j-th difference of that power, since E[C(burst, j)] = b^j.
Drift and diffusion are channels too. An extrinsic rate is measured in units of its mean.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import comb, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import OnRead
from fsptorch.engine.operator import Ints
from fsptorch.errors import LimitError, ModelError, UnsuitedError
from fsptorch.model.expression import Expression
from fsptorch.model.extrinsic import CIR
from fsptorch.model.network import Model
from fsptorch.moments.conservation import substitutes
from fsptorch.moments.monomials import Power, divisors, minus, power
from fsptorch.moments.taylor import Arithmetic, NotPolynomial, NotSmooth, Polynomial, Value

MAX_EQUATIONS = 5000


@dataclass(frozen=True)
class Channel:
    """One term of the generator.

    Attributes:
        place: Where it comes from, for messages.
        rate: Its formula.
        change: Of each variable.
        burst: The variable of its burst.
        number: j.
        only: For drift, 1, and for diffusion, 2: the one degree of δ that has a weight.
    """

    place: str
    rate: Expression
    change: Power
    burst: int = 0
    number: int = 0
    only: int | None = None

    def weight(self, delta: Power) -> int:
        """w(δ)."""
        if self.only not in (None, sum(delta)):
            return 0
        total, jump = 0, list(self.change)
        for i in range(self.number + 1):
            total += (-1) ** (self.number - i) * comb(self.number, i) * prod(map(pow, jump, delta))
            jump[self.burst] += 1
        return total

    @property
    def moves(self) -> list[int]:
        """The variables that it changes."""
        return [i for i, n in enumerate(self.change) if n or (self.number and i == self.burst)]


class Channels(list[Channel]):
    """Those of a model that bear on some observed sums of species.

    Args:
        model: The reaction network.
        matrix: (observable, species).
        order: The highest moment that is wanted, or solved for.
        like: A tensor on the device.
        reduced: Whether to replace species by what conserved totals make them. Otherwise rounding
            gives a total some variance, which large counts downstream magnify.

    Attributes:
        followed: The variables whose moments are needed.
        replaced: Other species that are, each as a constant and weights of those.
        powers: For each channel, those in its rate; None if it is no polynomial.
        unclosed: Why the equations do not close, or "" if they do.
    """

    def __init__(self, model: Model, matrix: Ints, order: int, like: Tensor, reduced: bool) -> None:
        self.model, self.size, self.like = model, len(model.variables), like
        self._weights: dict[Power, list[tuple[int, int]]] = {}
        self.one = power(self.size)
        self.units = [power(self.size, i) for i in range(self.size)]
        followed = set(np.flatnonzero(matrix.any(0)).tolist())
        first = list(_channels(model, 1))
        for _ in model.variables:
            for channel in first:
                if followed & {*channel.moves}:
                    reads = model.closure(channel.rate.names)
                    followed |= {i for i, name in enumerate(model.variables) if name in reads}
        # What is not observed, and then what is most abundant, is replaced first.
        start = model.initial.states(model.species)[0][0]
        species = sorted(
            followed & {*range(len(start))}, key=lambda i: (not matrix[:, i].any(), start[i])
        )
        self.replaced = substitutes(model, species) if reduced else {}
        self.followed = sorted(followed - {*self.replaced})
        self._take(first)
        self.unclosed, highest = self._closure()
        if any(reaction.burst for reaction in model.reactions):
            self._take(list(_channels(model, order * highest)))
        _check_consumption(model, followed)

    def _take(self, channels: list[Channel]) -> None:
        self[:] = [channel for channel in channels if {*channel.moves} & {*self.followed}]
        self.powers = [self.powers_of(channel, None) for channel in self]

    def powers_of(self, channel: Channel, degree: int | None) -> list[Power] | None:
        """Those in the channel's rate; with a degree, in its Taylor series about any point."""
        model, some = self.model, self.like.new_full((1, 1), 1.5)
        scope = dict.fromkeys([*model.parameters, *model.inputs, *model.odes, "t"], some)
        centre = None if degree is None else dict.fromkeys(self.followed, some)
        try:
            with torch.no_grad():
                return list(self.expand(channel, self.variables(scope, centre), degree))
        except NotPolynomial:
            return None
        except NotSmooth:
            raise UnsuitedError(
                f"{channel.place} jumps at a threshold of a count, which moments cannot follow. "
                "Use a smooth one, such as a Hill function, or ft.FSP()."
            ) from None

    def variables(
        self, scope: Mapping[str, Value], centre: Mapping[int, Value] | None = None
    ) -> dict[str, Value]:
        """The scope with each variable as a polynomial in its distance from a centre, or 0."""
        # A program leaves out products with a plain 1.
        values, one = dict(scope), self.like.new_ones(()) if centre is None else 1.0
        for i in self.followed:
            name = self.model.variables[i]
            value: Polynomial = {self.units[i]: one}
            value |= {} if centre is None else {self.one: centre[i]}
            values[name] = value
            if name in self.model.extrinsic:
                mean = self.model.extrinsic[name].formulas[0]
                arithmetic = Arithmetic(self.one, 1)
                values[name] = arithmetic.multiply(value, self.evaluate(mean, scope, arithmetic))
        for i, (constant, weights) in self.replaced.items():
            terms = {self.one: constant} | {self.units[j]: weight for j, weight in weights.items()}
            values[self.model.species[i]] = {gamma: one * weight for gamma, weight in terms.items()}
        return values

    def evaluate(
        self,
        formula: Expression,
        scope: Mapping[str, Value],
        arithmetic: Arithmetic,
        on_read: OnRead = lambda v: v,
    ) -> Polynomial:
        """One of the model's formulas, on polynomials."""

        def read(value: Any) -> Any:
            return value if isinstance(value, dict) else on_read(value)

        return arithmetic.lift(self.model.evaluate([formula], scope, read, arithmetic)[0])  # type: ignore[arg-type]

    def expand(
        self,
        channel: Channel,
        scope: Mapping[str, Value],
        degree: int | None,
        on_read: OnRead = lambda v: v,
    ) -> Polynomial:
        """The channel's rate, given a scope from `variables`."""
        return self.evaluate(
            channel.rate, scope, Arithmetic(self.one, degree, len(self.model.species)), on_read
        )

    def terms(self, alpha: Power) -> Iterator[tuple[int, Power, int]]:
        """L x^α = Σ weight × rate × x^β, as each channel, β and weight."""
        for delta, binomial in divisors(alpha)[1:]:
            if delta not in self._weights:
                weights = ((c, channel.weight(delta)) for c, channel in enumerate(self))
                self._weights[delta] = [(c, weight) for c, weight in weights if weight]
            for c, weight in self._weights[delta]:
                yield c, minus(alpha, delta), binomial * weight

    @property
    def affine(self) -> bool:
        """Whether no rate is more than linear in the variables."""
        return all(powers is not None and max(map(sum, powers)) <= 1 for powers in self.powers)

    def _closure(self) -> tuple[str, int]:
        """The equations close if the variables have degrees that no rate which moves one passes."""
        degree, reason = np.ones(self.size, object), ""
        for _ in range(self.size + 1):
            reason = ""
            for channel, powers in zip(self, self.powers, strict=True):
                if powers is None:
                    return f"{channel.place} is no polynomial in the counts and extrinsic rates", 1
                needed = max(np.dot(gamma, degree) for gamma in powers)
                for i in {*channel.moves} & {*self.followed}:
                    if needed > degree[i]:
                        degree[i] = needed
                        if max(map(sum, powers)) > 1:
                            reason = f"{channel.place} makes each moment depend on a higher one"
            if not reason:
                return "", int(degree.max())
        return reason, 1


def _channels(model: Model, bursts: int) -> Iterator[Channel]:
    size, rest = len(model.variables), (0,) * len(model.extrinsic)
    for reaction, change in zip(model.reactions, model.stoichiometry.tolist(), strict=True):
        yield Channel(reaction.place, reaction.propensity, (*change, *rest))
        for j in range(1, bursts + 1):
            if reaction.burst:
                name, mean = reaction.burst
                rate = Expression(
                    f"({reaction.propensity.text}) * ({mean.text})^{j}", model.functions
                )
                yield Channel(reaction.place, rate, (*change, *rest), model.species.index(name), j)
    for name, law in model.extrinsic.items():
        if isinstance(law, CIR):
            mu, _, r = (f"({formula.text})" for formula in law.formulas)
            place, one = f'extrinsic rate "{name}"', power(size, model.variables.index(name))
            yield Channel(place, Expression(f"{r} * (1 - {name} / {mu})"), one, only=1)
            noise = Expression(f"2 * {r} * {law.spread.text} * {name} / {mu}")
            yield Channel(place, noise, one, only=2)


def _check_consumption(model: Model, followed: set[int]) -> None:
    """Refuse a reaction that uses up a species whose count it cannot see, even indirectly."""
    changes = model.stoichiometry
    for reaction, reads, change in zip(model.reactions, model.reads, changes, strict=True):
        seen = changes[:, [name in reads for name in model.species]]
        for i in sorted({*np.flatnonzero(change < 0).tolist()} & followed):
            with_it = np.column_stack([seen, changes[:, i]])
            if np.linalg.matrix_rank(with_it) > (np.linalg.matrix_rank(seen) if seen.size else 0):
                name = model.species[i]
                raise ModelError(
                    f"{reaction.place}: the propensity does not read {name}, so it would "
                    f"make {name} negative. It must be zero when there is too little {name}."
                )


def check_size(equations: int) -> None:
    """Refuse more equations than the limit."""
    if equations > MAX_EQUATIONS:
        raise LimitError(
            f"this needs more than {MAX_EQUATIONS:,} moment equations. Observe fewer species, "
            "or use a method of lower order, such as ft.Gaussian()."
        )
