"""Inputs as a study file writes them, and in words."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsptorch.design.space import Settings
from fsptorch.errors import InputError, located, unknown
from fsptorch.protocol.signals import Decaying, Pulses, Ramp, Signal, Steps
from fsptorch.protocol.tables import Table

Formula = Callable[[Settings], float]
_PULSES = "start", "width", "period", "count", "level"


def read_signal(
    given: Any, name: str, formula: Callable[[Any], Formula], folder: Path
) -> Callable[[Settings], Signal]:
    """The signal for each setting of the grid variables. `formula` reads one number."""
    kinds = {"steps", "ramp", "decaying", "pulses"} & set(given if isinstance(given, dict) else ())
    if not kinds:
        given, kinds = {"steps": given}, {"steps"}
    kind = min(kinds)
    _check_keys(given, [kind, "half_life"] if kind == "decaying" else [kind], 2)
    if kind == "pulses":
        _check_keys(given[kind], list(_PULSES), 4)
        numbers = {key: formula(value) for key, value in given[kind].items()}
        return lambda settings: Pulses(**{key: f(settings) for key, f in numbers.items()})  # type: ignore[arg-type]
    points = given[kind]
    if kind != "steps" and isinstance(points, str):
        with located(points):
            points = _series(folder / points, name)
    pairs = [(formula(time), formula(level)) for time, level in _pairs(points)]
    more = [formula(given["half_life"])] if kind == "decaying" else []
    build: Any = {"steps": Steps, "ramp": Ramp, "decaying": Decaying}[kind]
    return lambda settings: build(
        [(t(settings), v(settings)) for t, v in pairs], *(f(settings) for f in more)
    )


def written(signal: Signal) -> Any:
    """The signal as `read_signal` takes it."""
    pairs = [[*pair] for pair in zip(signal.times, signal.values, strict=True)]
    if isinstance(signal, Pulses):
        start, level, width, period = (variable.numbers[0] for variable in signal.variables)
        return {
            "pulses": dict(zip(_PULSES, (start, width, period, signal.count, level), strict=True))
        }
    if isinstance(signal, Decaying):
        return {"decaying": pairs, "half_life": signal.variables[2].numbers[0]}
    return {"ramp": pairs} if isinstance(signal, Ramp) else pairs


def in_words(name: str, signal: Signal, when: Callable[[float], str]) -> str:
    """What to do with the input, as a sentence without its full stop."""
    if isinstance(signal, Pulses):
        start, width, period, count, level = written(signal)["pulses"].values()
        return (
            f"Give {count} pulse(s) of {name} = {level:.6g}, each {width:.6g} long, "
            f"one every {period:.6g} from {when(start)}"
        )
    points = [f"to {v:.6g} at {when(t)}" for t, v in zip(signal.times, signal.values, strict=True)]
    if len(points) > 12:
        points[4:-1] = ["…"]
    if isinstance(signal, Decaying):
        points.append(f"letting it decay with a half-life of {written(signal)['half_life']:.6g}")
    return f"{'Ramp' if isinstance(signal, Ramp) else 'Set'} {name} {', '.join(points)}"


def _check_keys(table: Any, known: list[str], required: int) -> None:
    if not isinstance(table, dict):
        raise InputError(f"expected a table with {', '.join(known)}, not {table!r:.80}.")
    for key in table:
        if key not in known:
            raise InputError(unknown("key", key, known))
    for key in known[:required]:
        if key not in table:
            raise InputError(f"`{key}` is missing.")


def _series(path: Path, name: str) -> list[list[float]]:
    table = Table.read(path, ["time", "t", name])
    columns = table.numbers(["time", "t", name])
    if name not in columns or len(columns) != 2:
        raise InputError(f'there must be one column called "time", and one called "{name}".')
    levels = columns.pop(name).tolist()
    return [[*pair] for pair in zip(columns.popitem()[1].tolist(), levels, strict=True)]


def _pairs(steps: Any) -> list[list[Any]]:
    """(time, level) pairs, from a table by time, from pairs, or from one level."""
    if isinstance(steps, dict):
        if any(isinstance(level, dict | list) for level in steps.values()):
            raise InputError(
                "expected steps, ramp, decaying or pulses. In a table of times, put one with a "
                'decimal point in quotes, as in { "1.5" = 1 }.'
            )
        return [list(pair) for pair in steps.items()]
    if not isinstance(steps, list):
        return [[0, steps]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in steps):
        raise InputError(
            "give one level, or a list of [time, level] pairs such as [[5, 1], [9, 0]]."
        )
    return steps
