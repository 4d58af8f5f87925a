"""Solve many samples in groups, and solve again, more finely, where the result is in doubt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import parallel_map
from fsptorch.errors import LimitError
from fsptorch.fsp.crew import Crew
from fsptorch.fsp.limits import Crowded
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


@contextmanager
def _memory_limit() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise LimitError(
            "the memory ran out. Lower the method's `memory`, or its max_states."
        ) from None


@dataclass(frozen=True)
class Sweep:
    """All samples under all experiments.

    Attributes:
        experiments: The experiments.
        reader: Makes the reader for a task. A later task's results replace an earlier one's.
        progress: Told about how many samples have finished.
        failed: Told of a sample that passes a limit. By default that ends the sweep.
        crew: The processes that share the samples.
    """

    experiments: Sequence[Experiment]
    reader: Callable[[Task], Reader]
    progress: Callable[[int], object] = field(default=lambda count: None)
    failed: Callable[[int, LimitError], None] = field(default=_raise)
    crew: Crew = field(default_factory=Crew)

    def run(self, problem: Problem) -> Effort:
        """Solve this process's share. The first sample shows every process how many fit a group."""
        model, count = problem.moves.model, len(problem.batch)
        tree, every = Tree(model, self.experiments), np.arange(len(self.experiments))
        effort = self._solve(Task(problem, np.arange(1), every, tree))
        self.progress(1)
        size = problem.members(max(effort.states, 100)) // tree.breadth
        # Several groups for each worker let those with cheap ones take more.
        turns = problem.budget.workers * self.crew.size * (4 if self.crew.size > 1 else 1)
        job = f"{model!r} {count} {problem.batch.values.sum():.6g} {len(every)} {tree.size}"
        size = self.crew.begin(job, max(min(size, -(-(count - 1) // turns)), 1))

        def work(_: int) -> Effort:
            spent = Effort()
            while (first := 1 + size * self.crew.claim()) < count:
                group = np.arange(first, min(first + size, count))
                spent += self._solve(Task(problem, group, every, tree))
                self.progress(int(group[-1]) + 1)
            return spent

        workers = min(problem.budget.workers, -(-(count - 1) // size))
        return sum(parallel_map(work, range(workers)), effort)

    def _solve(self, task: Task) -> Effort:
        reader = self.reader(task)
        try:
            with _memory_limit():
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
        return sum(parallel_map(self._solve, parts, task.problem.budget.workers), Effort())

    def _refine(self, task: Task, doubt: Floats) -> Task:
        """The doubtful part of a task, with a leak small enough to settle it."""
        doubtful = ~(doubt <= 1)
        samples, experiments = task.samples[doubtful.any(1)], task.experiments[doubtful.any(0)]
        if task.problem.leak < _FINEST_LEAK:
            raise LimitError(
                f"the result does not settle {task.problem.batch.describe(samples[0])}: it rests "
                f"on probabilities below {_FINEST_LEAK:.0e}. Look for a rate of extreme size, "
                "or a free parameter that sets the largest count, as N does in k * (N - X)."
            )
        leak = task.problem.leak / min(1e12, 10 * np.nan_to_num(doubt, nan=1e12, posinf=1e12).max())
        tree = Tree(task.problem.moves.model, [self.experiments[e] for e in experiments])
        return Task(replace(task.problem, leak=leak), samples, experiments, tree)
