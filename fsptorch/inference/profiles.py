"""Profile likelihoods: hold one parameter, fit the others, and move it outward."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats
from fsptorch.inference.estimate import Fit, as_fit
from fsptorch.inference.scoring import Budget, climb
from fsptorch.model.prior import Z95
from fsptorch.model.values import as_selection

_STRIDE = 0.7  # In standard errors.
_LONGEST = 1.5  # In ln θ.
_ROUNDS = 20
_ITERATIONS = 25


@dataclass(frozen=True, eq=False)
class Profile:
    """Of one parameter.

    Attributes:
        name: Its name.
        values: (point,), ascending.
        drop: (point,), how far the best log-likelihood, with any prior, lies below the fit's.
        range: Where that is under 1.92: the 95% range. 0 or infinity on a side that has no end.
    """

    name: str
    values: Tensor
    drop: Tensor
    range: tuple[float, float]

    def __repr__(self) -> str:
        better = f"; it found a fit better by {-self.drop.min():.2f}" * bool(self.drop.min() < -0.1)
        return f"Profile of {self.name}, 95%: {self.range[0]:.4g} to {self.range[1]:.4g}{better}"


def profile(fit: Fit, names: Sequence[str] | None = None) -> dict[str, Profile]:
    """Those of some of a fit's parameters, by default all, in one batch."""
    fit, target = as_fit(fit), fit.target
    names = as_selection(fit.free if names is None else names, "names", "free parameter", fit.free)
    column = np.repeat([fit.free.index(name) for name in names], 2)
    side, fixed = np.resize([-1, 1], len(column)), np.arange(len(fit.x)) == column[:, None]
    points, live = fit.best[np.zeros(len(column), np.int64)], np.arange(len(column))
    paths = [[(fit.x[c], 0.0)] for c in column]
    stride = np.full(len(column), np.nan)
    for _ in range(_ROUNDS):
        here, own = points[live], (np.arange(len(live)), column[live])
        spread = np.linalg.inv(here.information + target.believed + target.vague)[own]
        stride[live] = np.where(
            np.isnan(stride[live]), _STRIDE * np.sqrt(spread[own]), stride[live]
        )
        # The others follow as the normal approximation says, though not far.
        step = spread / spread[own][:, None] * (side * stride.clip(max=_LONGEST))[live, None]
        there = target(
            (here.x + step.clip(-_LONGEST, _LONGEST)).clip(target.low, target.high),
            here.dataset,
            here,
        )
        climb(target, there, Budget(_ITERATIONS), fixed[live], rivals=False)
        drop, sound = fit.best.value - there.value, np.isfinite(there.value)
        before = np.array([paths[m][-1][1] for m in live])
        rise = np.abs(_root(drop.clip(max=1e9)) - _root(before))
        stride[live] = stride[live].clip(max=_LONGEST) * (_STRIDE / rise.clip(min=1e-9)).clip(
            0.3, 2.5
        )
        kept = sound & (rise < 3 * _STRIDE)
        points[live[kept]] = there[kept]
        for m, x, fall in zip(live[kept], there.x[own][kept], drop[kept], strict=True):
            paths[m].append((x, fall))
        edge = np.where(side[live] > 0, target.high[own[1]], target.low[own[1]])
        live = live[~(kept & ((_root(drop) > Z95) | (there.x[own] == edge)))]
        if not len(live):
            break
    return {
        name: _joined(name, *map(np.array, paths[2 * i : 2 * i + 2]))
        for i, name in enumerate(names)
    }


def _root(drop: Floats) -> Floats:
    """The distance in standard errors, which is nearly linear in ln θ."""
    return np.sqrt(2 * drop.clip(min=0))


def _joined(name: str, down: Floats, up: Floats) -> Profile:
    """From the paths each way, (point, 2)."""
    ends = []
    for path, open_end in (down, 0.0), (up, np.inf):
        logs, roots = path[-2:, 0], _root(path[-2:, 1])
        ends.append(float(np.exp(np.interp(Z95, roots, logs))) if roots[-1] > Z95 else open_end)
    logs, drop = torch.from_numpy(np.concatenate([down[:0:-1], up])).T
    return Profile(name, logs.exp(), drop, (ends[0], ends[1]))
