"""A model's propensities as a short list of instructions, for compiled code to run on many paths.

The parts that read no count are left to torch, and reach the program as coefficients.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fsptorch.engine.operator import Ints
from fsptorch.engine.scalar.listing import Listing
from fsptorch.engine.scalar.terms import Op, Scalar, Term
from fsptorch.errors import UnsuitedError
from fsptorch.model.functions import Function
from fsptorch.model.network import Model


class Program:
    """The first registers hold the model's variables, and the next the coefficients.

    Args:
        model: The reaction network.
        scope: All else that it reads, broadcastable together.

    Attributes:
        code: As a `Listing` has it.
        coefficients: The value of each register that holds one.
        rates: (reaction,), the register of each propensity.
        bursts: (reaction,), that of each burst's mean, or -1.
        size: The number of registers.
    """

    def __init__(self, model: Model, scope: Mapping[str, Tensor]) -> None:
        self._given: dict[Term, Tensor] = {}
        variables = {name: Term() for name in model.variables}
        names: dict[str, Any] = {**variables, **scope}
        wanted = [r.propensity for r in model.reactions]
        wanted += [r.burst[1] for r in model.reactions if r.burst]
        found = [*map(self._term, model.evaluate(wanted, names, apply=self._apply))]
        listing = Listing.of([*variables.values(), *self._given], [], found)
        values = [*self._given.values(), *map(scope["t"].new_tensor, listing.constants)]
        self.code, self.size = listing.code, listing.size
        self.coefficients = dict(enumerate(values, len(variables)))
        self.rates: Ints = listing.results[: len(model.reactions)]
        means = iter(listing.results[len(model.reactions) :])
        self.bursts: Ints = np.array([next(means) if r.burst else -1 for r in model.reactions])

    def _term(self, value: Any) -> Scalar:
        if isinstance(value, Term):
            return value
        self._given[term := Term()] = value
        return term

    def _apply(self, function: Callable[..., Any], *values: Any) -> Any:
        if not any(isinstance(value, Term) for value in values):
            return function(*values)
        if isinstance(function, Function):
            raise UnsuitedError("paths cannot be simulated if a Python function reads a count.")
        first, last = values[0], values[-1]
        if function in (operator.neg, operator.pos):
            return function(first)
        if function is operator.truediv and isinstance(last, Tensor):
            return first * self._term(1 / last)
        if function is operator.pow and isinstance(last, Tensor) and not last.ndim:
            return first ** float(last)
        return Term(Op[function.__name__.upper()], *map(self._term, values))
