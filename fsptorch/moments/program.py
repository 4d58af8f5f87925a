"""Arithmetic that is written down once and run many times.

What does not depend on the unknowns is done first, and what no result needs is not done.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

_SERIAL = count()


class Later:
    """A function of some arguments, or without one an input, whose value is not known yet.

    It `moves` if it depends on the unknowns.
    """

    def __init__(self, function: Any = None, *arguments: Any, moves: bool = False) -> None:
        self.function, self.arguments, self.serial = function, arguments, next(_SERIAL)
        self.moves: bool = moves or any(map(_moves, arguments))

    def __add__(self, other: Any) -> "Later":
        return Later(torch.add, self, other)

    def __sub__(self, other: Any) -> "Later":
        return self + -other

    def __neg__(self) -> "Later":
        return Later(torch.neg, self)

    def __pos__(self) -> "Later":
        return self

    def __mul__(self, other: Any) -> "Later":
        unit = isinstance(other, float | int) and other == 1
        return self if unit else Later(torch.mul, self, other)

    def __truediv__(self, other: Any) -> "Later":
        return self * (1 / other)

    def __rtruediv__(self, other: Any) -> "Later":
        return Later(torch.reciprocal, self) * other

    __radd__, __rmul__ = __add__, __mul__


def _moves(value: Any) -> bool:
    return isinstance(value, Later) and value.moves


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function of the arguments, now if they are all known."""
    unknown = any(isinstance(each, Later) for each in arguments)
    return (Later if unknown else operator.call)(function, *arguments)


class Program:
    """Computes some results from fixed inputs and unknowns. Values have the members last."""

    def __init__(
        self, fixed: Mapping[str, Later], unknowns: Sequence[Later], results: Sequence[Any]
    ) -> None:
        self._fixed, self._zero = fixed, Later()

        def filled(value: Any) -> Later:
            """Torch is fastest on operands of one shape and type."""
            return value if _moves(value) else self._zero + value

        stack = Later(lambda *each: torch.stack(each), *map(filled, results), moves=True)
        needed, waiting = set(), [stack]
        while waiting:
            if isinstance(step := waiting.pop(), Later) and step.function and step not in needed:
                if step.moves and step.function in (torch.add, torch.mul):
                    step.arguments = tuple(map(filled, step.arguments))
                needed.add(step)
                waiting += step.arguments
        steps = sorted(needed, key=lambda step: step.serial)
        self._first = [step for step in steps if not step.moves]
        moving = [step for step in steps if step.moves]

        # A register is used again once its value has been read for the last time.
        last = {id(each): step for step in moving for each in step.arguments}
        self._held = [*{id(a): a for s in moving for a in s.arguments if not _moves(a)}.values()]
        places = {id(each): i for i, each in enumerate([*unknowns, *self._held])}
        self._code, free, fresh = [], list[int](), count(len(places))
        for step in moving:
            reads = [places[id(each)] for each in step.arguments]
            free += {places[id(each)] for each in step.arguments if last[id(each)] is step}
            places[id(step)] = free.pop() if free else next(fresh)
            self._code.append((step.function, reads, places[id(step)]))
        self._spare = [None] * (next(fresh) - len(unknowns) - len(self._held))

    def bound(
        self, fixed: Mapping[str, Tensor], zero: Tensor, parts: int
    ) -> list[Callable[..., Tensor]]:
        """The stacked results as a function of the unknowns, for each equal part of the members.

        `zero` has the shape and type of an unknown, for all parts together.
        """
        known = {self._zero: zero} | {later: fixed[name] for name, later in self._fixed.items()}

        def read(value: Any) -> Any:
            return known[value] if isinstance(value, Later) else value

        for step in self._first:
            known[step] = step.function(*map(read, step.arguments))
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
