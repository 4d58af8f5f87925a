"""The recurrence on the CPU: a row's columns are one vector, and members go to threads."""

from typing import Any

import numba
import numpy as np

from fsptorch.engine.kernels.lanes import (
    add_abs,
    add_rest,
    fma,
    load,
    load_first,
    splat,
    store,
    total,
)
from fsptorch.engine.kernels.recurrence import ROUND, UNROLLED, Recurrence
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import checkpoint, share

_WORK_PER_CALL = 30_000_000  # Compiled code cannot be interrupted, so it returns this often.


def run(job: Recurrence, first: Ints, last: Ints) -> None:
    """Compute terms `first + 1` to `last` of each member."""
    operator = job.operator
    tensors = operator.source.view(-1), operator.slot.view(-1), operator.table, job.abc, job.weights
    arrays = [tensor.numpy() for tensor in (*tensors, job.terms, job.sums, job.sizes)]
    # Tuple lengths are compile-time constants, which fix the vector width and unroll each row.
    entries = operator.source.shape[1]
    shape = (0,) * job.terms.shape[-1], (0,) * entries if entries <= UNROLLED else np.empty(entries)

    def advance(members: Ints) -> None:
        stride = ROUND * max(1, _WORK_PER_CALL // (ROUND * operator.size * len(members)))
        for done in range(0, (last - first)[members].max(), stride):
            checkpoint()
            ends = np.minimum(last, first + done + stride)
            _advance(*arrays, job.matrix, job.begin, members, first + done, ends, shape)

    share(advance, (last - first) * float(operator.size))


@numba.njit(inline="always")
def _term(
    source: Any, slot: Any, table: Floats, abc: Any, u: Floats, other: Floats, i: int, shape: Any
) -> Any:
    """Row i of the next term, which replaces the previous one. Returns the three, newest first."""
    like, entries = shape
    current, previous, zero = load(u, i, like), load(other, i, like), splat(0.0, like)
    s = slot[np.uint64(i * len(entries))]
    product = fma(splat(load_first(table, s, like), like), current, zero)
    coupling = fma(load(table, s, like), splat(load_first(u, i, like), like), zero)
    for k in range(1, len(entries)):
        at = np.uint64(i * len(entries) + k)
        j, s = source[at], slot[at]
        product = fma(splat(load_first(table, s, like), like), load(u, j, like), product)
        coupling = fma(load(table, s, like), splat(load_first(u, j, like), like), coupling)
    new = fma(
        abc[0], add_rest(product, coupling), fma(abc[1], current, fma(abc[2], previous, zero))
    )
    store(other, i, new)
    return new, current, previous


@numba.njit(nogil=True, cache=True)
def _advance(
    source: Any,
    slot: Any,
    tables: Floats,
    abc: Floats,
    weights: Floats,
    terms: Floats,
    sums: Floats,
    sizes: Floats,
    matrix: Ints,
    begin: Ints,
    members: Ints,
    first: Ints,
    last: Ints,
    shape: Any,
) -> None:
    rows, like = terms.shape[2], shape[0]
    due = np.empty(len(weights), np.int64)
    due_weights = np.empty((len(weights), 3))
    for m in members:
        table = tables[matrix[m]]
        factors = splat(abc[m, 0], like), splat(abc[m, 1], like), splat(abc[m, 2], like)
        for k in range(first[m] + 1, last[m] + 1):
            u, other = terms[m, 1 - k % 2], terms[m, k % 2]
            count = 0
            for q in range(begin[m], begin[m + 1] if k % 3 == 0 else 0):
                if weights[q, k - 2] != 0 or weights[q, k - 1] != 0 or weights[q, k] != 0:
                    due[count] = q * rows
                    for back in range(3):
                        due_weights[count, back] = weights[q, k - back]
                    count += 1
            size = splat(0.0, like)
            for i in range(0 if count else rows):
                size = add_abs(size, _term(source, slot, table, factors, u, other, i, shape)[0])
            for i in range(rows if count else 0):
                new, current, previous = _term(source, slot, table, factors, u, other, i, shape)
                size = add_abs(size, new)
                for d in range(count):
                    value = fma(splat(due_weights[d, 0], like), new, load(sums, due[d] + i, like))
                    value = fma(splat(due_weights[d, 1], like), current, value)
                    value = fma(splat(due_weights[d, 2], like), previous, value)
                    store(sums, due[d] + i, value)
            sizes[m, k] = total(size)
