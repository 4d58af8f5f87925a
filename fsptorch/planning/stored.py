"""Score designs in microseconds, from stored propagators and remembered beginnings."""

from itertools import product

import numba
import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.setup import Setup
from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints
from fsptorch.information import propagated
from fsptorch.information.propagated import RADIX, Propagated
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.rules import RUN, SHARE, TIME, VIEW
from fsptorch.planning.scorers import Scorer, Solving
from fsptorch.protocol.experiment import Experiment

_MOST_SETTINGS = 128
_MEMORY = 2**23  # Numbers, for each run of prior samples.
_number = numba.njit(propagated.number, inline="always")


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
    """A sample depends only on what came before it, so most of a changed design is known."""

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
        self._memory: dict[tuple[int, int], tuple[Ints, Tensor]] = {}
        sizes = [len(own) for own in levels]
        self._strides = [int(np.prod(sizes[i + 1 :])) for i in range(len(sizes))]

    def per_cell(self, designs: Designs, samples: slice) -> Tensor:
        """(prior sample, design, sample of cells, free, free)."""
        rules, shape = self.bench.rules, designs.samples.shape[:2]
        # Each level's part in the number of a setting.
        parts = np.zeros(designs.events.shape[:3], np.int64)
        resting = np.zeros(len(self._levels), np.int64)
        for i, (levels, stride) in enumerate(zip(self._levels, self._strides, strict=True)):
            own = slice(i, None, len(self._levels))
            parts[:, own] = stride * levels.searchsorted(designs.events[:, own, :, 1])
            resting[i] = stride * levels.searchsorted(rules.resting[i])
        count, size = samples.stop - samples.start, len(self.problem.free)
        if (samples.start, samples.stop) not in self._memory:
            room = max(_MEMORY // (count * size**2), 1)
            empty = (
                np.zeros(room, np.int64),
                self.problem.batch.values.new_zeros(count, room, size, size),
            )
            self._memory[samples.start, samples.stop] = empty
        keys, kept = self._memory[samples.start, samples.stop]
        own = _histories(designs.events, parts, designs.samples, len(resting)).ravel()
        places = own % len(keys)
        result = kept.index_select(1, torch.from_numpy(places).to(kept.device))
        new = (keys[places] != own) & (designs.samples[..., SHARE] > 0).ravel()
        for view, table in enumerate(self._tables):
            wanted = np.flatnonzero(new & (designs.samples[..., VIEW] == view).ravel())
            if len(wanted):
                outputs = np.full(len(own), -1)
                outputs[wanted] = np.arange(len(wanted))
                arguments = designs.events, parts, resting, designs.samples, outputs.reshape(shape)
                programs, outputs = _programs(*arguments, rules.runs, self._places)
                result[:, wanted] = table(samples, programs, outputs, len(wanted))
                wanted = wanted[np.unique(places[wanted], return_index=True)[1]]
                keys[places[wanted]], kept[:, places[wanted]] = own[wanted], result[:, wanted]
        return result.unflatten(1, shape)


@numba.njit(inline="always")
def _mixed(key: int, value: float) -> int:
    key = (key ^ (int(value) + 1)) * 0x2545F4914F6CDD1D
    return key ^ (key >> 29)


@compiled
def _histories(events: Floats, parts: Ints, samples: Floats, inputs: int) -> Ints:
    """(design, sample): a 64-bit hash of its time and view, and of the events before it."""
    keys = np.empty(samples.shape[:2], np.int64)
    for n in range(len(samples)):
        for s in range(samples.shape[1]):
            time = samples[n, s, TIME]
            key = _mixed(_mixed(0x1234567, samples[n, s, VIEW]), time)
            for i in range(inputs):
                track, k = int(samples[n, s, RUN]) * inputs + i, 0
                while events[n, track, k, 0] < time:
                    key, k = _mixed(_mixed(key, events[n, track, k, 0]), parts[n, track, k]), k + 1
                key = _mixed(key, -2)
            keys[n, s] = key
    return keys


@compiled
def _programs(
    events: Floats,
    parts: Ints,
    resting: Ints,
    samples: Floats,
    wanted: Ints,
    runs: int,
    places: int,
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
            m = n * runs + run
            at = 0
            now = 0.0
            held = resting.copy()
            passed = np.zeros(inputs, np.int64)
            for s in order:
                if wanted[n, s] < 0 or samples[n, s, RUN] != run:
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
                            programs[m, at] = _number(held.sum(), place, wait % RADIX, places)
                            at = at + 1
                        wait //= RADIX
                outputs[m, at], at = wanted[n, s], at + 1
            longest = max(longest, at)
    return programs[:, :longest].copy(), outputs[:, :longest].copy()
