"""The steps of `RungeKutta`. Each member's z is one flat vector."""

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from fsptorch.engine.compiled import uncounted
from fsptorch.engine.kernels import team
from fsptorch.engine.kernels.lanes import aligned, fma, held, load, splat, store
from fsptorch.engine.kernels.pace import CLOCK, LENGTH, OUTPUT, STEPS, adapted, place, planned
from fsptorch.engine.kernels.products import product
from fsptorch.engine.nonlinear.dormand_prince import tableau
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.pieces import Pieces
from fsptorch.engine.threads import in_step, shares

STAGES = _ZEROS = 12
VECTORS = STAGES + 4  # The slopes, zeros, z, and two stages.
STABLE = 2.95  # Rate × step. Further, noise would grow in the fastest rows up to the tolerance.
_LIKE = (0,) * 16
_LOAD = 1.0  # Of a number in those, for `shares`: a part's stage should take 60 µs.


class Job(NamedTuple):
    """What the steps of some members read and write.

    Attributes:
        packed: The entries, as `product` takes them.
        shape: Likewise.
        margin: The zeros that lie before z in that layout.
        values: (member, number), the tables in it.
        places: Those of their numbers that vary.
        which: For each, its place among the varying slots' columns, followed by the twins'.
        built: (member, varying slot · column), what the diagonal was built with.
        leaving: (member, row), minus that diagonal.
        twins: (row, twin), as varying slots, and filled up with −1.
        fastest: (member,), gets the largest rate at which a state is left.
        z: (member, row · column).
    """

    packed: Any
    shape: Any
    margin: int
    values: Floats
    places: Ints
    which: Ints
    built: Floats
    leaving: Floats
    twins: Ints
    fastest: Floats
    z: Floats


def advance(job: Job, pieces: Pieces, *others: Any) -> None:
    """Take some steps. The others are the outputs, the tolerances, and those of an `Advance`."""
    room = aligned(VECTORS, len(_LIKE) * (2 + (job.z.shape[1] + job.margin) // len(_LIKE)))
    work = room, np.empty(2 * job.built.shape[1]), np.empty(pieces.series.shape[3])
    parts, rows = shares(room.size, _LOAD), len(job.shape[2]) - 1
    cuts = np.append(rows * np.arange(parts) // parts // len(_LIKE) * len(_LIKE), rows)
    crew = cuts, team.tally(parts * (parts > 1), 0), team.tally(1, 0), np.zeros(6)
    arguments = (*job,), (*pieces,), _tableau(), work, crew
    if parts == 1:
        _advance(*arguments, 0, *others)
    else:
        in_step(lambda part, _: _advance(*arguments, part, *others), parts, 1)


@cache
def _tableau() -> tuple[Floats, Floats]:
    """The nodes; and the weights of the later stages, of the result, and of its two errors."""
    nodes, _, weights = tableau(False)
    return nodes, weights[1:, 1:].copy()


@uncounted
def _advance(
    job: Any,
    pieces: Any,
    scheme: Any,
    work: Any,
    crew: Any,
    own: int,
    outputs: Any,
    tolerances: Any,
    state: Floats,
    members: Ints,
    budget: int,
) -> bool:
    """Thread 0 leads, and posts each stage. Another returns true if it is kept waiting.

    The crew has the rows at which parts are cut, their tally, that of the posts, and the order.
    """
    _, _, margin, values, places, which, built, leaving, twins, fastest, z = job
    (_, piece_begin, edges, series), (nodes, weights) = pieces, scheme
    (room, rates, basis), (begin, offsets, result), (_, tally, posts, order) = work, outputs, crew
    turn, now, source, target = 0, _ZEROS + 1, _ZEROS + 2, _ZEROS + 3
    while own:
        turn = max(turn, tally[own, team.BEGUN]) + 1
        if not team.wait(posts, turn, room.size):
            return True
        if order[0] < 0:
            return False
        _stage(job, room, weights, crew, own, turn)
    for m in members:
        if budget <= 0:
            break
        _copy(z[m], room[now, margin:])
        clock, length = state[m, CLOCK], state[m, LENGTH]
        q, piece = int(state[m, OUTPUT]), piece_begin[m]
        while q < begin[m + 1] and length > 0 and budget > 0:
            if clock >= offsets[q]:
                _copy(room[now, margin:], result[q])
                q += 1
                continue
            piece = planned(pieces, m, piece, clock, length, offsets[q])[0]
            _rates(series[piece], place(edges[piece], clock, 0.0), built[m], basis, rates)
            fastest[m] = _fastest(leaving[m], twins, rates[built.shape[1] :], series.shape[2])
            stable = min(length, STABLE / fastest[m])
            _, step, end = planned(pieces, m, piece, clock, stable, offsets[q])
            for s in range(STAGES):
                x = place(edges[piece], clock, step * nodes[s])
                _rates(series[piece], x, built[m], basis, rates)
                for n in range(len(places)):
                    values[m, np.uint64(places[n])] = rates[np.uint64(which[n])]
                turn, source, target = turn + 1, target, source
                order[0], order[1], order[2], order[3] = m, s, now, source if s else now
                order[4], order[5] = target, step
                team.finish(posts, 0, turn)
                _stage(job, room, weights, crew, own, turn)
                while not team.wait(tally, turn, room.size):
                    pass
            excess = _excess(room[target], room[1], room[2], tolerances)
            if excess <= 1:
                clock, now, target = end, target, now
            length = adapted(length, step, excess, clock)
            state[m, STEPS], budget = state[m, STEPS] + 1, budget - 1
        _copy(room[now, margin:], z[m])
        state[m, CLOCK], state[m, LENGTH], state[m, OUTPUT] = clock, length, q
    order[0] = -1
    team.finish(posts, 0, turn + 1)
    return False


@uncounted
def _stage(job: Any, room: Floats, weights: Floats, crew: Any, own: int, turn: int) -> None:
    """The slope and the next stage, in the parts that fall to this thread."""
    (packed, shape, _, values), (cuts, tally, _, order) = job[:4], crew
    for n in range(len(cuts) - 1):
        part = (own + n) % (len(cuts) - 1)
        if not team.begin(tally, part, turn):
            continue
        table, s, step = values[int(order[0])], int(order[1]), order[5]
        now, u, result = room[int(order[2])], room[int(order[3])], room[int(order[4])]
        for i in range(cuts[part], cuts[part + 1]):
            store(room[s], i, product(packed, table, u, held(load(u, i, shape[0])), i, shape))
        top, bottom = cuts[part] * len(shape[0]), cuts[part + 1] * len(shape[0])
        _combine(now, room, weights[s], step, result, top, bottom)
        # The two errors take the places of slopes that they do not read.
        for e in range(1, 3 if s == STAGES - 1 else 1):
            _combine(room[_ZEROS], room, weights[s + e], step, room[e], top, bottom)
        team.finish(tally, part, turn)


@uncounted
def _copy(source: Floats, target: Floats) -> None:
    for i in range(min(len(source), len(target))):
        target[i] = source[i]


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, _nrt=False)
def _rates(series: Floats, x: float, built: Floats, basis: Floats, rates: Floats) -> None:
    """The varying slots at that place in a piece, and then their twins."""
    basis[0], basis[1] = 1.0, x
    for k in range(2, len(basis)):
        basis[k] = 2 * x * basis[k - 1] - basis[k - 2]
    for v in range(len(series)):
        for c in range(series.shape[1]):
            n, value = np.uint64(v * series.shape[1] + c), 0.0
            for k in range(len(basis)):
                value += basis[k] * series[v, c, k]
            rates[n] = value if c else max(value, 0.0)
            rates[n + np.uint64(len(built))] = built[n] - rates[n]


@uncounted
def _fastest(leaving: Floats, twins: Ints, values: Floats, width: int) -> float:
    """The largest rate at which a state is left."""
    fastest = 0.0
    for i in range(len(twins)):
        rate = leaving[i]
        for n in range(twins.shape[1]):
            rate -= values[np.uint64(twins[i, n] * width)] if twins[i, n] >= 0 else 0.0
        fastest = max(fastest, rate)
    return fastest


@uncounted
def _combine(
    start: Floats,
    slopes: Floats,
    weights: Floats,
    step: float,
    result: Floats,
    top: int,
    bottom: int,
) -> None:
    """The slopes that have a weight are the first, and one run of others."""
    first, last, count = 1, len(weights), len(start) // len(_LIKE)
    while not weights[last - 1]:
        last -= 1
    while first < last and not weights[first]:
        first += 1
    h = splat(step, _LIKE)
    for i in range(top // len(_LIKE), -(-bottom // len(_LIKE))):
        total = fma(splat(weights[0], _LIKE), load(slopes, i, _LIKE), splat(0.0, _LIKE))
        for s in range(np.uint64(first), np.uint64(last)):
            total = fma(splat(weights[s], _LIKE), load(slopes, s * count + i, _LIKE), total)
        store(result, i, fma(h, total, load(start, i, _LIKE)))


@numba.njit(cache=True, nogil=True, fastmath={"reassoc"}, error_model="numpy", _nrt=False)
def _excess(z: Floats, fifth: Floats, third: Floats, tolerances: Any) -> float:
    """The error over the allowed one: in all, or with a relative tolerance in the worst row."""
    (relative, absolute, width), worst = tolerances, 1e-30
    width = width if relative else len(z)
    for top in range(0, len(z) - width + 1, width):
        size = error = crude = 0.0
        for i in range(np.uint64(top), np.uint64(top + width)):
            size, error, crude = size + abs(z[i]), error + abs(fifth[i]), crude + abs(third[i])
        allowed = relative * size + absolute if relative else absolute * size
        if not error <= worst * allowed:
            excess = error / allowed * (error / math.hypot(error, crude))
            worst = max(worst, excess) if excess < np.inf else np.inf
    return worst
