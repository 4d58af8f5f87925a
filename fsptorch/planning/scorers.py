"""The information in a batch of designs."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import replace

import numpy as np
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.setup import Setup
from fsptorch.information.fisher import unit_free_information
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.rules import SHARE, TIME
from fsptorch.protocol.experiment import Experiment

_FEW_SLOTS = 64  # Up to this many, one solve of a pattern serves every time.
_CACHE = 2**24  # Numbers.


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
        used = designs.samples[..., TIME][designs.samples[..., SHARE] > 0]
        on_grid = self.keeps_times and np.isin(used, bench.slots).all()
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
