"""Write down what a torch function does to each number, autograd's part in it included.

A term travels as a NaN that carries its number. So torch itself does all that only moves numbers
about, such as views, indexing and stacking, and only arithmetic needs a rule here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsptorch.engine.scalar.terms import Op, Scalar, Term, Untraceable, chained, chosen

_TAG = 0x7FFC << 48  # A quiet NaN that no arithmetic makes.
_MOVES = {
    *("alias", "cat", "clone", "copy_", "detach", "expand", "index", "index_select", "permute"),
    *("select", "slice", "split", "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze"),
    *("view", "_unsafe_view", "new_zeros", "ones_like", "zeros_like"),
}


def trace(function: Callable[..., Tensor], *inputs: Sequence[Scalar], most: int) -> list[Scalar]:
    """Its flattened result, for one-dimensional arguments.

    It must not read a value through NumPy or `tolist`, which would go unseen.
    """
    tracer = _Tracer(most)
    arguments = [tracer.boxed(np.array(each, object)) for each in inputs]
    with torch.no_grad(), tracer:
        result = function(*arguments)
    return tracer.unboxed(result).ravel().tolist()


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of two matrices that are mostly zeros."""
    result, present = np.zeros((len(a), b.shape[1])).astype(object), b != 0
    for i, k in np.argwhere(a != 0).tolist():
        for j in np.flatnonzero(present[k]).tolist():
            result[i, j] = chained(a[i, k], b[k, j], result[i, j])
    return result


def _sum(a: np.ndarray, axes: Sequence[int] = (), keep: bool = False, **_: Any) -> Any:
    return a.sum(tuple(axes) or None, keepdims=keep)


def _less(a: Scalar, b: Scalar) -> Term:
    return Term(Op.LESS, a, b)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op.name.lower(): partial(Term, op) for op in Op if op >= Op.MINIMUM and op != Op.EQUAL},
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b: b - a,
    "neg": lambda a: -a,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b if isinstance(b, Term) or b else Term(Op.TRUEDIV, a, b),
    "reciprocal": lambda a: Term(Op.TRUEDIV, 1.0, a),
    "pow": lambda a, b: a**b if isinstance(a, Term) else Term(Op.POW, a, b),
    "sgn": lambda a: _less(0.0, a) - _less(a, 0.0),
    "tanh_backward": lambda slope, y: slope * (1 - y * y),
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": partial(Term, Op.AT_MOST),
    "ge": lambda a, b: Term(Op.AT_MOST, b, a),
    "eq": partial(Term, Op.EQUAL),
    "ne": partial(Term, Op.UNEQUAL),
    "logical_and": lambda a, b: a * b,
    "bitwise_and": lambda a, b: a * b,
    "where": lambda condition, a, b: chosen(a, condition, b),
    "masked_fill": lambda a, mask, value: chosen(value, mask, a),
}
_WHOLE: dict[str, Callable[..., Any]] = {"mm": _product, "sum": _sum}


class _Tracer(TorchDispatchMode):
    """A truth value is a float too: 1 or 0."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._terms: list[Term] = []
        self._limit = Term().serial + most

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "_efficientzerotensor":  # Autograd's, with which torch would work on no data.
            return torch.zeros(args[0], dtype=torch.float64, device="cpu")
        if name in _MOVES or not any(map(_has_terms, args)):
            return func(*args, **kwargs)
        values = [self.unboxed(a) if isinstance(a, Tensor) else a for a in args]
        if name == "_to_copy" and kwargs.get("dtype") in (torch.bool, torch.float64):
            name, values, kwargs = (
                "ne" if kwargs["dtype"] == torch.bool else "add",
                [*values, 0],
                {},
            )
        if name in _WHOLE:
            found = _WHOLE[name](*values, **kwargs)
        elif rule := _ELEMENTWISE.get(name.rstrip("_")):
            found = np.frompyfunc(partial(rule, **kwargs), len(values), 1)(*values)
        else:
            raise Untraceable(name)
        if Term().serial > self._limit:
            raise Untraceable("too long")
        result = self.boxed(np.asarray(found, object))
        return args[0].copy_(result) if name.endswith("_") else result

    def boxed(self, values: np.ndarray) -> Tensor:
        numbers = np.empty(values.size)
        for i, value in enumerate(values.flat):
            if isinstance(value, Term):
                numbers.view(np.int64)[i] = _TAG + len(self._terms)
                self._terms.append(value)
            else:
                numbers[i] = value
        return torch.from_numpy(numbers.reshape(values.shape))

    def unboxed(self, tensor: Tensor) -> np.ndarray:
        numbers = _numbers(tensor.to_dense())
        values, places = numbers.astype(object), _places(numbers)
        for i in np.flatnonzero(places >= 0):
            values.flat[i] = self._terms[places.flat[i]]
        return values


def _numbers(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor.numpy(force=True), np.float64)


def _places(numbers: np.ndarray) -> np.ndarray:
    """Each term's number, and −1 for a plain value."""
    bits = numbers.view(np.int64)
    return np.where(bits >> 48 == _TAG >> 48, bits & 0xFFFFFFFF, -1)


def _has_terms(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_terms, value))
    dense = isinstance(value, Tensor) and not value.is_sparse
    return dense and bool((_places(_numbers(value)) >= 0).any())
