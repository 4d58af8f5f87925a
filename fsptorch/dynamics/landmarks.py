"""Find where rates jump, bend or change quickly in time, so that no pulse is stepped over.

Whatever is narrow in a formula lies where one of its parts crosses zero: the difference in a
comparison, the argument of `abs`, the `t - 5` of a bell. Inner parts are simple, so a coarse scan
finds their zeros, and the points added there bring the outer parts' zeros to light.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import InputError, LimitError

PRECISION = 1e-13  # Of a landmark's time, relative to the latest time.
SMOOTH, KINK, JUMP = range(3)
_SCAN = 512
_CHANGE = 0.4  # Of a feature's range, between two fences.
_ROUNDING = 1e-10  # Of a sum's terms.
_MOST_POINTS = 400_000  # For one member.
_RESTLESS = "a rate turns thousands of times. Give a pulse train as ft.Pulses."
_SUMS = {"add", "sub", "rsub", "subtract"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "not_equal"}
_COMPARISONS |= {"less", "less_equal", "greater", "greater_equal"}
_EXTREMES = {"min", "max", "minimum", "maximum", "fmin", "fmax"}
_EXTREMES |= {"clip", "clamp", "clamp_min", "clamp_max"}
_AT_ZERO = dict.fromkeys(["abs", "absolute", "relu", "leaky_relu"], KINK)
_AT_ZERO |= dict.fromkeys(["sign", "sgn", "signbit", "heaviside"], JUMP)
_OPAQUE = {"numpy", "array", "tolist", "bucketize", "searchsorted", "isclose", "long", "int"}
_WHOLE = {"floor": 0.0, "ceil": 0.0, "trunc": 0.0, "round": 0.5}


class Watch(TorchFunctionMode):
    """Notes the parts of whatever is computed for that many times, in Python functions too.

    Args:
        times: How many.
        idle: The sums that cancel, by their place among the parts. If None, the times must cover
            the whole span, and the watch finds them.

    Attributes:
        parts: Each as its values, (time, n); its kind; and whether all whole numbers are zeros.
        terms: The terms of its sums, each (time, n).
        opaque: An operation that was used, if it can hide a narrow feature.
    """

    def __init__(self, times: int, idle: Collection[int] | None = ()) -> None:
        super().__init__()
        self.times, self.opaque = times, ""
        self.idle, self._seeking = set(idle or ()), idle is None
        self.parts: list[tuple[Tensor, int, bool]] = []
        self.terms: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        if name in _OPAQUE and any(getattr(a, "shape", ())[:1] == (self.times,) for a in args):
            self.opaque = name
        others = [
            v for v in (*args[1:], *(kwargs or {}).values()) if isinstance(v, Tensor | float | int)
        ]
        if not (
            isinstance(result, Tensor) and result.shape[:1] == (self.times,) and result.ndim > 1
        ):
            return result
        if name in _SUMS:
            result = self._denoised(result, args[0])
            self.note(result, SMOOTH)
            self.terms += [
                a.flatten(1)
                for a in args
                if isinstance(a, Tensor) and a.shape[:1] == (self.times,) and a.ndim > 1
            ]
        elif name in _COMPARISONS | _EXTREMES:
            for other in others if args[0].is_floating_point() else ():
                apart = self._denoised(args[0] - other, args[0])
                self.note(apart, JUMP if name in _COMPARISONS else KINK)
        elif name in _AT_ZERO:
            self.note(args[0], _AT_ZERO[name])
        elif name in _WHOLE:
            self.note(args[0] + _WHOLE[name], JUMP, True)
        elif name in ("remainder", "mod", "fmod", "floordiv", "floor_divide"):
            self.note(args[0] / args[1], JUMP, True)
        elif name in ("log", "log2", "log10"):
            self.note(self._denoised(args[0] - 1, args[0]), SMOOTH)
        elif name in ("sin", "cos"):
            self.note(args[0] * (2 / math.pi), SMOOTH, True)
        return result

    def _denoised(self, total: Tensor, term: Any) -> Tensor:
        """A sum such as 1 − A − B may be zero all along, and its rounding is no crossing."""
        size = (0 * total + term).abs().max().item() if self._seeking else 0
        if size and 0 < total.abs().max() <= _ROUNDING * size:
            self.idle.add(len(self.parts))
        return 0 * total if len(self.parts) in self.idle else total

    def note(self, part: Tensor, kind: int, periodic: bool = False) -> None:
        """Add a part."""
        self.parts.append((part.flatten(1), kind, periodic))

    def columns(self, like: Tensor) -> tuple[Tensor, Ints, Mask]:
        """All parts as (time, column), with each column's kind and whether it is periodic."""
        widths = [part.shape[1] for part, _, _ in self.parts]
        kinds, periodic = (np.repeat([part[i] for part in self.parts], widths) for i in (1, 2))
        values = torch.cat([like.new_zeros(self.times, 0), *(part for part, _, _ in self.parts)], 1)
        return values, kinds.astype(np.int64), periodic.astype(bool)

    def crossings(self, like: Tensor) -> tuple[Mask, Ints]:
        """Whether each column crosses a zero from one time to the next; and the columns' kinds."""
        parts, kinds, periodic = self.columns(like)
        numbers = parts.detach().nan_to_num().numpy(force=True)
        labels = np.sign(numbers)
        labels[:, periodic] = np.floor(numbers[:, periodic])
        return labels[1:] != labels[:-1], kinds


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


def scan(
    rates: Callable[[Ints, Floats, Watch], Tensor], spans: Floats, kinks: list[Floats]
) -> list[Landmarks]:
    """The landmarks of each member.

    Args:
        rates: Given members and times, (n,), their rates as (n, rate), computed under the watch.
        spans: (member, 2). A landmark at the very end is left to whatever follows.
        kinks: The times that each member's signals have declared.
    """
    nudge = PRECISION * np.abs(spans).max()
    near = 2.0 ** -np.arange(1, 44, 1.5)
    grids = [
        np.concatenate(
            [
                np.linspace(a - 2 * nudge, b - 2 * nudge, _SCAN),
                a + (b - a) * near,
                own[(own > a) & (own < b)],
            ]
        )
        for (a, b), own in zip(spans, kinks, strict=True)
    ]
    around = np.concatenate([-near, near]) * np.ptp(spans, axis=1)[:, None]
    while True:
        grids = [np.unique(grid) for grid in grids]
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
        gaps = np.flatnonzero(crossed.any(1) & (np.diff(owner) == 0))
        gaps = gaps[np.diff(times)[gaps] > nudge / 4]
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
        grids = [np.append(g, points[owner == m].clip(g[0], g[-1])) for m, g in enumerate(grids)]
    changes = [
        own[: size - 1]
        for own, size in zip(np.split(crossed, np.cumsum(sizes)[:-1]), sizes, strict=True)
    ]
    numbers = torch.cat([values, *watch.terms], 1).nan_to_num(0, 1e300, -1e300).numpy(force=True)
    features = np.split(numbers, np.cumsum(sizes)[:-1])
    return [
        _landmarks(grid, change * (1 + kinds), feature, values.shape[1], own, nudge)
        for grid, change, feature, own in zip(grids, changes, features, kinks, strict=True)
    ]


def _grazing(watch: Watch, like: Tensor, times: Floats, owner: Ints, nudge: float) -> Ints:
    """The gaps in which the part of a jump or a kink turns so near a zero that it may cross."""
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
    rates: Callable[[Ints, Floats, Watch], Tensor],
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


def _landmarks(
    grid: Floats, changes: Ints, features: Floats, rates: int, kinks: Floats, nudge: float
) -> Landmarks:
    """`changes` is (gap, column): 1 + the kind where the column crosses zero, else 0."""
    middle, worst = (grid[1:] + grid[:-1]) / 2, changes.max(1, initial=0) - 1
    gaps = np.flatnonzero(worst >= SMOOTH)
    # An exact zero makes two changes, which are one landmark.
    gaps = gaps[np.diff(middle[gaps], prepend=-np.inf) > nudge]
    sharp = gaps[worst[gaps] >= KINK]
    columns = changes[sharp].argmax(1) if len(sharp) else sharp
    fences = np.unique(np.concatenate([middle[gaps], kinks, _quick(grid, features, nudge)]))
    pole = _pole(
        grid, np.abs(features[:, :rates]).max(1), np.append(middle[gaps], grid[[0, -1]]), nudge
    )
    return Landmarks(fences, middle[sharp], columns, worst[sharp] == JUMP, pole)


@compiled
def _quick(grid: Floats, features: Floats, nudge: float) -> Floats:
    """Fences on each quick change, with more around them at distances that grow fourfold."""
    change = np.zeros(len(grid) - 1)
    for values in features.T:
        low, high = values.min(), values.max()
        scale = max(high - low, 1e-9 * max(high, -low) + 1e-300)
        for i in range(len(change)):
            change[i] = max(change[i], abs(values[i + 1] - values[i]) / scale)
    marked, total = np.zeros(len(grid), np.bool_), 0.0
    marked[0] = marked[-1] = True
    for i in range(len(change)):
        own = change[i] * (grid[i + 1] - grid[i] > nudge)
        marked[i] |= (total + own) // _CHANGE > total // _CHANGE
        marked[i + 1], total = marked[i + 1] or own > _CHANGE, total + own
    points = grid[marked]
    fences = list(points[1:-1])
    for i in range(1, len(points) - 1):
        before, after = points[i] - points[i - 1], points[i + 1] - points[i]
        step = 4 * (before if before < after else -after)
        while abs(step) < max(before, after) / 2:
            fences.append(points[i] + step)
            step *= 4
    return np.array(fences)


def _pole(grid: Floats, size: Floats, suspects: Floats, nudge: float) -> float:
    """The first of those times near which the rate grows at least as 1 / distance."""
    distances = nudge * np.array([[-1e2, -1e6], [1e2, 1e6]])
    close, far = np.interp(suspects[:, None, None] + distances, grid, size, 0, 0).T
    poles = suspects[((close > 1e3 * far) & (far > 0) & (close * nudge > 1e-9)).any(0)]
    return float(poles.min()) if len(poles) else math.nan
