"""Inputs over time. A signal is a chain of pieces, and knows where they meet."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fsptorch.errors import InputError
from fsptorch.model.functions import Function
from fsptorch.model.values import MAX_POINTS, Variable, as_numbers, as_whole

MAX_PULSES = 10_000
Points = Mapping[Any, Any] | Iterable[tuple[Any, Any]]


class Signal:
    """An input. Piece 0, before the first break, is the resting value.

    Attributes:
        times: Those of its points, ascending.
        values: The level at each.
    """

    def __init__(self, times: Variable, values: Variable, *more: Variable) -> None:
        self.variables = times, values, *more
        self._order = np.argsort(times.numbers, kind="stable")
        self.times = tuple(times.numbers[i] for i in self._order)
        self.values = tuple(values.numbers[i] for i in self._order)

    @property
    def breaks(self) -> tuple[float, ...]:
        """Where one piece gives way to the next."""
        return self.times

    @property
    def kinks(self) -> tuple[float, ...]:
        """Other times at which it is not smooth."""
        return ()

    def piece(self, time: float) -> int:
        """The piece that holds from that time on."""
        return bisect_right(self.breaks, time)

    def key(self, piece: int, resting: float) -> Hashable:
        """The piece's level if it is constant, or else what tells it from other pieces."""
        return (self, piece) if piece else resting

    def level(self, piece: int, t: Tensor, resting: float) -> Tensor:
        """The piece's value at the times t, differentiable in the signal's variables."""
        key, fixed = self.key(piece, resting), all(v.source is None for v in self.variables)
        if isinstance(key, float) and (fixed or not piece):
            return torch.full_like(t, key)
        return self._level(piece - 1, t, resting)

    def _level(self, i: int, t: Tensor, resting: float) -> Tensor:
        raise NotImplementedError

    def break_times(self, like: Tensor) -> Tensor:
        """The breaks, differentiable."""
        return self._points(like)[0][: len(self.breaks)]

    def _points(self, like: Tensor) -> tuple[Tensor, Tensor]:
        times, values = (variable.tensor(like)[self._order] for variable in self.variables[:2])
        return times, values

    def rebuilt(self, change: Callable[[Variable], Variable]) -> Self:
        """The signal with each of its variables changed."""
        signal = copy.copy(self)
        vars(signal).pop("breaks", None)
        Signal.__init__(signal, *map(change, self.variables))
        return signal

    def _identity(self) -> tuple[Any, ...]:
        return type(self), self.times, self.values, *(v.numbers for v in self.variables[2:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signal) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(zip(self.times, self.values, strict=True))})"


class Steps(Signal):
    """Takes each value from its time on, and rests before the first.

    Args:
        levels: {time: value}, or (time, value) pairs. Of two at one time, the later holds.
    """

    def __init__(self, levels: Points) -> None:
        super().__init__(*_pairs(levels, self))

    def key(self, piece: int, resting: float) -> Hashable:
        """The level."""
        return self.values[piece - 1] if piece else resting

    def _level(self, i: int, t: Tensor, resting: float) -> Tensor:
        return self._points(t)[1][i].expand_as(t)


class Pulses(Signal):
    """A train of equal pulses, with the input at rest between them.

    Args:
        start: When the first begins.
        width: How long each lasts.
        period: From the start of one to the start of the next.
        count: How many.
        level: The input during a pulse.
    """

    def __init__(self, start: Any, width: Any, period: Any, count: int, level: Any = 1.0) -> None:
        self.count = as_whole(count, "count", 1, MAX_PULSES)
        named = {"start": start, "level": level, "width": width, "period": period}
        super().__init__(*(Variable.of([value], name) for name, value in named.items()))
        width, period = (variable.numbers[0] for variable in self.variables[2:])
        if not 0 <= width <= period:
            raise InputError(f"width must be from 0 to the period, {period:g}, not {width:g}.")

    @cached_property
    def breaks(self) -> tuple[float, ...]:
        """On, off, on, ..."""
        (width,), (period,) = (variable.numbers for variable in self.variables[2:])
        on = self.times[0] + period * np.arange(self.count + 1)
        return tuple(np.stack([on[:-1], np.minimum(on[:-1] + width, on[1:])], 1).ravel().tolist())

    def key(self, piece: int, resting: float) -> Hashable:
        """The level."""
        return self.values[0] if piece % 2 else resting

    def _level(self, i: int, t: Tensor, resting: float) -> Tensor:
        return torch.full_like(t, resting) if i % 2 else self._points(t)[1][0].expand_as(t)

    def break_times(self, like: Tensor) -> Tensor:
        """The breaks, differentiable."""
        start, _, width, period = (variable.tensor(like) for variable in self.variables)
        on = start + period * torch.arange(self.count, device=like.device)
        return torch.stack([on, on + width], 1).flatten()

    def _identity(self) -> tuple[Any, ...]:
        return *super()._identity(), self.count

    def __repr__(self) -> str:
        start, level, width, period = (variable.numbers[0] for variable in self.variables)
        return f"Pulses({start=}, {width=}, {period=}, count={self.count}, {level=})"


class Ramp(Signal):
    """Straight lines through some points, such as a measured time series.

    The input rests before the first point, and keeps the last one's value after it.

    Args:
        points: {time: value}, or (time, value) pairs, at different times.
    """

    def __init__(self, points: Points) -> None:
        super().__init__(*_pairs(points, self))
        if len(self.times) < 2:
            raise InputError("a Ramp needs two or more points.")
        for time, later in pairwise(self.times):
            if time == later:
                raise InputError(f"the ramp has two points at time {time:g}. Keep one of them.")

    @property
    def breaks(self) -> tuple[float, ...]:
        """Its ends."""
        return self.times[0], self.times[-1]

    @property
    def kinks(self) -> tuple[float, ...]:
        """Its points."""
        return self.times

    def key(self, piece: int, resting: float) -> Hashable:
        """Constant outside its ends."""
        return self.values[-1] if piece == 2 else super().key(piece, resting)

    def _level(self, i: int, t: Tensor, resting: float) -> Tensor:
        times, values = self._points(t)
        if i:
            return values[-1].expand_as(t)
        j = torch.bucketize(t.detach().contiguous(), times[1:-1].detach())
        return values[j].lerp(values[j + 1], (t - times[j]) / (times[j + 1] - times[j]))

    def break_times(self, like: Tensor) -> Tensor:
        """The breaks, differentiable."""
        return self._points(like)[0][[0, -1]]


class Decaying(Signal):
    """Is set to each value at its time, and decays toward the resting value in between.

    Args:
        levels: {time: value}, or (time, value) pairs. For a light switch, red is 1 and far-red 0.
        half_life: Of the decay.
    """

    def __init__(self, levels: Points, half_life: Any) -> None:
        super().__init__(*_pairs(levels, self), Variable.of([half_life], "half_life"))
        if self.variables[2].numbers[0] <= 0:
            raise InputError(f"half_life must be positive, not {self.variables[2].numbers[0]:g}.")

    def key(self, piece: int, resting: float) -> Hashable:
        """The last setting, so that signals which begin alike share their work."""
        if not piece:
            return resting
        return self.times[piece - 1], self.values[piece - 1], self.variables[2].numbers

    def _level(self, i: int, t: Tensor, resting: float) -> Tensor:
        times, values = self._points(t)
        share = torch.exp2((times[i] - t) / self.variables[2].tensor(t)[0])
        return resting + (values[i] - resting) * share

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, half_life={self.variables[2].numbers[0]})"


class Curve(Signal):
    """Any function of time, from 0 on.

    Args:
        function: A Python function of a tensor of times, or an `nn.Module` of (..., 1).
        kinks: Times at which it jumps or bends. Those made by comparisons, `abs`, `clamp`, `relu`,
            `minimum`, `maximum` or `floor` are found without this.
    """

    def __init__(self, function: Callable[..., Any], kinks: Any = ()) -> None:
        self.function, self._kinks = Function("an input", function), as_numbers(kinks, "kinks")
        super().__init__(Variable((0.0,)), Variable((0.0,)))

    @property
    def kinks(self) -> tuple[float, ...]:
        """Those that were given."""
        return self._kinks

    def _level(self, i: int, t: Tensor, resting: float) -> Tensor:
        return self.function(t)

    def _identity(self) -> tuple[Any, ...]:
        return id(self.function.body), self._kinks

    def __repr__(self) -> str:
        return (
            f"Curve({getattr(self.function.body, '__name__', type(self.function.body).__name__)})"
        )


def as_signal(given: Any, name: str) -> Signal:
    """From a signal, a function of time, or one level that holds from 0."""
    if isinstance(given, Signal):
        return given
    if isinstance(given, Mapping):
        raise InputError(f'input "{name}": write ft.Steps({given!r:.80}).')
    return Curve(given) if callable(given) else Steps([(0.0, given)])


def _pairs(points: Points, signal: Signal) -> tuple[Variable, Variable]:
    try:
        given = points.items() if isinstance(points, Mapping) else points
        # An iterator may be endless, and one point too many is enough for the refusal.
        pairs = [(t, v) for t, v in islice(given, MAX_POINTS + 1)]
    except (TypeError, ValueError):
        kind = type(signal).__name__
        raise InputError(f"{kind} takes {{time: value, ...}}, not {points!r:.80}.") from None
    times, values = [t for t, _ in pairs], [v for _, v in pairs]
    return Variable.of(times, "a switch time"), Variable.of(values, "an input level")
