"""Inputs over time."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fsptorch.errors import InputError
from fsptorch.model.values import as_number


@dataclass(frozen=True, init=False)
class Steps:
    """An input that takes each value from its time on, and rests before the first.

    Args:
        levels: {time: value}, or (time, value) pairs. Of two at one time, the later holds.
    """

    times: tuple[float, ...]
    values: tuple[float, ...]

    def __init__(self, levels: Mapping[float, float] | Iterable[tuple[float, float]]) -> None:
        try:
            items = levels.items() if isinstance(levels, Mapping) else levels
            pairs = [(time, value) for time, value in items]
        except (TypeError, ValueError):
            raise InputError(f"Steps takes {{time: value, ...}}, not {levels!r:.80}.") from None
        steps = {as_number(t, "a switch time"): as_number(v, "an input level") for t, v in pairs}
        object.__setattr__(self, "times", tuple(sorted(steps)))
        object.__setattr__(self, "values", tuple(steps[time] for time in self.times))

    def at(self, time: float, resting: float) -> float:
        """The value from that time on."""
        passed = bisect_right(self.times, time)
        return self.values[passed - 1] if passed else resting

    def __repr__(self) -> str:
        return f"Steps({dict(zip(self.times, self.values, strict=True))})"
