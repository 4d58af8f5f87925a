"""A vector of doubles as a numba type.

Numba's own vectoriser works across rows, which gathers defeat. Holding a row's columns in one
LLVM vector is several times faster, and LLVM lowers it to whatever SIMD the processor has.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats

_INT = ir.IntType(32)


class Lanes(types.Type):
    """The numba type of `width` doubles."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.llvm = ir.VectorType(ir.DoubleType(), width)
        super().__init__(f"Lanes({width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


def _row(context: Any, builder: Any, signature: Any, args: Any, lanes: Lanes, step: int = 0) -> Any:
    """The address of row args[1] of the C-contiguous array args[0]. Rows are `step` apart."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    start = builder.gep(data, [builder.mul(index, index.type(step or lanes.width))])
    return builder.bitcast(start, lanes.llvm.as_pointer())


def _llvm(name: str, lanes: Lanes) -> Callable[..., Any]:
    """A code generator that calls an elementwise LLVM intrinsic."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(lanes.llvm, [lanes.llvm] * len(args))
        label = f"llvm.{name}.v{lanes.width}f64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, label), args)

    return emit


@intrinsic
def splat(typing: Any, value: Any, like: Any) -> Any:
    """`value` in each of `len(like)` lanes. A tuple's length is known at compile time."""
    lanes = Lanes(len(like))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = builder.insert_element(lanes.llvm(ir.Undefined), args[0], _INT(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, lanes.width)(None))

    return lanes(types.float64, like), emit


@intrinsic(prefer_literal=True)
def local(typing: Any, count: Any, like: Any) -> Any:
    """Room on the stack for that many vectors. LLVM keeps them in registers if it can."""
    lanes = Lanes(len(like))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, lanes.llvm, count.literal_value)

    return types.CPointer(lanes)(count, like), emit


@intrinsic
def load(typing: Any, array: Any, row: Any, like: Any) -> Any:
    """A row of an array with `len(like)` columns."""
    lanes = Lanes(len(like))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_row(context, builder, signature, args, lanes), align=8, typ=lanes.llvm)

    return lanes(array, row, like), emit


@intrinsic
def load_at(typing: Any, array: Any, place: Any, like: Any) -> Any:
    """The row that begins at that place in the flattened array."""
    lanes = Lanes(len(like))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _row(context, builder, signature, args, lanes, 1)
        return builder.load(address, align=8, typ=lanes.llvm)

    return lanes(array, place, like), emit


@intrinsic
def splat_first(typing: Any, x: Any) -> Any:
    """The first lane, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.shuffle_vector(args[0], args[0], ir.VectorType(_INT, x.width)(None))

    return x(x), emit


@intrinsic
def held(typing: Any, x: Any) -> Any:
    """The same, kept in a register. LLVM would read it again for each use, and loads are scarce."""
    return x(x), _llvm("arithmetic.fence", x)


@intrinsic
def load_first(typing: Any, array: Any, row: Any, like: Any) -> Any:
    """The first number in that row. Read apart, it is broadcast by the load unit for free."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _row(context, builder, signature, args, Lanes(len(like)))
        return builder.load(builder.bitcast(address, ir.DoubleType().as_pointer()))

    return types.float64(array, row, like), emit


@intrinsic
def prefetch(typing: Any, array: Any, row: Any) -> Any:
    """Begin to read the start of that row. It need not exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        own = context.make_array(signature.args[0])(context, builder, args[0])
        index = context.cast(builder, args[1], signature.args[1], types.intp)
        offset = builder.mul(index, builder.extract_value(own.strides, 0))
        address = cgutils.pointer_add(builder, own.data, offset, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0i8")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])  # To read, and keep near.

    return types.void(array, row), emit


@intrinsic
def store(typing: Any, array: Any, row: Any, vector: Any) -> Any:
    """Overwrite a row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _row(context, builder, signature, args, vector), align=8)

    return types.void(array, row, vector), emit


@intrinsic
def store_at(typing: Any, array: Any, place: Any, vector: Any) -> Any:
    """Overwrite the row that begins at that place in the flattened array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _row(context, builder, signature, args, vector, 1), align=8)

    return types.void(array, place, vector), emit


@compiled
def aligned(count: int, width: int) -> Floats:
    """That many vectors of zeros, from the start of a cache line."""
    room = np.zeros(count * width + 8)
    skip = (-np.int64(room.ctypes.data) // 8) % 8
    return room[skip : skip + count * width].reshape(count, width)


@intrinsic
def fma(typing: Any, x: Any, y: Any, z: Any) -> Any:
    """Return x * y + z, fused where the processor can."""
    return x(x, y, z), _llvm("fmuladd", x)


@intrinsic
def add(typing: Any, x: Any, y: Any) -> Any:
    """Return x + y."""
    return x(x, y), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def multiply(typing: Any, x: Any, y: Any) -> Any:
    """Return x * y."""
    return x(x, y), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def divide(typing: Any, x: Any, y: Any) -> Any:
    """Return x / y."""
    return x(x, y), lambda context, builder, signature, args: builder.fdiv(*args)


@intrinsic
def at_least(typing: Any, x: Any, y: Any) -> Any:
    """The larger in each lane."""
    return x(x, y), _llvm("maxnum", x)


@intrinsic
def tile(typing: Any, x: Any, like: Any) -> Any:
    """The vector, repeated to fill `len(like)` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        picks = ir.VectorType(_INT, len(like))([i % x.width for i in range(len(like))])
        return builder.shuffle_vector(args[0], args[0], picks)

    return Lanes(len(like))(x, like), emit


@intrinsic
def add_abs(typing: Any, total: Any, x: Any) -> Any:
    """Return total + |x|."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(args[0], _llvm("fabs", x)(context, builder, signature, args[1:]))

    return x(total, x), emit


@intrinsic
def add_rest(typing: Any, x: Any, y: Any) -> Any:
    """Return x + y, but with the first lane of x unchanged."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        picks = ir.VectorType(_INT, x.width)([0, *range(x.width + 1, 2 * x.width)])
        return builder.shuffle_vector(args[0], builder.fadd(*args), picks)

    return x(x, y), emit


@intrinsic
def total(typing: Any, x: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, width = args[0], x.width
        while width % 2 == 0:  # In halves, so that the additions need not wait for each other.
            width //= 2
            picks = (ir.VectorType(_INT, width)([*range(n, n + width)]) for n in (0, width))
            vector = builder.fadd(*[builder.shuffle_vector(vector, vector, p) for p in picks])
        return reduce(
            builder.fadd, [builder.extract_element(vector, _INT(n)) for n in range(width)]
        )

    return types.float64(x), emit
