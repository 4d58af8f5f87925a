"""Take a batch of linear systems through their output times, each member on its own clock."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.devices import rows_of
from fsptorch.engine.integrator import Integrator, Outlook, Request, Stalled
from fsptorch.engine.operator import Floats, Ints, Mask, Operator
from fsptorch.engine.threads import checkpoint
from fsptorch.engine.varying import Varying, Window
from fsptorch.errors import LimitError

LOOKAHEAD = 72  # Stops that one step may pass.
_MOST_FAILURES = 30
_BRIEF = 18.0  # Rate × time in which no series grows enough to matter.
_PYTHON = 150_000  # Its cost in any step, in rows × products,
_ENTRIES = 12  # for rows of up to so many entries.


@dataclass(frozen=True)
class Attempt:
    """A step that has been computed but not yet taken.

    Attributes:
        stepper: Which of the integrator's took it.
        members: (member,), those that took it.
        length: (member,), the step's length.
        accurate: (member,), whether the integrator met its tolerance.
        last: (member,), the output at the end of the step.
        z: (output, row, column).
        owner: (output,), a position in `members`.
        stop: (output,), which of the member's times this is, or -1 between them.
        pace: Each member's reach and growth, if it takes the step.
        final: Whether it would take all its members to their ends.
    """

    stepper: int
    members: Ints
    length: Floats
    accurate: Mask
    last: Ints
    z: Tensor
    owner: Ints
    stop: Ints
    pace: tuple[Floats, Floats]
    final: bool


class March:
    """The state of an integration. The caller may change `z` and the operator between steps.

    Args:
        z: (member, row, column) at time 0.
        times: (member, stop), ascending from 0 or more, filled up with infinity.
        integrator: How to take a step.
        tolerance: The error allowed in one step, relative to ‖z‖₁.
        room: The bytes that a step may use.
        varying: The matrices if they vary. Then an operator only gives their pattern.
        dense: Whether the stops are so many that they should be interpolated.
        relative: For a Markov generator, the error that a row may also have, relative to itself.

    Attributes:
        going: (member,), whether it has a time still ahead.
        live: Those that have.
    """

    def __init__(
        self,
        z: Tensor,
        times: Floats,
        integrator: Integrator,
        tolerance: float,
        room: float = 2.0**32,
        varying: Varying | None = None,
        dense: bool = False,
        relative: float = 0.0,
    ) -> None:
        self.relative = relative
        self.z, self.tolerance, self.room, self.varying = z, tolerance, room, varying
        self.steppers = integrator.varying(dense) if varying else integrator.steppers
        self.times = np.concatenate([times, np.full((len(z), LOOKAHEAD), np.inf)], 1)
        self.end = np.where(np.isfinite(times), times, 0).max(1)
        self.clock, self.calm = np.zeros(len(z)), np.full(len(z), np.nan)
        self.reach, self.growth = np.zeros((len(self.steppers), len(z))), np.zeros(len(z))
        self.next_stop, self.products, self.failures = np.zeros((3, len(z)), np.int64)
        self.steps: Counter[str] = Counter()
        self.going = np.isfinite(self.times[:, 0])
        self.live = self.going.nonzero()[0]

    def least_products(self, operator: Operator, matrix: Ints) -> Floats:
        """The fewest products with which each member could finish, those spent included."""
        live, products = self.live, self.products.astype(np.float64)
        outlook = self._outlook(operator, matrix, live)
        lo, hi = outlook.spectrum
        rho = (hi - lo) / 2 * (self.end - self.clock)[live]
        products[live] += np.min([each.least_products(outlook, rho) for each in self.steppers], 0)
        return products

    def _outlook(self, operator: Operator, matrix: Ints, live: Ints) -> Outlook:
        stops = self.next_stop[live, None] + np.arange(LOOKAHEAD)
        ahead = self.times[live[:, None], stops] - self.clock[live, None]
        pace = self.reach[0, live], self.growth[live], self.calm[live]
        outlook = Outlook(
            operator, matrix[live], ahead, *pace, self.tolerance, self.room, self.relative
        )
        if self.varying is None:
            return outlook
        # A stop that is as good as at the fence is reached by the same step.
        clear, halt = (
            np.where(
                ahead <= own[:, None] + self.varying.nudge,
                np.maximum(own[:, None], ahead),
                own[:, None],
            ).max(1)
            for own in self.varying.clear(live, self.clock[live])
        )
        rate, readable = self.varying.rate[live], self.varying.rates is not None
        return replace(outlook, clear=clear, halt=halt, rate=rate, readable=readable)

    def attempt(self, operator: Operator, matrix: Ints) -> Attempt:
        """Compute one step for some live members; member m uses the operator's `matrix[m]`."""
        checkpoint()
        live = self.live
        if not (self.products.any() or self.varying):
            lo, hi = operator.spectrum
            if ((hi - lo)[matrix] * self.end).max() > 2 * _BRIEF:
                self.growth = _first_growth(operator, matrix, self.z)
        outlook = self._outlook(operator, matrix, live)
        number, chosen, span = self._choose(outlook, live)
        members = live[chosen]
        # Large members get fewer outputs from a step, each of which is copied a few times.
        most = int(min(max(self.room / (4 * 8 * self.z.numel()) - 3, 1), LOOKAHEAD))
        stops = self.next_stop[members, None] + np.arange(most)
        offsets = outlook.ahead[chosen, :most]
        span = np.minimum(span, offsets[:, -1])
        taken = offsets <= span[:, None]
        between = ~taken[:, 0]
        offsets[between, 0], stops[between, 0], taken[:, 0] = span[between], -1, True

        begin = np.concatenate([[0], taken.sum(1).cumsum()])
        window = Window(self.varying, members, self.clock[members], span) if self.varying else None
        request = Request(
            operator,
            matrix[members],
            rows_of(self.z, members),
            offsets[taken],
            begin,
            self.reach[number, members],
            self.growth[members],
            self.tolerance,
            self.relative,
            window,
        )
        outcome = self.steppers[number].step(request)
        growth = request.growth if outcome.growth is None else outcome.growth
        # What speaks for a longer step counts only once this one is taken.
        self.reach[number, members] = np.minimum(
            outcome.reach, np.where(request.reach > 0, request.reach, np.inf)
        )
        self.growth[members] = np.maximum(growth, request.growth)
        self.products[members] += outcome.products
        failed = ~outcome.accurate | (between & (span < 1e-15 * self.clock[members]))
        self.failures[members] = np.where(failed, self.failures[members] + 1, 0)
        if self.failures.max() > _MOST_FAILURES:
            member = int(self.failures.argmax())
            raise Stalled(member, self.clock[member])
        return Attempt(
            number,
            members,
            span,
            outcome.accurate,
            request.last,
            outcome.z,
            request.owner,
            stops[taken],
            (outcome.reach, growth),
            self._ends(members, span),
        )

    def _ends(self, members: Ints, span: Floats) -> bool:
        return bool((span >= (self.end - self.clock)[members]).all())

    def _choose(self, outlook: Outlook, live: Ints) -> tuple[int, Mask, Floats]:
        """The first stepper that is cheapest for some members; those members; and their spans."""
        best, price, spans = np.zeros(len(live), np.int64), np.full(len(live), np.inf), []
        rows, entries = outlook.operator.source.shape
        python = _PYTHON / (rows * len(live) * max(entries / _ENTRIES, 1))
        for number, stepper in enumerate(self.steppers):
            own = replace(outlook, reach=self.reach[number, live]) if number else outlook
            offer = stepper.offer(own, price)
            asked = offer.price + python / np.maximum(offer.span, 1e-200)
            best[asked < price], price = number, np.minimum(price, asked)
            spans.append(offer.span)
            outlook = replace(outlook, scouted=True) if offer.scouts else outlook
            # Then other offers are not worth asking for.
            cheap = offer.cost.sum() < len(live) * python / 3
            if cheap and not number and self._ends(live, offer.span):
                break
        if np.isinf(price).any():
            raise LimitError(
                "this integrator needs more memory than it may use. Use the default one."
            )
        number = int(best.min())
        return number, best == number, spans[number][best == number]

    def accept(self, attempt: Attempt, good: Mask, paced: bool = False) -> Ints:
        """Take the step for the good members, and list the outputs at the times they passed.

        If `paced`, their `calm` is measured even in a final step.
        """
        members, last, length = attempt.members[good], attempt.last[good], attempt.length[good]
        if not len(members):
            return members
        new = rows_of(attempt.z, last)
        if paced or not attempt.final:
            moved = _widths_moved(rows_of(self.z.select(2, 0), members), new.select(2, 0))
            self.calm[members] = np.where(length > 0, length / moved, self.calm[members])
        self.z.index_copy_(0, torch.from_numpy(members).to(self.z.device), new)
        self.steps[type(self.steppers[attempt.stepper]).__name__] += len(members)
        self.reach[attempt.stepper, members], self.growth[members] = (a[good] for a in attempt.pace)
        # What another stepper learned about its reach goes stale.
        self.reach[1 + attempt.stepper :, members] *= 1.5
        stop = attempt.stop[last]
        later = self.clock[members] + length
        self.clock[members] = np.where(stop >= 0, self.times[members, stop], later)
        self.next_stop[members] = np.where(stop >= 0, stop + 1, self.next_stop[members])
        self.going[members] = np.isfinite(self.times[members, self.next_stop[members]])
        self.live = self.going.nonzero()[0]
        return (good[attempt.owner] & (attempt.stop >= 0)).nonzero()[0]

    def finish(
        self,
        operator: Operator,
        matrix: Ints,
        ends: list[Floats] | None = None,
        before: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Go through all the times, and give z at each, (member, stop, row, column).

        To `ends` are added, for each step, every member's clock and `calm` after it.
        `before` is called ahead of each step, and may change `z`.
        """
        result = self.z.new_empty(len(self.z), self.times.shape[1] - LOOKAHEAD, *self.z.shape[1:])
        while len(self.live):
            before()
            attempt = self.attempt(operator, matrix)
            outputs = self.accept(attempt, attempt.accurate, ends is not None)
            member = attempt.members[attempt.owner[outputs]]
            result[member, attempt.stop[outputs]] = attempt.z[outputs]
            if ends is not None:
                ends.append(np.stack([self.clock, self.calm]))
        return result


def filled(rows: Sequence[Floats]) -> Floats:
    """Rows of times as one array, the shorter ones repeating their last."""
    most = max(map(len, rows))
    return np.array([row[np.minimum(np.arange(most), len(row) - 1)] for row in rows])


def _widths_moved(old: Tensor, new: Tensor) -> Floats:
    """How far each member moved, as if it were a bell curve, in standard deviations."""
    sizes = torch.stack([new - old, new, old]).abs_().sum(2).numpy(force=True)
    apart = sizes[0] / (sizes[1] + sizes[2] + 1e-300)
    return 2.5 * np.arctanh(apart.clip(1e-12, 1 - 1e-12))


def _first_growth(operator: Operator, matrix: Ints, z: Tensor) -> Floats:
    """A peak that is left at a share s of the fastest rate makes terms grow by about √s."""
    size, (_, slots, width) = z.select(2, 0).abs(), operator.table.shape
    peak, row = size.max(1)
    slot = operator.slot.select(1, 0).index_select(0, row).numpy(force=True)
    diagonal = operator.table.take(torch.from_numpy((matrix * slots + slot) * width).to(z.device))
    rate, total = ((diagonal * peak).numpy(force=True), size.sum(1).numpy(force=True))
    lo, hi = operator.spectrum
    return np.sqrt(2 * np.abs(rate) / (total + 1e-300) / ((hi - lo)[matrix] + 1e-300)).clip(max=1)
