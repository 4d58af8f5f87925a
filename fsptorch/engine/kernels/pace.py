"""How a kernel that chooses its own steps, of order 8, goes through stops and pieces."""

from typing import Any

import numpy as np

from fsptorch.engine.compiled import uncounted
from fsptorch.engine.operator import Floats

CLOCK, LENGTH, OUTPUT, STEPS = range(4)  # A member's state. With a length of 0, it cannot go on.


@uncounted
def planned(pieces: Any, member: int, piece: int, clock: float, length: float, stop: float) -> Any:
    """The piece that a step lies in, which is that one or a later one; its length; and its end."""
    _, begin, edges, _ = pieces
    while edges[piece, 1] <= clock and piece + 1 < begin[member + 1]:
        piece += 1
    goal = min(stop, edges[piece, 1]) if edges[piece, 1] > clock else stop
    count = np.ceil(0.95 * (goal - clock) / length)
    step = (goal - clock) / count
    return piece, step, goal if count == 1 else clock + step


@uncounted
def place(edges: Floats, clock: float, later: float) -> float:
    """Where that much after the clock is in a piece, from −1 to 1."""
    return min(2 * (clock - edges[0] + later) / (edges[1] - edges[0]) - 1, 1.0)


@uncounted
def adapted(length: float, step: float, excess: float, clock: float) -> float:
    """The next length, after a step with that error over the allowed one."""
    longer = step * min(max(0.85 * excess**-0.125, 0.1), 8.0)
    # A step that was cut short by a stop says little against a longer one.
    length = max(longer, length) if excess < 1e-2 else longer
    return length * (length > 1e-15 * clock + 1e-290)
