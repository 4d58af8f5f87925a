"""Solve the moment equations for all samples, down the tree of protocols."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import comb

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.nonlinear import RegrowthError
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.upstream import Upstream
from fsptorch.engine.march import filled
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import parallel_map
from fsptorch.errors import LimitError, UnsuitedError
from fsptorch.moments.central import Central
from fsptorch.moments.channels import check_size
from fsptorch.moments.closed import Cancellation
from fsptorch.moments.derivation import Derivation
from fsptorch.moments.equations import FLOOR, Equations
from fsptorch.moments.method import MomentMethod
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.tree import Stretch, Tree

_LOWEST = 1e-250  # Of the floors.


class Solver:
    """The cumulants of some observables, (observable, species), under some experiments.

    Only a thorough one gives the derivatives of those above the second for certain. `scarce` is
    as for `Equations.observe`.
    """

    def __init__(
        self,
        problem: Setup,
        experiments: Sequence[Experiment],
        matrix: Ints,
        order: int,
        thorough: bool = False,
        scarce: bool = False,
    ) -> None:
        assert isinstance(problem.method, MomentMethod)
        if any(time <= max(e.times) for time in problem.model.events for e in experiments):
            raise UnsuitedError("moments cannot follow an event that sets a species. Use ft.FSP().")
        self.method, self.tree = problem.method, Tree(problem.model, experiments)
        check_size(comb(len(matrix) + order, order))
        self._matrix, self._order, self._thorough = matrix, order, thorough
        self._scarce, self._floor = scarce, FLOOR
        self._derivation = derivation = Derivation.of(problem, matrix, order)
        self._channels = channels = derivation.channels
        if channels.unclosed and not (self.method.closure or self.method.linearised):
            raise UnsuitedError(
                f"the moment equations do not close: {channels.unclosed}. Name an approximation, "
                f'as in {type(self.method).__name__}(closure="normal") or "lognormal", '
                "or use LNA() or FSP()."
            )
        self._linear = (
            channels.affine and order == 2 if self.method.linearised else not channels.unclosed
        )
        self.equations = self._derived(derivation, problem)
        self._centred: Central | None = None

    @cached_property
    def _halves(self) -> list[Equations]:
        """Only means and covariances need derivatives, and they do not depend on higher orders."""
        problem, plain = self.equations.problem, self._linear and self._channels.affine
        if self._thorough or not (plain and problem.free and self._order > 2):
            return []
        low = Derivation.of(problem, self._matrix, 2).closed(problem, self.tree.duration)
        return [low, self.system(replace(problem, free=()))]

    def system(self, problem: Setup) -> Equations:
        """The equations at that problem's parameters."""
        return self._derived(Derivation.of(problem, self._matrix, self._order), problem)

    def _derived(self, derivation: Derivation, problem: Setup) -> Equations:
        if self._linear:
            return derivation.closed(problem, self.tree.duration)
        return derivation.central(problem).with_floor(self._floor, False)

    @torch.no_grad()
    def run(self, store: Callable[[Ints, Tensor], None], listeners: Listeners) -> None:
        """Give `store` each group of samples, and its cumulants (sample, reading, ...)."""
        problem, crew = self.equations.problem, listeners.crew
        count, workers = len(problem.batch), problem.budget.workers
        held = self.equations.size * self.tree.breadth * -(-self.tree.stops // 24)
        size = problem.members(max(held, len(self.equations.seen) * self.tree.size // 24, 20))
        workers = workers if self._linear else 1  # Else the steps share out their own work.
        parts = max(-(-count // size), min(workers * crew.size, -(-count // 64)))
        groups = crew.begin(problem.job(self.tree), np.array_split(np.arange(count), parts))
        done = np.cumsum([len(group) for group in groups])

        def solve(samples: Ints) -> None:
            try:
                store(samples, self._cumulants(samples))
            except LimitError as error:
                if len(samples) == 1:
                    return listeners.failed(int(samples[0]), error)
                for half in np.array_split(samples, 2):
                    solve(half)

        @torch.no_grad()
        def work(_: int) -> None:
            while (number := crew.claim()) < len(groups):
                solve(groups[number])
                listeners.progress(int(done[number]))

        parallel_map(work, range(min(workers, len(groups))))
        if self._centred:  # For the adjoint pass, which has one kind of equations.
            self.equations, self._linear = self._centred, False

    def _cumulants(self, samples: Ints) -> Tensor:
        try:
            if len(samples) * self.tree.breadth > 16 and self._halves:
                low, high = (self._walk(half, samples) for half in self._halves)
                cumulants = torch.nn.functional.pad(high, (0, low.shape[3] - 1))
                cumulants[:, :, : low.shape[2]] = low
                return cumulants
            return self._walk(self.equations, samples)
        except Cancellation as cancellation:
            narrow = cancellation.marked.reshape(len(samples), -1).any(1)
            self._centred = self._centred or self._derivation.central(self.equations.problem)
            parts = [self._walk(self._centred, samples[narrow])]
            parts += [self._cumulants(samples[~narrow])] if not narrow.all() else []
            return torch.cat(parts)[np.argsort(np.argsort(~narrow, kind="stable"))]

    def _walk(self, equations: Equations, samples: Ints, floor: float = FLOOR) -> Tensor:
        """With a floor as low as any regrowth needs. The adjoint pass gets the lowest."""
        if isinstance(equations, Central):
            equations = equations.with_floor(floor, True)
        try:
            found = _Walk(equations, self.tree, samples, self._scarce).run()
        except RegrowthError:
            if floor == _LOWEST:
                raise
            return self._walk(equations, samples, max(1e-6 * floor**2, _LOWEST))
        self._floor = min(self._floor, floor)
        return found


@dataclass(frozen=True)
class _Walk:
    """One group of samples. Its members are all pairs of a stretch and a sample."""

    equations: Equations
    tree: Tree
    samples: Ints
    scarce: bool
    upstreams: dict[Experiment, Upstream] = field(default_factory=dict)

    def run(self) -> Tensor:
        equations, level, count = self.equations, self.tree.roots, len(self.samples)
        shape = count, self.tree.size, len(equations.seen), equations.problem.width
        result = equations.like.new_empty(shape)
        first = {root.start: root for root in level}
        starts = {time: equations.start(self._drive([root])) for time, root in first.items()}
        pending = [(root, starts[root.start]) for root in level]
        size = max(
            1, equations.problem.members(equations.size * -(-self.tree.stops // 24)) // count
        )
        while pending:
            steady = pending[-1][0].steady
            taken = [i for i, (s, _) in enumerate(pending) if s.steady == steady][-size:]
            chosen = [pending.pop(i) for i in reversed(taken)]
            pending += self._solve(
                [s for s, _ in chosen], torch.cat([z for _, z in chosen]), result
            )
        return result

    def _drive(self, stretches: Sequence[Stretch]) -> Drive:
        return Drive.of(self.equations.problem, stretches, self.samples, self.upstreams)

    def _solve(
        self, stretches: Sequence[Stretch], start: Tensor, result: Tensor
    ) -> list[tuple[Stretch, Tensor]]:
        """Fill in their readings, and return what branches from them."""
        equations, count = self.equations, len(self.samples)
        rows = [np.array([stretch.start, *stretch.stops]) for stretch in stretches]
        leg = equations.leg(self._drive(stretches))
        path = leg.forward(start, filled(rows).repeat(count, 0)).split(count)
        children = []
        for stretch, times, z in zip(stretches, rows, path, strict=True):
            children += [
                (c, z[:, times.searchsorted(c.start)].clone()) for c in stretch.branches.values()
            ]
            if stretch.readings:
                read = z[:, times.searchsorted(list(stretch.readings))].flatten(0, 1)
                found = equations.observe(read, self.scarce).unflatten(0, (count, -1))
                equations.check(read, found[..., 0], self.samples, list(stretch.readings))
                result[:, list(stretch.readings.values())] = found
        return children
