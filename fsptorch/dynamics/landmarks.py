"""Find where rates jump, bend or change quickly in time, so that no pulse is stepped over.

Whatever is narrow in a formula lies where one of its parts crosses zero: the difference in a
comparison, the argument of `abs`, the `t - 5` of a bell. Inner parts are simple, so a coarse scan
finds their zeros, and the points added there bring the outer parts' zeros to light.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.fences import summary
from fsptorch.dynamics.watch import JUMP, KINK, Watch
from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import InputError, LimitError

Rates = Callable[[Ints, Floats, Watch], Tensor]
PRECISION = 1e-13  # Of a landmark's time, relative to the latest time.
_SCAN = 512
_TOGETHER = 64  # Members whose points stay in cache.
_MOST_POINTS = 400_000  # For one member.
_RESTLESS = "a rate turns thousands of times. Give a pulse train as ft.Pulses."


@dataclass(frozen=True)
class Landmarks:
    """Of one member.

    Attributes:
        fences: Times that no step may cross, ascending.
        times: Those at which a rate jumps or bends.
        columns: The column of `Watch.columns` that crosses zero at each.
        jumps: Whether each is a jump.
        pole: A time at which a rate grows without bound, or NaN.
    """

    fences: Floats
    times: Floats
    columns: Ints
    jumps: Mask
    pole: float


def scan(rates: Rates, spans: Floats, kinks: list[Floats]) -> list[Landmarks]:
    """The landmarks of each member.

    Args:
        rates: Given members and times, (n,), their rates as (n, rate), computed under the watch.
        spans: (member, 2). A landmark at the very end is left to whatever follows.
        kinks: The times that each member's signals have declared.
    """
    nudge, found = PRECISION * np.abs(spans).max(), []
    for first in range(0, len(spans), _TOGETHER):
        own = slice(first, first + _TOGETHER)
        found += _scan(partial(_from, first, rates), spans[own], kinks[own], nudge)
    return found


def _from(first: int, rates: Rates, members: Ints, times: Floats, watch: Watch) -> Tensor:
    return rates(first + members, times, watch)


def _scan(rates: Rates, spans: Floats, kinks: list[Floats], nudge: float) -> list[Landmarks]:
    near = 2.0 ** -np.arange(1, 44, 1.5)
    (begins, ends), lengths = spans.T, np.diff(spans)
    even = np.linspace(begins - 2 * nudge, ends - 2 * nudge, _SCAN, axis=1)
    grids = list(np.concatenate([even, begins[:, None] + lengths * near], 1))
    for m, own in enumerate(kinks):
        if len(own):
            grids[m] = np.append(grids[m], own[(own > begins[m]) & (own < ends[m])])
    around = np.concatenate([-near, near]) * lengths
    while True:
        grids = list(map(_distinct, grids))
        if max(map(len, grids)) > _MOST_POINTS:
            raise LimitError(_RESTLESS)
        sizes, times = [len(grid) for grid in grids], np.concatenate(grids)
        owner, watch = np.arange(len(grids)).repeat(sizes), Watch(sum(sizes), None)
        values = rates(owner, times, watch)
        if watch.opaque and not all(map(len, kinks)):
            raise InputError(
                f"a function uses `{watch.opaque}`, which could hide a short pulse. Use ft.Ramp or "
                "ft.Steps, or name the times at which it turns in ft.Curve(function, kinks=[...])."
            )
        crossed, kinds = watch.crossings(values)
        gaps = np.flatnonzero(crossed.any(1))
        gaps = gaps[(owner[gaps] == owner[gaps + 1]) & (times[gaps + 1] - times[gaps] > nudge / 4)]
        if len(gaps):
            owner, ends = _narrowed(
                rates, owner[gaps], times[gaps[:, None] + [0, 1]], nudge / 4, watch.idle
            )
            # Look closely on both sides of each zero.
            points = np.concatenate([ends, ends[:, :1] + around[owner]], 1)
        elif len(close := _grazing(watch, values, times, owner, nudge)):
            owner, points = owner[close], np.linspace(times[close], times[close + 1], 33, axis=1)
        else:
            break
        cuts = np.searchsorted(owner, np.arange(len(grids) + 1))
        grids = [
            np.append(grid, points[a:b].clip(grid[0], grid[-1]))
            for grid, a, b in zip(grids, cuts, cuts[1:], strict=False)
        ]
    features = torch.cat([each.T for each in (values, *watch.terms)]).numpy(force=True)
    found, crossed = [], np.ascontiguousarray(crossed)
    for first, size, own in zip(np.cumsum(sizes) - sizes, sizes, kinks, strict=True):
        fences, sharp, columns, pole = summary(
            times, first, size, crossed, kinds, features, values.shape[1], own, nudge
        )
        found.append(Landmarks(fences, sharp, columns, kinds[columns] == JUMP, pole))
    return found


def _distinct(grid: Floats) -> Floats:
    """As `np.unique`, in a third of the time."""
    grid = np.sort(grid)
    return grid[np.concatenate(([True], grid[1:] != grid[:-1]))]


def _grazing(watch: Watch, like: Tensor, times: Floats, owner: Ints, nudge: float) -> Ints:
    """The gaps in which the part of a jump or a kink turns so near a zero that it may cross."""
    if all(kind < KINK for _, kind, _ in watch.parts):
        return owner[:0]
    parts, kinds, periodic = watch.columns(like)
    numbers, periodic = parts.numpy(force=True)[:, kinds >= KINK], periodic[kinds >= KINK]
    with np.errstate(all="ignore"):
        rise, width = np.diff(numbers, axis=0), np.diff(times)[:, None]
        slope = np.abs(rise) / width
        reach = 2 * np.maximum(slope[:-1], slope[1:]) * np.maximum(width[:-1], width[1:])
        onward = np.sign(rise[:-1]) * numbers[1:-1]  # The zero lies ahead if this is negative.
        distance = np.where(periodic, -onward % 1, -onward)
        turns = (rise[:-1] * rise[1:] <= 0) & (distance > 0) & (distance < reach)
    # Around a zero that has been found the points are so close that they show only rounding.
    apart = (owner[:-2] == owner[2:]) & (times[2:] - times[:-2] > 1e5 * nudge)
    middle = np.flatnonzero(turns.any(1) & apart)
    return np.union1d(middle, middle + 1)


def _narrowed(
    rates: Rates,
    owner: Ints,
    ends: Floats,
    width: float,
    idle: set[int],
) -> tuple[Ints, Floats]:
    """The gaps, (gap, 2), cut down to that width around each zero in them; and their members."""
    while len(ends) and np.ptp(ends, axis=1).max() > width:
        if np.bincount(owner).max() * 60 > _MOST_POINTS:
            raise LimitError(_RESTLESS)
        # A call costs as much as some thousand points.
        count = int(np.clip(2 * _SCAN // len(ends), 9, 257)) | 1
        points = np.linspace(ends[:, 0], ends[:, 1], count, axis=1)
        watch = Watch(points.size, idle)
        crossed, _ = watch.crossings(rates(owner.repeat(points.shape[1]), points.ravel(), watch))
        gap, at = np.append(crossed.any(1), False).reshape(points.shape)[:, :-1].nonzero()
        owner, ends = owner[gap], np.stack([points[gap, at], points[gap, at + 1]], 1)
    return owner, ends
