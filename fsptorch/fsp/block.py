"""Integrate a block of members on one state set, which follows their probability."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.dynamics.jumps import Jumps
from fsptorch.engine.devices import rows_of
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.march import Attempt, March
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.threads import available, withheld_from_torch
from fsptorch.fsp import limits
from fsptorch.fsp.frontier import Frontier, Spread
from fsptorch.fsp.lattice import Counts, locate
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.rates import Fault, Layout, build_operator, move_rates, timed_rates
from fsptorch.fsp.snapshots import Snapshots, added, loss_of
from fsptorch.fsp.states import StateSet

_FORECAST_WORK = 1e8  # States × products after which a look ahead costs little,
_FORECAST_COLUMNS = 8  # with so many columns in all, or more.
_THREADED = 2**15  # Numbers, from which torch would use its threads.
# On a wider set, a series' terms grow for longer. If they have already failed a step,
_WIDER = 0.7  # it keeps only this share of its reach.
_AMPLE = 0.5  # Of the leak that is allowed.
_LAX = 0.5  # A step that leaks too much is still taken, up to this share of what is left.


class Block:
    """Members that start together from given distributions, until the next switch.

    Args:
        problem: The model and the accuracy.
        start: Each member's distribution at its time 0.
        conditions: The parameters and inputs of each matrix; or if those vary, their drive, with
            one member for each matrix.
        matrix: (member,), the matrix of each member.
        times: (member, stop), as `March` takes them.
        spread: Of the allowed leak.
        layout: What the block before has left, if this one should go on with its set.

    Attributes:
        ample: Whether the set sufficed for the last step.
    """

    def __init__(
        self,
        problem: Problem,
        start: Snapshots,
        conditions: Conditions | Drive,
        matrix: Ints,
        times: Floats,
        spread: Spread,
        layout: Layout | None = None,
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
        columns = len(start.z) * problem.width
        self._forecast_due = _FORECAST_WORK * max(_FORECAST_COLUMNS / columns, 1)
        self.ample = self._overreached = False
        self._frontier = Frontier(problem, self.march, matrix, self._conditions, spread)
        if layout and layout.space.inner_states is start.states:
            self._use(layout)
            self.march.z = torch.nn.functional.pad(
                start.z, (0, 0, 0, len(self.states) - self._inner)
            )
        else:
            self._move_to(self._frontier.first(self.states, self.drive), self.sample)

    def run(self) -> Iterator[tuple[Snapshots, Ints]]:
        """Yield snapshots, marked with their stop, and the member of each."""
        while len(self.march.live):
            with withheld_from_torch() if self._shares_rows() else nullcontext():
                found = self._step()
            if found:
                yield found

    def _shares_rows(self) -> bool:
        """Whether the threads are better spent on the rows of a member, in compiled code."""
        z, kernel = self.march.z, getattr(self.problem.method.integrator, "kernel", "torch")
        return z.is_cpu and kernel != "torch" and len(z) < available() and z.numel() > _THREADED

    def _step(self) -> tuple[Snapshots, Ints] | None:
        march = self.march
        self._check_limits()
        attempt = self._attempt()
        inner, members = self.space.inner, attempt.members
        self._check_faults(attempt)
        self._overreached |= not attempt.accurate.all()
        halo, member = attempt.z[:, inner:], members[attempt.owner]
        earlier = self.loss.index_select(0, torch.from_numpy(member).to(halo.device))
        loss = earlier + loss_of(halo, self.problem.faintest)
        leak = np.abs(rows_of(halo.select(2, 0), attempt.last).numpy(force=True))
        leak[~attempt.accurate] = 0
        allowed, lost = self._frontier.allowance(attempt.length), leak.sum(1)
        unspent = self.problem.leak - self.loss[:, 0, 0].numpy(force=True)[members]
        good = attempt.accurate & (lost <= np.maximum(allowed, _LAX * unspent))
        self.ample = bool((lost <= _AMPLE * allowed).all())

        last = attempt.final and len(members) == len(march.live)
        before = self._frontier.occupancy(members) if good.all() and not last else None
        halo.zero_()
        outputs = march.accept(attempt, good)
        taken = torch.from_numpy(members[good]).to(halo.device)
        self.loss.index_copy_(0, taken, rows_of(loss, attempt.last[good]))
        z, sample = attempt.z[:, :inner], self.sample[member]
        found = Snapshots(self.space.inner_states, z, loss, sample, attempt.stop)
        if len(march.live):
            used = leak / allowed[:, None]
            if change := self._frontier.after(self.space, self.operator, attempt, used, before):
                self._move_to(change[0], self.sample[members[change[1]]], self.space)
        return (found[outputs], member[outputs]) if len(outputs) else None

    def _attempt(self) -> Attempt:
        if self.drive:
            self._jumps.apply(self.march.z, self.march.clock)
            timed = self.problem.model.timed
            self.faults = [each for each in self._opening if not timed[each[0].reaction]]
        try:
            return self.march.attempt(self.operator, self.matrix)
        except Stalled as stalled:
            clock = stalled.reached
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

    def _move_to(self, inner: Counts, leaking: Ints, earlier: StateSet | None = None) -> None:
        """Continue on another set, which those samples need. What it does not hold is lost."""
        states, before, old = self.states, self._inner, self.march.z
        limits.check_block(self.problem, inner, self.sample, leaking, len(states) / before)
        if self.problem.on_states:
            self.problem.on_states(inner)
        self._use(Layout(StateSet(self.problem.moves, inner, old.device)))
        if earlier:
            self.space.pattern.resembles(earlier.pattern)
            if self._overreached and self.space.inner > earlier.inner:
                self.march.reach[0] *= _WIDER
        places = locate(self.states, states)
        # Between steps the halo holds only the sensitivities from a jump, which stay in it.
        places[:before][places[:before] >= self.space.inner] = -1
        if (kept := (places >= 0).nonzero()[0]).size < len(places):
            dropped = torch.from_numpy((places < 0).nonzero()[0]).to(old.device)
            self.loss += loss_of(old.index_select(1, dropped), self.problem.faintest)
            old = old.index_select(1, torch.from_numpy(kept).to(old.device))
        self.march.z = added(old, places[kept], len(self.states))

    def _use(self, layout: Layout) -> None:
        self.layout, self.space = layout, layout.space
        self.states, self._inner = self.space.states, self.space.inner
        self.peak = max(self.peak, len(self.states))
        self.operator, faults = layout.operator(self._conditions(0), self.drive is None)
        self._opening = [(fault, np.arange(len(self.matrix)), self.matrix) for fault in faults]
        self.faults = self._opening
        if self.march.varying:
            self.march.varying.rate[:] = -self.operator.spectrum[0] / 2
