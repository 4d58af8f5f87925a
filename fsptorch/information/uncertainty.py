"""What a Fisher matrix says about each parameter, and about what cannot be learned."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats
from fsptorch.information.criteria import NULL

_INVOLVED = 1e-6  # The share of a parameter in the null space above which it cannot be learned.


def covariance(information: Tensor) -> Tensor:
    """F⁻¹ for matrices free of units, with infinite variance for what cannot be learned."""
    inverse, null = _split(information)
    unknown = null.diagonal(dim1=-2, dim2=-1) > _INVOLVED
    return inverse.masked_fill(unknown.diag_embed(), torch.inf)


def unlearnable(information: Tensor, free: Sequence[str]) -> list[str]:
    """A sentence on each group of parameters that leaves F, (sample, free, free), singular."""
    found: dict[tuple[int, ...], list[Floats]] = {}
    for null in _split(information)[1].cpu().numpy():
        linked = np.linalg.matrix_power(np.abs(null) > _INVOLVED, len(free))
        for group in {tuple(np.flatnonzero(row).tolist()) for row in linked} - {()}:
            found.setdefault(group, []).append(null[np.ix_(group, group)])
    sentences = []
    for group, nulls in sorted(found.items(), key=lambda item: (-len(item[1]), item[0])):
        sentence = _describe([free[i] for i in group], nulls)
        if len(nulls) < len(information):
            sentence += f" (in {len(nulls)} of {len(information)} prior samples)"
        sentences.append(sentence + ".")
    return sentences


def _split(information: Tensor) -> tuple[Tensor, Tensor]:
    """The pseudo-inverse, and the projector on the null space."""
    values, vectors = torch.linalg.eigh(information)
    real = (values > NULL * values[..., -1:].abs())[..., None, :]
    inverse = (vectors * values[..., None, :].reciprocal().where(real, 0)) @ vectors.mT
    return inverse, (vectors * ~real) @ vectors.mT


def _describe(names: list[str], nulls: list[Floats]) -> str:
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    rows = _echelon(np.eye(len(names)) - nulls[0])
    if not rows:
        return f"{listed} cannot be learned: small changes in it do not affect what is measured"
    products = ", ".join(_product(names, row) for row in rows)
    if np.ptp(nulls, axis=0).max() > 0.01:
        return (
            f"{listed} cannot be told apart: only {len(rows)} combination(s) of them can be "
            f"learned, with powers that depend on their values, such as {products}"
        )
    return f"{listed} cannot be told apart: only {products} can be learned"


def _echelon(matrix: Floats) -> list[Floats]:
    """The reduced row echelon form, whose rows involve as few parameters as can be."""
    matrix, rank = matrix.copy(), 0
    for column in range(len(matrix)):
        pivot = rank + np.abs(matrix[rank:, column]).argmax()
        if abs(matrix[pivot, column]) > _INVOLVED:
            row = matrix[pivot] / matrix[pivot, column]
            matrix[pivot] = matrix[rank]
            matrix -= np.outer(matrix[:, column], row)
            matrix[rank], rank = row, rank + 1
    return list(matrix[:rank])


def _product(names: list[str], powers: Floats) -> str:
    """A combination of logarithms, written as in "k * c / g^2"."""
    text = ""
    for name, power in zip(names, powers, strict=True):
        if abs(power) > 1e-3:
            exponent = f"^{abs(power):.3g}".replace("^1", "", f"{abs(power):.3g}" == "1")
            text += f" {'*' if power > 0 else '/'} {name}{exponent}"
    return text.removeprefix(" * ")
