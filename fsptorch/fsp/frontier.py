"""Decide which states a block should hold, from where its probability is and where it leaks."""

from collections.abc import Callable

import numpy as np
import torch

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Conditions
from fsptorch.engine.devices import rows_of
from fsptorch.engine.march import Attempt, March
from fsptorch.engine.operator import Floats, Ints, Mask, Operator
from fsptorch.fsp.growth import Guess, completed
from fsptorch.fsp.lattice import Counts, distinct
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.rates import move_rates
from fsptorch.fsp.states import StateSet

_FIRST_GROWTH = 30_000  # States that may be added on a guess alone.
# As shares of the probability that a step should lose at most:
_FIRST_AIM = 0.6  # The leak that the first guess aims at,
_LATER_AIM = 0.1  # and later ones,
_CHEAP_AIM = 1e-3  # or if steps are cheap.
_NEARLY = 0.8  # A leak that calls for more states before the next step.
_KEEP = 3e-6  # The least likely state to keep.
_SPARSE = 0.65  # The set is chosen afresh when less than this share of it is worth keeping,
_SETTLE = 3  # but not before the probability has had this many steps to reach the first guess.
_FEW = 200  # States that it does not pay to drop.
_AHEAD = 1.5  # A later guess looks this many steps ahead.
_CHEAP = 200_000  # Numbers in a single column, up to which steps cost less than a new set.
_SMALL = 2000  # States on which a step taken twice costs too little to be foreseen.
_STEEPEST = 1e4  # The most that a leak is expected to grow from one step to the next.

Spread = tuple[float, int]  # Over so much time, in so many stretches.


class Frontier:
    """Of one block.

    Args:
        problem: The model and the accuracy.
        march: The block's.
        matrix: (member,), the matrix of each member.
        conditions: Gives those of each matrix, some time ahead.
        spread: Of the allowed leak.
    """

    def __init__(
        self,
        problem: Problem,
        march: March,
        matrix: Ints,
        conditions: Callable[[float], Conditions],
        spread: Spread,
    ) -> None:
        self._problem, self._march, self._matrix = problem, march, matrix
        self._conditions, self._spread = conditions, spread
        self._steps, self._widened, self._boldness = 0, False, 1.0

    def allowance(self, length: Floats) -> Floats:
        """The probability that a step of that length should lose at most."""
        duration, stretches = self._spread
        least = min(0.02, 0.5 / stretches)
        return self._problem.leak * np.maximum(length / max(duration, 1e-300), least)

    def occupancy(self, members: Ints) -> Floats:
        """Each state's highest probability among those members."""
        return rows_of(self._march.z.select(2, 0), members).abs().amax(0).numpy(force=True)

    def first(self, states: Counts, drive: Drive | None) -> Counts:
        """Those of the march's states that hold probability, and those where it will spread."""
        march = self._march
        horizon, most = march.end.max(), max(_FIRST_GROWTH, len(states) // 2)
        p = self.occupancy(march.live) / self.allowance(horizon)
        guesses = [
            self._guess(states, 0, guide, horizon, most, ahead).needed(p / _FIRST_AIM)
            for guide in np.unique(self._matrix[march.live[[0, -1]]])
            for ahead in (self._extremes(drive, guide) if drive else [horizon / 2])
        ]
        inner = distinct(np.concatenate([states[p > _KEEP], *guesses]))[0]
        return completed(inner, self._problem.moves.steps) if drive else inner

    def after(
        self,
        space: StateSet,
        operator: Operator,
        attempt: Attempt,
        leak: Floats,
        before: Floats | None,
    ) -> tuple[Counts, Mask] | None:
        """The set for the next step, if it should change, and which members leak.

        Args:
            space: The present set.
            operator: On it.
            attempt: The last step.
            leak: (member, halo state), in that step, over its allowance.
            before: If all its members took it, their occupancy before.
        """
        kept = space.inner_states
        if before is not None:
            self._steps += 1
            kept = self._worth_keeping(kept, before, attempt.length.max())
            # With bursts, the trend would cost as much as a step.
            worth = self._widened and space.inner > _SMALL and not operator.short
            if worth and leak.sum(1).max() > 1 / _STEEPEST:
                leak = leak * self._trend(space.inner, operator, attempt, leak)
        pressure = leak.sum(1) * self._march.going[attempt.members]
        leaking, worst = pressure > _NEARLY, pressure.argmax()
        if not leaking.any():
            return None if len(kept) == space.inner else (kept, ~leaking)

        # Add states beyond the leaking part of the halo, as the worst member's rates suggest.
        guide, horizon = self._matrix[attempt.members[worst]], _AHEAD * attempt.length[worst]
        most = max(space.inner // (1 if pressure[worst] > 1 else 2), _FIRST_GROWTH // 8)
        # A guess alone should not pass the limit, nor leave no room for a better one.
        if (room := self._problem.method.max_states - len(kept)) > len(kept) / 20:
            most = min(most, room // 2)
        cheap = self._problem.width == 1 and self._march.z.numel() < _CHEAP
        weight = leak[leaking].max(0) / (_CHEAP_AIM if cheap else _LATER_AIM)
        weight = weight.clip(max=1e200) * weight.sum().clip(1, 1e10) ** (self._boldness - 1)
        added = self._guess(space.states, space.inner, guide, horizon, most, horizon / 2).needed(
            weight
        )
        if before is None and len(added) < 0.15 * space.inner:  # The guesses are too timid.
            self._boldness = min(1.5 * self._boldness, 8)
        self._widened = True
        return np.concatenate([kept, added]), leaking

    def _worth_keeping(self, inner: Counts, before: Floats, length: Floats) -> Counts:
        if self._steps <= _SETTLE or _SPARSE * len(inner) < _FEW:
            return inner
        now = self.occupancy(self._march.live)[: len(inner)]
        # The logarithm of a probability is mostly concave in time, so this errs upward.
        trend = (now / np.maximum(before[: len(inner)], 1e-30 * now + 1e-300)).clip(min=1)
        wanted = now * trend > _KEEP * self.allowance(length)
        return inner if wanted.sum() > _SPARSE * len(inner) - _FEW else inner[wanted]

    def _trend(self, inner: int, operator: Operator, attempt: Attempt, leak: Floats) -> Floats:
        """How much more the next step will leak into each halo state, from the flux at the end."""
        p = rows_of(self._march.z.select(2, 0), attempt.members)
        table = operator.table.select(2, 0)[self._matrix[attempt.members]]
        slot, source = (
            each[inner:].flatten().long().expand(len(p), -1)
            for each in (operator.slot, operator.source)
        )
        flux = table.gather(1, slot) * p.gather(1, source)
        last = flux.view(len(p), -1, operator.slot.shape[1]).sum(2).numpy(force=True)
        last *= (attempt.length / self.allowance(attempt.length))[:, None]
        # If it grew by e^x in the step, the last flux is about x times the mean. Growth slows.
        return np.exp((0.6 * (last / (leak + 1e-30) - 1)).clip(0, np.log(_STEEPEST)))

    def _extremes(self, drive: Drive, guide: int) -> list[float]:
        """The times ahead at which the rates that vary are least and greatest."""
        ahead = self._march.end[guide] * (np.arange(32) + 0.5) / 32
        if drive.spans[guide, 1] <= drive.spans[guide, 0]:
            return [self._march.end.max() / 2]
        with torch.no_grad():
            conditions = drive.at(np.full(32, guide), drive.spans[guide, 0] + ahead)
        counts = np.ones((32, len(self._problem.model.species)))
        total = move_rates(self._problem.moves, conditions, np.arange(32))(counts).sum(1)
        return list({ahead[total.argmin()], ahead[total.argmax()]})

    def _guess(
        self, states: Counts, closed: int, guide: int, horizon: float, most: int, ahead: float
    ) -> Guess:
        moves = self._problem.moves
        rates = move_rates(moves, self._conditions(ahead), guide)
        return Guess(states, closed, moves.steps, rates, max(horizon, 1e-150), most)
