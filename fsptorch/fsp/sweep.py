"""Solve many samples in groups, and solve again, more finely, where the result is in doubt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fsptorch.dynamics.crew import Listeners
from fsptorch.engine.devices import within_memory
from fsptorch.engine.march import LOOKAHEAD
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import parallel_map
from fsptorch.errors import LimitError, interruptible
from fsptorch.fsp.limits import Crowded
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.snapshots import Snapshots
from fsptorch.fsp.walk import Effort, Walk
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.tree import Tree


class Reader(ABC):
    """Reduces the snapshots of one walk to a result, and judges whether that is accurate."""

    @abstractmethod
    def __call__(self, snapshots: Snapshots) -> None:
        """Take in some readings."""

    @abstractmethod
    def finish(self) -> Floats:
        """Store the results, and give their estimated error over the allowed one.

        That is (2, sample, experiment): the part from the leak, and that from the steps' noise.
        """


@dataclass(frozen=True)
class Task:
    """Some of the samples under some of the experiments, at one accuracy."""

    problem: Problem
    samples: Ints
    experiments: Ints
    tree: Tree


@dataclass(frozen=True)
class Sweep:
    """All samples under all experiments.

    Attributes:
        experiments: The experiments.
        reader: Makes the reader for a task. A later task's results replace an earlier one's.
        listeners: Who hears of its progress, and shares its work.
        finest: The tolerance below which a result is given up.
        spread: The most states that each sample's probability was seen to cover.
    """

    experiments: Sequence[Experiment]
    reader: Callable[[Task], Reader]
    listeners: Listeners = field(default_factory=Listeners)
    finest: float = 1e-100
    spread: dict[int, int] = field(default_factory=dict, init=False)

    def run(self, problem: Problem) -> Effort:
        """Solve this process's share. The first sample shows how to solve the others."""
        model, count, crew = problem.model, len(problem.batch), self.listeners.crew
        tree, every = Tree(model, self.experiments), np.arange(len(self.experiments))
        problem, effort = self._scout(Task(problem, np.arange(1), every, tree))
        self.listeners.progress(1)
        if count == 1 and crew.size == 1:
            return effort
        # Several groups for each worker let those with cheap ones take more.
        turns = problem.budget.workers * crew.size * (4 if crew.size > 1 else 1)
        cut = partial(_groups, problem, tree, -(-(count - 1) // turns))
        groups = cut(np.arange(1, count), np.full(count - 1, effort.states))
        scouts = np.arange(1, 1 + 4 * len(problem.batch.names))
        if count > 8 * len(scouts) > 0 and len(groups[0]) > 3 and crew.size == 1:
            problem, spent = self._scout(Task(problem, scouts, every, tree))
            effort += spent
            groups = cut(*_by_size(problem, self.spread, np.arange(1 + len(scouts), count)))
        groups = crew.begin(problem.job(tree), groups)
        done = count - sum(map(len, groups)) + np.cumsum([len(group) for group in groups])

        def work(_: int) -> Effort:
            spent = Effort()
            while (number := crew.claim()) < len(groups):
                spent += self._solve(Task(problem, groups[number], every, tree))
                self.listeners.progress(int(done[number]))
            return spent

        return sum(parallel_map(work, range(min(problem.budget.workers, len(groups)))), effort)

    def run_as_before(self, problem: Problem, leaks: Floats, states: Floats) -> None:
        """Solve, given for each sample the leak and the spread that suited one nearby."""
        tree, every = Tree(problem.model, self.experiments), np.arange(len(self.experiments))
        order, tasks = np.argsort(-states, kind="stable"), list[Task]()
        # Samples that go together share the finest accuracy and the largest set among them.
        kinds = np.log2(-np.log10(leaks.clip(max=1e-6)) / 6).astype(np.int64) * 100
        kinds += np.log2(states.clip(min=1000)).astype(np.int64)
        most = -(-len(order) // problem.budget.workers)
        for kind in np.unique(kinds)[::-1]:
            own = order[kinds[order] == kind]
            for group in _groups(problem, tree, most, own, 1.3 * states[own]):
                scale = leaks[group].min() / problem.leak
                finer = _finer(problem, scale * problem.leak, scale * problem.step_tolerance)
                tasks.append(Task(finer, group, every, tree))
        parallel_map(self._solve, tasks, problem.budget.workers)

    def _scout(self, task: Task) -> tuple[Problem, Effort]:
        """Solve, and give the accuracy with which other samples should begin."""
        effort, finer = self._attempt(task)
        again = self._solve(finer) if finer else Effort()
        if finer and again.products > effort.products / 10:  # One fine solve costs less than two.
            leak = 0.1 * finer.problem.leak
            return _finer(task.problem, leak, finer.problem.step_tolerance), effort + again
        return task.problem, effort + again

    def _solve(self, task: Task) -> Effort:
        effort, finer = self._attempt(task)
        return effort + self._solve(finer) if finer else effort

    def _attempt(self, task: Task) -> tuple[Effort, Task | None]:
        """Solve once, and say what must be solved again."""
        reader = self.reader(task)
        try:
            with within_memory(), interruptible():
                effort = Walk(task.problem, task.tree, task.samples, reader, self.spread).run()
            doubt = reader.finish()
            return effort, None if (doubt.sum(0) <= 1).all() else self._refine(task, doubt)
        except Crowded as crowded:
            return self._divide(task, np.isin(task.samples, crowded.samples)), None
        except LimitError as error:
            if len(task.samples) > 1:
                return self._divide(task, np.zeros(len(task.samples), bool)), None
            self.listeners.failed(int(task.samples[0]), error)
            return Effort(), None

    def _divide(self, task: Task, leaving: np.ndarray) -> Effort:
        """Start again in two groups: the leaving samples and the rest, or else two halves."""
        if leaving.all() or not leaving.any():
            leaving = np.arange(len(leaving)) >= len(leaving) // 2
        parts = [replace(task, samples=task.samples[side]) for side in (~leaving, leaving)]
        return sum(parallel_map(self._solve, parts, task.problem.budget.workers), Effort())

    def _refine(self, task: Task, doubt: Floats) -> Task:
        """The doubtful part of a task, with a leak small enough to settle it."""
        doubtful = ~(doubt.sum(0) <= 1)
        samples, experiments = task.samples[doubtful.any(1)], task.experiments[doubtful.any(0)]
        # Without any estimate, the digits are doubled.
        leap = max(1e12, 1 / task.problem.step_tolerance)
        worst = np.nan_to_num(doubt, nan=leap, posinf=leap).max((1, 2))
        leak, noise = np.where(worst > 0.3, np.minimum(10 * worst, leap), 1)
        problem = _finer(
            task.problem,
            max(task.problem.leak / leak, self.finest),
            max(task.problem.step_tolerance / noise, self.finest),
        )
        same_leak = problem.leak == task.problem.leak
        if same_leak and problem.step_tolerance == task.problem.step_tolerance:
            raise LimitError(
                f"the result does not settle {problem.batch.describe(samples[0])}: it rests "
                f"on probabilities below {self.finest:.0e}. Look for a rate of extreme size, "
                "or a free parameter that sets the largest count, as N does in k * (N - X)."
            )
        tree = Tree(problem.model, [self.experiments[e] for e in experiments])
        return Task(problem, samples, experiments, tree)


def _finer(problem: Problem, leak: float, step_tolerance: float) -> Problem:
    """A larger set is cheaper than finer steps, until it has to outgrow the steps' noise."""
    leak = min(leak, 100 * step_tolerance)
    return replace(problem, leak=leak, step_tolerance=min(step_tolerance, 1e4 * leak))


def _groups(problem: Problem, tree: Tree, most: int, samples: Ints, states: Floats) -> list[Ints]:
    """Runs of samples that fit a block, given their states in descending order."""
    groups, first, outputs = [], 0, -(-min(tree.stops, LOOKAHEAD) // 24)
    while first < len(samples):
        size = problem.members(int(max(states[first], 100)) * outputs) // tree.breadth
        groups.append(np.sort(samples[first : first + min(max(size, 1), most)]))
        first += len(groups[-1])
    return groups


def _by_size(problem: Problem, spread: dict[int, int], samples: Ints) -> tuple[Ints, Floats]:
    """The samples and their states, largest first, by a power law through those solved so far."""
    logs = np.log(problem.batch.units(problem.batch.names).cpu().numpy())
    logs -= logs[list(spread)].mean(0)
    known = np.log(list(spread.values()))
    powers = np.linalg.lstsq(logs[list(spread)], known - known.mean(), rcond=1e-9)[0]
    guess = known.mean() + logs[samples] @ powers
    order = np.argsort(-guess, kind="stable")
    return samples[order], 1.3 * np.exp(guess[order].clip(known.min(), known.max() + 1))
