"""An implicit step for stiff equations: collocation of degree 7 at Radau's points.

The stages' rises Z solve Z = h A f(y + Z). Newton's iteration keeps one Jacobian, of the values
alone, for all stages and columns. In the eigenvectors of A it falls apart into small systems.
"""

from functools import cache

import numpy as np
import torch
from numpy.polynomial import Legendre, Polynomial
from torch import Tensor

from fsptorch.engine.nonlinear.stages import Stages
from fsptorch.engine.operator import Floats

_DEGREE = 7
_MOST_TURNS = 14
_NUDGE = 1e-7  # Of a row's size, for the Jacobian's differences.
_SLOPE = np.eye(2)  # The weights of a single stage, whose slope is the output.


def implicit(
    stages: Stages, y: Tensor, u: float, h: float, size: Floats, tolerance: float, least: int = 0
) -> tuple[Tensor, int]:
    """The outputs of a `Step`, whose error is huge if the iteration fails; and its turns.

    The size is each row's, (row, member). A gradient converges only with the turns, of which
    there are at least that many.
    """
    nodes, *maps = _tableau()
    integral, values, vectors, inverse, outputs = (torch.from_numpy(m).to(y.device) for m in maps)
    unit = y.new_tensor(size)[:, None]
    with torch.no_grad():
        opening = stages(y, np.array([u]), _SLOPE)
        jacobian = h * _jacobian(stages, y, opening, u, unit) * values[:, None, None, None]
        identity = torch.eye(len(y), dtype=y.dtype, device=y.device)
        solver = torch.linalg.inv_ex(identity - jacobian).inverse

    def solved(defect: Tensor) -> Tensor:
        apart = torch.tensordot(inverse, (defect / unit).to(inverse.dtype), 1)
        return torch.tensordot(vectors, (solver @ apart.movedim(3, 1)).movedim(1, 3), 1).real

    rises, before = y.new_zeros(_DEGREE, *y.shape), np.inf
    for turn in range(1, _MOST_TURNS):
        slopes = [stages(y + z, u + h * x, _SLOPE) for z, x in zip(rises, nodes, strict=True)]
        change = solved(h * torch.tensordot(integral, torch.cat(slopes), 1) - rises)
        rises = rises + unit * change
        moved = float(change.detach().abs().amax())
        if moved < 0.1 * tolerance and turn >= least:
            found = torch.tensordot(outputs, torch.cat([y[None], rises]), 1)
            with torch.no_grad():  # A kink before the first node shows only in the opening slope.
                unseen = (h * opening - found[4] - found[5]) * nodes[0, 0]
                found[1] = found[1].abs() + unit * solved(unseen.expand_as(rises))[-1].abs()
            return found, turn
        if turn > 2 and not moved < max(before, 0.1 * tolerance):
            break
        before = moved
    failed = y.new_zeros(len(outputs), *y.shape)
    failed[1] = 1e3 * tolerance * unit * (1 + change.detach().abs().amax(0))
    return failed, turn


def _jacobian(stages: Stages, y: Tensor, slope: Tensor, u: float, unit: Tensor) -> Tensor:
    """(member, row, row), with each row in its own unit."""
    nudges = y.new_zeros(len(y), *y.shape)
    nudges[:, :, 0] = _NUDGE * torch.diag_embed(unit[:, 0].T).permute(1, 2, 0)
    slopes = torch.cat([stages(y + each, np.array([u]), _SLOPE) for each in nudges])
    return ((slopes - slope) / (_NUDGE * unit))[:, :, 0].permute(2, 1, 0)


@cache
def _tableau() -> tuple[np.ndarray, ...]:
    """The nodes; A, its eigenvalues, eigenvectors and their inverse; the outputs from y and Z."""
    x = (Legendre.basis(_DEGREE, [0, 1]) - Legendre.basis(_DEGREE - 1, [0, 1])).roots().clip(max=1)
    # Those of a step's curve: x, x (1 − x), x² (1 − x), …
    rise, fall = Polynomial([0, 1]), Polynomial([1, -1])
    basis = [rise ** (n // 2 + 1) * fall ** ((n + 1) // 2) for n in range(_DEGREE)]
    curve = np.linalg.inv([[p(each) for p in basis] for each in x])
    integral = np.linalg.inv([[p.deriv()(each) for p in basis] for each in x] @ curve)
    values, vectors = np.linalg.eig(integral)
    # The top term, as a Chebyshev polynomial, bounds the error.
    error, zero = curve[-1] / 2 ** (2 * _DEGREE - 1), np.zeros(_DEGREE)
    outputs = np.pad([np.eye(_DEGREE)[-1], error, zero, zero, *curve], [(0, 0), (1, 0)])
    outputs[[0, 3], 0] = 1
    return x[:, None], integral, values, vectors, np.linalg.inv(vectors), outputs
