"""Python functions and `nn.Module`s as parts of a rate or an input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsptorch.errors import InputError
from fsptorch.model.values import as_tensor


@dataclass(frozen=True)
class Function:
    """An elementwise function of float64 tensors.

    A module gets its arguments stacked on a last axis, as `nn.Linear` expects.
    """

    name: str
    body: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.body):
            raise InputError(f"{self.name} must be a function or a module, not {self.body!r:.80}.")
        # A rate with float32's rounding is too rough in time or parameters for the tolerances.
        weights = self.body.parameters() if isinstance(self.body, nn.Module) else ()
        if any(weight.dtype != torch.float64 for weight in weights):
            raise InputError(f"{self.name} must be in float64. Call .double() on the module.")

    def __call__(self, *arguments: Tensor) -> Tensor:
        """The values, in the arguments' broadcast shape."""
        devices = [a.device for a in arguments if a.ndim] or [arguments[0].device]
        arguments = torch.broadcast_tensors(*(argument.to(devices[0]) for argument in arguments))
        shape = arguments[0].shape
        try:
            if isinstance(self.body, nn.Module):
                value = self.body(torch.stack(arguments, -1))
                value = value.squeeze(-1) if value.ndim > len(shape) else value
            else:
                value = self.body(*arguments)
            value = torch.as_tensor(value, dtype=torch.float64, device=devices[0]).expand(shape)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{self.name} must map {len(arguments)} tensor(s) of shape {(*shape,)} on "
                f"{devices[0]} to one of that shape, with torch operations: {error}"
            ) from error
        return as_tensor(value, self.name, graph=True)


class Trainables(TorchFunctionMode):
    """Notes the tensors that ask for gradients and come from outside, such as a closure's."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}
        self._made: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for each in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(each, Tensor) and each.requires_grad and id(each) not in self._made:
                    self.found[id(each)] = each
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, list | tuple) else [result]:
            self._made[id(each)] = each
        return result
