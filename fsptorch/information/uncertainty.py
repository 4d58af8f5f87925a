"""What a Fisher matrix says about each parameter, and about what cannot be learned."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats
from fsptorch.information.criteria import NULL

_INVOLVED = 1e-6  # The share of a parameter in the null space above which it cannot be learned.
_WEAK = 0.7  # The information in ln θ at which the 95% range is tenfold each way.
_MUCH_INVOLVED = 0.02


def covariance(information: Tensor) -> Tensor:
    """F⁻¹ for matrices free of units, with infinite variance for what cannot be learned."""
    inverse, null = _split(information)
    unknown = null.diagonal(dim1=-2, dim2=-1) > _INVOLVED
    return inverse.masked_fill(unknown.diag_embed(), torch.inf)


def unlearnable(information: Tensor, free: Sequence[str]) -> list[str]:
    """A sentence on each group of parameters that F, (sample, free, free), says little of."""
    values, vectors = np.linalg.eigh(information.cpu().numpy())
    found: dict[tuple[tuple[int, ...], bool], list[Floats]] = {}
    for own, axes in zip(values, vectors, strict=True):
        absent = own <= NULL * abs(own[-1])
        groups = _groups(axes[:, absent], _INVOLVED)
        weak = _groups(axes[:, absent | (own < _WEAK)], _MUCH_INVOLVED)
        weak = {
            g: null for g, null in weak.items() if not any({*g} <= {*other} for other in groups)
        }
        for strictly, each in (True, groups), (False, weak):
            for group, null in each.items():
                found.setdefault((group, strictly), []).append(null)
    sentences = []
    for (group, strictly), nulls in sorted(
        found.items(), key=lambda item: (-len(item[1]), item[0])
    ):
        sentence = _describe([free[i] for i in group], nulls, strictly)
        if len(nulls) < len(information):
            sentence += f" (in {len(nulls)} of {len(information)} prior samples)"
        if strictly or 4 * len(nulls) >= len(information):
            sentences.append(sentence + ".")
    return sentences


def _groups(axes: Floats, least: float) -> dict[tuple[int, ...], Floats]:
    """The parameters that those directions tie together, each group with its projector."""
    null = axes @ axes.T
    tied = (np.abs(null) > least) & np.outer(*[null.diagonal() > least] * 2)
    alone = null.diagonal() > 1 - 1e-4
    tied = tied & ~(alone | alone[:, None]) | np.diag(alone)
    groups = {
        tuple(np.flatnonzero(row).tolist()) for row in np.linalg.matrix_power(tied, len(null))
    }
    found = {}
    for group in groups - {()}:
        shares, own = np.linalg.eigh(null[np.ix_(group, group)])
        found[group] = own[:, shares > 0.5] @ own[:, shares > 0.5].T
    return {group: projector for group, projector in found.items() if projector.any()}


def _split(information: Tensor) -> tuple[Tensor, Tensor]:
    """The pseudo-inverse, and the projector on the null space."""
    values, vectors = torch.linalg.eigh(information)
    real = (values > NULL * values[..., -1:].abs())[..., None, :]
    inverse = (vectors * values[..., None, :].reciprocal().where(real, 0)) @ vectors.mT
    return inverse, (vectors * ~real) @ vectors.mT


def _describe(names: list[str], nulls: list[Floats], strictly: bool) -> str:
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    rows = _echelon(np.eye(len(names)) - nulls[0], 1e-4 if strictly else _MUCH_INVOLVED)
    if not rows and not strictly:
        return f"{listed} cannot be learned to within tenfold from these cells"
    if not rows:
        return f"{listed} cannot be learned: small changes in it do not affect what is measured"
    products = ", ".join(_product(names, row if strictly else row.round(1)) for row in rows)
    head = f"{listed} cannot be told apart{'' if strictly else ' with these cells'}"
    if np.ptp(nulls, axis=0).max() > (0.01 if strictly else 0.1):
        return (
            f"{head}: only {len(rows)} combination(s) of them can be learned, with powers that "
            f"depend on their values, such as {products}"
        )
    return f"{head}: only {products} can be learned"


def _echelon(matrix: Floats, least: float) -> list[Floats]:
    """The reduced row echelon form, whose rows involve as few parameters as can be."""
    matrix, rank = matrix.copy(), 0
    for column in range(len(matrix)):
        pivot = rank + np.abs(matrix[rank:, column]).argmax()
        if abs(matrix[pivot, column]) > least:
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
            exponent = f"^{abs(power):.3g}"
            exponent = "" if exponent == "^1" else exponent
            text += f" {'*' if power > 0 else '/'} {name}{exponent}"
    return text.removeprefix(" * ")
