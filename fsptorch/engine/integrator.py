"""What the march asks of an integrator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints, Mask, Operator
from fsptorch.engine.varying import Window

ROUNDING = 2.0**-52
FINEST = 1e-13  # Relative to ‖z‖₁, an estimate below this is rounding.


class Stalled(Exception):  # noqa: N818
    """Where that member has got to, its steps fail however short they are."""

    def __init__(self, member: int, reached: float) -> None:
        self.member, self.reached = member, reached


@dataclass(frozen=True)
class Outlook:
    """What lies ahead of a batch of members.

    Attributes:
        operator: The matrices.
        matrix: (member,), the matrix of each member.
        ahead: (member, stop), the times to the next few stops, filled up with infinity.
        reach: (member,), what the integrator returned after the member's last step; 0 at first.
        growth: (member,), by how much the logarithm of a series' terms lately grew with each.
        calm: (member,), the time in which z lately moved by its own width; NaN at first.
        tolerance: The error allowed in a step, relative to ‖z‖₁.
        room: The bytes that a step may use.
        relative: For a Markov generator, the error that a row may also have, relative to itself.
        clear: (member,), the time to the next fence.
        halt: (member,), the time to the next halt.
        rate: (member,), if the matrices vary, their largest diagonal now.
        readable: Whether their varying rates can be had apart.
        scouted: Whether another stepper has offered to find out `calm`.
    """

    operator: Operator
    matrix: Ints
    ahead: Floats
    reach: Floats
    growth: Floats
    calm: Floats
    tolerance: float
    room: float
    relative: float = 0.0
    clear: Floats | float = np.inf
    halt: Floats | float = np.inf
    rate: Floats | None = None
    readable: bool = False
    scouted: bool = False

    @property
    def spectrum(self) -> tuple[Floats, Floats]:
        """Bounds on the real parts of each member's eigenvalues."""
        if self.rate is not None:
            return -2 * self.rate, np.zeros_like(self.rate)
        lo, hi = self.operator.spectrum
        return lo[self.matrix], hi[self.matrix]

    @property
    def known_reach(self) -> Floats:
        """The reach, infinite at first."""
        return np.where(self.reach > 0, self.reach, np.inf)

    def wary_reach(self, widths: float) -> Floats:
        """With a scout, no more than z lately took to move by that many widths, and 0 at first."""
        if not self.scouted:
            return self.known_reach
        return np.minimum(self.known_reach, np.where(np.isnan(self.calm), 0, widths * self.calm))

    def unfenced(self) -> "Outlook":
        """For a stepper that minds the fences by itself."""
        return replace(self, clear=self.halt)

    def outputs(self, span: Floats) -> Ints:
        """How many stops a step of that length passes before its end."""
        return (self.ahead < span[:, None]).sum(1)

    def span(self, pace: Floats) -> Floats:
        """The step for that pace: to the last stop in reach, or an equal part of the way to one."""
        goal, pace = np.minimum(self.ahead[:, 0], self.clear), np.minimum(pace, self.clear)
        with np.errstate(all="ignore"):
            part = goal / np.ceil(goal / pace)
        within = (self.ahead <= pace[:, None]) & np.isfinite(self.ahead)
        furthest = np.where(within, self.ahead, 0).max(1)
        return np.where(self.ahead[:, 0] <= pace, furthest, part)


@dataclass(frozen=True)
class Offer:
    """The step that an integrator would take.

    Attributes:
        span: (member,), its length, from `Outlook.span`.
        cost: (member,), in operator products; infinite if the step cannot be taken.
        scouts: Whether the step is short and sure, so that others need not guess their reach.
    """

    span: Floats
    cost: Floats
    scouts: bool = False

    @cached_property
    def price(self) -> Floats:
        """The cost of a unit of time."""
        return self.cost / np.maximum(self.span, 1e-200)


@dataclass(frozen=True)
class Request:
    """One step for a batch of members, each with its own output times.

    Attributes:
        operator: The matrices.
        matrix: (member,), the matrix of each member.
        z: (member, row, column) at the start of the step.
        offsets: (output,), times from the start, ascending within a member.
        begin: (member + 1,); member m owns outputs `begin[m]` to `begin[m + 1] - 1`.
        reach: (member,), as in the outlook.
        growth: (member,), likewise.
        tolerance: The error allowed in this step, relative to ‖z‖₁.
        relative: As in the outlook.
        window: The matrices if they vary. Then `operator` only gives their pattern.
    """

    operator: Operator
    matrix: Ints
    z: Tensor
    offsets: Floats
    begin: Ints
    reach: Floats
    growth: Floats
    tolerance: float
    relative: float = 0.0
    window: Window | None = None

    @cached_property
    def owner(self) -> Ints:
        """The member of each output."""
        return np.arange(len(self.matrix)).repeat(self.begin[1:] - self.begin[:-1])

    @cached_property
    def last(self) -> Ints:
        """The final output of each member."""
        return self.begin[1:] - 1


@dataclass(frozen=True)
class Outcome:
    """The answer to a `Request`.

    Attributes:
        z: (output, row, column).
        accurate: (member,); a member that is not takes the step again, shorter.
        reach: (member,), to hand back with the next request.
        products: (member,), the operator products spent, or their equal in other work.
        growth: (member,), as in the outlook, if the step has measured it.
    """

    z: Tensor
    accurate: Mask
    reach: Floats
    products: Ints
    growth: Floats | None = None


class Integrator(ABC):
    """What a user selects: one stepper, or several that compete for each step."""

    @property
    @abstractmethod
    def steppers(self) -> tuple["Stepper", ...]:
        """The first of them takes a step that costs them all the same."""

    @abstractmethod
    def varying(self, dense: bool) -> tuple["Stepper", ...]:
        """Those for matrices that change with time; `dense` if there are very many stops."""


class Stepper(Integrator):
    """A way to advance dz/dt = A z."""

    @property
    def steppers(self) -> tuple["Stepper", ...]:
        """Itself alone."""
        return (self,)

    def varying(self, dense: bool) -> tuple["Stepper", ...]:
        """Itself, unless it needs A to be constant."""
        return (self,)

    @abstractmethod
    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """The step that each member should try. It need not be exact above the rival's price."""

    @abstractmethod
    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """The fewest products that could cover each ρ, half the spectrum's width times the time."""

    @abstractmethod
    def step(self, request: Request) -> Outcome:
        """Attempt the step."""


def judge(
    request: Request, error: Tensor, new: Tensor, slack: Callable[[float], float], order: int
) -> tuple[Mask, Floats]:
    """Whether each member's error in the new z is allowed, and its next step length.

    The slack turns the tolerance of the result into that of the cruder estimate of its error.
    """
    error, size = error.abs().sum(2), request.z.abs().sum(2)
    allowed = max(slack(request.tolerance), FINEST)
    if request.relative and request.tolerance < FINEST:  # The far tail has to be right.
        allowed = slack(request.relative)
        relative = (error / (new.abs().sum(2) + request.tolerance / allowed)).amax(1)
    elif (floor := request.operator.floor) is None:
        relative = error.sum(1) / size.sum(1).clamp_min(1e-300)
    else:
        size = size + new.abs().sum(2)
        relative = (error / (size + floor * size.amax(1, keepdim=True).clamp(1e-280, 1))).amax(1)
    excess = np.nan_to_num(relative.cpu().numpy() / allowed, nan=1e30)
    span = request.offsets[request.last]
    reach = span * np.clip(0.85 * excess.clip(min=1e-30) ** (-1 / order), 0.1, 5)
    # A step that was cut short by a stop says little against a longer one.
    return excess <= 1, np.where(excess < 0.1, np.maximum(reach, request.reach), reach)
