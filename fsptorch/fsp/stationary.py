"""The stationary distribution with its sensitivities, on a state set that is grown to hold it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.engine import balance
from fsptorch.engine.operator import Floats, Operator
from fsptorch.errors import LimitError, ModelError, located
from fsptorch.fsp import limits
from fsptorch.fsp.attractors import ENDLESS, attractors
from fsptorch.fsp.block import Block
from fsptorch.fsp.growth import Guess
from fsptorch.fsp.lattice import Counts, distinct, locate
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.rates import build_operator, move_rates
from fsptorch.fsp.seeds import seeds
from fsptorch.fsp.snapshots import Snapshots, loss_of
from fsptorch.fsp.states import StateSet

_EDGE = 1e-4  # Of the leak: the probability that a state on the set's edge may hold.
_MARGIN = 30  # On the first guess, which spares a second round.
_DEEPEST = 1e-220
_TRANSIENT = 1e-150  # A state with less of the time than this is only passed through.
_DOUBT = 20_000  # States in which to look for a wall before the counts run away.
_MUCH_WORK = 2e8  # Multiplications in an elimination, beyond which sweeps are tried.
_MOST_WORK = 2e10  # Beyond these, the limit is reached by waiting.


def initial(problem: Problem, drive: Drive, graph: bool = False) -> Snapshots:
    """The model's start for each of the drive's samples, at the beginning of its one exposure."""
    start = seeds(problem, drive, graph)
    if not problem.model.stationary:
        return start
    with located("the stationary start"), torch.no_grad():
        conditions = drive.resting().at(np.arange(len(start)), drive.spans[:, 0])
        found = _Search(problem, conditions, start).run()
    if problem.on_states:
        problem.on_states(found.states)
    return found


class _Search:
    """Moves that would leave the set are held back, and the set grows where that matters."""

    def __init__(self, problem: Problem, conditions: Conditions, start: Snapshots) -> None:
        self.problem, self.conditions, self.start = problem, conditions, start
        self.edge = _EDGE * problem.leak
        self.given = start.z[..., 0].amax(0).cpu().numpy()
        self.modes = attractors(problem.moves, conditions, start.states, self.given)
        # The counts may never get to where they would run away, so that is not yet an error.
        self.endless = bool((self.modes >= ENDLESS).any())
        apart = np.ptp(self.modes, axis=1).max(0) if self.modes.size else np.zeros(1)
        self.several = self.endless or bool(apart.max() > 2)
        if self.several and not self.endless:  # One giant burst may be the way across a valley.
            self.problem = replace(problem, moves=problem.moves.reaching(int(apart.max())))

    def run(self) -> Snapshots:
        start, previous = self.start, None
        given = self.given
        guess = self._predict(start.states, _MARGIN * given / self.edge, 0, 0, 6000)
        inner = distinct(np.concatenate([start.states, guess]))[0]
        while True:
            limits.check_block(self.problem, inner, start.sample, start.sample)
            space = StateSet(self.problem.moves, inner, start.z.device)
            operator, time = self._occupation(space, replace(self.conditions, free=()))
            closed = not operator.table[:, operator.slot[space.inner :], 0].any()
            if self.endless and not closed and (time is None or len(inner) > _DOUBT):
                raise self._unbounded()
            if time is None:
                return self._wait()
            solved, time, inner = (operator, time), time[..., 0], space.inner_states
            p = time / time.sum(1, keepdim=True)
            pressure = self._pressure(space, operator, p, time)
            if pressure.max(initial=0) <= self.edge:
                now = Snapshots(inner, p[..., None], start.loss, start.sample, start.mark)
                deepest = self.edge < _DEEPEST or not pressure.any()
                if not self.several or closed or self._settled(previous, now, deepest):
                    again = (
                        self._occupation(space, self.conditions) if self.problem.free else solved
                    )
                    return self._finish(space, *again)
                # The weights of the modes rest on the valley between them, so go down to it.
                previous, self.edge = now, min(self.edge, pressure.max()) * 1e-8
            weight = pressure.max(0) / self.edge * 10
            guide = int(pressure.max(1).argmax())
            centre = inner[int(p[guide].argmax())]
            added = self._predict(space.states, weight, space.inner, guide, max(space.inner, 1500))
            if len(inner) <= limits.LARGE < len(inner) + len(added) and not self.endless:
                self._look_ahead(centre, guide)
            inner = np.concatenate([inner, added])

    def _look_ahead(self, state: Counts, guide: int) -> None:
        rates = move_rates(self.problem.moves, self.conditions, guide)
        sample = self.conditions.sample[guide]
        limits.check_forecast(self.problem, state, lambda _, x: rates(x), 1e15, sample)

    def _unbounded(self) -> ModelError:
        matrix, _, species = np.unravel_index(self.modes.argmax(), self.modes.shape)
        return ModelError(
            f"there is no stationary distribution: {self.problem.model.species[species]} can grow "
            f"without bound {self.problem.batch.describe(self.conditions.sample[matrix])}. "
            "Give it a decay, or start from counts."
        )

    def _predict(
        self, states: Counts, weight: Floats, closed: int, guide: int, most: int
    ) -> Counts:
        rates = move_rates(self.problem.moves, self.conditions, guide)
        return Guess(states, closed, self.problem.moves.steps, rates, 1e100, most).likely(weight)

    def _occupation(
        self, space: StateSet, conditions: Conditions
    ) -> tuple[Operator, Tensor | None]:
        """The operator, and the time spent in each inner state, unless that would cost too much."""
        operator, faults = build_operator(space, conditions)
        inner = operator.source[: space.inner], operator.slot[: space.inner]
        closed = Operator(*inner, operator.table, operator.bounds)
        (work, size), time = balance.costs(closed), None
        if work > _MUCH_WORK and not self.several:
            time = balance.swept(closed, _exits(space, operator).cpu().numpy(), self.edge)
        if time is None:
            if (
                work > _MOST_WORK
                or size * self.problem.width / closed.table.shape[2] > self.problem.budget.room
            ):
                return operator, None
            start = operator.table.new_zeros(len(self.start), space.inner, operator.table.shape[2])
            rows = locate(space.inner_states, self.start.states)
            start[:, rows] = self.start.z[..., : start.shape[2]]
            time = balance.occupation(closed, start)
        for fault in faults:
            fault.check(space.states, np.arange(len(time)), time[..., 0])
        return operator, time

    def _pressure(self, space: StateSet, operator: Operator, p: Tensor, time: Tensor) -> Floats:
        """(member, halo state): the probability next to it, or the chance of passing through it."""
        source, slot = operator.source[space.inner :, 1:].long(), operator.slot[space.inner :, 1:]
        source, rate = source.clamp_max(space.inner - 1), operator.table[:, slot, 0]
        passing = (time[:, source] * rate).clamp_max(1) * (p[:, source] < _TRANSIENT)
        pressure = torch.maximum(
            p[:, source] * (rate > 0), passing * (self.edge / self.problem.leak / _EDGE)
        )
        return pressure.cpu().numpy().max(2, initial=0)

    def _settled(self, previous: Snapshots | None, now: Snapshots, deepest: bool) -> bool:
        """Whether the set holds every mode, and going deeper has changed nothing."""
        modes = np.unique(self.modes.round().reshape(-1, now.states.shape[1]), axis=0)
        inside = all((np.abs(now.states - x) <= 2 + 0.02 * x).all(1).any() for x in modes)
        if deepest and not inside:
            raise (
                self._unbounded()
                if self.endless
                else LimitError(
                    "the model has several modes, and cells cross between them too seldom to weigh "
                    "them. Start from counts in the mode that your cells are in."
                )
            )
        return deepest or (
            inside and previous is not None and _apart(previous, now) < self.problem.leak
        )

    def _finish(self, space: StateSet, operator: Operator, time: Tensor | None) -> Snapshots:
        if time is None:
            return self._wait()
        z = time / time[..., :1].sum(1, keepdim=True)
        z[..., 1:] -= z[..., :1] * z[..., 1:].sum(1, keepdim=True)
        kept = z[..., 0].amax(0) > 1e-2 * self.problem.faintest
        doubtful = ~kept | _exits(space, operator)
        loss = loss_of(z[:, doubtful], self.problem.faintest)
        if self.problem.free:  # A rate of 0 is no exit, but its derivative may be.
            outer = len(space.states) - space.inner
            flow = (operator @ pad(z, (0, 0, 0, outer)))[:, space.inner :]
            loss += loss_of(flow / max(-operator.spectrum[0].min(), 1e-30), self.problem.faintest)
        states = space.inner_states[kept.cpu().numpy()]
        return replace(self.start, states=states, z=z[:, kept], loss=loss)

    def _wait(self) -> Snapshots:
        """Integrate for ever longer times, until nothing changes."""
        if self.several:
            raise LimitError(
                "the model has several modes, and the states between them are too many to weigh "
                "them. Start from counts, with a long wait before the first switch."
            )
        problem, now, members = self.problem, self.start, np.arange(len(self.start))
        wait = 1 / max(
            move_rates(problem.moves, self.conditions, 0)(now.states).sum(1).max(), 1e-30
        )
        while True:  # It ends at the latest when the work passes its limit.
            times = np.full((len(now), 1), wait)
            block = Block(problem, now, self.conditions, members, times, (20 * wait, 1))
            later = Snapshots.merge([found for found, _ in block.run()])
            previous, now, wait = now, later[np.argsort(later.sample)], 2 * wait
            if _apart(previous, now) < 10 * problem.leak:
                return now


def _exits(space: StateSet, operator: Operator) -> Tensor:
    """(inner state,), whether a move leads from it out of the set."""
    outer = operator.table[:, operator.slot[space.inner :], 0].amax(0) > 0
    return operator.source[space.inner :][outer].long().bincount(minlength=space.inner) > 0


def _apart(one: Snapshots, other: Snapshots) -> float:
    """The largest L1 distance between two sets of snapshots, relative to their size."""
    a, b = Snapshots.merge([one, other]).z.chunk(2)
    return float(((a - b).abs().sum((1, 2)) / b.abs().sum((1, 2))).max())
