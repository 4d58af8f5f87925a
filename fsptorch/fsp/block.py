"""Integrate a block of members on one state set, which follows their probability."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.jumps import Jumps
from fsptorch.engine.march import Attempt, March, Stalled
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.fsp import limits
from fsptorch.fsp.frontier import Frontier
from fsptorch.fsp.lattice import Counts, locate
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.rates import Fault, build_operator, move_rates, timed_rates
from fsptorch.fsp.snapshots import Snapshots, loss_of
from fsptorch.fsp.states import StateSet

_FORECAST_WORK = 1e8  # States × products after which a look ahead costs little.
_LAX = (
    0.5  # A step that leaks more than it should is still taken, up to this share of what is left.
)


class Block:
    """Members that start together from given distributions, until the next switch.

    Args:
        problem: The model and the accuracy.
        start: Each member's distribution at its time 0.
        conditions: The parameters and inputs of each matrix; or if those vary, their drive, with
            one member for each matrix.
        matrix: (member,), the matrix of each member.
        times: (member, stop), as `March` takes them.
        duration: The time over which the allowed leak is spread.
    """

    def __init__(
        self,
        problem: Problem,
        start: Snapshots,
        conditions: Conditions | Drive,
        matrix: Ints,
        times: Floats,
        duration: float,
    ) -> None:
        self.problem, self.matrix = problem, matrix
        self.sample, self.loss = start.sample, start.loss.clone()
        self.drive = conditions if isinstance(conditions, Drive) else None
        self._fixed, varying = conditions, None
        # Each with the members that it concerns, and their matrices.
        self.faults: list[tuple[Fault, Ints, Ints]] = []
        if self.drive:
            self._jumps = Jumps(self.drive, lambda c, z: build_operator(self.space, c)[0] @ z)
            varying = self.drive.varying(
                self._build, self.drive.spans[:, 0], np.zeros(len(matrix)), rates=self._rates
            )
        integrator, room = problem.method.integrator, problem.budget.room
        self.march = March(
            start.z,
            times,
            integrator,
            problem.step_tolerance,
            room,
            varying,
            relative=problem.relative,
        )
        self.states, self._inner, self.peak = start.states, len(start.states), 0
        self._forecast_due = _FORECAST_WORK
        self._frontier = Frontier(problem, self.march, matrix, self._conditions, duration)
        self._move_to(self._frontier.first(self.states, self.drive), self.sample)

    def run(self) -> Iterator[tuple[Snapshots, Ints]]:
        """Yield snapshots, marked with their stop, and the member of each."""
        march = self.march
        while len(march.live):
            self._check_limits()
            attempt = self._attempt()
            inner = self.space.inner
            self._check_faults(attempt)
            halo = attempt.z[:, inner:]
            loss = self.loss[attempt.members[attempt.owner]] + loss_of(halo, self.problem.faintest)
            leak = halo[attempt.last, :, 0].abs().cpu().numpy()
            leak[~attempt.accurate] = 0
            allowed = self._frontier.allowance(attempt.length)
            unspent = self.problem.leak - self.loss[:, 0, 0].cpu().numpy()[attempt.members]
            good = attempt.accurate & (leak.sum(1) <= np.maximum(allowed, _LAX * unspent))

            before = self._frontier.occupancy(attempt.members) if good.all() else None
            outputs = march.accept(attempt, good)
            march.z[attempt.members[good], inner:] = 0
            self.loss[attempt.members[good]] = loss[attempt.last[good]]
            if len(outputs):
                member = attempt.members[attempt.owner]
                z, sample = attempt.z[:, :inner], self.sample[member]
                found = Snapshots(self.inner_states, z, loss, sample, attempt.stop)
                yield found[outputs], member[outputs]
            if len(march.live):
                used = leak / allowed[:, None]
                if change := self._frontier.after(self.space, self.operator, attempt, used, before):
                    self._move_to(change[0], self.sample[attempt.members[change[1]]])

    def _attempt(self) -> Attempt:
        if self.drive:
            self._jumps.apply(self.march.z, self.march.clock)
            timed = self.problem.model.timed
            self.faults = [each for each in self._opening if not timed[each[0].reaction]]
        try:
            return self.march.attempt(self.operator, self.matrix)
        except Stalled as stalled:
            clock = self.march.clock[stalled.member]
            when = f"{clock:.6g} after a switch"
            if self.drive:
                when = f"t = {self.drive.spans[stalled.member, 0] + clock:.6g}"
            raise self.problem.stalled(when, self.sample[stalled.member]) from None

    def _build(self, members: Ints, conditions: Conditions) -> Operator:
        operator, faults = build_operator(self.space, conditions)
        self.faults += [(fault, members, np.arange(len(members))) for fault in faults]
        return operator

    def _rates(self, members: Ints, conditions: Conditions) -> tuple[Ints, Tensor]:
        slots, table, faults = timed_rates(self.space, conditions)
        self.faults += [(fault, members, np.arange(len(members))) for fault in faults]
        return slots, table

    def _conditions(self, ahead: float) -> Conditions:
        """Of each matrix. If they vary, that long after its member's clock, or at its end."""
        if isinstance(self._fixed, Conditions):
            return self._fixed
        drive, march = self._fixed, self.march
        later = np.minimum(march.clock + ahead + drive.nudge, (march.end - drive.nudge).clip(min=0))
        with torch.no_grad():
            return drive.at(self.matrix, drive.spans[:, 0] + later)

    def _check_limits(self) -> None:
        march, problem = self.march, self.problem
        limits.check_work(problem, march, self.operator, self.matrix, self.sample)
        size = self.operator.size
        if march.products.max() * size > self._forecast_due and (
            size > limits.LARGE or not self.drive
        ):
            self._forecast_due *= 8
            member = march.live[self.operator.spectrum[0][self.matrix[march.live]].argmin()]
            # The median, since in a growing population the likeliest state may be extinction.
            order = self.states.sum(1).argsort()
            mass = march.z[member, :, 0].abs().cpu().numpy()[order].cumsum()
            state = self.states[order[np.searchsorted(mass, mass[-1] / 2)]]

            def rates(ahead: float, counts: Floats) -> Floats:
                return move_rates(problem.moves, self._conditions(ahead), self.matrix[member])(
                    counts
                )

            left = march.end[member] - march.clock[member]
            limits.check_forecast(problem, state, rates, left, self.sample[member])

    def _check_faults(self, attempt: Attempt) -> None:
        if not self.faults:
            return
        owner = torch.from_numpy(attempt.members[attempt.owner]).to(attempt.z.device)
        held = self.march.z[..., 0].abs().index_add(0, owner, attempt.z[..., 0].abs())
        for fault, members, matrix in self.faults:
            seen = np.isin(members, attempt.members[attempt.accurate])
            fault.check(self.states, matrix[seen], held[members[seen], : self.space.inner])

    def _move_to(self, inner: Counts, leaking: Ints) -> None:
        """Continue on another set, which those samples need. What it does not hold is lost."""
        limits.check_block(
            self.problem, inner, self.sample, leaking, len(self.states) / self._inner
        )
        if self.problem.on_states:
            self.problem.on_states(inner)
        self.space = StateSet(self.problem.moves, inner, self.loss.device)
        before, self._inner = self._inner, self.space.inner
        self.inner_states = self.space.states[: self.space.inner]
        self.operator, faults = build_operator(self.space, self._conditions(0))
        self._opening = [(fault, np.arange(len(self.matrix)), self.matrix) for fault in faults]
        self.faults = self._opening
        if self.march.varying:
            self.march.varying.rate[:] = -self.operator.spectrum[0] / 2
        old = self.march.z
        places = locate(self.space.states, self.states)
        # Between steps the halo holds only the sensitivities from a jump, which stay in it.
        places[:before][places[:before] >= self.space.inner] = -1
        rows = torch.from_numpy(places).to(old.device)
        self.loss += loss_of(old[:, rows < 0], self.problem.faintest)
        self.states, self.peak = self.space.states, max(self.peak, len(self.space.states))
        self.march.z = old.new_zeros(len(old), len(self.states), old.shape[2])
        self.march.z[:, rows[rows >= 0]] = old[:, rows >= 0]
