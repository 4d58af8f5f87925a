"""Terms in the form that the interpreter runs."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.scalar.terms import Op, Scalar, Term, needed


class Listing(NamedTuple):
    """The registers hold the moving inputs, the fixed ones, the constants, and what is made.

    Attributes:
        first: (instruction, 5): the operation, the register of the result, and three arguments'.
            These read no moving input, so they need to run only when a fixed one changes.
        code: The rest. A sum that only the next instruction adds to has the register −1.
        constants: Their values.
        results: The register of each.
        size: The number of registers.
    """

    first: Ints
    code: Ints
    constants: Floats
    results: Ints
    size: int

    @classmethod
    def of(
        cls, moving: Sequence[Term], fixed: Sequence[Term], results: Sequence[Scalar]
    ) -> "Listing":
        """Equal terms are computed once."""
        terms = needed(results)
        values = [*(a for term in terms for a in term.arguments), *results]
        constants = list(dict.fromkeys(each for each in values if not isinstance(each, Term)))
        number = {each: i for i, each in enumerate([*moving, *fixed, *constants])}
        given, moves = len(number), set(range(len(moving)))
        made: dict[tuple[Any, ...], int] = {}
        for term in terms:
            reads = [number[each] for each in term.arguments]
            key = term.op, *(reads + reads[-1:] * 2)[:3]
            number[term] = made.setdefault(key, given + len(made))
            if not moves.isdisjoint(reads):
                moves.add(number[term])
        rows = np.array([(op, own, *reads) for (op, *reads), own in made.items()], np.int64)
        rows, outputs = rows.reshape(-1, 5), np.array([number[each] for each in results], np.int64)
        later = np.isin(rows[:, 1], list(moves))
        place = _registers(given, rows[~later], rows[later], outputs)
        readers = np.bincount(np.append(rows[:, 2:], outputs), minlength=len(place))
        first, code = rows[~later], rows[later]
        sums, own = code[:, 0] == Op.CHAIN, code[:-1, 1]
        carried = sums[:-1] & sums[1:] & (code[1:, 4] == own) & (readers[own] == 1)
        first[:, 1:], code[:, 1:] = place[first[:, 1:]], place[code[:, 1:]]
        code[:-1, 1][carried] = -1
        size = int(place.max(initial=-1)) + 1
        return cls(first, code, np.array(constants, float), place[outputs], size)


def _registers(given: int, first: Ints, code: Ints, results: Ints) -> Ints:
    """That of each value. One that is read no more is used again, which keeps them all in cache."""
    place = np.arange(given + len(first) + len(code))
    place[first[:, 1]] = given + np.arange(len(first))
    rows, fresh, free = code[:, 1:].tolist(), count(given + len(first)), list[int]()
    last = {read: own for own, *reads in rows for read in reads}
    passing = {*code[:, 1].tolist()} - {*results.tolist()}
    for own, *reads in rows:
        place[own] = free.pop() if free else next(fresh)
        free += [place[read] for read in set(reads) if read in passing and last[read] == own]
    return place
