"""Explicit steps of order 8 for small nonlinear ODEs, with SciPy's coefficients.

On such systems the time goes to torch's cost for each operation. These steps take several times
fewer of those than torchdiffeq's, and keep each step's polynomial.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.duals import magnitude
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.operator import Floats
from fsptorch.engine.threads import checkpoint

Field = Callable[[Tensor], Tensor]  # dy/dt from y, both as (row, direction, member).
_MOST_STEPS = 3000  # Between two stops.
_PER_KINK = 100  # More for each member, since all slow down where one has a kink.
_STAGES = 12  # Of a step. Its polynomial takes four more.
_NEAR = 1e-2  # How far off the neighbouring solution is.


class Step(NamedTuple):
    """One that was accepted.

    Attributes:
        begin: In the unit interval.
        end: Likewise.
        y: At its end.
        pace: The length to try next.
        curve: If asked for, (8, ...): at a share x of it, y = c0 + x (c1 + (1 − x) (c2 + x (…))).
    """

    begin: float
    end: float
    y: Tensor
    pace: float
    curve: Tensor | None


@cache
def _tableau() -> tuple[Floats, list[Floats]]:
    """The nodes; and the slopes' weights in each of 16 stages, in two errors, and in c1 to c7."""
    from scipy.integrate import DOP853  # Slow to import, and seldom needed.

    stages = [row[:i] for i, row in enumerate([*DOP853.A, DOP853.B, *DOP853.A_EXTRA])]
    errors = np.array([DOP853.E5, DOP853.E3 / 10])[:, :_STAGES]
    rise, unit = np.pad(DOP853.B, (0, 4)), np.eye(16)
    curve = np.vstack([rise, unit[0] - rise, 2 * rise - unit[0] - unit[_STAGES], DOP853.D])
    return np.concatenate([DOP853.C, [1], DOP853.C_EXTRA]), [*stages, errors, curve]


@dataclass(frozen=True)
class DormandPrince:
    """Dormand and Prince's steps of order 8 for dy/du = length × f, from u = 0 to 1.

    They are differentiable, and the worst row of the worst member sets their length.

    Attributes:
        fields: f at each of some u, so that what does not depend on y is found once for a step.
        length: A scalar, or (member,).
        scale: The size by which errors near some y are judged, (row, member).
        tolerance: The share of that which one step may be off.
        kinked: Whether f may have kinks. Steps are then held to their error of order 5, since
            longer ones could pass over a threshold that is crossed only briefly.
        curves: Whether to give each step's polynomial.
        guarded: Whether the steps must suit a neighbouring solution too. A gradient needs that,
            since steps of any length would do for a y at rest.
    """

    fields: Callable[[Floats], Sequence[Field]]
    length: Tensor
    scale: Callable[[Tensor], Tensor]
    tolerance: float
    kinked: bool
    curves: bool = False
    guarded: bool = False

    def steps(self, y: Tensor, pace: float) -> Iterator[Step]:
        """From y, trying that length first."""
        u, growth, size = 0.0, 10.0, self.scale(y.detach())
        weights = [y.real.new_tensor(each) for each in _tableau()[1]]
        shares = y.new_tensor(np.linspace(0.5, 1, len(y)))[:, None, None]  # Unlike any symmetry.
        offset = _NEAR * shares * size[:, None]
        for _ in range(_MOST_STEPS + _PER_KINK * self.kinked * y.shape[-1]):
            checkpoint()
            h = 1 - u if u + 1.05 * pace > 1 else pace
            f = self.fields(u + h * _tableau()[0][: None if self.curves else _STAGES])
            after, curve, errors = self._attempt(weights, f, y, h)
            ahead = self.scale(after.detach())
            errors = errors.nan_to_num(1e100, 1e100)  # A step that overflows is only too long.
            if self.guarded:
                with torch.no_grad():
                    other, _, more = self._attempt(weights, f[:_STAGES], y + offset, h)
                errors = errors.maximum(more.nan_to_num(0))
            errors = (errors / size.maximum(ahead).nan_to_num(1, 1)).amax(0)
            error = float(errors.max()) / self.tolerance
            best = h * min(max(0.9 * (error + 1e-30) ** -0.125, 0.2), growth)
            if error > 1:
                pace, growth = best, 1.0
            else:  # A step that was cut to meet the end says little about the next.
                pace, growth = max(best, pace) if h < pace else best, 10.0
                end = 1.0 if h == 1 - u else u + h
                yield Step(u, end, after, pace, curve)
                if end == 1:
                    return
                u, y, size = end, after, ahead
                if self.guarded:
                    offset = other - after.detach()
                    offset = offset / (magnitude(offset) / (_NEAR * size)).amax(0).clamp_min(1)
            if u + pace == u or pace < 1e-100:
                break
        raise Stalled(int(errors.argmax()), u)

    def _attempt(
        self, weights: list[Tensor], f: Sequence[Field], y: Tensor, h: float
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Where a step ends; its polynomial, given the stages for that; and its errors."""
        (*stages, estimates, polynomial), step = weights, (h * self.length).to(y.dtype)
        k = y.new_empty(len(f), *y.shape)
        # On many members, a real product is over twice as fast.
        flat = (torch.view_as_real(k) if k.is_complex() else k).flatten(1)

        def combined(shares: Tensor) -> Tensor:
            found = (shares @ flat[: shares.shape[-1]]).view(*shares.shape[:-1], *y.shape, -1)
            return torch.view_as_complex(found) if k.is_complex() else found[..., 0]

        for i, field in enumerate(f):
            k[i] = field(y.addcmul(step, combined(stages[i])) if i else y)
        with torch.no_grad():
            fifth, third = magnitude(step * combined(estimates))
            share = 1.0 if self.kinked else fifth / fifth.hypot(third).clamp_min(1e-300)
            errors = fifth * share
        curve = None
        if len(f) > _STAGES:
            curve = torch.cat([y[None], step * combined(polynomial)])
            errors = errors + 0 * magnitude(curve[-1].detach())  # The last stages may fail too.
        return y.addcmul(step, combined(stages[_STAGES])), curve, errors
