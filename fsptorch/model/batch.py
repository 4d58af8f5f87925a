"""The one batching rule: parameter overrides broadcast together over their leading axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.devices import Device, as_device
from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, LimitError, ModelError, unknown
from fsptorch.model.expression import Expression
from fsptorch.model.network import Model
from fsptorch.model.values import as_mapping, as_tensor

MAX_MEMBERS = 10**7
Theta = Mapping[str, Any]


@dataclass(frozen=True)
class Batch:
    """Parameter samples, flattened.

    Attributes:
        names: The model's parameters.
        values: (sample, parameter).
        shape: The leading axes that results get back.
        tracked: The parameters that may ask for gradients; by default all.
    """

    names: tuple[str, ...]
    values: Tensor
    shape: tuple[int, ...]
    tracked: tuple[str, ...] | None = None

    @classmethod
    def of(cls, model: Model, theta: Theta | None, device: Device = None) -> "Batch":
        """The model's values with the overrides in `theta`, by default on the device of those."""
        given = {}
        for name, value in as_mapping(theta, "theta").items():
            if name not in model.parameters:
                raise InputError(f"theta: {unknown('parameter', name, model.parameters)}")
            given[name] = as_tensor(value, f'parameter "{name}"', graph=True)
        try:
            shape = np.broadcast_shapes(*(tensor.shape for tensor in given.values()))
        except ValueError:
            shapes = ", ".join(f"{name} {tuple(t.shape)}" for name, t in given.items())
            raise InputError(f"theta: the shapes do not broadcast together: {shapes}.") from None
        if 0 in shape:
            raise InputError(f"theta holds no sample: its shape is {shape}.")
        if np.prod(shape, dtype=float) > MAX_MEMBERS:
            raise LimitError(
                f"theta broadcasts to the shape {shape}, past the limit of {MAX_MEMBERS:,} members."
            )
        device = as_device(device, (theta or {}).values())
        values = torch.empty(*shape, len(model.parameters), dtype=torch.float64, device=device)
        for column, (name, default) in enumerate(model.parameters.items()):
            values[..., column] = given[name].to(device) if name in given else default
        flat = values.reshape(int(np.prod(shape)), len(model.parameters))
        tracked = tuple(name for name, tensor in given.items() if tensor.requires_grad)
        batch = cls(tuple(model.parameters), flat, shape, tracked or None)
        batch._check_extrinsic(model)
        return batch

    def __len__(self) -> int:
        return len(self.values)

    def columns(self, names: Sequence[str]) -> Tensor:
        """The values of some parameters, as (sample, name)."""
        places = np.array([self.names.index(name) for name in names], np.int64)
        return self.values.index_select(1, torch.from_numpy(places).to(self.values.device))

    def units(self, names: Sequence[str]) -> Tensor:
        """|θ|, or 1 where θ is 0. Derivatives times these are free of units; (sample, name)."""
        values = self.columns(names)
        return values.abs() + values.logical_not()

    def describe(self, sample: int) -> str:
        """Name a sample in a message."""
        values = zip(self.names, self.values[sample].tolist(), strict=True)
        text = ", ".join(f"{name} = {value:.6g}" for name, value in values)
        if not self.shape:
            return f"with {text}" if text else "in this model"
        index = ", ".join(str(i) for i in np.unravel_index(sample, self.shape))
        return f"in batch member [{index}] ({text})"

    def unflatten(self, result: Tensor) -> Tensor:
        """Give (sample, ...) the batch's leading axes."""
        return result.reshape((*self.shape, *result.shape[1:]))

    def evaluate(self, model: Model, expressions: Sequence[Expression]) -> Floats:
        """Expressions that read only parameters, as (expression, sample)."""
        found = model.evaluate(expressions, dict(zip(self.names, self.values.T, strict=True)))
        return np.stack([np.broadcast_to(each.numpy(force=True), len(self)) for each in found])

    def _check_extrinsic(self, model: Model) -> None:
        for name, law in model.extrinsic.items():
            for key, values in zip(law.KEYS, self.evaluate(model, law.formulas), strict=True):
                valid = np.isfinite(values) & (values > 0)
                for sample in np.flatnonzero(~valid)[:1]:
                    raise ModelError(
                        f'extrinsic rate "{name}": its {key} is {values[sample]:g} '
                        f"{self.describe(sample)}. It must be positive."
                    )
