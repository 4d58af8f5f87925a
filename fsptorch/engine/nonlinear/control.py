"""Choose the length of each step, and whether it is explicit or implicit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from fsptorch.engine.compiled import compiled
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.nonlinear.dormand_prince import explicit
from fsptorch.engine.nonlinear.radau import implicit
from fsptorch.engine.nonlinear.stages import Stages
from fsptorch.engine.operator import Floats
from fsptorch.engine.threads import checkpoint

GROWTH = 10.0  # Of a step over the one before, at most.
_MOST_STEPS = 3000  # Between two stops,
_STEADY_STEPS = 100_000  # and these more in proportion to the progress,
_KEPT = 4e6  # as far as their curves hold at most this many unknowns.
_PER_KINK = 100  # More for each member, since all slow down where one has a kink.
_PATIENCE = 50  # Explicit steps before implicit ones are first tried,
_DEARER = 20  # each of which costs about this many,
_TRIAL = 8  # and which have this many turns to grow.
_MOST_ENTRIES = 4e6  # Of all members' Jacobians.
_NEAR = 1e-2  # How far off the neighbouring solution is.


class Step(NamedTuple):
    """One that was accepted.

    Attributes:
        begin: In the unit interval.
        end: Likewise.
        y: At its end.
        pace: The length to try next.
        outputs: y again, an estimate of its error, a rougher one or 0, and perhaps the curve.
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


@dataclass(frozen=True)
class Control:
    """Takes steps from u = 0 to 1.

    They are differentiable, and the worst row of the worst member sets their length.

    Attributes:
        stages: The equations.
        floor: Given y's values, (row, member), what to add to each row's own size to judge it.
        tolerance: Gives the share of that size which the next step may be off.
        kinked: Whether f may have kinks. Steps are then held to their error of order 5, since
            longer ones could pass over a threshold that is crossed only briefly.
        curves: Whether to give each step's polynomial.
        guarded: Whether the steps must suit a neighbouring solution too. A gradient needs that,
            since steps of any length would do for a y at rest.
        strides: Given y before and after a step, each member's least error over the tolerance.
    """

    stages: Stages
    floor: Callable[[Floats], Floats]
    tolerance: Callable[[], float]
    kinked: bool
    curves: bool = False
    guarded: bool = False
    strides: Callable[[Floats, Floats], Floats] | None = None

    def steps(self, y: Tensor, pace: float) -> Iterator[Step]:
        """From y, (row, column, member), trying that length first."""
        u, growth, choice = 0.0, GROWTH, _Choice(len(y) ** 2 * y.shape[2] <= _MOST_ENTRIES)
        size = self._size(np.ascontiguousarray(y.numpy(force=True)))
        offset = np.zeros(y.shape)
        if self.guarded:  # Unlike any symmetry.
            offset[:, 0] = _NEAR * size * np.linspace(0.5, 1, len(y))[:, None]
        most, turn = _MOST_STEPS + _PER_KINK * self.kinked * y.shape[-1], 0
        more = min(_STEADY_STEPS, _KEPT / y.numel()) if self.curves else _STEADY_STEPS
        while (turn := turn + 1) < most + more * u:
            checkpoint()
            pace = choice.pace(pace, 1 - u)
            h, turns = toward(1 - u, pace), 0
            if self.guarded:
                with torch.no_grad():
                    near, turns = self._attempt(y + y.new_tensor(offset), u, h, size, choice, 0)
            outputs, _ = self._attempt(y, u, h, size, choice, turns)
            found = outputs.numpy(force=True)
            ahead = self._size(found[0])
            errors = judge(found, size, ahead, self.kinked, 1e100)
            if self.guarded:
                other = near.numpy(force=True)
                errors = np.maximum(errors, judge(other, size, ahead, self.kinked, 0.0))
            if self.strides:
                moved = self.strides(np.ascontiguousarray(y.numpy(force=True)), found[0])
                errors = np.maximum(errors, moved * self.tolerance())
            error = float(errors[worst := int(errors.argmax())]) / self.tolerance()
            pace, growth = following(h, pace, error, growth)
            if error <= 1:
                end, y, size = 1.0 if h == 1 - u else u + h, outputs[0], ahead
                yield Step(u, end, y, choice.rival if choice.implicit else pace, outputs)
                if (u := end) == 1:
                    return
                if self.guarded:
                    offset = other[0] - found[0]
                    # Seldom, since that sets off the fast modes again.
                    excess = (magnitude(offset) / (_NEAR * size)).max(0)
                    offset /= np.where(excess > 10, 10 * excess, 1)
            if u + pace == u or pace < 1e-100:
                break
        raise Stalled(worst, u)

    def _size(self, y: Floats) -> Floats:
        return magnitude(y) + self.floor(np.ascontiguousarray(y[:, 0]))

    def _attempt(
        self, y: Tensor, u: float, h: float, size: Floats, choice: "_Choice", least: int
    ) -> tuple[Tensor, int]:
        if choice.implicit:
            return implicit(self.stages, y, u, h, size, self.tolerance(), least)
        return explicit(self.stages, y, u, h, self.curves), 0


class _Choice:
    """Tries implicit steps when many explicit ones lie ahead, and keeps them while they pay.

    Attributes:
        implicit: Whether the steps are, now.
        rival: The explicit steps' pace, when they last went.
    """

    def __init__(self, allowed: bool) -> None:
        self.implicit, self.rival, self._turns = False, 0.0, 0
        self._patience = _PATIENCE if allowed else np.inf

    def pace(self, pace: float, left: float) -> float:
        """For the next attempt."""
        self._turns += 1
        if not self.implicit:
            self.rival = pace
            if self._turns > self._patience and left > _TRIAL * _DEARER * pace:
                self.implicit, self._turns, self._patience = True, 0, 2 * self._patience
        elif pace >= _DEARER * self.rival:
            self._turns, self._patience = 0, _PATIENCE
        elif self._turns > _TRIAL:
            self.implicit, self._turns, pace = False, 0, min(pace, self.rival)
        return pace


@register_jitable
def toward(left: float, pace: float) -> float:
    """The length of a step that leaves no sliver."""
    return left if 1.05 * pace > left else pace


@register_jitable
def following(h: float, pace: float, error: float, growth: float) -> tuple[float, float]:
    """The pace and its most growth, after a step of length h with that share of its tolerance."""
    # Two failures in a row show an error of low order, as at the branch point of a root.
    order = 2 if error > 1 and growth == 1 else 8
    best = h * min(max(0.9 * (error + 1e-30) ** (-1 / order), 0.2), growth)
    if error > 1:
        return best, 1.0
    # A step that was cut to meet the end says little about the next.
    return max(best, pace) if h < pace else best, GROWTH


@compiled
def magnitude(y: Floats) -> Floats:
    """(row, member), the summed sizes of a value and its derivatives."""
    total = np.zeros((y.shape[0], y.shape[2]))
    for i in range(y.shape[0]):
        for c in range(y.shape[1]):
            for m in range(y.shape[2]):
                total[i, m] += abs(y[i, c, m])
    return total


@compiled
def judge(outputs: Floats, before: Floats, after: Floats, kinked: bool, failed: float) -> Floats:
    """Each member's largest error over its row's size. A NaN counts as `failed`."""
    fifth, third, last = magnitude(outputs[1]), magnitude(outputs[2]), magnitude(outputs[-1])
    worst = np.zeros(before.shape[1])
    for i in range(len(before)):
        for m in range(len(worst)):
            size = np.fmax(before[i, m], after[i, m])
            error, rough = fifth[i, m] / size, third[i, m] / size
            error *= 1.0 if kinked else error / np.sqrt(error * error + rough * rough + 1e-300)
            error += 0 * last[i, m]  # The polynomial's own stages may fail too.
            worst[m] = max(worst[m], min(error, 1e100) if error >= 0 else failed)
    return worst
