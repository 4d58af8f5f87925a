"""The arithmetic of one Runge–Kutta step for dy/du = length × f, in two bodies.

y is (row, 1 + direction, member). The weights are (stage + output, 1 + stage): each row combines y
and the stages' slopes, first into each stage's argument and then into each output. Both bodies are
differentiable. The torch one is the definition, and runs any f on any device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.duals import as_columns, as_duals
from fsptorch.engine.operator import Floats
from fsptorch.engine.scalar.routine import Routine
from fsptorch.engine.threads import in_ranges

Field = Callable[[Tensor], Tensor]  # dy/dt from y, both as duals, (row, direction, member).
Stages = Callable[[Tensor, Floats, Floats], Tensor]  # The outputs, from y, each stage's u, weights.


@dataclass(frozen=True)
class TorchStages:
    """By duals.

    Attributes:
        fields: f at each of some u, so that what does not depend on y is found once for a step.
        length: A scalar, or (member,).
    """

    fields: Callable[[Floats], Sequence[Field]]
    length: Tensor

    def __call__(self, y: Tensor, u: Floats, weights: Floats) -> Tensor:
        """(output, row, column, member)."""
        columns, shares = y.shape[1], y.new_tensor(weights)
        start = as_duals(y.mT, columns - 1).transpose(0, 1)
        k = start.new_empty(1 + len(u), *start.shape)
        # On many members, a real product is over twice as fast.
        flat = (torch.view_as_real(k) if k.is_complex() else k).flatten(1)

        def combined(own: Tensor) -> Tensor:
            found = (own @ flat[: own.shape[-1]]).view(*own.shape[:-1], *start.shape, -1)
            return torch.view_as_complex(found) if k.is_complex() else found[..., 0]

        k[0] = start
        for i, field in enumerate(self.fields(u)):
            k[1 + i] = self.length * field(combined(shares[i, : 1 + i]))
        return as_columns(combined(shares[len(u) :]).movedim(2, 0), columns).mT.contiguous()


@dataclass(frozen=True)
class CompiledStages:
    """By a routine, on the CPU.

    Attributes:
        routine: Of f.
        fixed: Its fixed inputs at each of some u, (u, input, member); or for all, with one u.
    """

    routine: Routine
    fixed: Callable[[Floats], Tensor]

    def __call__(self, y: Tensor, u: Floats, weights: Floats) -> Tensor:
        """(output, row, column, member)."""
        fixed = self.fixed(u)
        wanted = torch.is_grad_enabled() and (y.requires_grad or fixed.requires_grad)
        return (_Step.apply if wanted else _Step.forward)(y, fixed, self.routine, weights)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(y: Tensor, fixed: Tensor, routine: Routine, weights: Floats) -> Tensor:
        from fsptorch.engine.scalar.stages import LANES, forward  # Only nonlinear ODEs load it.

        f, members = routine.forward, y.shape[2]
        out = np.zeros((len(weights) - weights.shape[1] + 1, *y.shape))
        arrays = _flat(_array(y)), _array(fixed), _flat(out)

        def work(begin: int, end: int) -> None:
            forward(f, weights, *arrays, LANES * begin, min(LANES * end, members))

        # An instruction for one member costs about a thirtieth of a row in a product.
        in_ranges(work, -(-members // LANES), LANES * len(weights) * len(f.code) / 30)
        return torch.from_numpy(out)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.routine, ctx.weights = inputs[2:]

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        from fsptorch.engine.scalar.stages import backward

        y, fixed = map(_array, ctx.saved_tensors)
        of_y, of_fixed, routine = np.zeros_like(y), np.zeros_like(fixed), ctx.routine
        listings = routine.forward, routine.backward
        slope = _flat(_array(slopes[0]))
        backward(*listings, ctx.weights, _flat(y), fixed, slope, _flat(of_y), of_fixed)
        return torch.from_numpy(of_y), torch.from_numpy(of_fixed), None, None


def _array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _flat(y: Floats) -> Floats:
    """With the rows and columns on one axis."""
    return y.reshape(*y.shape[:-3], -1, y.shape[-1])
