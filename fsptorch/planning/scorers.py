"""The information in a batch of designs: from stored propagators if possible, else by solving."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import replace
from itertools import product

import numba
import numpy as np
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats, Ints
from fsptorch.information import propagated
from fsptorch.information.fisher import unit_free_information
from fsptorch.information.propagated import RADIX, Propagated
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.rules import RUN, SHARE, TIME, VIEW
from fsptorch.protocol.experiment import Experiment

_MOST_SETTINGS = 128
_FEW_SLOTS = 64  # Up to this many, one solve of a pattern serves every time.
_CACHE = 2**24  # Numbers.
_number = numba.njit(propagated.number, inline="always")


class Scorer(ABC):
    """Gives Fisher matrices.

    Attributes:
        quick: Whether a design takes microseconds.
        keeps_times: Whether other times and cells for a known pattern take no solve.
    """

    quick = keeps_times = False

    def __init__(self, bench: Bench, problem: Setup) -> None:
        self.bench, self.problem = bench, problem

    @abstractmethod
    def per_cell(self, designs: Designs, samples: slice) -> Tensor:
        """(prior sample, design, sample of cells, free, free), free of units."""

    def __call__(self, designs: Designs, samples: slice) -> Tensor:
        """(prior sample, design, free, free)."""
        each = self.per_cell(designs, samples)
        return (each * each.new_tensor(self.bench.cells(designs.samples))[..., None, None]).sum(2)


def scorer(bench: Bench, problem: Setup) -> Scorer:
    """The fastest that suits."""
    rules, places = bench.rules, 1 + int(np.log(bench.rules.horizon + 0.5) / np.log(RADIX))
    levels = [np.union1d(own, rest) for own, rest in zip(rules.levels, rules.resting, strict=True)]
    if rules.flashes.any() or np.prod([*map(len, levels)], dtype=float) > _MOST_SETTINGS:
        return Solving(bench, problem)
    settings = [dict(zip(bench.lab.inputs, each, strict=True)) for each in product(*levels)]
    tables = []
    for view in bench.lab.observe:
        held = [Experiment([bench.lab.horizon], 1, view, setting) for setting in settings]
        if (table := Propagated.of(problem, held, bench.step, places)) is None:
            return Solving(bench, problem)
        tables.append(table)
    return Stored(bench, problem, levels, tables, places)


class Stored(Scorer):
    """Chains propagators."""

    quick = True

    def __init__(
        self,
        bench: Bench,
        problem: Setup,
        levels: list[Floats],
        tables: list[Propagated],
        places: int,
    ) -> None:
        super().__init__(bench, problem)
        self._levels, self._tables, self._places = levels, tables, places
        sizes = [len(own) for own in levels]
        self._strides = [int(np.prod(sizes[i + 1 :])) for i in range(len(sizes))]

    def per_cell(self, designs: Designs, samples: slice) -> Tensor:
        """(prior sample, design, sample of cells, free, free)."""
        rules, shape = self.bench.rules, designs.samples.shape[:2]
        # Each level's part in the number of a setting.
        parts, resting = (
            np.zeros(designs.events.shape[:3], np.int64),
            np.zeros(len(self._levels), np.int64),
        )
        for i, (levels, stride) in enumerate(zip(self._levels, self._strides, strict=True)):
            own = slice(i, None, len(self._levels))
            parts[:, own] = stride * levels.searchsorted(designs.events[:, own, :, 1])
            resting[i] = stride * levels.searchsorted(rules.resting[i])
        found = []
        for view, table in enumerate(self._tables):
            programs, outputs = _programs(
                designs.events, parts, resting, designs.samples, rules.runs, view, self._places
            )
            found.append(table(samples, programs, outputs, shape[0] * shape[1]))
        return sum(found[1:], found[0]).unflatten(1, shape)


@numba.njit(cache=True, nogil=True)
def _programs(
    events: Floats, parts: Ints, resting: Ints, samples: Floats, runs: int, view: int, places: int
) -> tuple[Ints, Ints]:
    """For each design and experiment, the propagators and outputs, as a `Chain` takes them."""
    inputs, count = len(resting), samples.shape[1]
    programs, outputs = np.full(
        (2, len(events) * runs, (inputs * events.shape[2] + count) * (places + 1)), -1
    )
    longest = 0
    for n in range(len(events)):
        order = np.argsort(samples[n, :, TIME])
        for run in range(runs):
            m, at, now, held, passed = (
                n * runs + run,
                0,
                0.0,
                resting.copy(),
                np.zeros(inputs, np.int64),
            )
            for s in order:
                if (
                    samples[n, s, SHARE] == 0
                    or samples[n, s, RUN] != run
                    or samples[n, s, VIEW] != view
                ):
                    continue
                while now < samples[n, s, TIME]:
                    until = samples[n, s, TIME]
                    for i in range(inputs):
                        track = run * inputs + i
                        if events[n, track, passed[i], 0] <= now:
                            held[i], passed[i] = parts[n, track, passed[i]], passed[i] + 1
                        until = min(until, events[n, track, passed[i], 0])
                    wait, now = int(until - now), until
                    for place in range(places):
                        if wait % RADIX:
                            programs[m, at], at = (
                                _number(held.sum(), place, wait % RADIX, places),
                                at + 1,
                            )
                        wait //= RADIX
                outputs[m, at], at = n * count + s, at + 1
            longest = max(longest, at)
    return programs[:, :longest].copy(), outputs[:, :longest].copy()


class Solving(Scorer):
    """Solves all new patterns in one batch, so that they share their beginnings."""

    def __init__(self, bench: Bench, problem: Setup) -> None:
        super().__init__(bench, problem)
        self.keeps_times = len(bench.slots) <= _FEW_SLOTS
        self._known: OrderedDict[object, Tensor] = OrderedDict()
        self._held = 0

    def per_cell(self, designs: Designs, samples: slice) -> Tensor:
        """(prior sample, design, sample of cells, free, free)."""
        bench, inputs = self.bench, len(self.bench.controls)
        on_grid = (
            self.keeps_times
            and np.isin(
                designs.samples[..., TIME][designs.samples[..., SHARE] > 0], bench.slots
            ).all()
        )
        wanted, new = [], dict[object, list[Experiment]]()
        for n, (events, taken) in enumerate(zip(designs.events, designs.samples, strict=True)):
            for run, view, own in bench.groups(taken):
                times = bench.slots if on_grid else taken[own, TIME]
                key = (
                    events[run * inputs : (run + 1) * inputs].tobytes(),
                    times.tobytes(),
                    view,
                    samples.start,
                    samples.stop,
                )
                wanted.append((key, n, own, times.searchsorted(taken[own, TIME])))
                if key in self._known:
                    self._known.move_to_end(key)
                elif key not in new:
                    signals = bench.inputs(events, run)
                    new[key] = [Experiment([bench.clock(time)], 1, view, signals) for time in times]
        values = self.problem.batch.values[samples]
        if new:
            self._solve(new, values)
        size = len(self.problem.free)
        result = values.new_zeros(len(values), *designs.samples.shape[:2], size, size)
        for key, n, own, places in wanted:
            result[:, n, own] = self._known[key][:, places]
        while self._held > _CACHE:
            self._held -= self._known.popitem(last=False)[1].numel()
        return result

    def _solve(self, new: dict[object, list[Experiment]], values: Tensor) -> None:
        """A prior sample that passes a limit gives no information, which counts against them."""
        failed: list[int] = []
        problem = replace(
            self.problem, batch=replace(self.problem.batch, values=values, shape=(len(values),))
        )
        listeners = Listeners(failed=lambda sample, _: failed.append(sample))
        found = unit_free_information(
            problem, [e for each in new.values() for e in each], listeners
        )
        found[np.array(failed, np.int64)] = 0
        for key, part in zip(new, found.split([*map(len, new.values())], 1), strict=True):
            self._known[key], self._held = part.clone(), self._held + part.numel()
