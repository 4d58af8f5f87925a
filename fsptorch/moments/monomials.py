"""Powers of several variables, as tuples of exponents, and the algebra of moments over them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import combinations_with_replacement, product
from math import comb, prod
from operator import add, sub
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints

Power = tuple[int, ...]
Weights = Mapping[Power, float]


def plus(a: Power, b: Power) -> Power:
    """The product of two monomials."""
    return tuple(map(add, a, b))


def minus(a: Power, b: Power) -> Power:
    """Their quotient."""
    return tuple(map(sub, a, b))


def power(size: int, *variables: int) -> Power:
    """The product of some of that many variables."""
    return tuple(variables.count(i) for i in range(size))


def up_to(size: int, order: int) -> list[Power]:
    """All monomials in that many variables, by degree."""
    choices = (combinations_with_replacement(range(size), n) for n in range(order + 1))
    return [power(size, *chosen) for each in choices for chosen in each]


@cache
def divisors(alpha: Power) -> list[tuple[Power, int]]:
    """Each β ≤ α with its binomial coefficient, from 0 to α itself."""
    return [(b, prod(map(comb, alpha, b))) for b in product(*(range(n + 1) for n in alpha))]


def expansion(matrix: Ints | Floats, alpha: Power) -> Weights:
    """y^α in powers of x, for y = matrix @ x. Cumulants and central moments go the same way."""
    size = matrix.shape[1]
    terms: Weights = {power(size): 1.0}
    for row in matrix.repeat(alpha, 0):
        before, terms = terms, defaultdict(float)
        for (beta, weight), i in product(before.items(), np.flatnonzero(row).tolist()):
            terms[plus(beta, power(size, i))] += weight * row[i]
    return terms


class Products:
    """Sums of weight × left[i] × right[j] along the last axis, each term for one output."""

    def __init__(
        self, terms: Sequence[tuple[int, int, int, float]], size: int, like: Tensor
    ) -> None:
        table = np.reshape(terms, (-1, 4)).T
        self.output, self.left, self.right = torch.from_numpy(table[:3].astype(np.int64)).to(
            like.device
        )
        self.weight, self.size = like.new_tensor(table[3]), size

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        """(..., output)."""
        terms = left.index_select(-1, self.left) * right.index_select(-1, self.right) * self.weight
        return terms.new_zeros(*terms.shape[:-1], self.size).index_add(-1, self.output, terms)


class Basis(dict[Power, int]):
    """Some monomials with all their divisors, numbered by degree. Values lie along a last axis.

    Moments and cumulants are related by m_{α+i} = Σ_{β≤α} C(α, β) κ_{β+i} m_{α−β}. With the first
    cumulants at zero, the moments are central. Entry 0 is 1 for both.
    """

    def __init__(self, powers: Iterable[Power], like: Tensor) -> None:
        every = {beta for alpha in powers for beta, _ in divisors(alpha)}
        super().__init__((alpha, i) for i, alpha in enumerate(by_degree(every)))
        self.degrees, self.like = np.array([sum(alpha) for alpha in self]), like
        self.first = torch.from_numpy(self.degrees == 1).to(like.device)

    @cached_property
    def _steps(self) -> list[Products]:
        """For each degree from 2, the terms with β < α."""
        steps: dict[int, list[tuple[int, int, int, float]]] = defaultdict(list)
        for whole, row in list(self.items())[1:]:
            one = power(len(whole), next(i for i, n in enumerate(whole) if n))
            alpha = minus(whole, one)
            for beta, weight in divisors(alpha)[:-1]:
                steps[sum(whole)].append(
                    (row, self[plus(beta, one)], self[minus(alpha, beta)], weight)
                )
        return [Products(terms, len(self), self.like) for terms in steps.values()]

    def moments(self, cumulants: Tensor) -> Tensor:
        """From cumulants."""
        moments = cumulants
        for step in self._steps:
            moments = moments + step(cumulants, moments)
        return moments

    def cumulants(self, moments: Tensor) -> Tensor:
        """From moments."""
        cumulants = moments
        for step in self._steps:
            cumulants = cumulants - step(cumulants, moments)
        return cumulants

    def centred(self, convert: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Convert between cumulants and central moments, both with the means in first place."""
        return values.where(self.first, convert(values.masked_fill(self.first, 0)))


def by_degree(powers: Iterable[Power]) -> list[Power]:
    """In the order of `up_to`."""
    return sorted(powers, key=lambda alpha: (sum(alpha), [-n for n in alpha]))


def as_matrix(rows: Sequence[Mapping[Any, float]], columns: Mapping[Any, int] | range) -> Floats:
    """The linear map whose rows have those weights."""
    matrix = np.zeros((len(rows), len(columns)))
    for row, weights in zip(matrix, rows, strict=True):
        for beta, weight in weights.items():
            row[columns[beta]] += weight
    return matrix
