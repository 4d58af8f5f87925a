"""The recurrence on CUDA: one fused launch per term, replayed as a graph.

A program owns a tile of one member's rows. It reads the current term anywhere, and writes only its
own rows of the other buffer and of the sums, so nothing can race and no atomics are needed.
"""

import threading
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from fsptorch.engine.kernels.recurrence import ROUND, UNROLLED, Recurrence
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import checkpoint

_TILE = 512  # Numbers per program.
_GRAPH = 2 * ROUND  # Launches in a graph.
_capturing = threading.Lock()  # Torch allows one capture at a time.


def run(job: Recurrence, first: Ints, last: Ints) -> None:
    """Compute terms `first + 1` to `last` of each member."""
    operator, (rows, columns) = job.operator, job.terms.shape[2:]
    members = np.flatnonzero(last > first)
    lanes = triton.next_power_of_2(columns)
    height = max(_TILE // lanes, 2) // (4 if rows * lanes * 2 < _TILE else 1)
    tiles, count = triton.cdiv(rows, height), int((last - first).max())
    fields = [np.arange(len(first)), job.matrix, first, last, job.begin[:-1], job.begin[1:]]
    plan = torch.from_numpy(np.stack(fields, 1)[members]).to(job.terms.device)
    done, sizes = plan.new_zeros(1), job.sizes.new_zeros(len(members), tiles, count)
    tensors = operator.source, operator.slot, operator.table, job.abc, job.weights
    arguments = *(t.contiguous() for t in tensors), job.terms, job.sums, sizes, plan, done
    extents = rows, operator.table.shape[1], job.weights.shape[1], tiles, count
    shape = {"entries": operator.source.shape[1], "columns": columns, "lanes": lanes}
    shape["unrolled"] = shape["entries"] if shape["entries"] <= UNROLLED else 4

    def launch() -> None:
        for offset in range(1, _GRAPH + 1):
            term[(len(members) * tiles,)](*arguments, *extents, offset, height=height, **shape)
        done.add_(_GRAPH)

    _repeat(launch, triton.cdiv(count, _GRAPH), job.terms.device)
    # Terms past a member's last were not computed, and add nothing.
    k = (plan[:, 2, None] + 1 + torch.arange(count, device=plan.device)).minimum(plan[:, 3, None])
    job.sizes[plan[:, 0]] = job.sizes[plan[:, 0]].scatter_add_(1, k, sizes.sum(1))


def _repeat(launch: Callable[[], None], times: int, device: torch.device) -> None:
    if device.type != "cuda":  # Triton's interpreter.
        for _ in range(times):
            launch()
        return
    with torch.cuda.device(device):
        launch()  # Compiles the kernel, which a capture may not do.
        if times == 1:
            return
        # Not torch.cuda.graph, which would empty the allocator's cache on every step.
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        for _ in range(times - 1):
            checkpoint()
            graph.replay()


@triton.jit(do_not_specialize=["rows", "slots", "weight_count", "tiles", "count", "offset"])
def term(
    source: tl.tensor,
    slot: tl.tensor,
    tables: tl.tensor,
    abc: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    sums: tl.tensor,
    sizes: tl.tensor,
    plan: tl.tensor,
    done: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    weight_count: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    offset: tl.tensor,
    unrolled: tl.constexpr,
    entries: tl.constexpr,
    columns: tl.constexpr,
    lanes: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """One term of every member. Real numbers come through pointers: arguments would be float32."""
    program = tl.program_id(0).to(tl.int64)
    own = plan + program // tiles * 6
    turn = tl.load(done) + offset
    m, k = tl.load(own), tl.load(own + 2) + turn
    if k <= tl.load(own + 3):
        row = program % tiles * height + tl.arange(0, height)[:, None]
        column = tl.arange(0, lanes)[None, :]
        real, inside = row < rows, (row < rows) & (column < columns)
        here = row * columns + column
        table = tables + tl.load(own + 1) * slots * columns
        u = terms + (2 * m + 1 - k % 2) * rows * columns
        other = terms + (2 * m + k % 2) * rows * columns

        product = tl.zeros((height, lanes), tl.float64)
        for e in tl.range(entries, loop_unroll_factor=unrolled):
            j = tl.load(source + row * entries + e, real, 0).to(tl.int64) * columns
            s = tl.load(slot + row * entries + e, real, 0).to(tl.int64) * columns
            product += tl.load(table + s) * tl.load(u + j + column, inside, 0.0)
            if columns > 1:
                product += tl.load(table + s + column, inside & (column > 0), 0.0) * tl.load(u + j)
        current, previous = tl.load(u + here, inside, 0.0), tl.load(other + here, inside, 0.0)
        new = tl.load(abc + 3 * m) * product + tl.load(abc + 3 * m + 1) * current
        new = tl.where(inside, new + tl.load(abc + 3 * m + 2) * previous, 0.0)
        tl.store(other + here, new, inside)
        tl.store(sizes + program * count + turn - 1, tl.sum(tl.sum(tl.abs(new), 1), 0))

        # Every third term adds three at once, which spares two passes over the sums.
        q = tl.load(own + 4)
        end = tl.where(k % 3 == 0, tl.load(own + 5), q)
        while q < end:
            w = weights + q * weight_count + k
            w0, w1, w2 = tl.load(w), tl.load(w - 1), tl.load(w - 2)
            if (w0 != 0) | (w1 != 0) | (w2 != 0):
                total = sums + q * rows * columns + here
                added = w0 * new + w1 * current + w2 * previous
                tl.store(total, tl.load(total, inside, 0.0) + added, inside)
            q += 1
