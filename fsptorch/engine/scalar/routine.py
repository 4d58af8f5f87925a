"""The right-hand side of an ODE as instructions, with its sensitivities and its transpose."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from torch import Tensor

from fsptorch.engine.scalar.listing import Listing
from fsptorch.engine.scalar.terms import (
    Scalar,
    Term,
    Untraceable,
    chained,
    cotangents,
    jacobian,
)
from fsptorch.engine.scalar.tracing import trace

_MOST_TERMS = 50_000  # Beyond them the registers leave the cache, and torch does as well.


class Routine:
    """length × f(y, values), and its derivatives in some directions.

    Its moving inputs are y, (row, 1 + direction). Its fixed ones are the values, their
    derivatives, and the length. The `forward` listing leaves the product with that to its caller.

    Args:
        field: f, for one member, by torch operations.
        rows: Of y.
        values: How many.
        seeds: For each direction, the values that have a derivative in it.

    Raises:
        Untraceable: If f cannot be written down.
    """

    def __init__(
        self,
        field: Callable[[Tensor, Tensor], Tensor],
        rows: int,
        values: int,
        seeds: Sequence[Sequence[int]],
    ) -> None:
        y = [[Term() for _ in range(1 + len(seeds))] for _ in range(rows)]
        given, length = [Term() for _ in range(values)], Term()
        slopes = [{given[i]: Term() for i in own} for own in seeds]
        rates = trace(field, [row[0] for row in y], given, most=_MOST_TERMS)
        inputs = [*(row[0] for row in y if seeds), *(each for own in slopes for each in own)]
        partials, columns = jacobian(rates, inputs, 3 * _MOST_TERMS), [rates]
        if sum(map(len, partials)) * len(seeds) > _MOST_TERMS:
            raise Untraceable("too long")
        for c, own in enumerate(slopes, 1):
            moved = own | {row[0]: row[c] for row in y}
            columns.append([_product(row, moved) for row in partials])
        self._y = [term for row in y for term in row]
        self._fixed = [*given, *(term for own in slopes for term in own.values()), length]
        self._results = [each for row in zip(*columns, strict=True) for each in row]
        self.forward = Listing.of(self._y, self._fixed, self._results)

    @cached_property
    def backward(self) -> Listing:
        """From y and a weight for each result, the gradient in y and in the fixed inputs."""
        weights = [Term() for _ in self._results]
        scaled = [self._fixed[-1] * each for each in self._results]
        slopes = cotangents(scaled, weights, [*self._y, *self._fixed])
        return Listing.of([*self._y, *weights], self._fixed, slopes)


def _product(partials: Mapping[Term, Scalar], moved: Mapping[Term, Term]) -> Scalar:
    total: Scalar = 0.0
    for each, partial in partials.items():
        total = chained(partial, moved.get(each, 0.0), total)
    return total
