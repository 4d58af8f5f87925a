"""Keep threads in step inside compiled code. Waking one from Python takes as long as a term.

The rows are cut into parts, and a tally holds the last term of each that was begun, and finished.
A thread does its own part and then any that is not begun, so none waits for one that has no core.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fsptorch.engine.compiled import uncounted
from fsptorch.engine.operator import Ints

BEGUN, _FINISHED = 0, 8  # Each has its own cache line.


def tally(parts: int, term: int) -> Ints:
    """(part, count), after that term. With no parts, it is that of a thread which works alone."""
    return np.full((parts, 2 * _FINISHED), term)


@uncounted
def wait(counts: Ints, term: int, patience: int) -> bool:
    """Whether all parts finish that term within so many looks."""
    for part in range(len(counts)):
        while _read(counts[part, _FINISHED:]) < term:
            patience -= 1
            if patience < 0:
                return False
    return True


@uncounted
def begin(counts: Ints, part: int, term: int) -> bool:
    """Whether it falls to this thread."""
    if not len(counts):
        return True
    return _read(counts[part]) < term and _raise(counts[part], term) < term


@uncounted
def finish(counts: Ints, part: int, term: int) -> None:
    """A thread that sees this also sees all that was written before."""
    if len(counts):
        _raise(counts[part, _FINISHED:], term)


@intrinsic
def _read(typing: Any, row: Any) -> Any:
    """Its first number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(row)(context, builder, args[0]).data
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(row), emit


@intrinsic
def _raise(typing: Any, row: Any, least: Any) -> Any:
    """Raise its first number to that, and give what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(row)(context, builder, args[0]).data
        return builder.atomic_rmw("max", address, args[1], "acq_rel")

    return types.int64(row, types.int64), emit
