"""The recurrence on the CPU. Threads share members or rows."""

from typing import Any

import numba
import numpy as np
from torch.nn.functional import pad

from fsptorch.engine.compiled import compiled
from fsptorch.engine.kernels import team
from fsptorch.engine.kernels.lanes import (
    add_abs,
    fma,
    held,
    load,
    multiply,
    splat,
    store,
    total,
)
from fsptorch.engine.kernels.products import by_rows, product
from fsptorch.engine.kernels.recurrence import ROUND, Recurrence, nanoseconds
from fsptorch.engine.kernels.runs import Runs
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import available, checkpoint, in_step, share

_WORK_PER_CALL = 30_000_000  # Compiled code cannot be interrupted, so it returns this often.
_WORTH_RUNS = 200_000  # Rows × terms.
_WORTH_UNROLLING = 1500  # Rows in all. Each length of row takes seconds to compile.
_TIME_PER_THREAD = 60_000  # Nanoseconds in a term, which repay a wait for the others after it.
_ROW = 2  # A row's own work, in entries.
_PATIENCE = 32  # Looks at the other threads, for each row of a part, before one goes to sleep.
_ALONE = team.tally(0, 0)


def run(job: Recurrence, first: Ints, last: Ints) -> None:
    """Compute terms `first + 1` to `last` of each member."""
    operator, (rows, width) = job.operator, job.terms.shape[2:]
    if operator.short:
        packed, shape = by_rows(operator.short, width, False)
        longer = pad(job.terms, (0, 0, 0, operator.short.size - rows))
        _shared(
            job,
            first,
            last,
            shape,
            packed,
            *(a.numpy() for a in (operator.table, longer, job.sums)),
        )
        job.terms[:] = longer[:, :, :rows]
        return None
    if width > 1 or (last - first).sum() * rows < _WORTH_RUNS:
        packed, shape = by_rows(operator, width, width > 1 and len(last) * rows > _WORTH_UNROLLING)
        arrays = (each.numpy() for each in (operator.table, job.terms, job.sums))
        return _shared(job, first, last, shape, packed, *arrays)
    runs = Runs.of(operator)
    terms, sums = runs.blocks(job.terms), runs.blocks(job.sums)
    _shared(job, first, last, runs.shape, runs.packed, runs.values(operator.table), terms, sums)
    for own, blocks in (job.terms, terms), (job.sums, sums):
        own.numpy()[:] = runs.rows(blocks, own)
    return None


def _shared(job: Recurrence, first: Ints, last: Ints, shape: Any, *arrays: Any) -> None:
    """The arrays are the first four that `_advance` takes."""
    fixed = *arrays, job.abc.numpy(), job.weights.numpy(), job.matrix, job.begin
    sizes, busy, rows = job.sizes.numpy(), (last > first).nonzero()[0], arrays[3].shape[1]

    def advance(members: Ints) -> None:
        stride = ROUND * max(1, _WORK_PER_CALL // (ROUND * rows * len(members)))
        alone = np.array([0, rows]), _ALONE, 0
        for done in range(0, (last - first)[members].max(), stride):
            checkpoint()
            _advance(*fixed, sizes[None], members, first, last, (done, done + stride), alone, shape)

    def together(members: Ints) -> None:
        (m,), stride = members, max(1, _WORK_PER_CALL // rows)
        own, tally = np.zeros((parts, *sizes.shape)), team.tally(parts, first[m])

        def turn(part: int, number: int) -> bool:
            until = min((number + 1) * stride, last[m] - first[m])
            span = number * stride, until
            _advance(*fixed, own, members, first, last, span, (cuts, tally, part), shape)
            return bool(tally[:, team.BEGUN].min() < first[m] + until)

        in_step(turn, parts, -((first[m] - last[m]) // stride))
        sizes[m] += own[:, m].sum(0)

    time = job.operator.size * nanoseconds(job.operator)
    parts = min(available(), int(time / _TIME_PER_THREAD))
    if parts <= len(busy) or job.operator.short:
        return share(advance, (last - first) * float(rows))
    work = shape[2] + _ROW * np.arange(rows + 1)
    cuts = work.searchsorted(np.linspace(0, work[-1], parts + 1))
    for members in busy[:, None]:
        together(members)
    return None


@numba.njit(inline="always")
def _term(
    packed: Any, table: Floats, abc: Any, u: Floats, other: Floats, i: int, shape: Any
) -> Any:
    """Row i of the next term, which replaces the previous one. Returns the three, newest first."""
    current, previous = held(load(u, i, shape[0])), load(other, i, shape[0])
    applied = product(packed, table, u, current, i, shape)
    new = fma(abc[0], applied, fma(abc[1], current, multiply(abc[2], previous)))
    store(other, i, new)
    return new, current, previous


@compiled
def _advance(
    packed: Any,
    tables: Floats,
    terms: Floats,
    sums: Floats,
    abc: Floats,
    weights: Floats,
    matrix: Ints,
    begin: Ints,
    sizes: Floats,
    members: Ints,
    first: Ints,
    last: Ints,
    span: tuple[int, int],
    place: tuple[Ints, Ints, int],
    shape: Any,
) -> None:
    """The span is that of the terms, counted from `first`. The sizes are (part, member, term).

    The place has the rows at which the parts are cut, the team's tally, and this thread's part.
    It returns early if another thread keeps it waiting.
    """
    (done, until), (cuts, tally, own) = span, place
    rows, like = sums.shape[1], shape[0]
    due = np.empty(len(weights), np.int64)
    due_weights = np.empty((len(weights), 3))
    for m in members:
        table = tables[matrix[m]]
        factors = splat(abc[m, 0], like), splat(abc[m, 1], like), splat(abc[m, 2], like)
        for k in range(first[m] + done + 1, min(first[m] + until, last[m]) + 1):
            if not team.wait(tally, k - 1, _PATIENCE * cuts[1]):
                return
            u, other = terms[m, 1 - k % 2], terms[m, k % 2]
            for i in range(rows, len(u)):  # The partial sums of a short pattern.
                store(u, i, product(packed, table, u, splat(0.0, like), i, shape))
            count = 0
            for q in range(begin[m], begin[m + 1] if k % 3 == 0 else 0):
                if weights[q, k - 2] != 0 or weights[q, k - 1] != 0 or weights[q, k] != 0:
                    due[count] = q * rows
                    for back in range(3):
                        due_weights[count, back] = weights[q, k - back]
                    count += 1
            for turn in range(own - len(sizes), own):
                part = turn + len(sizes) if turn < 0 else turn
                if not team.begin(tally, part, k):
                    continue
                top, bottom, size = cuts[part], cuts[part + 1], splat(0.0, like)
                for i in range(top, top if count else bottom):
                    size = add_abs(size, _term(packed, table, factors, u, other, i, shape)[0])
                for i in range(top, bottom if count else top):
                    new, current, previous = _term(packed, table, factors, u, other, i, shape)
                    size = add_abs(size, new)
                    for d in range(count):
                        value = load(sums, due[d] + i, like)
                        value = fma(splat(due_weights[d, 0], like), new, value)
                        value = fma(splat(due_weights[d, 1], like), current, value)
                        value = fma(splat(due_weights[d, 2], like), previous, value)
                        store(sums, due[d] + i, value)
                sizes[part, m, k] = total(size)
                team.finish(tally, part, k)
