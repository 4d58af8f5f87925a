"""A model's propensities as a short list of instructions, for compiled code to run on many paths.

The parts that read no count are left to torch, and reach the program as coefficients.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Ints
from fsptorch.errors import UnsuitedError
from fsptorch.model import expression
from fsptorch.model.network import Model

# An instruction's code is its function's place here. From the power on, results are remembered.
FUNCTIONS: tuple[Any, ...] = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.pos),
    *(torch.minimum, torch.maximum, torch.abs, torch.floor, torch.ceil, torch.sqrt),
    *(
        expression.less,
        expression.at_most,
        expression.equal,
        expression.unequal,
        expression.piecewise,
    ),
    *(
        operator.pow,
        torch.exp,
        torch.log,
        torch.log2,
        torch.log10,
        torch.sin,
        torch.cos,
        torch.tanh,
    ),
)


@dataclass(frozen=True)
class _Register:
    number: int


class Program:
    """The first registers hold the model's variables.

    Args:
        model: The reaction network.
        scope: All else that it reads, broadcastable together.

    Attributes:
        code: (instruction, 5): the function, the register of the result, and three arguments'.
        coefficients: The value of each of the other registers that no instruction writes.
        rates: (reaction,), the register of each propensity.
        bursts: (reaction,), that of each burst's mean, or -1.
        size: The number of registers.
    """

    def __init__(self, model: Model, scope: Mapping[str, Tensor]) -> None:
        self._known: dict[tuple[int, ...], _Register] = {}
        self.coefficients: dict[int, Tensor] = {}
        self.size = len(model.variables)
        names: dict[str, Any] = {name: _Register(i) for i, name in enumerate(model.variables)}
        names |= scope
        wanted = [r.propensity for r in model.reactions]
        wanted += [r.burst[1] for r in model.reactions if r.burst]
        found = iter(model.evaluate(wanted, names, apply=self._apply))
        self.rates: Ints = np.array([self._place(next(found)) for _ in model.reactions])
        self.bursts: Ints = np.array(
            [self._place(next(found)) if r.burst else -1 for r in model.reactions]
        )
        rows = [(key[0], own.number, *key[1:]) for key, own in self._known.items()]
        self.code: Ints = np.array(rows, np.int64).reshape(-1, 5)

    def _place(self, value: Any) -> int:
        if isinstance(value, _Register):
            return value.number
        self.coefficients[self.size] = value
        self.size += 1
        return self.size - 1

    def _apply(self, function: Callable[..., Any], *values: Any) -> Any:
        if not any(isinstance(value, _Register) for value in values):
            return function(*values)
        if function not in FUNCTIONS:
            raise UnsuitedError("paths cannot be simulated if a Python function reads a count.")
        if function is operator.truediv and isinstance(values[1], Tensor):
            function, values = operator.mul, (values[0], 1 / values[1])
        exponent = values[-1]
        scalar = isinstance(exponent, Tensor) and not exponent.ndim
        if function is operator.pow and scalar and float(exponent) in (2, 3, 4):
            square = self._apply(operator.mul, values[0], values[0])
            if exponent == 2:
                return square
            return self._apply(operator.mul, square, square if exponent == 4 else values[0])
        places = [self._place(value) for value in values]
        key = FUNCTIONS.index(function), *(places + places[-1:] * 2)[:3]
        if key not in self._known:
            self._known[key] = _Register(self.size)
            self.size += 1
        return self._known[key]
