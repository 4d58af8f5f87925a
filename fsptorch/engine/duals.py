"""Values with their derivatives, as complex numbers x + i ε dx.

With so small an ε, sums and products carry the derivative exactly. That is several times faster
than torch's forward mode on small tensors, and reverse mode still works through it.
"""

import operator
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

EPSILON = 2.0**-200
_ANALYTIC = (
    *(operator.mul, operator.add, operator.sub, operator.truediv, operator.neg, operator.pos),
    *(torch.exp, torch.sin, torch.cos, torch.tanh),
)
_BRANCHED = operator.pow, torch.sqrt, torch.log  # Analytic where the first argument is positive.


def as_duals(z: Tensor, free: int) -> Tensor:
    """From (..., column) to (direction, ...). Without free parameters, one real direction."""
    if not free:
        return z[None, ..., 0]
    slopes = z[..., 1 : 1 + free].movedim(-1, 0)
    return torch.complex(z[..., 0].expand_as(slopes), EPSILON * slopes)


def as_columns(duals: Tensor, width: int) -> Tensor:
    """And back, with padding."""
    parts = [duals.real[:1], duals.imag / EPSILON] if duals.is_complex() else [duals[:1]]
    z = torch.cat(parts).movedim(0, -1)
    return torch.nn.functional.pad(z, (0, width - z.shape[-1])).contiguous()


def as_rows(z: Tensor, free: int) -> Tensor:
    """From (member, row, column) to (row, direction, member), where each row is one long loop."""
    return as_duals(z, free).movedim(-1, 0).contiguous()


def from_rows(rows: Tensor, width: int) -> Tensor:
    """And back, from (..., row, direction, member) to (..., member, row, column)."""
    return as_columns(rows.movedim(-2, 0).mT, width)


def _is_dual(value: Tensor | float) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def apply(function: Callable[..., Tensor], *values: Tensor) -> Tensor:
    """Any elementwise function of duals. An infinity on the way may spoil the result."""
    if function in _ANALYTIC or not any(map(_is_dual, values)):
        return function(*values)
    if function in _BRANCHED and float(values[0].detach().real.min()) > 0:
        return function(*values)
    return chain_rule(function, *values)


def chain_rule(function: Callable[..., Tensor], *values: Tensor) -> Tensor:
    """The same by autograd on the real parts, which is slower, and takes 0 · ∞ as 0."""
    duals = {i: value for i, value in enumerate(values) if _is_dual(value)}
    if not duals:
        return function(*values)
    graph = torch.is_grad_enabled()
    shape = torch.broadcast_shapes(*(v.shape for v in values if isinstance(v, Tensor)))
    with torch.enable_grad():
        probes = {i: v.real.new_zeros(shape, requires_grad=True) for i, v in duals.items()}
        top = function(*(v.real + probes[i] if i in duals else v for i, v in enumerate(values)))
        if not top.requires_grad:
            return top
        slopes = torch.autograd.grad(
            top.sum(), list(probes.values()), create_graph=graph, materialize_grads=True
        )
    terms = (slope * dual.imag for slope, dual in zip(slopes, duals.values(), strict=True))
    return torch.complex(top, reduce(torch.add, (t.where(~t.isnan(), 0) for t in terms)))
