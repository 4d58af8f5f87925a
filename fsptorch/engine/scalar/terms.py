"""Scalar formulas as graphs, and their derivatives."""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum, auto
from functools import cached_property
from itertools import count
from typing import Any

_SERIAL = count()


class Untraceable(Exception):  # noqa: N818
    """A function does something that has no instruction, or has too many operations."""


class Op(IntEnum):
    """An instruction. Those from `POW` on are costly."""

    ADD = 0
    SUB = auto()
    MUL = auto()
    TRUEDIV = auto()
    CHAIN = auto()  # a b + c, in which 0 times anything, even ∞, is 0.
    MINIMUM = auto()
    MAXIMUM = auto()
    ABS = auto()
    FLOOR = auto()
    CEIL = auto()
    SQRT = auto()
    LESS = auto()
    AT_MOST = auto()
    EQUAL = auto()
    UNEQUAL = auto()
    PIECEWISE = auto()  # a if b is not 0, else c.
    POW = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOG2 = auto()
    LOG10 = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()


class Term:
    """An operation on other terms and on numbers, or without one an input.

    In a graph that torch runs, the operation may be any function, and the numbers tensors.
    """

    def __init__(self, op: Op | Callable[..., Any] | None = None, *arguments: "Scalar") -> None:
        self.op, self.arguments, self.serial = op, arguments, next(_SERIAL)

    def __add__(self, other: "Scalar") -> "Scalar":
        return self if _is(other, 0) else Term(Op.ADD, self, other)

    def __sub__(self, other: "Scalar") -> "Scalar":
        return self if _is(other, 0) else 0.0 if other is self else Term(Op.SUB, self, other)

    def __rsub__(self, other: float) -> "Scalar":
        return Term(Op.SUB, other, self)

    def __neg__(self) -> "Scalar":
        return self * -1.0

    def __pos__(self) -> "Scalar":
        return self

    def __mul__(self, other: "Scalar") -> "Scalar":
        return self if _is(other, 1) else 0.0 if _is(other, 0) else Term(Op.MUL, self, other)

    def __truediv__(self, other: "Scalar") -> "Scalar":
        return self if _is(other, 1) else Term(Op.TRUEDIV, self, other)

    def __rtruediv__(self, other: float) -> "Scalar":
        return Term(Op.TRUEDIV, other, self)

    def __pow__(self, other: "Scalar") -> "Scalar":
        if other in (2, 3, 4):
            square = self * self
            return square if other == 2 else square * (square if other == 4 else self)
        return self if other == 1 else Term(Op.POW, self, other)

    def __rpow__(self, other: float) -> "Scalar":
        return Term(Op.POW, other, self)

    __radd__, __rmul__ = __add__, __mul__

    @cached_property
    def partials(self) -> Sequence["Scalar"]:
        """Its derivative in each argument. At a kink they are torch's."""
        rule = _PARTIALS.get(self.op)
        return rule(self, *self.arguments) if rule else [0.0] * len(self.arguments)


Scalar = Term | float


def _is(value: Scalar, number: float) -> bool:
    """A tensor never is, since it may ask for a gradient."""
    return isinstance(value, float | int) and value == number


def chained(a: Scalar, b: Scalar, c: Scalar = 0.0) -> Scalar:
    """The sum a b + c, as `Op.CHAIN` has it."""
    if a == 0 or b == 0:
        return c
    if a == 1 or b == 1 or not (isinstance(a, Term) or isinstance(b, Term)):
        return a * b + c
    return Term(Op.CHAIN, a, b, c)


def chosen(a: Scalar, condition: Scalar, c: Scalar) -> Scalar:
    """As `Op.PIECEWISE` has it."""
    if isinstance(condition, Term) and a != c:
        return Term(Op.PIECEWISE, a, condition, c)
    return a if condition != 0 else c


def _inverse(a: Scalar) -> Term:
    return Term(Op.TRUEDIV, 1.0, a)


def _below(a: Scalar, b: Scalar) -> Scalar:
    """1, ½ or 0."""
    return (Term(Op.LESS, a, b) + Term(Op.AT_MOST, a, b)) * 0.5


def _of_power(y: Term, x: Scalar, n: Scalar) -> tuple[Scalar, Scalar]:
    """Dividing y by x saves a second power, but not at x = 0."""
    lower = chosen(y / x, x, Term(Op.POW, 0.0, n - 1))
    return chained(n, lower), chained(y, Term(Op.LOG, x))


_PARTIALS: dict[Any, Callable[..., Sequence[Any]]] = {
    Op.ADD: lambda y, a, b: (1.0, 1.0),
    Op.SUB: lambda y, a, b: (1.0, -1.0),
    Op.MUL: lambda y, a, b: (b, a),
    Op.TRUEDIV: lambda y, a, b: (_inverse(b), -y * _inverse(b)),
    Op.CHAIN: lambda y, a, b, c: (b, a, 1.0),
    Op.MINIMUM: lambda y, a, b: (_below(a, b), _below(b, a)),
    Op.MAXIMUM: lambda y, a, b: (_below(b, a), _below(a, b)),
    Op.ABS: lambda y, a: [Term(Op.LESS, 0.0, a) - Term(Op.LESS, a, 0.0)],
    Op.SQRT: lambda y, a: [0.5 / y],
    Op.PIECEWISE: lambda y, a, b, c: (Term(Op.UNEQUAL, b, 0.0), 0.0, Term(Op.EQUAL, b, 0.0)),
    Op.POW: _of_power,
    Op.EXP: lambda y, a: [y],
    Op.EXPM1: lambda y, a: [y + 1],
    Op.LOG: lambda y, a: [_inverse(a)],
    Op.LOG1P: lambda y, a: [_inverse(1 + a)],
    Op.LOG2: lambda y, a: [_inverse(a * Term(Op.LOG, 2.0))],
    Op.LOG10: lambda y, a: [_inverse(a * Term(Op.LOG, 10.0))],
    Op.SIN: lambda y, a: [Term(Op.COS, a)],
    Op.COS: lambda y, a: [-Term(Op.SIN, a)],
    Op.TANH: lambda y, a: [1 - y * y],
}


def needed(results: Iterable[Scalar]) -> list[Term]:
    """The operations that lead to them, each after its arguments."""
    found: set[Term] = set()
    waiting = list(results)
    while waiting:
        if isinstance(term := waiting.pop(), Term) and term.arguments and term not in found:
            found.add(term)
            waiting += term.arguments
    return sorted(found, key=lambda term: term.serial)


def jacobian(
    results: Sequence[Scalar], inputs: Iterable[Term], most: int
) -> list[dict[Term, Scalar]]:
    """Each result's derivatives in those of the inputs that it reads: the forward mode."""
    slopes: dict[Scalar, dict[Term, Scalar]] = {each: {each: 1.0} for each in inputs}
    for term in needed(results):
        own: dict[Term, Scalar] = {}
        for i in reversed(range(len(term.arguments))):  # So that a sum begins with a plain term.
            for each, slope in slopes.get(term.arguments[i], {}).items():
                own[each] = chained(term.partials[i], slope, own.get(each, 0.0))
        slopes[term] = {each: slope for each, slope in own.items() if slope != 0}
        if (most := most - len(own)) < 0:
            raise Untraceable("too long")
    return [slopes.get(result, {}) for result in results]


def cotangents(
    results: Sequence[Scalar], weights: Sequence[Scalar], inputs: Sequence[Term]
) -> list[Scalar]:
    """The derivatives of Σ weight × result in the inputs: the reverse mode."""
    pulled: dict[Scalar, Scalar] = {}
    for result, weight in zip(results, weights, strict=True):
        pulled[result] = weight + pulled.get(result, 0.0)
    for term in reversed(needed(results)):
        for argument, partial in zip(term.arguments, term.partials, strict=True):
            if isinstance(argument, Term):
                pulled[argument] = chained(
                    partial, pulled.get(term, 0.0), pulled.get(argument, 0.0)
                )
    return [pulled.get(each, 0.0) for each in inputs]
