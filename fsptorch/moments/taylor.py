"""Evaluate an expression on polynomials, which yields its coefficients or its Taylor series.

A polynomial is a dictionary from powers to tensors, which may be duals, or to terms for those.
A term is never left out for being zero, so the powers depend on the expression alone.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fsptorch.engine import duals
from fsptorch.engine.scalar.terms import Term
from fsptorch.moments.monomials import Power, plus
from fsptorch.moments.program import call

Polynomial = dict[Power, Any]
Value = Polynomial | Tensor | Term
_HIGHEST = 12  # A higher power counts as no polynomial.


class NotPolynomial(Exception):  # noqa: N818
    """The expression has no finite expansion."""


class NotSmooth(Exception):  # noqa: N818
    """It jumps as a variable changes."""


@dataclass(frozen=True)
class Arithmetic:
    """Does an expression's operations on polynomials and on plain tensors.

    Attributes:
        one: The power of the constant term.
        degree: Where series are cut. With None, only exact polynomials are allowed.
        counts: How many of the first variables are counts of molecules.
    """

    one: Power
    degree: int | None
    counts: int = 0

    def __call__(self, function: Callable[..., Any], *values: Any) -> Value:
        """The function of those values."""
        if not any(isinstance(value, dict) for value in values):
            return call(function, *values)
        a, b = self.lift(values[0]), values[-1]
        match function:
            case operator.add:
                return self.add(a, self.lift(b))
            case operator.sub:
                return self.add(a, {k: -v for k, v in self.lift(b).items()})
            case operator.neg | operator.pos:
                return {k: function(v) for k, v in a.items()}
            case operator.mul:
                return self.multiply(a, self.lift(b))
            case operator.truediv if self._constant(b):
                return {k: v * (1 / self.lift(b)[self.one]) for k, v in a.items()}
            case operator.pow if _whole(b):
                return reduce(self.multiply, [a] * int(b))
        if self.degree is None and not all(map(self._constant, values)):
            raise NotPolynomial
        match function:
            case operator.truediv:
                return self.multiply(a, self._power(b, -1))
            case torch.sqrt:
                return self._power(a, 0.5)
            case operator.pow if self._constant(b):
                return self._power(a, self.lift(b)[self.one])
        return self._compose(function, [self.lift(value) for value in values])

    def lift(self, value: Value) -> Polynomial:
        """As a polynomial."""
        return value if isinstance(value, dict) else {self.one: value}

    def add(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """The sum."""
        return a | {k: a[k] + v if k in a else v for k, v in b.items()}

    def multiply(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """The product, up to the degree."""
        result: Polynomial = {}
        for i, x in a.items():
            for j, y in b.items():
                k = plus(i, j)
                if self.degree is None and sum(k) > _HIGHEST:
                    raise NotPolynomial
                if self.degree is None or sum(k) <= self.degree:
                    result[k] = result[k] + x * y if k in result else x * y
        return result

    def _constant(self, value: Value) -> bool:
        return not isinstance(value, dict) or value.keys() == {self.one}

    def _power(self, base: Polynomial, exponent: Any) -> Polynomial:
        """The binomial series. An integer exponent must be −1."""
        rest = dict(base)
        centre = rest.pop(self.one) + 1e-30  # At 0, a steep term meets a moment that is 0.
        inverse = 1 / centre
        whole = isinstance(exponent, int)
        coefficient = inverse if whole else call(duals.apply, operator.pow, centre, exponent)
        result, term = {self.one: coefficient}, rest
        slopes = [v * v for k, v in rest.items() if sum(k) == sum(k[: self.counts]) == 1]
        for n in range(self.degree or 0):
            if n == 1 and slopes and not whole:
                # Within a molecule of a branch point the series diverges, so it is faded out.
                nearness = sum(slopes) * inverse * inverse
                inverse = inverse / (1 + nearness * nearness * 0.25)
            coefficient = coefficient * inverse * ((exponent - n) / (n + 1))
            result = self.add(result, {k: coefficient * v for k, v in term.items()})
            term = self.multiply(term, rest) if n + 1 < (self.degree or 0) else {}
        return result

    def _compose(self, function: Callable[..., Tensor], values: Sequence[Polynomial]) -> Polynomial:
        """Any function, as one step of a program."""

        def expanded(*coefficients: Tensor) -> Polynomial:
            given = iter(coefficients)
            return self._series(function, [{k: next(given) for k in value} for value in values])

        found = call(expanded, *(v for value in values for v in value.values()))
        ones: Polynomial = {k: 1 for value in values for k in value}
        powers = reduce(self.multiply, [ones] * (self.degree or 1))
        return {k: call(operator.getitem, found, k) for k in powers}

    def _series(self, function: Callable[..., Tensor], values: Sequence[Polynomial]) -> Polynomial:
        """By autograd. A dual's imaginary part is one more small step."""
        centres = torch.broadcast_tensors(
            *(value[self.one].real.to(self._device(values)) for value in values)
        )
        steps = [value | {self.one: value[self.one] - value[self.one].real} for value in values]
        varied = not all(map(self._constant, values))
        depth = varied * (self.degree or 0) + any(step[self.one].is_complex() for step in steps)
        graph = torch.is_grad_enabled()
        with torch.enable_grad():
            probes = [torch.zeros_like(centre, requires_grad=True) for centre in centres]
            top = function(*map(torch.add, centres, probes))
        if varied and (function in (torch.floor, torch.ceil) or not top.requires_grad):
            raise NotSmooth

        def series(value: Tensor, order: int) -> Polynomial:
            result = {self.one: value if graph else value.detach()}
            if order > depth:
                return result
            slopes = [torch.zeros_like(value)] * len(probes)
            if value.requires_grad:
                with torch.enable_grad():
                    slopes = list(
                        torch.autograd.grad(
                            value.sum(), probes, create_graph=True, materialize_grads=True
                        )
                    )
            for step, slope in zip(steps, slopes, strict=True):
                term = self.multiply(step, series(slope, order + 1))
                result = self.add(result, {k: v / order for k, v in term.items()})
            return result

        return series(top, 1)

    def _device(self, values: Sequence[Polynomial]) -> torch.device:
        """Numbers in an expression are scalars on the CPU."""
        return max((value[self.one] for value in values), key=lambda x: x.ndim).device


def _whole(exponent: Value) -> bool:
    """Whether it is a small whole number, written as one."""
    return (
        isinstance(exponent, Tensor)
        and not exponent.ndim
        and float(exponent) in range(1, _HIGHEST + 1)
    )
