"""Merge experiments into a tree of constant-input stretches, so that nothing is solved twice."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fsptorch.model.network import Model
from fsptorch.protocol.experiment import Experiment

Levels = tuple[float, ...]


@dataclass(eq=False)
class Stretch:
    """A time during which the inputs are constant, reached by one history.

    Attributes:
        start: When it begins.
        levels: The value of each of the model's inputs.
        readings: The number of the snapshot wanted at each time.
        branches: What follows a switch at each time, to each set of levels.
    """

    start: float
    levels: Levels
    readings: dict[float, int] = field(default_factory=dict)
    branches: dict[tuple[float, Levels], "Stretch"] = field(default_factory=dict)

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
        duration: The longest time from a start to a snapshot.
    """

    def __init__(self, model: Model, experiments: Sequence[Experiment]) -> None:
        self._roots: dict[tuple[float, Levels], Stretch] = {}
        self.size = 0
        self.readings = [self._add(model, experiment) for experiment in experiments]
        self.roots = list(self._roots.values())
        self.breadth, level = 0, self.roots
        while level:
            self.breadth = max(self.breadth, len(level))
            level = [child for stretch in level for child in stretch.branches.values()]
        self.duration = max(max(e.times) - e.start for e in experiments)

    def _add(self, model: Model, experiment: Experiment) -> list[int]:
        switches = {t for steps in experiment.inputs.values() for t in steps.times}
        ahead = sorted(switches - {experiment.start}, reverse=True)
        key = experiment.start, experiment.levels(model, experiment.start)
        stretch = self._roots.setdefault(key, Stretch(*key))
        numbers = {}
        for time in sorted(experiment.times):
            # The state is continuous, so a snapshot at a switch belongs to the stretch before it.
            while ahead and ahead[-1] < time:
                key = ahead[-1], experiment.levels(model, ahead.pop())
                if key[1] != stretch.levels:
                    stretch = stretch.branches.setdefault(key, Stretch(*key))
            numbers[time] = stretch.readings.setdefault(time, self.size)
            self.size = max(self.size, numbers[time] + 1)
        return [numbers[time] for time in experiment.times]
