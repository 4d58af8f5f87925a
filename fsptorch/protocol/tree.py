"""Merge experiments into a tree of stretches between switches, so that nothing is solved twice."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fsptorch.model.network import Model
from fsptorch.protocol.experiment import Experiment

Levels = tuple[Hashable, ...]


@dataclass(eq=False)
class Stretch:
    """A time during which no input switches, reached by one history.

    Attributes:
        start: When it begins.
        levels: The value of each of the model's inputs, or what identifies one that varies.
        experiment: The one that stays longest in it, and so stands for the rest.
        end: When that one leaves it.
        readings: The number of the snapshot wanted at each time.
        branches: What follows a switch at each time, to each set of levels.
    """

    start: float
    levels: Levels
    experiment: Experiment
    end: float = -math.inf
    readings: dict[float, int] = field(default_factory=dict)
    branches: dict[tuple[float, Levels], "Stretch"] = field(default_factory=dict)

    def hold(self, experiment: Experiment, until: float) -> None:
        """Note that an experiment stays in it until then."""
        if until > self.end:
            self.experiment, self.end = experiment, until

    @property
    def steady(self) -> bool:
        """Whether the inputs are constant."""
        return all(isinstance(level, float) for level in self.levels)

    @property
    def stops(self) -> list[float]:
        """The times at which its distribution is needed."""
        return sorted({*self.readings, *(time for time, _ in self.branches)})


class Tree:
    """The distinct histories of some experiments.

    Attributes:
        roots: The stretches that begin at the model's initial state.
        readings: For each experiment, the snapshot number at each of its times.
        size: The number of distinct snapshots.
        breadth: The most stretches at one depth.
        depth: The most stretches in one history.
        stops: The most snapshots in one stretch.
        duration: The longest time from a start to a snapshot.
    """

    def __init__(self, model: Model, experiments: Sequence[Experiment]) -> None:
        self._roots: dict[tuple[float, Levels], Stretch] = {}
        self.size = 0
        self.readings = [self._add(model, experiment) for experiment in experiments]
        self.roots = list(self._roots.values())
        self.breadth, self.depth, self.stops, level = 0, 0, 0, self.roots
        while level:
            self.stops = max(self.stops, *(len(stretch.readings) for stretch in level))
            self.breadth, self.depth = max(self.breadth, len(level)), self.depth + 1
            level = [child for stretch in level for child in stretch.branches.values()]
        self.duration = max(max(e.times) - e.start for e in experiments)

    def _add(self, model: Model, experiment: Experiment) -> list[int]:
        switches = {t for steps in experiment.inputs.values() for t in steps.breaks}
        ahead = sorted(switches - {experiment.start} | {*model.events}, reverse=True)
        key = experiment.start, experiment.levels(model, experiment.pieces(experiment.start))
        stretch = self._roots.setdefault(key, Stretch(*key, experiment))
        numbers = {}
        for time in sorted(experiment.times):
            # A snapshot at a switch belongs to the stretch before it, unless an event comes first.
            while ahead and (ahead[-1] < time or (ahead[-1] == time and time in model.events)):
                switch = ahead.pop()
                levels = experiment.levels(model, experiment.pieces(switch))
                if levels != stretch.levels or switch in model.events:
                    stretch.hold(experiment, switch)
                    branch = Stretch(switch, levels, experiment)
                    stretch = stretch.branches.setdefault((switch, levels), branch)
            stretch.hold(experiment, time)
            numbers[time] = stretch.readings.setdefault(time, self.size)
            self.size = max(self.size, numbers[time] + 1)
        return [numbers[time] for time in experiment.times]
