"""Climb the target from many points at once: Fisher's scoring, within a trust region and bounds.

Where the model does not fit, the Fisher matrix is not the curvature. The difference is learned from
the gradients (Dennis, Gay and Welsch), and used while it predicts better than the matrix alone.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Event

import numpy as np

from fsptorch.engine.operator import Floats, Mask
from fsptorch.engine.threads import stopped_by
from fsptorch.inference.target import Points, Target
from fsptorch.progress import clock

CONVERGED, OUTPACED, UNFINISHED, FAILED = "converged", "outpaced", "unfinished", "failed"
_SETTLED = 1e-4  # The gain that a whole step promises at a maximum.
_NOISE = 5e-3  # A smaller change in the value may be integration error.
_MEMORY = 6  # Steps over which progress is judged.
_CRAWL = 0.02  # The gain over those, below which a ridge is not followed further.
_PATIENCE = 8  # A start is outpaced if, at its pace, it would need more than so many times those.
_WIDEST = 3.0


class _Alarm(Event):
    """Set from a deadline on. A timer would count the time in which kernels compile."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self.deadline = deadline

    def is_set(self) -> bool:
        if clock() > self.deadline:
            self.set()
        return super().is_set()


@dataclass(frozen=True)
class Budget:
    """When to stop.

    Attributes:
        iterations: The most steps.
        deadline: By `progress.clock`.
        tell: Hears of the best value after each step.
    """

    iterations: int = 200
    deadline: float = np.inf
    tell: Callable[[float], object] = float

    def enforced(self) -> AbstractContextManager[None]:
        """Leave the block at the deadline, even in the middle of a solve."""
        return stopped_by(_Alarm(self.deadline))


def climb(
    target: Target, points: Points, budget: Budget, fixed: Mask | None = None, rivals: bool = True
) -> np.ndarray:
    """Move the points to maxima, in place, and give each one's status.

    Args:
        target: What is climbed.
        points: Where to begin.
        budget: When to stop.
        fixed: (member, coordinate), those that may not move.
        rivals: Whether a start may be given up for another of its data set.
    """
    count, size = points.x.shape
    low, high = (
        np.where(False if fixed is None else fixed, points.x, b) for b in (target.low, target.high)
    )
    status = np.where(np.isfinite(points.value), UNFINISHED, FAILED).astype(object)
    radius, extra, trusted = np.ones(count), np.zeros((count, size, size)), np.zeros(count, bool)
    history = np.full((_MEMORY, count), -np.inf)
    for iteration in range(budget.iterations + 1):
        live = np.flatnonzero(status == UNFINISHED)
        here, plain = points[live], points.information[live] + target.believed
        curvature = plain + extra[live] * trusted[live, None, None]
        room = low[live] - here.x, high[live] - here.x
        step = _step(here.gradient, curvature, radius[live], *room)
        promise = _gain(
            here.gradient, plain, _step(here.gradient, plain, np.ones(len(live)), *room)
        )
        pace = here.value - history[iteration % _MEMORY, live]
        history[iteration % _MEMORY] = points.value
        crawling = (pace < _CRAWL) & (pace > 0) & (_gain(here.gradient, curvature, step) < _NOISE)
        done = (promise < _SETTLED) | crawling | ((radius[live] < 1e-7) & (promise < 0.1))
        best = np.full(points.dataset.max() + 1, -np.inf)
        np.maximum.at(best, points.dataset, points.value)
        behind = rivals & (best[here.dataset] - here.value > 5 + _PATIENCE * pace)
        status[live[behind]], status[live[done]] = OUTPACED, CONVERGED
        going = ~(done | behind) & (radius[live] >= 1e-7)
        if not going.any() or iteration == budget.iterations or clock() > budget.deadline:
            break
        live, here, step, plain = live[going], here[going], step[going], plain[going]
        there = None
        with budget.enforced():
            there = target(here.x + step, here.dataset, here)
        if there is None:
            break

        gain = there.value - here.value
        by_slopes = ((here.gradient + there.gradient) * step).sum(1) / 2
        gain = np.where((np.abs(gain) < _NOISE) & (np.abs(by_slopes) < _NOISE), by_slopes, gain)
        simple, full = (_gain(here.gradient, each, step) for each in (plain, plain + extra[live]))
        ratio = gain / np.where(trusted[live], full, simple).clip(min=1e-300)
        length, better = np.linalg.norm(step, axis=1), gain > 0
        wider = np.maximum(radius[live], np.where(ratio > 0.6, 2 * length, 0)).clip(max=_WIDEST)
        radius[live] = np.where(ratio < 0.2, np.where(better, 0.6, 0.3) * length, wider)
        trusted[live] = np.abs(full - gain.clip(min=-1e30)) < np.abs(simple - gain.clip(min=-1e30))
        moved = live[better]
        points[moved] = there[better]
        fall = (here.gradient - there.gradient)[better]
        now = points.information[moved] + target.believed
        extra[moved] = _updated(extra[moved], step[better], fall, (now + plain[better]) / 2)
        budget.tell(float(points.parts.sum(1).max()))
    return status


def _gain(gradient: Floats, curvature: Floats, step: Floats) -> Floats:
    return ((gradient - np.einsum("mij,mj->mi", curvature, step) / 2) * step).sum(1)


def _step(
    gradient: Floats, curvature: Floats, radius: Floats, below: Floats, above: Floats
) -> Floats:
    """The best within the radius. A coordinate that would pass its bound is held there."""
    held = ((below >= 0) & (gradient <= 0)) | ((above <= 0) & (gradient >= 0))
    step = np.zeros_like(gradient)
    for _ in range(gradient.shape[1]):
        slope = (gradient - np.einsum("mij,mj->mi", curvature, step * held)) * ~held
        values, vectors = np.linalg.eigh(curvature * ~held[:, None] * ~held[..., None])
        values, along = np.abs(values), np.einsum("mij,mi->mj", vectors, slope)
        # Newton's method on 1 / length, which is nearly linear in the damping.
        damping = 1e-13 * values.max(1, initial=0) + 1e-9
        for _ in range(20):
            parts = along / (values + damping[:, None])
            length = np.linalg.norm(parts, axis=1)
            turn = (parts**2 / (values + damping[:, None])).sum(1).clip(min=1e-300)
            damping += (length / radius - 1).clip(min=0) * length**2 / turn
        step = np.where(held, step, np.einsum("mij,mj->mi", vectors, parts))
        passing = (step < below) | (step > above)
        step, held = step.clip(below, above), held | passing
        if not passing.any():
            break
    return step


def _updated(extra: Floats, step: Floats, fall: Floats, plain: Floats) -> Floats:
    """The part of the curvature that the Fisher matrix misses, after the gradient fell so."""
    wanted = fall - np.einsum("mij,mj->mi", plain, step)
    given = np.einsum("mij,mj->mi", extra, step)
    less, more = np.abs((step * wanted).sum(1)), np.abs((step * given).sum(1))
    shrink = less / np.maximum(less, more).clip(min=1e-300)
    rest, bend = wanted - shrink[:, None] * given, (fall * step).sum(1)
    unit = fall * np.where(bend > 1e-12, 1 / bend.clip(min=1e-12), 0)[:, None]
    cross = rest[:, :, None] * unit[:, None]
    square = (rest * step).sum(1)[:, None, None] * unit[:, :, None] * unit[:, None]
    return shrink[:, None, None] * extra + cross + cross.transpose(0, 2, 1) - square
