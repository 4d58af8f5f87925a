"""Gillespie's direct method, on many paths in step, so that every loop fills vector registers.

Each lane holds one path, with its own clock and random stream, and takes the next when that ends.
Where rates vary, each is a straight line within a span, and candidates are thinned.
"""

from typing import Any

import numba
import numpy as np

from fsptorch.engine.compiled import fused, uncounted
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.scalar.elementary import logarithm
from fsptorch.engine.scalar.interpreter import run

LANES = 128
_LIKE = (0,) * LANES
BUSY, DONE, BAD_RATE, NEGATIVE = range(4)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def workspace(registers: int, reactions: int) -> tuple[Any, ...]:
    """What `advance` keeps between calls."""
    values, clocks = np.zeros((2, registers, LANES)), np.zeros((6 + 2 * reactions, LANES))
    places, streams = np.full((2, LANES), -1, np.int64), np.zeros(LANES, np.uint64)
    return values, clocks, places, streams


@numba.njit(inline="always")
def _mixed(state: Any) -> Any:
    """SplitMix64's output, by Steele, Lea and Flood."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@numba.njit(inline="always")
def _uniform(state: Any) -> float:
    """Strictly between 0 and 1."""
    return (np.int64(_mixed(state) >> np.uint64(12)) + 0.5) * 2.0**-52


@uncounted
def _run(code: Ints, registers: Floats) -> None:
    run(code, registers, _LIKE, LANES)


@fused
def advance(model: Any, timeline: Any, paths: Any, space: Any, queue: Ints, turns: int) -> Any:
    """Take that many turns, or fewer. Gives a status, and for a fault its lane and its reaction.

    Args:
        model: The code; the registers of the coefficients, the rates and the bursts' means;
            the changes, as (reaction, species, amount); and each burst's species.
        timeline: The edges; the coefficients; whether any varies in a span; the output of each
            span's end, or -1; and the first span, and the one after the last.
        paths: Each one's sample, stream, counts, extrinsic rates by span, and outputs.
        space: From `workspace`.
        queue: The next path to begin, and the end of the paths.
        turns: Each gives every lane one event, or takes it to the end of its span.
    """
    code, _, rate, _, changes, _ = model
    values, clocks, places, streams = space
    count, varies = len(rate), timeline[2]
    clock, begin, end, total, other, target = (
        clocks[0],
        clocks[1],
        clocks[2],
        clocks[3],
        clocks[4],
        clocks[5],
    )
    sums, fired, left, right = (
        clocks[6 : 6 + count],
        clocks[6 + count :],
        values[0],
        values[1 * varies],
    )
    species = paths[2].shape[1]
    for _ in range(turns):
        ended = 0
        for i in range(LANES):
            ended += clock[i] >= end[i]
        if ended and not _next_spans(model, timeline, paths, space, queue):
            return DONE, 0, 0
        for side in range(1 + varies):
            _run(code, values[side])
        faults = 0
        for side in range(1 + varies):
            own = other if side else total
            own[:] = 0
            for r in range(count):
                row, running = values[side, rate[r]], sums[r]
                for i in range(LANES):
                    faults += not 0 <= row[i] < 1e150
                    running[i] = own[i] = own[i] + row[i]
        for lane in range(LANES if faults else 0):
            for r in range(count if places[0, lane] >= 0 else 0):
                if not (0 <= left[rate[r], lane] < 1e150 and 0 <= right[rate[r], lane] < 1e150):
                    return BAD_RATE, lane, r
        for i in range(LANES if varies else 0):
            total[i] = max(total[i], other[i])
        for i in range(LANES):
            streams[i] += _GOLDEN + _GOLDEN
            later = clock[i] - logarithm(_uniform(streams[i])) / total[i]
            happens = later < end[i]
            clock[i] = later if happens else end[i] if places[0, i] >= 0 else 0.0
            happens &= places[0, i] >= 0
            target[i] = _uniform(streams[i] - _GOLDEN) * total[i] if happens else np.inf
        for i in range(LANES if varies else 0):
            other[i], total[i] = (clock[i] - begin[i]) / (end[i] - begin[i]), 0.0
        for r in range(count if varies else 0):
            a, b, running = left[rate[r]], right[rate[r]], sums[r]
            for i in range(LANES):
                running[i] = total[i] = total[i] + a[i] + other[i] * (b[i] - a[i])
        other[:] = 0
        for r in range(count):
            running, own = sums[r], fired[r]
            for i in range(LANES):
                passed = 1.0 if target[i] < running[i] else 0.0
                own[i], other[i] = passed - other[i], passed
        faults = 0
        for e in range(len(changes)):
            own, x, amount = fired[changes[e, 0]], left[changes[e, 1]], float(changes[e, 2])
            for i in range(LANES):
                x[i] += amount * own[i]
                faults += x[i] < 0
        _burst(model, left, fired, streams)
        for lane in range(LANES if faults else 0):
            if left[:species, lane].min() < 0:
                return NEGATIVE, lane, fired[:, lane].argmax()
        for s in range(species if varies else 0):
            for i in range(LANES):
                right[s, i] = left[s, i]
    return BUSY, 0, 0


@fused
def _burst(model: Any, registers: Floats, fired: Floats, streams: Any) -> None:
    for r in range(len(fired)):
        for i in range(LANES if model[3][r] >= 0 else 0):
            if fired[r, i]:
                streams[i] += _GOLDEN
                size = -np.log(_uniform(streams[i])) / np.log1p(1 / registers[model[3][r], i])
                registers[model[5][r], i] += np.floor(size)


@fused
def _next_spans(model: Any, timeline: Any, paths: Any, space: Any, queue: Ints) -> bool:
    """Move each lane that has reached the end of its span on. Gives whether any has work left."""
    edges, coefficients, _, output, first, last = timeline
    sample, seeds, counts, extrinsic, results = paths
    values, clocks, places, streams = space
    species, busy = counts.shape[1], False
    for i in range(LANES):
        while clocks[0, i] >= clocks[2, i]:
            path, span = places[0, i], places[1, i] + 1
            for s in range(species if path >= 0 else 0):
                counts[path, s] = values[0, s, i]
                if output[span - 1] >= 0:
                    results[path, output[span - 1], s] = values[0, s, i]
            if path < 0 or span == last:
                if queue[0] == queue[1]:
                    places[0, i], clocks[0, i], clocks[1, i], clocks[2, i] = -1, 0.0, 0.0, 1.0
                    break
                path, span = queue[0], first
                queue[0] += 1
                streams[i] = _mixed(seeds[path] + np.uint64(first))
            places[0, i], places[1, i] = path, span
            clocks[0, i], clocks[1, i], clocks[2, i] = edges[span], edges[span], edges[span + 1]
            for side in range(2):
                for s in range(species):
                    values[side, s, i] = counts[path, s]
                for e in range(extrinsic.shape[2]):
                    values[side, species + e, i] = extrinsic[
                        path, min(span, extrinsic.shape[1] - 1), e
                    ]
                for c in range(len(model[1])):
                    values[side, model[1][c], i] = coefficients[sample[path], span, side, c]
        busy |= places[0, i] >= 0
    return busy
