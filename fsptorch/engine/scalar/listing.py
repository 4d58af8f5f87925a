"""Terms in the form that the interpreter runs."""

from collections.abc import Container, Mapping, Sequence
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
        first, code, place = rows[~later], rows[later], np.arange(given + len(rows))
        place[first[:, 1]] = given + np.arange(len(first))
        steps = {own: reads for own, *reads in code[:, 1:].tolist()}
        place[code[:, 1]] = [*allocate(steps, given + len(first), {*outputs.tolist()}).values()]
        readers = np.bincount(np.append(rows[:, 2:], outputs), minlength=len(place))
        sums, own = code[:, 0] == Op.CHAIN, code[:-1, 1]
        carried = sums[:-1] & sums[1:] & (code[1:, 4] == own) & (readers[own] == 1)
        first[:, 1:], code[:, 1:] = place[first[:, 1:]], place[code[:, 1:]]
        code[:-1, 1][carried] = -1
        size = int(place.max(initial=-1)) + 1
        return cls(first, code, np.array(constants, float), place[outputs], size)


def allocate(
    steps: Mapping[int, Sequence[int]], first: int, kept: Container[int] = ()
) -> dict[int, int]:
    """A register for each value, from that one on, given the values that each reads.

    One that is not kept is used again once it is read no more, so that all stay in cache.
    """
    place, fresh, free = dict[int, int](), count(first), list[int]()
    last = {read: own for own, reads in steps.items() for read in reads if read not in kept}
    for own, reads in steps.items():
        place[own] = free.pop() if free else next(fresh)
        free += [place[read] for read in set(reads) if read in place and last.get(read) == own]
    return place
