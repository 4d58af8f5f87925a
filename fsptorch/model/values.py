"""Turn what a user passes into checked numbers and names."""

import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from fsptorch.errors import InputError, LimitError, unknown
from fsptorch.model.expression import NAME, Expression

MAX_COUNT = 10**8
MAX_POINTS = 10**6  # The times of an experiment, the points of a signal, or a range.


def _check_length(value: Any, what: str) -> None:
    """Refuse too many numbers before they are copied. A range can be too long even for `len`."""
    if isinstance(value, range | list | tuple):
        too_many = bool(value[MAX_POINTS : MAX_POINTS + 1])
    else:
        too_many = prod(getattr(value, "shape", ())) > MAX_POINTS
    if too_many:
        raise LimitError(f"{what}: more than the limit of {MAX_POINTS:,} numbers. Give fewer.")


def as_tensor(value: Any, what: str, graph: bool = False) -> Tensor:
    """Numbers of any shape as float64. A tensor keeps its device, and with `graph` its gradient."""
    if isinstance(value, Tensor) and not value.is_complex():
        if value.requires_grad and torch.is_grad_enabled() and not graph:
            raise InputError(
                f"{what} asks for gradients, which it cannot have here. Use .detach(), or for a "
                "parameter pass the tensor in `theta`."
            )
        if forward_ad.unpack_dual(value).tangent is not None or is_functorch_wrapped_tensor(value):
            raise InputError(f"{what}: only reverse mode is supported, by torch.autograd.")
        return (value if graph else value.detach()).double()
    if isinstance(value, range):
        _check_length(value, what)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float64))
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"{what} must be a number or an array of numbers, not {value!r:.80}.")


def as_numbers(value: Any, what: str) -> tuple[float, ...]:
    """One finite number or a flat list of them."""
    # The usual case, many times in a large grid.
    if type(value) in (float, int) and abs(value) < 1e300:
        return (float(value),)
    tensor = as_tensor(value, what)
    if tensor.ndim > 1:
        raise InputError(f"{what} must be a flat list, not of shape {tuple(tensor.shape)}.")
    numbers = tensor.cpu().numpy().reshape(-1)
    if not np.isfinite(numbers).all():
        raise InputError(f"{what} must be finite, not {numbers[~np.isfinite(numbers)][0]}.")
    return tuple(numbers.tolist())


def as_number(value: Any, what: str) -> float:
    """One finite number."""
    numbers = as_numbers(value, what)
    if len(numbers) != 1:
        raise InputError(f"{what} must be one number, not {len(numbers)}.")
    return numbers[0]


def as_expression(value: Any, functions: Mapping[str, Any] | None = None) -> Expression:
    """A formula, from its text or from one number."""
    text = value if isinstance(value, str) else repr(as_number(value, "it"))
    return Expression(text, functions or {})


def as_whole(value: Any, what: str, least: int, most: float = np.inf) -> int:
    """One whole number."""
    number = as_number(value, what)
    if not (least <= number <= most and number.is_integer()):
        span = f"{least} or more" if most == np.inf else f"from {least} to {most:,}"
        raise InputError(f"{what} must be a whole number, {span}, not {number:g}.")
    return int(number)


def as_seed(seed: Any) -> int:
    """One that both NumPy and torch take."""
    return as_whole(seed, "seed", 0, 2**32 - 1)


def as_seconds(seconds: Any) -> float:
    """A time limit; None is an infinite one."""
    number = np.inf if seconds is None else as_number(seconds, "seconds")
    if number <= 0:
        raise InputError(f"seconds must be positive, not {number:g}. For no limit, leave it out.")
    return number


@dataclass(frozen=True)
class Variable:
    """Numbers that may have been given as tensors which ask for gradients.

    Attributes:
        numbers: Their values.
        source: If any asks for a gradient, the tensor or the list that was given.
    """

    numbers: tuple[float, ...]
    source: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, given: Any, what: str) -> "Variable":
        """From one number, a flat list of them, or a tensor."""
        _check_length(given, what)
        listed = isinstance(given, list | tuple)
        items = given if listed else [given]
        tracked = any(isinstance(item, Tensor) and item.requires_grad for item in items)
        with torch.no_grad() if tracked else nullcontext():
            numbers = (
                tuple(as_number(x, what) for x in items) if listed else as_numbers(given, what)
            )
        return cls(numbers, list(items) if tracked else None)

    def now(self) -> "Variable":
        """With the values that its tensors have now, which an optimiser may have changed."""
        if self.source is None:
            return self
        with torch.no_grad():
            return Variable(as_numbers(self.tensor(), "a time, level or cell count"), self.source)

    def tensor(self, like: Tensor | None = None) -> Tensor:
        """The numbers, differentiable, on the device of `like` or else the CPU."""
        options: dict[str, Any] = {
            "dtype": torch.float64,
            "device": "cpu" if like is None else like.device,
        }
        if self.source is None:
            return torch.tensor(self.numbers, **options)
        parts = [
            x.to(**options) if isinstance(x, Tensor) else torch.tensor(x, **options)
            for x in self.source
        ]
        return torch.cat([part.reshape(-1) for part in parts])


def as_mapping(value: Any, what: str) -> dict[str, Any]:
    """A dictionary whose keys are valid names; None is an empty one."""
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{what} must be a dictionary by name, not {value!r:.80}.")
    for name in value or {}:
        if not (isinstance(name, str) and re.fullmatch(NAME, name)):
            raise InputError(
                f'{what}: "{name}" is not a name. Use letters, digits and _, with no digit first.'
            )
    return dict(value or {})


def as_texts(value: Any, what: str) -> tuple[str, ...]:
    """One string or a list of them."""
    _check_length(value, what)
    listed = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    texts = tuple(value) if listed else (value,)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{what} must be a list of strings, not {value!r:.80}.")
    return texts


def as_selection(value: Any, what: str, kind: str, known: Iterable[str]) -> tuple[str, ...]:
    """One or more different names from among the known ones."""
    names, known = as_texts(value, what), list(known)
    if not names:
        raise InputError(f"{what} names no {kind}. Give at least one.")
    for position, name in enumerate(names):
        if name not in known:
            raise InputError(f"{what}: {unknown(kind, name, known)}")
        if name in names[:position]:
            raise InputError(f'{what} names "{name}" twice.')
    return names
