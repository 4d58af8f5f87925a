"""Terms that are written down once, and run by torch many times.

What does not depend on the unknowns is done first, and what no result needs is not done.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsptorch.engine.scalar.listing import allocate
from fsptorch.engine.scalar.terms import Op, Term, needed

_ARITHMETIC: dict[Any, Callable[..., Tensor]] = {
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.MUL: torch.mul,
    Op.TRUEDIV: torch.div,
}


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function of the arguments: now if they are all known, and else as a term."""
    unknown = any(isinstance(each, Term) for each in arguments)
    return (Term if unknown else operator.call)(function, *arguments)


class Program:
    """Computes some results from fixed inputs and unknowns. Values have the members last."""

    def __init__(
        self, fixed: Mapping[str, Term], unknowns: Sequence[Term], results: Sequence[Any]
    ) -> None:
        self._fixed, self._zero, self._held = fixed, Term(), list[Any]()
        stack = Term(lambda *each: torch.stack(each), *results)
        moving, steps, functions = {*map(id, unknowns)}, {}, []

        def key(value: Any, filled: bool) -> int:
            """Torch is fastest on operands of one shape and type."""
            if id(value) not in moving:
                self._held.append(value := Term(Op.ADD, self._zero, value) if filled else value)
            return id(value)

        for term in needed([stack]):
            if term is stack or not moving.isdisjoint(map(id, term.arguments)):
                moving.add(id(term))
                filled = term is stack or term.op in _ARITHMETIC
                steps[id(term)] = [key(each, filled) for each in term.arguments]
                functions.append(_function(term))
        given = [*unknowns, *self._held]
        made = allocate(steps, len(given))
        place = {id(each): i for i, each in enumerate(given)} | made
        self._first, self._spare = needed(self._held), [None] * len({*made.values()})
        self._code = [
            (function, [place[read] for read in reads], place[own])
            for function, (own, reads) in zip(functions, steps.items(), strict=True)
        ]

    def bound(
        self, fixed: Mapping[str, Tensor], zero: Tensor, parts: int
    ) -> list[Callable[..., Tensor]]:
        """The stacked results as a function of the unknowns, for each equal part of the members.

        `zero` has the shape and type of an unknown, for all parts together.
        """
        known = {self._zero: zero} | {term: fixed[name] for name, term in self._fixed.items()}

        def read(value: Any) -> Any:
            return known[value] if isinstance(value, Term) else value

        for term in self._first:
            known[term] = _function(term)(*map(read, term.arguments))
        held = [
            value.chunk(parts, -1) if getattr(value, "ndim", 0) else [value] * parts
            for value in map(read, self._held)
        ]
        return [partial(self._run, [each[i] for each in held] + self._spare) for i in range(parts)]

    def _run(self, held: list[Any], *unknowns: Tensor) -> Tensor:
        registers = [*unknowns, *held]
        for function, reads, place in self._code:
            registers[place] = function(*map(registers.__getitem__, reads))
        return registers[place]


def _function(term: Term) -> Any:
    return _ARITHMETIC.get(term.op, term.op)
