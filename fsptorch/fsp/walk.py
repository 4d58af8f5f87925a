"""Solve a tree of protocols for a group of parameter samples."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.upstream import Upstream
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import parallel_map
from fsptorch.fsp.block import Block
from fsptorch.fsp.lattice import distinct
from fsptorch.fsp.limits import Crowded, check_sensitivities
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.rates import Layout
from fsptorch.fsp.snapshots import Snapshots, added
from fsptorch.fsp.stationary import initial
from fsptorch.model.events import after
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.tree import Levels, Stretch, Tree

_TRAIN = 6  # Stretches in one history.
_LIGHT = 4000  # Members × states.


@dataclass(frozen=True)
class Effort:
    """What a solve took.

    Attributes:
        states: The largest state set.
        steps: Integration steps by integrator, summed over members.
        products: Operator products, summed over members.
    """

    states: int = 0
    steps: Counter[str] = field(default_factory=Counter)
    products: int = 0

    def __add__(self, other: "Effort") -> "Effort":
        states = max(self.states, other.states)
        return Effort(states, self.steps + other.steps, self.products + other.products)


@dataclass(frozen=True)
class _Pending:
    """Stretches to solve. Each starts from the snapshots that carry its mark."""

    stretches: Sequence[Stretch]
    marks: Ints
    starts: list[Snapshots]
    layout: Layout | None = None

    def split(self, size: int) -> list["_Pending"]:
        """Into parts of at most that size. Stretches with varying inputs go apart."""
        if len(self.stretches) == 1:
            return [self]
        steady = np.array([stretch.steady for stretch in self.stretches])
        kinds = [kind for kind in (np.flatnonzero(steady), np.flatnonzero(~steady)) if len(kind)]
        return [
            _Pending([self.stretches[i] for i in part], self.marks[part], self.starts)
            for kind in kinds
            for part in np.array_split(kind, -(-len(kind) // size))
        ]


@dataclass(frozen=True)
class Walk:
    """One pass down a tree, a block of stretches at a time.

    Attributes:
        problem: The model and the accuracy.
        tree: The protocols.
        samples: The group, ascending. Its members are all pairs of a stretch and a sample.
        read: Gets the tree's readings, from several threads, and again if a block is split.
        spread: Gets the most states that each sample's probability was seen to cover.
    """

    problem: Problem
    tree: Tree
    samples: Ints
    read: Callable[[Snapshots], None]
    spread: dict[int, int]
    _upstreams: dict[Experiment, Upstream] = field(default_factory=dict)

    def run(self) -> Effort:
        """Solve the whole tree."""
        roots = self.tree.roots
        # A stationary start holds t at the clock's start, so each such time has its own.
        first = {root.start: root for root in roots[::-1]}
        number = {start: mark for mark, start in enumerate(first)}
        marks = np.array([number[root.start] for root in roots])
        starts = [
            replace(
                initial(self.problem, self._drive([root])),
                mark=np.full(len(self.samples), mark),
            )
            for mark, root in enumerate(first.values())
        ]
        return self._descend(_Pending(roots, marks, starts), max(len(starts[0].states), 300))

    def _drive(self, stretches: Sequence[Stretch]) -> Drive:
        return Drive.of(self.problem, stretches, self.samples, self._upstreams)

    def _descend(self, pending: _Pending, states: int) -> Effort:
        effort = Effort()
        while pending.stretches:
            parts = pending.split(max(1, self.problem.members(states) // len(self.samples)))
            if len(parts) > 1:
                descend = partial(self._descend, states=states)
                return sum(parallel_map(descend, parts, self.problem.budget.workers), effort)
            try:
                pending, spent = self._solve(pending)
            except Crowded as crowded:
                if len(self.samples) > 1:
                    raise
                states = 2 * crowded.states
                continue
            effort, states = effort + spent, spent.states
        return effort

    def _solve(self, pending: _Pending) -> tuple[_Pending, Effort]:
        """Integrate the stretches together, and return those that branch from them."""
        stops = [stretch.stops for stretch in pending.stretches]
        shape = len(stops), max(map(len, stops))
        times, reading, fork = np.full(shape, np.inf), np.full(shape, -1), np.full(shape, -1)
        children, marks = [], []
        for i, stretch in enumerate(pending.stretches):
            column = {time: j for j, time in enumerate(stops[i])}
            times[i, : len(column)] = np.array(stops[i]) - stretch.start
            reading[i, [column[time] for time in stretch.readings]] = [*stretch.readings.values()]
            for child in stretch.branches.values():
                fork[i, column[child.start]] = i * shape[1] + column[child.start]
                children.append(child)
                marks.append(fork[i, column[child.start]])

        size = len(self.samples)
        conditions, matrix = self._conditions(pending.stretches)
        start, times = self._start(pending), times.repeat(size, 0)
        # In a train of pulses on a small set, states cost less than a guess at each switch.
        light = self.tree.depth >= _TRAIN and len(matrix) * len(start.states) <= _LIGHT
        problem = self._generous if light else self.problem
        spread, layout = (self.tree.duration, self.tree.depth), pending.layout if light else None
        block = Block(problem, start, conditions, matrix, times, spread, layout)
        starts = []
        for found, member in block.run():
            if readings := found.marked(reading[member // size, found.mark]):
                self.read(readings)
                check_sensitivities(problem, readings)
            if forks := found.marked(fork[member // size, found.mark]):
                starts += self._after_events(
                    forks, {m: c.start for m, c in zip(marks, children, strict=True)}
                )
        if not (light and children):
            self._note_spread(block.march.z)
        effort = Effort(block.peak, block.march.steps, int(block.march.products.sum()))
        layout = block.layout if light and block.ample else None
        return _Pending(children, np.array(marks), starts, layout), effort

    def _note_spread(self, z: Tensor) -> None:
        covered = (z.select(2, 0) > self.problem.leak).sum(1).numpy(force=True)
        most = covered.reshape(-1, len(self.samples)).max(0)
        for sample, states in zip(self.samples.tolist(), most.tolist(), strict=True):
            self.spread[sample] = max(self.spread.get(sample, 1), states)

    @cached_property
    def _generous(self) -> Problem:
        leak, noise = self.problem.leak, self.problem.step_tolerance
        return replace(self.problem, leak=min(max(leak / 1000, noise / 2), leak))

    def _after_events(self, forks: Snapshots, times: dict[int, float]) -> list[Snapshots]:
        """The branch points, given the time of each mark."""
        model = self.problem.model
        if not model.events:
            return [forks]
        when, parts = np.array([times[mark] for mark in forks.mark]), []
        for time in np.unique(when).tolist():
            part = forks[np.flatnonzero(when == time)]
            if time in model.events:
                held = part.z.any(2).any(0).cpu().numpy()
                moved = after(model.events, time, model.species, part.states[held])
                states, rows = distinct(moved * self.problem.moves.followed)
                part = replace(part, states=states, z=added(part.z[:, np.flatnonzero(held)], rows))
            parts.append(part)
        return parts

    def _conditions(self, stretches: Sequence[Stretch]) -> tuple[Conditions | Drive, Ints]:
        """The matrices, and that of each member. Those with the same constant rates share one."""
        problem, size = self.problem, len(self.samples)
        model = problem.model
        if model.varies or not stretches[0].steady:
            return self._drive(stretches), np.arange(len(stretches) * size)
        kinds: dict[Levels, int] = {}
        kind = np.array([kinds.setdefault(stretch.levels, len(kinds)) for stretch in stretches])
        # No rate reads the odes or t, which only date a message.
        rest = [0.0] * len(model.odes) + [stretches[0].start]
        levels = np.array([[*k, *rest] for k in kinds], float).repeat(size, 0)
        given = torch.from_numpy(levels).to(problem.batch.values.device)
        sample = np.concatenate([self.samples] * len(kinds))
        conditions = Conditions(model, problem.batch, problem.free, sample, given)
        return conditions, (kind[:, None] * size + np.arange(size)).ravel()

    def _start(self, pending: _Pending) -> Snapshots:
        """The members' first distributions, stretch by stretch."""
        if len(pending.marks) == len(pending.starts) == 1 and len(pending.starts[0]) == 1:
            return pending.starts[0]
        wanted = np.zeros(1 + max(part.mark.max() for part in pending.starts), bool)
        wanted[pending.marks] = True
        parts = [part[wanted[part.mark].nonzero()[0]] for part in pending.starts]
        merged = Snapshots.merge([part for part in parts if part])
        order = np.lexsort((merged.sample, merged.mark)).reshape(-1, len(self.samples))
        return merged[order[wanted.cumsum()[pending.marks] - 1].ravel()]
