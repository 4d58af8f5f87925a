"""Explicit steps of order 8 for small nonlinear ODEs, with SciPy's coefficients.

They take several times fewer slopes than torchdiffeq's, and keep each step's polynomial.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.compiled import compiled
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.operator import Floats
from fsptorch.engine.stages import Stages
from fsptorch.engine.threads import checkpoint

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
        outputs: Those of `_tableau`.
    """

    begin: float
    end: float
    y: Tensor
    pace: float
    outputs: Tensor

    @property
    def curve(self) -> Tensor:
        """If asked for, (8, ...): at a share x of it, y = c0 + x (c1 + (1 − x) (c2 + x (…)))."""
        return self.outputs[3:]


@cache
def _tableau(curves: bool) -> tuple[Floats, Floats, Floats]:
    """The nodes; and the weights, as `Stages` take them, as a constant part and a part in h.

    The outputs are the end, its errors of orders 5 and 3, and with `curves` c0 to c7.
    """
    from scipy.integrate import DOP853  # Slow to import, and seldom needed.

    def padded(*rows: Floats) -> Floats:
        return np.array([np.pad(row, (0, 16 - len(row))) for row in rows])

    count, unit, rise = 16 if curves else _STAGES, np.eye(16), padded(DOP853.B)[0]
    stages = padded(*DOP853.A, rise, *DOP853.A_EXTRA)[:count]
    outputs = [rise, DOP853.E5, DOP853.E3 / 10]
    if curves:
        outputs += [0 * rise, rise, unit[0] - rise, 2 * rise - unit[0] - unit[_STAGES], *DOP853.D]
    slopes = np.pad(np.vstack([stages, padded(*outputs)])[:, :count], [(0, 0), (1, 0)])
    start = np.zeros_like(slopes)
    start[[*range(count + 1), *[count + 3] * curves], 0] = 1
    return np.concatenate([DOP853.C, [1], DOP853.C_EXTRA])[:count], start, slopes


@dataclass(frozen=True)
class DormandPrince:
    """Dormand and Prince's steps of order 8, from u = 0 to 1.

    They are differentiable, and the worst row of the worst member sets their length.

    Attributes:
        stages: The equations.
        floor: Given y's values, (row, member), what to add to each row's own size to judge it.
        tolerance: The share of that size which one step may be off.
        kinked: Whether f may have kinks. Steps are then held to their error of order 5, since
            longer ones could pass over a threshold that is crossed only briefly.
        curves: Whether to give each step's polynomial.
        guarded: Whether the steps must suit a neighbouring solution too. A gradient needs that,
            since steps of any length would do for a y at rest.
    """

    stages: Stages
    floor: Callable[[Floats], Floats]
    tolerance: float
    kinked: bool
    curves: bool = False
    guarded: bool = False

    def steps(self, y: Tensor, pace: float) -> Iterator[Step]:
        """From y, (row, column, member), trying that length first."""
        u, growth, now = 0.0, 10.0, np.ascontiguousarray(y.numpy(force=True))
        size = _magnitude(now) + self.floor(now[:, 0])
        offset = np.zeros_like(now)
        offset[:, 0] = _NEAR * size * np.linspace(0.5, 1, len(y))[:, None]  # Unlike any symmetry.
        for _ in range(_MOST_STEPS + _PER_KINK * self.kinked * y.shape[-1]):
            checkpoint()
            h = 1 - u if u + 1.05 * pace > 1 else pace
            outputs = self._attempt(y, u, h, self.curves)
            found = outputs.numpy(force=True)
            with np.errstate(all="ignore"):  # A step that overflows is only too long.
                ahead = self.floor(found[0, :, 0])
            ahead = ahead + _magnitude(found[0])
            error, worst = _judge(found, size, ahead, self.kinked, 1e100)
            if self.guarded:
                with torch.no_grad():
                    other = self._attempt(y + y.new_tensor(offset), u, h, False).numpy(force=True)
                error, worst = max((error, worst), _judge(other, size, ahead, self.kinked, 0.0))
            error /= self.tolerance
            # Two failures in a row show an error of low order, as at the branch point of a root.
            order = 2 if error > 1 and growth == 1 else 8
            best = h * min(max(0.9 * (error + 1e-30) ** (-1 / order), 0.2), growth)
            if error > 1:
                pace, growth = best, 1.0
            else:  # A step that was cut to meet the end says little about the next.
                pace, growth = max(best, pace) if h < pace else best, 10.0
                end, y, size = 1.0 if h == 1 - u else u + h, outputs[0], ahead
                yield Step(u, end, y, pace, outputs)
                if (u := end) == 1:
                    return
                if self.guarded:
                    offset = other[0] - found[0]
                    offset /= (_magnitude(offset) / (_NEAR * size)).max(0).clip(min=1)
            if u + pace == u or pace < 1e-100:
                break
        raise Stalled(worst, u)

    def _attempt(self, y: Tensor, u: float, h: float, curves: bool) -> Tensor:
        nodes, start, slopes = _tableau(curves)
        return self.stages(y, u + h * nodes, start + h * slopes)


@compiled
def _magnitude(y: Floats) -> Floats:
    """(row, member), the summed sizes of a value and its derivatives."""
    total = np.zeros((y.shape[0], y.shape[2]))
    for i in range(y.shape[0]):
        for c in range(y.shape[1]):
            for m in range(y.shape[2]):
                total[i, m] += abs(y[i, c, m])
    return total


@compiled
def _judge(
    outputs: Floats, before: Floats, after: Floats, kinked: bool, failed: float
) -> tuple[float, int]:
    """The largest error over its row's size, and its member. A NaN counts as `failed`."""
    fifth, third, last = _magnitude(outputs[1]), _magnitude(outputs[2]), _magnitude(outputs[-1])
    worst = np.zeros(before.shape[1])
    for i in range(len(before)):
        for m in range(len(worst)):
            size = np.fmax(before[i, m], after[i, m])
            error, rough = fifth[i, m] / size, third[i, m] / size
            error *= 1.0 if kinked else error / np.sqrt(error * error + rough * rough + 1e-300)
            error += 0 * last[i, m]  # The polynomial's own stages may fail too.
            worst[m] = max(worst[m], min(error, 1e100) if error >= 0 else failed)
    return worst.max(), int(worst.argmax())
