"""Solve with ever finer hidden species for the extrinsic rates, until the result is settled."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats, Mask
from fsptorch.errors import LimitError
from fsptorch.fsp.hidden import Hidden, coarseness, with_hidden
from fsptorch.fsp.method import FSP
from fsptorch.fsp.moves import Moves
from fsptorch.fsp.problem import Problem
from fsptorch.model.extrinsic import CIR

Result = TypeVar("Result")
_LEVELS = 14
_POINTS = 4  # The latest levels, through which a result is extrapolated.


def projected(
    setup: Setup, shares: tuple[float, float, float], wanted: Mask | None = None, level: int = 0
) -> Problem:
    """The problem for the wanted species, with those shares of the tolerance for its own three."""
    model, hidden = setup.model, list[Hidden]()
    assert isinstance(setup.method, FSP)
    if model.extrinsic:
        model, hidden = with_hidden(model, setup.batch, level)
    wanted = None if wanted is None else np.append(wanted, np.zeros(len(hidden), bool))
    moves = Moves(model, setup.batch, wanted, hidden)
    leak, step, relative = (share * setup.method.tolerance for share in shares)
    return Problem(
        model, setup.batch, setup.free, setup.method, moves, leak, step, max(relative, 1e-11)
    )


def settled(
    setup: Setup,
    solve: Callable[[int], Result],
    combine: Callable[[Sequence[Result], Floats], Result],
    change: Callable[[Result, Result], Floats],
) -> Result:
    """The result in the limit of the levels.

    Args:
        setup: The model with its extrinsic rates, if it has any.
        solve: Gives the result at a level.
        combine: Gives a weighted sum of results.
        change: (sample,), between two results, over the error that is allowed.
    """
    laws = setup.model.extrinsic.values()
    if not laws:
        return solve(0)
    points = _POINTS if any(isinstance(law, CIR) for law in laws) else 1
    results: list[Result] = []
    estimates: list[Result] = []
    for level in range(_LEVELS):
        try:
            results = [*results, solve(level)][-points:]
        except LimitError as error:
            raise LimitError(
                f"with its extrinsic rates, this model is too large for the FSP, so use "
                f"ft.SampleMoments(): {error}"
            ) from None
        x = np.array([coarseness(level - back) for back in range(len(results))][::-1])
        weights = np.linalg.solve(np.vander(x / x[0], increasing=True).T, np.eye(len(x))[0])
        estimates = [*estimates[-1:], combine(results, weights)]
        if level and ((excess := change(*estimates)) <= 1).all():
            return estimates[-1]
    raise LimitError(
        f"the mixture over the extrinsic rates does not settle "
        f"{setup.batch.describe(int(excess.argmax()))}. "
        "Use ft.SampleMoments(), or a larger tolerance."
    )
