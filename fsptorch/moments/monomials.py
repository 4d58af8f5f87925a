"""Powers of several variables, as tuples of exponents, and the algebra of moments over them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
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
_DENSE = 40  # Up to this many outputs, a dense matrix of weights is the faster.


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
    """Sums of weight × left[i] × right[j] along the first axis, each term for one output."""

    def __init__(
        self, terms: Sequence[tuple[int, int, int, float]], size: int, like: Tensor
    ) -> None:
        output, left, right, weight = np.reshape(terms, (-1, 4)).T
        pairs, column = np.unique([left, right], axis=1, return_inverse=True)
        self.left, self.right = torch.from_numpy(pairs.astype(np.int64)).to(like.device)
        places = torch.from_numpy(np.stack([output, column.ravel()]).astype(np.int64))
        with torch.sparse.check_sparse_tensor_invariants():  # Torch 2.11 warns despite the keyword.
            matrix = torch.sparse_coo_tensor(
                places.to(like.device),
                like.new_tensor(weight),
                (size, len(self.left)),
                device=like.device,
            )
        matrix = matrix.to_dense() if size <= _DENSE else matrix.coalesce()
        self._matrices = {dtype: matrix.to(dtype) for dtype in (torch.float64, torch.complex128)}

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        """(output, ...)."""
        terms = left.index_select(0, self.left) * right.index_select(0, self.right)
        shape = terms.shape[1:]
        return (self._matrices[terms.dtype] @ terms.reshape(-1, shape.numel())).view(-1, *shape)


class Basis(dict[Power, int]):
    """Some monomials with all their divisors, numbered by degree. Values lie along a last axis.

    Moments and cumulants are related by m_{α+i} = Σ_{β≤α} C(α, β) κ_{β+i} m_{α−β}. Entry 0 is 1
    for both. If `central`, the terms of the first degree drop out, and the means stay as they are.
    """

    def __init__(self, powers: Iterable[Power], like: Tensor) -> None:
        every = {beta for alpha in powers for beta, _ in divisors(alpha)}
        super().__init__((alpha, i) for i, alpha in enumerate(by_degree(every)))
        self.degrees, self.like = np.array([sum(alpha) for alpha in self]), like
        self._known: dict[bool, list[Products]] = {}

    def _steps(self, central: bool) -> list[Products]:
        """For each degree, the terms with β < α."""
        if central in self._known:
            return self._known[central]
        steps: dict[int, list[tuple[int, int, int, float]]] = defaultdict(list)
        for whole, row in list(self.items())[1:]:
            one = power(len(whole), next(i for i, n in enumerate(whole) if n))
            alpha = minus(whole, one)
            for beta, weight in divisors(alpha)[:-1]:
                if not central or 0 < sum(beta) < sum(alpha) - 1:
                    steps[sum(whole)].append(
                        (row, self[plus(beta, one)], self[minus(alpha, beta)], weight)
                    )
        self._known[central] = [Products(terms, len(self), self.like) for terms in steps.values()]
        return self._known[central]

    def moments(self, cumulants: Tensor, central: bool = False) -> Tensor:
        """From cumulants."""
        moments = cumulants = cumulants.movedim(-1, 0)
        for step in self._steps(central):
            moments = moments + step(cumulants, moments)
        return moments.movedim(0, -1)

    def cumulants(self, moments: Tensor, central: bool = False) -> Tensor:
        """From moments."""
        cumulants = moments = moments.movedim(-1, 0)
        for step in self._steps(central):
            cumulants = cumulants - step(cumulants, moments)
        return cumulants.movedim(0, -1)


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
