"""Runs a listing. Each register is one long vector of members, so decoding costs little."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from fsptorch.engine.compiled import fused, uncounted
from fsptorch.engine.kernels.lanes import add, divide, fma, load, multiply, splat, store
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.scalar.elementary import exponential, logarithm
from fsptorch.engine.scalar.terms import Op


@numba.njit(inline="always")
def run(code: Ints, registers: Floats, like: Any, used: int) -> None:
    """On registers (register, lane), of which the first lanes are used. There are `len(like)`."""
    n = np.uint64(0)
    while n < len(code):
        op, out, a, b, c = code[n, 0], code[n, 1], code[n, 2], code[n, 3], code[n, 4]
        x, y, n = load(registers, a, like), load(registers, b, like), n + np.uint64(1)
        if op == Op.CHAIN:
            total = _chained(x, y, load(registers, c, like))
            while out < 0:
                out, a, b, n = code[n, 1], code[n, 2], code[n, 3], n + np.uint64(1)
                total = _chained(load(registers, a, like), load(registers, b, like), total)
            store(registers, out, total)
        elif op == Op.MUL:
            store(registers, out, multiply(x, y))
        elif op == Op.ADD:
            store(registers, out, add(x, y))
        elif op == Op.SUB:
            store(registers, out, fma(splat(-1.0, like), y, x))
        elif op == Op.TRUEDIV:
            store(registers, out, divide(x, y))
        elif op == Op.PIECEWISE:
            store(registers, out, _chosen(x, y, load(registers, c, like)))
        elif op < Op.POW:
            _simple(op, registers[out], registers[a], registers[b], used)
        elif not _quickly(op, registers[out], registers[a], registers[b], used):
            for i in range(used):
                registers[out, i] = _costly(op, registers[a, i], registers[b, i])


@intrinsic
def _chained(typing: Any, x: Any, y: Any, z: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c = args
        absent = builder.or_(*(builder.fcmp_ordered("==", each, a.type(None)) for each in (a, b)))
        return builder.select(absent, c, builder.fadd(builder.fmul(a, b), c))

    return x(x, y, z), emit


@intrinsic
def _chosen(typing: Any, x: Any, y: Any, z: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c = args
        return builder.select(builder.fcmp_ordered("==", b, b.type(None)), c, a)

    return x(x, y, z), emit


@uncounted
def _simple(op: int, out: Floats, a: Floats, b: Floats, used: int) -> None:
    for i in range(used):
        out[i] = _one(op, a[i], b[i])


@fused
def _quickly(op: int, out: Floats, a: Floats, b: Floats, used: int) -> bool:
    """A power, exponential or logarithm in all lanes at once. Gives whether that could be done."""
    odd = 0
    if op == Op.POW:
        for i in range(used):
            x, n = a[i], b[i]
            power = n * logarithm(x)
            out[i] = exponential(power) if x else 0.0
            odd += not ((1e-300 < x < 1e300) & (abs(power) < 700) | (x == 0) & (n > 0))
    elif op == Op.EXP:
        for i in range(used):
            out[i], odd = exponential(a[i]), odd + (not abs(a[i]) < 700)
    elif op == Op.LOG:
        for i in range(used):
            out[i], odd = logarithm(a[i]), odd + (not 1e-300 < a[i] < 1e300)
    return not odd and op in (Op.POW, Op.EXP, Op.LOG)


@numba.njit(inline="always")
def _one(op: int, a: float, b: float) -> float:
    if op == Op.LESS or op == Op.AT_MOST:
        return 1.0 * (a < b or (a == b and op == Op.AT_MOST))
    if op == Op.EQUAL or op == Op.UNEQUAL:
        return 1.0 * ((a == b) == (op == Op.EQUAL))
    if op == Op.MINIMUM or op == Op.MAXIMUM:
        return np.minimum(a, b) if op == Op.MINIMUM else np.maximum(a, b)
    if op == Op.FLOOR or op == Op.CEIL:
        return np.floor(a) if op == Op.FLOOR else np.ceil(a)
    return abs(a) if op == Op.ABS else np.sqrt(a)


@uncounted
def _costly(op: int, a: float, b: float) -> float:
    if op == Op.POW:
        return a**b
    if op == Op.EXP or op == Op.EXPM1:
        return np.exp(a) if op == Op.EXP else np.expm1(a)
    if op == Op.LOG or op == Op.LOG1P:
        return np.log(a) if op == Op.LOG else np.log1p(a)
    if op == Op.LOG2 or op == Op.LOG10:
        return np.log2(a) if op == Op.LOG2 else np.log10(a)
    return np.sin(a) if op == Op.SIN else np.cos(a) if op == Op.COS else np.tanh(a)
