"""Solve many samples in groups, and solve again, more finely, where the result is in doubt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import parallel_map
from fsptorch.errors import LimitError
from fsptorch.fsp.block import Crowded
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.snapshots import Snapshots
from fsptorch.fsp.walk import Effort, Walk
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.tree import Tree

_FINEST_LEAK = 1e-100


class Reader(ABC):
    """Reduces the snapshots of one walk to a result, and judges whether that is accurate."""

    @abstractmethod
    def __call__(self, snapshots: Snapshots) -> None:
        """Take in some readings."""

    @abstractmethod
    def finish(self) -> Floats:
        """Store the results, and give their estimated over allowed error, (sample, experiment)."""


@dataclass(frozen=True)
class Task:
    """Some of the samples under some of the experiments, at one accuracy."""

    problem: Problem
    samples: Ints
    experiments: Ints
    tree: Tree


def _raise(sample: int, error: LimitError) -> None:
    raise error


@dataclass(frozen=True)
class Sweep:
    """All samples under all experiments.

    Attributes:
        experiments: The experiments.
        reader: Makes the reader for a task. A later task's results replace an earlier one's.
        progress: Told how many more samples have finished.
        failed: Told of a sample that passes a limit. By default that ends the sweep.
    """

    experiments: Sequence[Experiment]
    reader: Callable[[Task], Reader]
    progress: Callable[[int], object] = field(default=lambda count: None)
    failed: Callable[[int, LimitError], None] = field(default=_raise)

    def run(self, problem: Problem, samples: Ints | None = None) -> Effort:
        """Solve the given samples, by default all. The first shows how many fit in a group."""
        samples = np.arange(len(problem.batch)) if samples is None else samples
        tree = Tree(problem.moves.model, self.experiments)

        def solve(group: Ints) -> Effort:
            effort = self._solve(Task(problem, group, np.arange(len(self.experiments)), tree))
            self.progress(len(group))
            return effort

        effort, rest = solve(samples[:1]), samples[1:]
        size = max(1, problem.members(max(effort.states, 100)) // tree.breadth)
        groups = np.array_split(rest, -(-len(rest) // size)) if len(rest) else []
        return sum(parallel_map(solve, groups), effort)

    def _solve(self, task: Task) -> Effort:
        reader = self.reader(task)
        try:
            effort = Walk(task.problem, task.tree, task.samples, reader).run()
            doubt = reader.finish()
            finer = None if (doubt <= 1).all() else self._refine(task, doubt)
        except Crowded as crowded:
            return self._divide(task, np.isin(task.samples, crowded.samples))
        except LimitError as error:
            if len(task.samples) > 1:
                return self._divide(task, np.zeros(len(task.samples), bool))
            self.failed(int(task.samples[0]), error)
            return Effort()
        return effort + self._solve(finer) if finer else effort

    def _divide(self, task: Task, leaving: np.ndarray) -> Effort:
        """Start again in two groups: the leaving samples and the rest, or else two halves."""
        if leaving.all() or not leaving.any():
            leaving = np.arange(len(leaving)) >= len(leaving) // 2
        parts = [replace(task, samples=task.samples[side]) for side in (~leaving, leaving)]
        return sum(parallel_map(self._solve, parts), Effort())

    def _refine(self, task: Task, doubt: Floats) -> Task:
        """The doubtful part of a task, with a leak small enough to settle it."""
        doubtful = ~(doubt <= 1)
        samples, experiments = task.samples[doubtful.any(1)], task.experiments[doubtful.any(0)]
        if task.problem.leak < _FINEST_LEAK:
            raise LimitError(
                f"the result does not settle {task.problem.batch.describe(samples[0])}: it rests "
                f"on probabilities below {_FINEST_LEAK:.0e}. Look for a rate of extreme size."
            )
        leak = task.problem.leak / min(1e12, 10 * np.nan_to_num(doubt, nan=1e12, posinf=1e12).max())
        tree = Tree(task.problem.moves.model, [self.experiments[e] for e in experiments])
        return Task(replace(task.problem, leak=leak), samples, experiments, tree)
