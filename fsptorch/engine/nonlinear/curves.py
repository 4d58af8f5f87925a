"""Read a solution from the polynomials of its Runge–Kutta steps."""

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints


def evaluate(begins: Tensor, ends: Tensor, curves: Tensor, member: Ints, t: Tensor) -> Tensor:
    """(n, row, column), for members and times (n,). It is differentiable.

    Args:
        begins: (step,).
        ends: (step,).
        curves: (step, 8, member, row, column), as `Step.curve` defines them.
        member: Of each time.
        t: The times.
    """
    given = begins, ends, curves, t
    wanted = torch.is_grad_enabled() and any(each.requires_grad for each in given)
    if t.device.type == "cpu" and not wanted:
        arrays = (np.ascontiguousarray(each.numpy(force=True)) for each in given)
        return torch.from_numpy(_evaluate(*arrays, member))
    i = torch.bucketize(t.detach().contiguous(), begins[1:].detach(), right=True)
    x = ((t - begins[i]) / (ends - begins).clamp_min(1e-300)[i]).clamp(-1, 2)[:, None, None]
    count, flat, shares = curves.shape[2], curves.flatten(0, 2), (x, 1 - x)
    place = 8 * count * i + i.new_tensor(member)
    value = flat[7 * count :].index_select(0, place)
    for n in reversed(range(7)):
        value = flat[n * count :].index_select(0, place).addcmul_(shares[n % 2], value)
    return value


@compiled
def _evaluate(begins: Floats, ends: Floats, curves: Floats, t: Floats, member: Ints) -> Floats:
    values, i = np.empty((len(t), *curves.shape[3:])), 0
    for k, m in enumerate(member):
        if not begins[i] <= t[k] < ends[i]:
            i = np.searchsorted(begins[1:], t[k], "right")
        x = min(max((t[k] - begins[i]) / max(ends[i] - begins[i], 1e-300), -1.0), 2.0)
        for row in range(values.shape[1]):
            for column in range(values.shape[2]):
                value = 0.0
                for n in range(7, -1, -1):
                    value = curves[i, n, m, row, column] + (1 - x if n % 2 else x) * value
                values[k, row, column] = value
    return values
