"""The places in a model's ODEs at which something narrow may lie: kinks, and the zeros of bells."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fsptorch.dynamics.jets import Scope
from fsptorch.dynamics.watch import SMOOTH, Watch
from fsptorch.model.expression import Expression
from fsptorch.model.functions import Function
from fsptorch.model.network import Model

_KINKED = torch.minimum, torch.maximum, torch.abs
_PLAIN = operator.add, operator.sub, operator.neg, operator.pos, operator.mul
_SIGNED = operator.sub, torch.log, torch.log2, torch.log10, torch.sin, torch.cos
_BRANCHED = operator.pow, torch.sqrt, torch.log, torch.log2, torch.log10
_FIXED, _COUNT, _DIFFERENCE, _BELL = range(4)
_ASIDE = 1e-6  # A quantity may rest on a zero, where only the solver's error would cross it.


def has_kinks(model: Model, expressions: Sequence[Expression]) -> bool:
    """Whether they use `min`, `max`, `abs` or a function of the user's."""
    return any(map(_may_kink, _functions(model, expressions)))


def has_branches(model: Model, expressions: Sequence[Expression]) -> bool:
    """Whether they may be undefined for a negative number."""
    return any(f in _BRANCHED or isinstance(f, Function) for f in _functions(model, expressions))


def has_bells(model: Model, expressions: Sequence[Expression]) -> bool:
    """Whether they have a steep function of a count, or a power or inverse of a difference."""

    def kind(function: Any, *values: Any) -> int:
        *others, last = kinds = [_FIXED if isinstance(each, Tensor) else each for each in values]
        if function in (operator.sub, torch.log, torch.log2, torch.log10) and any(kinds):
            return max(_DIFFERENCE, *kinds)
        if function is operator.truediv:
            steep = last == _DIFFERENCE
        elif function is operator.pow:
            steep = last != _FIXED or others == [_DIFFERENCE]
        else:
            steep = any(kinds) and function not in (*_PLAIN, torch.sqrt)
        return _BELL if steep else max(kinds)

    kinds: Any = dict.fromkeys(model.closure(n for e in expressions for n in e.names), _FIXED)
    kinds |= dict.fromkeys(model.variables, _COUNT)
    return any(
        kind(operator.pos, k) == _BELL for k in model.evaluate(expressions, kinds, apply=kind)
    )


def _functions(model: Model, expressions: Sequence[Expression]) -> list[Any]:
    used: list[Any] = []
    values: Any = dict.fromkeys(model.closure(n for e in expressions for n in e.names))
    model.evaluate(expressions, values, apply=lambda function, *_: used.append(function))
    return used


def adds_negatives(model: Model, scope: Scope) -> bool:
    """Whether a quantity, or a term of a sum in the ODEs, is negative anywhere in the scope."""
    terms = [scope[name] for name in model.odes]

    def noted(function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        terms.extend(values if function is operator.add else ())
        return function(*values)

    model.evaluate([*model.odes.values()], scope, apply=noted)
    return any(float(term.min()) < 0 for term in terms)


def show_turns(model: Model, scope: Scope, watch: Watch, signed: bool) -> None:
    """Show the watch each kink of the ODEs, and each difference that a steep function reads.

    If `signed`, the quantities themselves and all sums count as differences.
    """
    inside = {scope[name]: [scope[name]] for name in model.odes if signed}

    def shown(function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        with watch if _may_kink(function) else nullcontext():
            result = function(*values)
        passed = len(values) if function in _PLAIN else int(function is operator.truediv)
        for value in () if function in _KINKED else values[passed:]:
            for part in inside.get(value, ()):
                watch.note(part, SMOOTH)
        kept = values if function in _KINKED else values[:passed]
        inside[result] = [part for value in kept for part in inside.get(value, ())]
        if (function in _SIGNED or (signed and function is operator.add)) and result.ndim:
            inside[result].append(result - _ASIDE * (values[0].abs() if passed else 1))
        return result

    model.evaluate([*model.odes.values()], scope, apply=shown)


def _may_kink(function: Any) -> bool:
    return function in _KINKED or isinstance(function, Function)
