"""Matrices that change with time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Operator


@dataclass(frozen=True)
class Varying:
    """A(t) for a batch of members, on one pattern.

    Attributes:
        matrices: Given members and times, both (n,), the operator with those n matrices.
        fences: (member, fence), ascending and filled up with infinity. No step crosses one.
        nudge: A fence is known to this precision, so A is read no closer to a step's ends.
        rate: (member,), the largest diagonal that was last seen.
        halts: Like the fences, those at which the caller has to act.
        rates: Like `matrices`, but only the slots that vary, apart from the diagonal's, and
            their part of the table. Each column of A must sum to 0.
        transposed: Whether it is each row that does.
    """

    matrices: Callable[[Ints, Floats], Operator]
    fences: Floats
    nudge: float
    rate: Floats
    halts: Floats
    rates: Callable[[Ints, Floats], tuple[Ints, Tensor]] | None = None
    transposed: bool = False

    def clear(self, members: Ints, clock: Floats) -> list[Floats]:
        """The times to each member's next fence, and to its next halt."""
        both = (times[members] - clock[:, None] for times in (self.fences, self.halts))
        return [np.where(a > self.nudge, a, np.inf).min(1, initial=np.inf) for a in both]


@dataclass(frozen=True)
class Window:
    """A(t) during one step.

    Attributes:
        members: (member,), those that take the step.
        clock: (member,), when it begins.
        span: (member,), its length.
    """

    varying: Varying
    members: Ints
    clock: Floats
    span: Floats

    def __getitem__(self, chosen: Ints) -> "Window":
        return replace(
            self, members=self.members[chosen], clock=self.clock[chosen], span=self.span[chosen]
        )

    def at(self, offsets: Floats) -> Operator:
        """The matrices at the times from the start, (member, n), member by member."""
        span = self.span[:, None]
        margin = np.minimum(self.varying.nudge, span / 2)
        times = self.clock[:, None] + offsets.clip(margin, span - margin)
        operator = self.varying.matrices(self.members.repeat(times.shape[1]), times.ravel())
        self.varying.rate[self.members] = -operator.spectrum[0].reshape(times.shape).min(1) / 2
        return operator
