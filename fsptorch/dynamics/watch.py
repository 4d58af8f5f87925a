"""Note the parts of a formula at whose zeros it may jump, bend or hold something narrow."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsptorch.engine.operator import Ints, Mask

SMOOTH, KINK, JUMP = range(3)
_ROUNDING = 1e-10  # Of a sum's terms.
_SUMS = {"add", "sub", "rsub", "subtract"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "not_equal"}
_COMPARISONS |= {"less", "less_equal", "greater", "greater_equal"}
_EXTREMES = {"min", "max", "minimum", "maximum", "fmin", "fmax"}
_EXTREMES |= {"clip", "clamp", "clamp_min", "clamp_max"}
_AT_ZERO = dict.fromkeys(["abs", "absolute", "relu", "leaky_relu"], KINK)
_AT_ZERO |= dict.fromkeys(["sign", "sgn", "signbit", "heaviside"], JUMP)
_OPAQUE = {"numpy", "array", "tolist", "bucketize", "searchsorted", "isclose", "long", "int"}
_WHOLE = {"floor": 0.0, "ceil": 0.0, "trunc": 0.0, "round": 0.5}


class Watch(TorchFunctionMode):
    """Notes the parts of whatever is computed for that many times, in Python functions too.

    Args:
        times: How many.
        idle: The sums that cancel, by their place among the parts. If None, the times must cover
            the whole span, and the watch finds them.

    Attributes:
        parts: Each as its values, (time, n); its kind; and whether all whole numbers are zeros.
        terms: The terms of its sums, each (time, n).
        opaque: An operation that was used, if it can hide a narrow feature.
    """

    def __init__(self, times: int, idle: Collection[int] | None = ()) -> None:
        super().__init__()
        self.times, self.opaque = times, ""
        self.idle, self._seeking = set(idle or ()), idle is None
        self.parts: list[tuple[Tensor, int, bool]] = []
        self.terms: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        if name in _OPAQUE and any(getattr(a, "shape", ())[:1] == (self.times,) for a in args):
            self.opaque = name
        others = [
            v for v in (*args[1:], *(kwargs or {}).values()) if isinstance(v, Tensor | float | int)
        ]
        if not (
            isinstance(result, Tensor) and result.shape[:1] == (self.times,) and result.ndim > 1
        ):
            return result
        if name in _SUMS:
            result = self._denoised(result, args[0])
            self.note(result, SMOOTH)
            self.terms += [
                a.flatten(1)
                for a in args
                if isinstance(a, Tensor) and a.shape[:1] == (self.times,) and a.ndim > 1
            ]
        elif name in _COMPARISONS | _EXTREMES:
            for other in others if args[0].is_floating_point() else ():
                apart = self._denoised(args[0] - other, args[0])
                self.note(apart, JUMP if name in _COMPARISONS else KINK)
        elif name in _AT_ZERO:
            self.note(args[0], _AT_ZERO[name])
        elif name in _WHOLE:
            self.note(args[0] + _WHOLE[name], JUMP, True)
        elif name in ("remainder", "mod", "fmod", "floordiv", "floor_divide"):
            self.note(args[0] / args[1], JUMP, True)
        elif name in ("log", "log2", "log10"):
            self.note(self._denoised(args[0] - 1, args[0]), SMOOTH)
        elif name in ("sin", "cos"):
            self.note(args[0] * (2 / math.pi), SMOOTH, True)
        return result

    def _denoised(self, total: Tensor, term: Any) -> Tensor:
        """A sum such as 1 − A − B may be zero all along, and its rounding is no crossing."""
        if self._seeking and 0 < _largest(total) <= _ROUNDING * _largest(term) < math.inf:
            self.idle.add(len(self.parts))
        return 0 * total if len(self.parts) in self.idle else total

    def note(self, part: Tensor, kind: int, periodic: bool = False) -> None:
        """Add a part."""
        self.parts.append((part.flatten(1), kind, periodic))

    def columns(self, like: Tensor) -> tuple[Tensor, Ints, Mask]:
        """All parts as (time, column), with each column's kind and whether it is periodic."""
        widths = [part.shape[1] for part, _, _ in self.parts]
        kinds, periodic = (np.repeat([part[i] for part in self.parts], widths) for i in (1, 2))
        values = torch.cat([like.new_zeros(self.times, 0), *(part for part, _, _ in self.parts)], 1)
        return values, kinds.astype(np.int64), periodic.astype(bool)

    def crossings(self, like: Tensor) -> tuple[Mask, Ints]:
        """Whether each column crosses a zero from one time to the next; and the columns' kinds."""
        parts, kinds, periodic = self.columns(like)
        numbers = parts.detach().nan_to_num().numpy(force=True)
        labels = np.sign(numbers)
        labels[:, periodic] = np.floor(numbers[:, periodic])
        return labels[1:] != labels[:-1], kinds


def _largest(value: Any) -> float:
    return float(np.abs(value.numpy(force=True) if isinstance(value, Tensor) else value).max())
