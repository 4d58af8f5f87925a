"""Arithmetic read from text. It is parsed against an allow-list and never run as Python."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fsptorch.errors import InputError, unknown

MAX_LENGTH = 10_000
MAX_DEPTH = 200
NAME = r"[^\W\d]\w*"

Lookup = Callable[[str], Tensor]
Apply = Callable[..., Any]
_Formula = Callable[[Lookup, Apply], Tensor]

_TOKEN = re.compile(
    rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{NAME})"
    r"|(?P<symbol>\*\*|[<>=!]=|[-+*/^(),<>])|(?P<other>\S)"
)
_OF_ONE: dict[str, Callable[[Tensor], Tensor]] = {
    "ln": torch.log,
    "exp": torch.exp,
    "log": torch.log,
    "log2": torch.log2,
    "log10": torch.log10,
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
}
_OF_MANY = {"min": torch.minimum, "max": torch.maximum}
_OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_HELP = "Write numbers, names, + - * / ^, comparisons and functions, with * for every product."


@dataclass(frozen=True)
class Expression:
    """A parsed formula.

    Attributes:
        text: As the user wrote it.
        functions: The user's own, by name.
        names: The variables that it reads, in order of first use.
        jumps: Whether it has a comparison, `floor` or `ceil`.
    """

    text: str
    functions: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict, compare=False)
    names: tuple[str, ...] = field(init=False)
    jumps: bool = field(init=False)
    _formula: _Formula = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        parser = _Parser(self.text, self.functions)
        object.__setattr__(self, "_formula", parser.formula(parser.tree, 0))
        object.__setattr__(self, "names", tuple(parser.variables))
        object.__setattr__(self, "jumps", bool(parser.called & {"<", "floor", "ceil", "piecewise"}))

    def __call__(self, lookup: Lookup, apply: Apply = operator.call) -> Tensor:
        """Evaluate elementwise, with `lookup(name)` giving each variable's float64 tensor.

        `apply(function, *arguments)` does each operation, so it may work on other values.
        """
        return self._formula(lookup, apply)

    def check_names(self, known: Iterable[str]) -> None:
        """Refuse a variable that is not among the known ones."""
        known = list(known)
        for name in self.names:
            if name not in known:
                raise InputError(unknown("name", name, known))


def degree(function: Callable[..., Any], *arguments: Any) -> float:
    """As an `apply`, it gives a polynomial's degree from those of the variables, or infinity."""
    degrees = [0 if isinstance(each, Tensor) else each for each in arguments]
    if function in (operator.add, operator.sub, operator.neg, operator.pos):
        return max(degrees)
    if function is operator.mul or (function is operator.truediv and not degrees[1]):
        return sum(degrees)
    return math.inf if any(degrees) else 0


def renamed(text: str, names: Mapping[str, str]) -> str:
    """The text of an expression with other names for some of its variables."""
    return _TOKEN.sub(
        lambda word: (
            word[0] if text[word.end() :].lstrip()[:1] == "(" else names.get(word[0], word[0])
        ),
        text,
    )


class _Parser:
    """Every name and number becomes a placeholder first, so `lambda` is a name like any other."""

    def __init__(self, text: str, functions: Mapping[str, Callable[..., Tensor]]) -> None:
        self.functions, self.called = functions, set[str]()
        if len(text) > MAX_LENGTH:
            raise InputError(f"the expression is longer than {MAX_LENGTH} characters.")
        self.words: list[re.Match[str]] = []
        self.variables: dict[str, None] = {}
        pieces = []
        for token in _TOKEN.finditer(text):
            if token["other"]:
                raise InputError(f'the character "{token[0]}" is not allowed. {_HELP}')
            if token["symbol"]:
                pieces.append(token[0].replace("^", "**"))
            else:
                pieces.append(f"_{len(self.words)}")
                self.words.append(token)
        try:
            self.tree = ast.parse(" ".join(pieces), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError):
            if text.count("(") != text.count(")"):
                raise InputError("the parentheses do not match.") from None
            raise InputError(f"this is not a complete expression. {_HELP}") from None

    def formula(self, node: ast.expr, depth: int) -> _Formula:
        if depth > MAX_DEPTH:
            raise InputError(
                f"the expression is more than {MAX_DEPTH} operations deep. "
                "Move parts of it into definitions."
            )

        def parts(*nodes: ast.expr) -> list[_Formula]:
            return [self.formula(part, depth + 1) for part in nodes]

        match node:
            case ast.Name(id=placeholder):
                return self._leaf(self.words[int(placeholder[1:])])
            case ast.UnaryOp(op=op, operand=operand):
                return _apply(_OPERATORS[type(op)], parts(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return _apply(_OPERATORS[type(op)], parts(left, right))
            case ast.Compare(left=left, ops=ops, comparators=rest) if len(ops) < 10:
                self.called.add("<")
                tests = map(_compared, ops, sides := parts(left, *rest), sides[1:])
                return reduce(lambda a, b: _apply(operator.mul, [a, b]), tests)
            case ast.Call(func=ast.Name(id=placeholder), args=args, keywords=[]):
                name = self.words[int(placeholder[1:])][0]
                self.called.add(name)
                if name in self.functions and args:
                    return _apply(self.functions[name], parts(*args))
                return _call(name, parts(*args))
        raise InputError(f"this is not arithmetic. {_HELP}")

    def _leaf(self, word: re.Match[str]) -> _Formula:
        text = word[0]
        if word["number"]:
            # A CPU scalar combines with tensors on any device.
            with torch.inference_mode(False):
                number = torch.tensor(float(text), dtype=torch.float64, device="cpu")
            return lambda lookup, apply: number
        self.variables[text] = None
        return lambda lookup, apply: lookup(text)


def _apply(function: Callable[..., Tensor], arguments: list[_Formula]) -> _Formula:
    return lambda lookup, apply: apply(function, *[each(lookup, apply) for each in arguments])


def less(a: Tensor, b: Tensor) -> Tensor:
    """1 or 0."""
    return (a < b).double()


def at_most(a: Tensor, b: Tensor) -> Tensor:
    """1 or 0."""
    return (a <= b).double()


def equal(a: Tensor, b: Tensor) -> Tensor:
    """1 or 0."""
    return (a == b).double()


def unequal(a: Tensor, b: Tensor) -> Tensor:
    """1 or 0."""
    return (a != b).double()


def piecewise(value: Tensor, condition: Tensor, otherwise: Tensor) -> Tensor:
    """The value where the condition is not 0. What is not chosen may be NaN."""
    return torch.where(condition.bool(), value, otherwise)


def _compared(op: ast.cmpop, a: _Formula, b: _Formula) -> _Formula:
    if isinstance(op, ast.NotEq):
        return _apply(unequal, [a, b])
    test = equal if isinstance(op, ast.Eq) else less if isinstance(op, ast.Lt | ast.Gt) else at_most
    return _apply(test, [b, a] if isinstance(op, ast.Gt | ast.GtE) else [a, b])


def _call(name: str, arguments: list[_Formula]) -> _Formula:
    count = len(arguments)
    if count > MAX_DEPTH:
        raise InputError(f"{name} takes at most {MAX_DEPTH} arguments.")
    if name in _OF_MANY:
        if count < 2:
            raise InputError(f"{name} takes two or more arguments, not {count}.")
        return reduce(lambda a, b: _apply(_OF_MANY[name], [a, b]), arguments)
    if name == "piecewise":
        if count < 3 or count % 2 == 0:
            raise InputError("write piecewise(value, condition, ..., otherwise).")
        return _apply(
            piecewise, [*arguments[:2], _call(name, arguments[2:]) if count > 3 else arguments[2]]
        )
    if name not in _OF_ONE:
        known = [*_OF_ONE, *_OF_MANY, "piecewise"]
        raise InputError(f"{unknown('function', name, known)} For a product, use *.")
    if count != 1:
        raise InputError(f"{name} takes one argument, not {count}.")
    return _apply(_OF_ONE[name], arguments)
