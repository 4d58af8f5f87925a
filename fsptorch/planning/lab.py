"""What a lab can do. Times are in the model's unit."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import inf
from typing import Any

from fsptorch.errors import InputError, located
from fsptorch.model.values import as_mapping, as_number, as_numbers, as_whole
from fsptorch.protocol.experiment import Experiment, check_cells
from fsptorch.protocol.view import View

MAX_STEPS = 100_000
MAX_SAMPLES = 200
MAX_SWITCHES = 200
MAX_WELLS = 1536


def _least(settings: object, name: str, least: float, strictly: bool = False) -> None:
    """Make a field a number, unless it equals a default of None or infinity."""
    given, default = getattr(settings, name), getattr(type(settings), name, 0)
    if default in (None, inf) and isinstance(given, float | None) and given == default:
        return
    number = as_number(given, name)
    if number < least or (strictly and number == least):
        raise InputError(
            f"{name} must be {'above' if strictly else 'at least'} {least:g}, not {number:g}."
        )
    object.__setattr__(settings, name, number)


@dataclass(frozen=True)
class Control:
    """How an input can be set.

    Attributes:
        levels: Those that it can be set to.
        switches: The most times that it is set in one experiment. Leaving its rest counts.
        unattended: Whether it can be set outside the lab's hours.
    """

    levels: Sequence[float] = (0.0, 1.0)
    _: KW_ONLY
    switches: int = 12
    shortest_gap: float = 0.0
    unattended: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(sorted(set(as_numbers(self.levels, "levels")))))
        if not self.levels:
            raise InputError("levels is empty. Give at least one.")
        object.__setattr__(self, "switches", as_whole(self.switches, "switches", 0, MAX_SWITCHES))
        _least(self, "shortest_gap", 0)
        for name in "unattended", "continuous", "washout":
            if not isinstance(given := getattr(self, name, True), bool):
                raise InputError(f"{name} must be true or false, not {given!r:.80}.")


@dataclass(frozen=True, kw_only=True)
class Switch(Control):
    """An input that stays where it is set.

    Attributes:
        continuous: Whether any level from the lowest to the highest can be had.
        shortest_pulse: The least time between two switches, at any level but the lowest.
        shortest_gap: The same at the lowest.
        dose: The most level × time, up to an experiment's last sample.
        washout: Whether its level can be lowered.
    """

    continuous: bool = False
    shortest_pulse: float = 0.0
    dose: float = inf
    washout: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _least(self, "shortest_pulse", 0)
        _least(self, "dose", 0)


@dataclass(frozen=True, kw_only=True)
class Flashes(Control):
    """An input that each kind of flash sets to its level, and that decays in between.

    Attributes:
        half_life: Of that decay.
        shortest_gap: The least time between two flashes.
    """

    half_life: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _least(self, "half_life", 0, strictly=True)


@dataclass(frozen=True)
class Lab:
    """The limits within which `search` finds a schedule.

    Attributes:
        horizon: The latest time.
        observe: What is counted jointly in a sample; or a list of such lists, to choose among.
        inputs: A `Switch` or `Flashes` for each input that can be set.
        step: All times are multiples of this. With None, any time will do.
        samples: The most, in all the experiments together.
        spacing: The least time between an experiment's sample times.
        hours: The (from, to) times at which someone is there; by default always.
        cells: In each sample; with a budget, the most in one.
        budget: For samples and cells together.
        sample_cost: Of each sample.
        cell_cost: Of each cell; or one cost for each way of observing.
        experiments: How many may run side by side, each with its own inputs.
    """

    horizon: float
    observe: Sequence[Any]
    inputs: Mapping[str, Switch | Flashes] = field(default_factory=dict)
    _: KW_ONLY
    step: float | None = None
    samples: int = 10
    spacing: float = 0.0
    hours: Sequence[Sequence[float]] | None = None
    cells: float | None = None
    budget: float | None = None
    sample_cost: float = 0.0
    cell_cost: Any = 1.0
    experiments: int = 1

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        put("horizon", as_number(self.horizon, "horizon"))
        for name in "horizon", "step", "budget":
            _least(self, name, 0, strictly=True)
        for name in "spacing", "sample_cost":
            _least(self, name, 0)
        if self.step and not 1 <= self.horizon / self.step <= MAX_STEPS:
            raise InputError(f"the horizon must be from 1 to {MAX_STEPS:,} steps long.")
        put("samples", as_whole(self.samples, "samples", 1, MAX_SAMPLES))
        put("experiments", as_whole(self.experiments, "experiments", 1, self.samples))
        put("observe", as_views(self.observe))
        put("inputs", as_mapping(self.inputs, "inputs"))
        for name, control in self.inputs.items():
            if not isinstance(control, Switch | Flashes):
                raise InputError(
                    f'input "{name}" must be an ft.Switch or ft.Flashes, not {control!r:.80}.'
                )
        put("hours", _as_hours([(0, self.horizon)] if self.hours is None else self.hours))
        costs = as_numbers(self.cell_cost, "cell_cost")
        if len(costs) not in (1, len(self.observe)) or min(costs) <= 0:
            raise InputError(
                "cell_cost must be positive: one number, or one for each way of observing."
            )
        put("cell_cost", costs * (len(self.observe) // len(costs)))
        if self.cells is not None:
            put("cells", as_whole(self.cells, "cells", 1))
        if self.budget is None and (self.cells is None or self.sample_cost or {*costs} != {1}):
            raise InputError("give `cells` for each sample, or a `budget`. Costs need a budget.")
        if self.budget is not None and self.budget < self.sample_cost + min(costs):
            raise InputError(
                "the limits contradict each other: the budget buys no sample with a cell."
            )
        with located("cells" if self.cells else "budget"):
            check_cells(self.cells or (self.budget or 0) / min(costs))


@dataclass(frozen=True)
class Plate:
    """Wells that each get one dose of each input at time 0, keep it, and are read once.

    Attributes:
        wells: How many, the controls included.
        cells: The yield of each.
        observe: What is counted jointly; or a list of such lists, to choose among.
        times: Those at which a well can be read.
        doses: Those on offer, for each input.
        controls: Wells that must be there, each as {"time": ..., input: dose}.
    """

    wells: int
    cells: float
    observe: Sequence[Any]
    times: Sequence[float]
    doses: Mapping[str, Sequence[float]] = field(default_factory=dict)
    controls: Sequence[Mapping[str, float]] = ()

    def __post_init__(self) -> None:
        doses = as_mapping(self.doses, "doses").items()
        checked = {
            "wells": as_whole(self.wells, "wells", 1, MAX_WELLS),
            "cells": as_whole(self.cells, "cells", 1),
            "observe": as_views(self.observe),
            "times": sorted(set(as_numbers(self.times, "times"))),
            "doses": {
                name: sorted(set(as_numbers(each, f'the doses of "{name}"')))
                for name, each in doses
            },
            "controls": [as_mapping(control, "a control") for control in self.controls or ()],
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        for name, values in {"times": self.times, **self.doses}.items():
            if not values:
                raise InputError(f"the plate offers no value of {name}. Give at least one.")
        if any("time" not in control for control in self.controls):
            raise InputError('each control needs a time, as in {"time": 0}.')
        if len(self.controls) >= self.wells:
            raise InputError("the limits contradict each other: the controls take every well.")

    def well(self, view: Sequence[str], /, time: float, **doses: float) -> Experiment:
        """One well."""
        return Experiment([time], self.cells, view, doses)


def as_views(observe: Any) -> tuple[View, ...]:
    """The ways of observing, from one list of species or from several."""
    several = isinstance(observe, list | tuple) and any(
        isinstance(each, list | tuple | Mapping) for each in observe
    )
    views = tuple(View.of(each) for each in (observe if several else [observe]))
    if not all(views):
        raise InputError("observe names no species. Give at least one.")
    return views


def _as_hours(hours: Any) -> tuple[tuple[float, ...], ...]:
    windows = tuple(
        as_numbers(each, "hours")
        for each in (hours if isinstance(hours, list | tuple) else [hours])
    )
    if not windows or any(len(each) != 2 or each[0] > each[1] for each in windows):
        raise InputError("hours must be a list of (from, to) times, such as [(0, 8), (24, 32)].")
    return windows
