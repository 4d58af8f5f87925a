"""Stiff, varying rates by Radau collocation, which is L-stable and of order 11.

The solution over a step is a polynomial that meets dz/dt = A(t) z at six nodes. With D the
differentiation matrix, its values Z there solve (D ⊗ I − h diag A(t_j)) Z = (D 1) ⊗ z. Listed row
by row, with each row's nodes together, that is banded. One factorisation serves all columns.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from fsptorch.engine import kernels
from fsptorch.engine.envelope import Envelope
from fsptorch.engine.integrator import Offer, Outcome, Outlook, Request, Stepper, judge
from fsptorch.engine.kernels import UsesKernel
from fsptorch.engine.operator import Floats, Operator

_STAGES = 6
_NODES = (1 + np.sort(legendre.legroots([0] * (_STAGES - 1) + [1, -1]).real)) / 2
# From the values at 0 and the nodes to Legendre coefficients, and to slopes at the nodes.
_FIT = np.linalg.inv(legendre.legvander(2 * np.append(0, _NODES) - 1, _STAGES))
_SLOPES = 2 * legendre.legvander(2 * _NODES - 1, _STAGES - 1) @ legendre.legder(_FIT)
_TRAVEL = 0.5  # Widths by which z can be expected to move in a step.
_OVERHEAD = 2e5  # Of Python in a step, in rows × products.


@dataclass(frozen=True)
class Radau(UsesKernel, Stepper):
    """An implicit method for rates that vary.

    Attributes:
        dense: Whether a step may pass stops, which then get the polynomial's lower accuracy.
    """

    dense: bool = False

    def offer(self, outlook: Outlook, rival: Floats) -> Offer:
        """As far as has worked."""
        span = outlook.span(
            np.minimum(outlook.wary_reach(_TRAVEL), outlook.ahead[:, -1 if self.dense else 0])
        )
        cost, size = self._cost(outlook.operator, len(span))
        return Offer(span, np.full(len(span), cost if size <= outlook.room / 2 else np.inf))

    def least_products(self, outlook: Outlook, rho: Floats) -> Floats:
        """One step."""
        return self.offer(outlook, np.full(len(rho), np.inf)).cost

    def _cost(self, operator: Operator, members: int) -> tuple[float, float]:
        """In products of the operator itself, and in bytes."""
        body = kernels.resolvent(self.kernel, operator.table.device)
        band = _STAGES * (operator.envelope.width + 0.5)
        factorise, solve, size = body.costs(operator, members, band)
        cost = _STAGES * (factorise + 2 * solve) + _OVERHEAD / (operator.size * members)
        return cost, _STAGES * size * members

    def step(self, request: Request) -> Outcome:
        """Attempt the step."""
        assert request.window is not None
        z, span, envelope = request.z, request.offsets[request.last], request.operator.envelope
        tables = request.window.at(span[:, None] * _NODES).table
        scaled = tables.view(len(z), -1, z.shape[2]) * z.new_tensor(span)[:, None, None]
        coupling = z.new_zeros(len(z), _STAGES**2, z.shape[2])
        coupling[..., 0] = z.new_tensor(np.eye(_STAGES) - _SLOPES[:, 1:]).flatten()
        system = _pattern(request.operator).with_table(torch.cat([coupling, scaled], 1))
        members = np.arange(len(z))
        resolvent = kernels.resolvent(self.kernel, z.device)(system, members, np.ones(len(z)))

        order, place = (torch.from_numpy(a).to(z.device) for a in (envelope.order, envelope.place))
        start = z.index_select(1, order)[:, :, None]
        right = (start * z.new_tensor(-_SLOPES[:, :1])).flatten(1, 2)
        stages = torch.empty_like(right)
        resolvent.solve(members, right, stages)
        if z.shape[2] > 1:  # The sensitivities are driven by the stages of column 0.
            right[..., 0] = leading = stages[..., 0].clone()
            resolvent.solve(members, right, stages)
            stages[..., 0] = leading
        values = torch.cat([start, stages.view(*z.shape[:2], _STAGES, -1)], 2)

        # The top coefficient shows the polynomial's error. The step's end has about its square.
        error = (z.new_tensor(_FIT[-1]) @ values).index_select(1, place)
        found = _outputs(request, values).index_select(1, place)
        accurate, reach = judge(
            request, error, found[request.last], lambda e: 0.1 * e**0.5, _STAGES
        )
        products = np.full(len(z), int(self._cost(request.operator, len(z))[0]))
        return Outcome(found, accurate, reach, products)


def _outputs(request: Request, values: Tensor) -> Tensor:
    """The polynomial at each output, from its values (member, row, node, column)."""
    owner = request.owner
    if len(owner) == len(values):
        return values[:, :, -1]
    share = request.offsets / request.offsets[request.last][owner].clip(min=1e-300)
    column = np.arange(len(owner)) - request.begin[owner]
    weights = np.zeros((len(values), column.max() + 1, _STAGES + 1))
    weights[owner, column] = legendre.legvander(2 * share - 1, _STAGES) @ _FIT
    return torch.einsum("mqj,mrjc->mqrc", values.new_tensor(weights), values)[owner, column]


def _pattern(operator: Operator) -> Operator:
    """That of I − D ⊗ I + h diag A(t_j). Its slots are those of I − D, then each node's table."""
    if "radau" not in operator.cache:
        banded, node = operator.banded, operator.source.new_tensor(range(_STAGES))
        row = torch.arange(operator.size, dtype=node.dtype, device=node.device)[:, None, None]
        shape, stride = (operator.size, _STAGES, _STAGES), operator.table.shape[1]
        source = [
            (_STAGES * row + node).expand(shape),
            _STAGES * banded.source[:, None] + node[:, None],
        ]
        slot = [
            (_STAGES * node[:, None] + node).expand(shape),
            _STAGES**2 + stride * node[:, None] + banded.slot[:, None],
        ]
        sources, slots = (torch.cat(each, 2).flatten(0, 1) for each in (source, slot))
        pattern = Operator(sources, slots, operator.table[:0])
        first, last = (
            _STAGES * a.repeat(_STAGES) for a in (banded.envelope.first, banded.envelope.last)
        )
        rows = np.arange(pattern.size)
        pattern.cache["envelope"] = Envelope(rows, rows, first, last + _STAGES - 1)
        operator.cache["radau"] = pattern
    return operator.cache["radau"]
