"""An extrinsic rate as one more species, which nobody sees and whose count sets the rate.

A static rate's count picks a node of the trapezoidal rule in its logarithm. That converges faster
than any power of the spacing. A fluctuating rate's count N is born at r S (k + N) and dies at
r (1 + S) N, where k = mean² / variance. Shifted and scaled, it has the rate's mean, variance and
correlation time for any S, and the rest of its error is a series in 1 / (S (1 + S)).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import LimitError
from fsptorch.model.batch import Batch
from fsptorch.model.expression import Expression
from fsptorch.model.extrinsic import CIR, Static
from fsptorch.model.network import Model

_RATIO = 1.5  # By which each level is finer than the last.
_LEAST = 1e-16  # The weight of a count that is still taken.
_MOST_COUNTS = 10**6


@dataclass(frozen=True)
class Hidden:
    """A species that stands for an extrinsic rate.

    Attributes:
        species: Its name.
        spread: The rate's squared coefficient of variation.
        log_weight: Of its starting counts, up to a constant, given the spread and the counts.
        counts: Those with any weight.
    """

    species: str
    spread: Expression
    log_weight: Callable[[Tensor, Tensor], Tensor]
    counts: Ints


def coarseness(level: int) -> float:
    """1 / (S (1 + S))."""
    return 1 / (_RATIO**level * (1 + _RATIO**level))


def with_hidden(model: Model, batch: Batch, level: int) -> tuple[Model, list[Hidden]]:
    """The model with a hidden species in place of each extrinsic rate, at that level of detail."""
    arguments, hidden = model.__getstate__(), []
    reactions, definitions = list(arguments["reactions"]), arguments["definitions"]
    taken = {*model.variables, *model.parameters, *model.inputs, *model.definitions, *model.odes}
    for name, law in model.extrinsic.items():
        n = f"{name}_level"
        while n in taken:
            n += "_"
        spread = batch.evaluate(model, [law.spread])[0]
        build = _fluctuating if isinstance(law, CIR) else _static
        own, relative, log_weight, most = build(law, n, spread, _RATIO**level)
        if most > _MOST_COUNTS:
            raise LimitError(
                f'extrinsic rate "{name}" varies too much, or too little, for the FSP. '
                "Use ft.SampleMoments()."
            )
        reactions += own
        definitions[name] = f"({law.formulas[0].text}) * ({relative})"
        hidden.append(Hidden(n, law.spread, log_weight, _likely(log_weight, spread, int(most))))
    return model.replace(reactions=reactions, definitions=definitions, extrinsic=None), hidden


_Parts = tuple[list[str], str, Callable[[Tensor, Tensor], Tensor], float]


def _fluctuating(law: CIR, n: str, spread: Floats, s: float) -> _Parts:
    """The reactions, the rate over its mean, the log weight, and a bound on the count."""
    v, r = f"({law.spread.text})", f"({law.formulas[2].text})"
    reactions = [f" -> {n}; {r} * {s} * (1 / {v} + {n})", f"{n} -> ; {r} * {1 + s} * {n}"]

    def log_weight(spread: Tensor, count: Tensor) -> Tensor:
        return (1 / spread + count).lgamma() - (1 + count).lgamma() - count * np.log1p(1 / s)

    shape = 1 / spread.min()
    most = shape * s + (1 + s) * (10 * shape**0.5 + 40)
    return reactions, f"1 + ({v} * {n} - {s}) / {(s * (1 + s)) ** 0.5}", log_weight, most


def _static(law: Static, n: str, spread: Floats, fineness: float) -> _Parts:
    """Likewise. The nodes are spaced in units of σ = √ln(1 + spread)."""
    spacing, sigma, gamma = 0.7 / fineness, np.sqrt(np.log1p(spread)), law.law == "gamma"
    below = 9 + (37 * spread / sigma).max() * gamma
    middle, sigma_text = int(below / spacing), f"sqrt(log(1 + {law.spread.text}))"

    def log_weight(spread: Tensor, count: Tensor) -> Tensor:
        z = spacing * (count - middle)
        u = z * spread.log1p().sqrt()
        return (u - u.expm1()) / spread if gamma else (-(z**2) / 2).expand_as(u)

    node = f"exp({sigma_text} * {spacing} * ({n} - {middle}))"
    relative = node if gamma else f"{node} / sqrt(1 + {law.spread.text})"
    return [f"{n} -> {n}; 0"], relative, log_weight, middle + 10 / spacing


def _likely(log_weight: Callable[[Tensor, Tensor], Tensor], spread: Floats, most: int) -> Ints:
    """The range of counts that has any weight at the extreme spreads."""
    ends = torch.from_numpy(np.geomspace(spread.min(), spread.max(), 5))[:, None]
    weights = log_weight(ends, torch.from_numpy(np.arange(most + 1.0))).softmax(1).amax(0)
    counts = np.flatnonzero(weights.numpy() > _LEAST)
    return np.arange(counts[0], counts[-1] + 1)
