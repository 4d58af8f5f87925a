"""A prior and bounds on the logarithms of the free parameters."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist

from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, unknown
from fsptorch.model.learned import Learned
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior
from fsptorch.model.values import as_mapping, as_tensor
from fsptorch.protocol.detectors import Range

_REACH = math.log(1e4)  # The default bounds lie this far beyond the model's value and the prior.
_INSIDE = 1e-7  # At a bound itself, a rate may be 0 and have no derivative.


class Beliefs:
    """What is known before the data. Without a prior, ln θ is uniform within its bounds.

    Args:
        model: Its values hold for what is not free.
        free: The parameters to be estimated.
        prior: On any of them.
        bounds: The user's, (low, high) by name.
        ranges: Those that detectors allow.

    Attributes:
        low: (free,), of ln θ.
        high: Likewise.
        possible: (free, 2), the range of θ that the prior and the detectors allow.
        start: The model's values, within those.
        information: (free, free), the prior's.
    """

    def __init__(
        self,
        model: Model,
        free: Sequence[str],
        prior: Prior,
        bounds: Any,
        ranges: Sequence[Mapping[str, Range]],
    ) -> None:
        self.model, self.free, self.prior = model, free, prior
        for name in prior.names:
            if name not in free:
                raise InputError(f"prior: {unknown('free parameter', name, free)}")
        for name in free:
            if model.parameters[name] <= 0:
                raise InputError(
                    f'"{name}" is {model.parameters[name]:g}, and a fit works on logarithms. '
                    "Give it a positive value, or leave it out of `free`."
                )
        self.information = prior.information(free).cpu().numpy()
        self._laws = [(names, _law(names, part)) for names, part in prior.parts]
        values = np.log([model.parameters[name] for name in free])
        self.low, self.high = values - _REACH, values + _REACH
        for name, draws in prior.sample(prior.rows or 256).items():
            i, logs = free.index(name), draws.log()
            self.low[i] = min(self.low[i], float(logs.min()) - _REACH / 2)
            self.high[i] = max(self.high[i], float(logs.max()) + _REACH / 2)
        for name, (low, high) in _as_bounds(bounds, free).items():
            i = free.index(name)
            self.high[i] = (
                math.log(high) - _INSIDE
                if high < math.inf
                else max(self.high[i], math.log(low or 1e-300) + _REACH)
            )
            self.low[i] = (
                math.log(low) + _INSIDE if low else min(self.low[i], self.high[i] - _REACH)
            )
        self.possible = np.tile([0, np.inf], (len(free), 1))
        for limits in [*ranges, *(_support(*law) for law in self._laws)]:
            for name, (low, high) in limits.items():
                if name in free:
                    i = free.index(name)
                    self.possible[i] = self.possible[i].clip(low, high)
                    self.low[i] = max(self.low[i], math.log(max(low, 1e-300)) + _INSIDE)
                    self.high[i] = min(self.high[i], math.log(high) - _INSIDE)
        for i in np.flatnonzero(self.low >= self.high).tolist():
            raise InputError(
                f'the bounds, the prior and the detectors leave no value for "{free[i]}".'
            )
        self.start = values.clip(self.low, self.high)

    def __call__(self, logs: Floats) -> tuple[Floats, Floats]:
        """The log density of ln θ, (member, free), and its gradient."""
        if not self._laws:
            return np.zeros(len(logs)), np.zeros_like(logs)
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.from_numpy(logs.copy()).requires_grad_()
            total = x.new_zeros(len(x))
            for names, law in self._laws:
                own = x[:, [self.free.index(name) for name in names]]
                theta = own.exp().reshape(len(x), *law.batch_shape, *law.event_shape)
                density = law.log_prob(theta.to(self.prior.device)).cpu().reshape(len(x), -1)
                total = total + density.sum(1) + own.sum(1)
            return total.detach().numpy(), torch.autograd.grad(total.sum(), x)[0].numpy()


def _law(names: Sequence[str], part: dist.Distribution | Tensor | Learned) -> dist.Distribution:
    """A table stands for the lognormal law with its means and covariances."""
    if isinstance(part, dist.Distribution):
        return part
    if isinstance(part, Learned):
        centre, covariance = part.centre, part.covariance
    else:
        centre, covariance = part.log().mean(0), part.log().T.cov().reshape(len(names), -1)
    root, singular = torch.linalg.cholesky_ex(covariance)
    if singular:
        raise InputError(
            f"the samples of {', '.join(names)} are too few, or too alike, for a prior."
        )
    normal = dist.MultivariateNormal(centre, scale_tril=root)
    return dist.TransformedDistribution(normal, dist.ExpTransform())


def _support(names: Sequence[str], law: Any) -> dict[str, Range]:
    transforms: list[Any] = []
    while isinstance(law, dist.TransformedDistribution | dist.Independent):
        transforms, law = getattr(law, "transforms", []) + transforms, law.base_dist
    ends = []
    for key, default in ("lower_bound", -math.inf), ("upper_bound", math.inf):
        end = torch.as_tensor(getattr(law.support, key, default)).double()
        for transform in transforms:
            end = transform(end)
        ends.append(np.broadcast_to(end.numpy(force=True).ravel(), len(names)))
    return dict(zip(names, map(tuple, np.sort(ends, 0).T), strict=True))


def _as_bounds(bounds: Any, free: Sequence[str]) -> dict[str, Range]:
    found = {}
    for name, given in as_mapping(bounds, "bounds").items():
        if name not in free:
            raise InputError(f"bounds: {unknown('free parameter', name, free)}")
        ends = as_tensor(given, f'the bounds of "{name}"')
        if ends.shape != (2,) or not 0 <= ends[0] < ends[1]:
            raise InputError(f'the bounds of "{name}" must be (low, high), from 0 on, not {given}.')
        found[name] = float(ends[0]), float(ends[1])
    return found
