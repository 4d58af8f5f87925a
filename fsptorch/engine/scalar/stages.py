"""The stages of an explicit Runge–Kutta step on a listing, and their transpose.

One vector of members goes through all the stages together, so that its slopes stay in cache.
Arrays have the members last. `k` holds y and then each stage's slope, and a row of the weights
combines those: first for each stage's argument, and then for each output.
"""

import numpy as np

from fsptorch.engine.compiled import compiled, uncounted
from fsptorch.engine.kernels.lanes import (
    add,
    aligned,
    fma,
    load,
    load_at,
    multiply,
    splat,
    store,
    store_at,
)
from fsptorch.engine.operator import Floats
from fsptorch.engine.scalar.interpreter import run
from fsptorch.engine.scalar.listing import Listing

LANES = 16
_LIKE = (0,) * LANES


@compiled
def forward(
    f: Listing, weights: Floats, y: Floats, fixed: Floats, out: Floats, begin: int, end: int
) -> None:
    """Add to `out`, (output, unknown, member), for those members.

    `fixed` is (stage, input, member), with one stage if they are the same for all.
    """
    size, stages = len(y), weights.shape[1] - 1
    k, registers = aligned((1 + stages) * size, LANES), _registers(f, size + fixed.shape[1])
    for first in range(begin, end, LANES):
        _stages(f, weights, y, fixed, first, k, registers)
        for r in range(len(out)):
            _combine(weights[stages + r], k, registers, size)
            _scatter(registers, out[r], first)


@compiled
def backward(
    f: Listing,
    transpose: Listing,
    weights: Floats,
    y: Floats,
    fixed: Floats,
    slope: Floats,
    of_y: Floats,
    of_fixed: Floats,
) -> None:
    """Given the gradient in the outputs, add those in y and in the fixed inputs."""
    size, stages, inputs = len(y), weights.shape[1] - 1, fixed.shape[1]
    k, pulled = aligned((1 + stages) * size, LANES), aligned((1 + stages) * size, LANES)
    ahead, back = _registers(f, size + inputs), _registers(transpose, 2 * size + inputs)
    found = aligned(size + inputs, LANES)
    for first in range(0, y.shape[1], LANES):
        _stages(f, weights, y, fixed, first, k, ahead)
        pulled[:] = 0
        for r in range(len(slope)):
            _gather(slope[r], first, found)
            _spread(weights[stages + r], found, pulled, size)
        for i in range(stages - 1, -1, -1):
            _combine(weights[i, : i + 1], k, back, size)
            back[size : 2 * size] = pulled[(1 + i) * size : (2 + i) * size]
            _evaluate(transpose, fixed[i % len(fixed)], first, True, back, 2 * size)
            for j, place in enumerate(transpose.results):
                store(found, j, load(back, place, _LIKE))
            _spread(weights[i, : i + 1], found, pulled, size)
            _scatter(found[size:], of_fixed[i % len(fixed)], first)
        _scatter(pulled, of_y, first)


@compiled
def _registers(f: Listing, inputs: int) -> Floats:
    registers = aligned(f.size, LANES)
    for i, value in enumerate(f.constants):
        registers[inputs + i] = value
    return registers


@uncounted
def _stages(
    f: Listing, weights: Floats, y: Floats, fixed: Floats, first: int, k: Floats, registers: Floats
) -> None:
    _gather(y, first, k)
    for i in range(weights.shape[1] - 1):
        _combine(weights[i, : i + 1], k, registers, len(y))
        _evaluate(f, fixed[i % len(fixed)], first, i < len(fixed), registers, len(y))
        length = load(registers, len(y) + fixed.shape[1] - 1, _LIKE)
        for j, place in enumerate(f.results):
            store(k, (1 + i) * len(y) + j, multiply(length, load(registers, place, _LIKE)))


@uncounted
def _evaluate(
    f: Listing, fixed: Floats, first: int, new: bool, registers: Floats, moving: int
) -> None:
    """If the fixed inputs are `new`, they are read again."""
    if new:
        _gather(fixed, first, registers[moving:])
    for code in (f.first if new else f.first[:0]), f.code:
        run(code, registers, _LIKE, min(fixed.shape[1] - first, LANES))


@uncounted
def _combine(weights: Floats, k: Floats, registers: Floats, size: int) -> None:
    """Into the first registers. y comes last, so that small terms add up before they meet it."""
    for i in range(size):
        total = splat(0.0, _LIKE)
        for j in range(len(weights) - 1, -1, -1):
            weight = weights[np.uint64(j)]
            if weight:
                total = fma(splat(weight, _LIKE), load(k, j * size + i, _LIKE), total)
        store(registers, i, total)


@uncounted
def _spread(weights: Floats, slope: Floats, pulled: Floats, size: int) -> None:
    """The transpose of that."""
    for j, weight in enumerate(weights):
        for i in range(size if weight else 0):
            before = load(pulled, j * size + i, _LIKE)
            store(pulled, j * size + i, fma(splat(weight, _LIKE), load(slope, i, _LIKE), before))


@uncounted
def _gather(values: Floats, first: int, registers: Floats) -> None:
    members = values.shape[1]
    for i in range(len(values)):
        if first + LANES <= members:
            store(registers, i, load_at(values, i * members + first, _LIKE))
        else:
            for lane in range(members - first):
                registers[i, lane] = values[i, first + lane]


@uncounted
def _scatter(registers: Floats, values: Floats, first: int) -> None:
    members = values.shape[1]
    for i in range(len(values)):
        if first + LANES <= members:
            at = i * members + first
            store_at(values, at, add(load_at(values, at, _LIKE), load(registers, i, _LIKE)))
        else:
            for lane in range(members - first):
                values[i, first + lane] += registers[i, lane]
