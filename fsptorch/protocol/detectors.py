"""What lies between the molecules and the measurement.

A setting that is a number is fixed, and one that is a name is one of the model's parameters.
Each method below gets the settings' values, in the order of `settings`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, LimitError, UnsuitedError
from fsptorch.model.values import as_number, as_numbers, as_tensor, as_texts, as_whole

Setting = float | str
Range = tuple[float, float]
ANY, POSITIVE = (-math.inf, math.inf), (0.0, math.inf)
_COMPONENTS = 64  # Of the normal mixture that stands for a control sample.
_MOST_POINTS = 10**6


@dataclass(frozen=True, eq=False)
class Detector(ABC):
    """The law of what is recorded, given a count. Equal detectors share their work."""

    RANGES: ClassVar[Mapping[str, Range]] = {}
    continuous: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for key, (low, high) in self.RANGES.items():
            if not isinstance(given := getattr(self, key), str):
                value = as_number(given, key)
                if not low <= value <= high:
                    raise InputError(f"{key} must be from {low:g} to {high:g}, not {value:g}.")
                object.__setattr__(self, key, value)

    @property
    def settings(self) -> list[tuple[Setting, Range]]:
        """Each with its range."""
        return [(getattr(self, key), limits) for key, limits in self.RANGES.items()]

    @abstractmethod
    def outcomes(self, values: Sequence[float], counts: Floats) -> Floats:
        """What those counts can be recorded as, ascending. If continuous, an even grid."""

    @abstractmethod
    def chance(self, values: Sequence[Tensor], seen: Tensor, count: Tensor) -> Tensor:
        """(seen, count), from (seen, 1) and (count,). If continuous, a density."""

    @abstractmethod
    def draw(self, values: Sequence[float], counts: Floats, random: np.random.Generator) -> Floats:
        """One record of each count."""

    def cumulants(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The first four of what each molecule adds, and of what is there without any."""
        raise UnsuitedError(
            f"moments cannot express the detector {type(self).__name__}. Use ft.FSP()."
        )

    def recorded(self, seen: Floats) -> Floats:
        """Measured values as the outcomes that they count as."""
        return seen


@dataclass(frozen=True)
class Binomial(Detector):
    """Each molecule is seen with that probability."""

    probability: Setting
    RANGES: ClassVar = {"probability": (0.0, 1.0)}

    def outcomes(self, values: Sequence[float], counts: Floats) -> Floats:
        """Up to the largest count."""
        return np.arange(counts.max() + 1)

    def chance(self, values: Sequence[Tensor], seen: Tensor, count: Tensor) -> Tensor:
        """The binomial law."""
        missed, (p,) = (count - seen).clamp_min(0), values
        ways = (count + 1).lgamma() - (seen + 1).lgamma() - (missed + 1).lgamma()
        return (ways + seen.xlogy(p) + missed.xlogy(1 - p)).where(seen <= count, -math.inf).exp()

    def draw(self, values: Sequence[float], counts: Floats, random: np.random.Generator) -> Floats:
        """By the same law."""
        return random.binomial(counts.astype(np.int64), values[0]).astype(np.float64)

    def cumulants(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Bernoulli's."""
        p, v = values[0], values[0] * (1 - values[0])
        return [p, v, v * (1 - 2 * p), v * (1 - 6 * v)], [0] * 4


@dataclass(frozen=True)
class FalseSpots(Detector):
    """A Poisson number of spots with that mean is added to each cell."""

    mean: Setting
    RANGES: ClassVar = {"mean": (0.0, 1e4)}

    def outcomes(self, values: Sequence[float], counts: Floats) -> Floats:
        """As far as a double can tell from impossible."""
        return np.arange(counts.min(), counts.max() + values[0] + 40 * values[0] ** 0.5 + 170)

    def chance(self, values: Sequence[Tensor], seen: Tensor, count: Tensor) -> Tensor:
        """The Poisson law."""
        extra, (mean,) = (seen - count).clamp_min(0), values
        logs = extra.xlogy(mean) - mean - (extra + 1).lgamma()
        return logs.where(seen >= count, -math.inf).exp()

    def draw(self, values: Sequence[float], counts: Floats, random: np.random.Generator) -> Floats:
        """By the same law."""
        return counts + random.poisson(values[0], len(counts))

    def cumulants(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Poisson's."""
        return [1, 0, 0, 0], [values[0]] * 4


@dataclass(frozen=True)
class _Merging(Detector):
    def outcomes(self, values: Sequence[float], counts: Floats) -> Floats:
        return np.unique(self.recorded(counts))

    def chance(self, values: Sequence[Tensor], seen: Tensor, count: Tensor) -> Tensor:
        return (seen == count.new_tensor(self.recorded(count.cpu().numpy()))).double()

    def draw(self, values: Sequence[float], counts: Floats, random: np.random.Generator) -> Floats:
        return self.recorded(counts)


@dataclass(frozen=True)
class Bins(_Merging):
    """Only the bin is known. Each begins at one of the edges, or at 0, and the last is open."""

    edges: Sequence[float]

    def __post_init__(self) -> None:
        edges = {as_whole(edge, "an edge", 0) for edge in as_numbers(self.edges, "edges")}
        object.__setattr__(self, "edges", tuple(sorted({0, *edges})))

    def recorded(self, seen: Floats) -> Floats:
        """The lower edge."""
        return np.array(self.edges, np.float64)[np.searchsorted(self.edges, seen, "right") - 1]


@dataclass(frozen=True)
class Saturation(_Merging):
    """Counts of `most` and more cannot be told apart."""

    most: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "most", as_whole(self.most, "most", 1))

    def recorded(self, seen: Floats) -> Floats:
        """At most that."""
        return np.minimum(seen, self.most)


@dataclass(frozen=True)
class Fluorescence(Detector):
    """An intensity: normal, with mean gain × count + background.

    Attributes:
        gain: The intensity of one molecule.
        background: The mean intensity without any.
        noise: Its standard deviation.
        spread: That of one molecule's intensity.
        control: Intensities of cells without the reporter. Their smoothed law is added too.
    """

    gain: Setting
    background: Setting = 0.0
    noise: Setting = 0.0
    spread: Setting = 0.0
    control: Any = field(default=(), repr=False)
    _mixture: Floats = field(init=False, repr=False, compare=False)
    RANGES: ClassVar = {"gain": POSITIVE, "background": ANY, "noise": POSITIVE, "spread": POSITIVE}
    continuous: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "control", as_numbers(self.control, "control"))
        object.__setattr__(self, "_mixture", _smoothed(np.array(self.control)))

    def __hash__(self) -> int:
        return hash((*self.settings, len(self.control)))

    def _law(self, values: Sequence[Any], count: Any) -> tuple[Any, Any]:
        """The mean and the variance about each of the mixture's centres."""
        gain, background, noise, spread = values
        return gain * count + background, noise**2 + spread**2 * count + self._mixture[2, 0]

    def outcomes(self, values: Sequence[float], counts: Floats) -> Floats:
        """The trapezoidal rule on this grid is as good as exact."""
        mean, variance = self._law(values, counts)
        step, reach = self._narrowest(variance.min()) / 2, 9 * variance.max() ** 0.5
        centres = self._mixture[1]
        low, high = mean.min() + centres.min() - reach, mean.max() + centres.max() + reach
        if high - low > _MOST_POINTS * step:
            raise LimitError("the fluorescence has too little noise for its gain. Give counts.")
        return np.arange(low, high, step)

    @staticmethod
    def _narrowest(variance: float) -> float:
        if not variance > 0:
            raise UnsuitedError("for the FSP, Fluorescence needs a `noise` or a `control`.")
        return variance**0.5

    def chance(self, values: Sequence[Tensor], seen: Tensor, count: Tensor) -> Tensor:
        """The normal density."""
        mean, variance = self._law(values, count)
        self._narrowest(float(variance.detach().min()))
        total, distance, steepness = 0 * variance, seen - mean, -0.5 / variance
        for weight, centre, _ in self._mixture.T:
            total = total + weight * ((distance - centre) ** 2 * steepness).exp()
        return total * (2 * math.pi * variance).rsqrt()

    def draw(self, values: Sequence[float], counts: Floats, random: np.random.Generator) -> Floats:
        """By the same law."""
        (mean, variance), (weights, centres, _) = self._law(values, counts), self._mixture
        return random.normal(mean + random.choice(centres, len(counts), p=weights), variance**0.5)

    def cumulants(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Only the control is not normal."""
        (weights, centres, _), (mean, variance) = self._mixture, self._law(values, 0)
        middle = float(weights @ centres)
        second, third, fourth = (float(weights @ (centres - middle) ** n) for n in (2, 3, 4))
        own = [mean + middle, variance + second, third, fourth - 3 * second**2]
        return [values[0], values[3] ** 2, 0, 0], own


def _smoothed(control: Floats) -> Floats:
    """A normal mixture with the sample's mean and variance: weights, centres and variances."""
    if not len(control):
        return np.array([[1.0], [0.0], [0.0]])
    if len(control) < 20 or not np.ptp(control):
        raise InputError("control must hold the intensities of 20 or more cells.")
    quartiles = np.ptp(np.quantile(control, [0.25, 0.75])) or np.inf
    width = min(control.std(), quartiles / 1.34) * max(len(control) ** -0.2, 0.25)
    # Far from the median the bins grow, so that a few bright cells cost few components.
    place = np.arcsinh((control - np.median(control)) / (8 * width))
    step = max(1 / 8, np.ptp(place) / _COMPONENTS)
    bins = np.unique(np.round(place / step), return_inverse=True)[1]
    weights = np.bincount(bins) / len(control)
    apart = np.bincount(bins, control) / np.bincount(bins) - control.mean()
    shrink = np.sqrt((control.var(ddof=1) - width**2) / (weights @ apart**2))
    return np.stack([weights, control.mean() + shrink * apart, np.full(len(apart), width**2)])


@dataclass(frozen=True, eq=False)
class Response(Detector):
    """Your own law. Its last column also serves all higher counts.

    Attributes:
        matrix: (recorded, true count), both from 0, with columns that add up to 1. Or a torch
            function that gives it.
        parameters: The names of the function's arguments, which it gets as scalar tensors.
    """

    matrix: Any | Callable[..., Tensor] = field(repr=False)
    parameters: Sequence[str] = ()
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", as_texts(self.parameters, "parameters"))
        if not callable(self.matrix):
            if self.parameters:
                raise InputError("only a function can have parameters, not a fixed matrix.")
            object.__setattr__(self, "matrix", self._at([]).clone())

    @property
    def settings(self) -> list[tuple[Setting, Range]]:
        """The function's."""
        return [(name, ANY) for name in self.parameters]

    def _at(self, values: Sequence[Any]) -> Tensor:
        given = self.matrix
        if callable(given):
            given = given(*(torch.as_tensor(value, dtype=torch.float64) for value in values))
        matrix = as_tensor(given, "the response", graph=callable(self.matrix))
        if matrix.ndim != 2 or not matrix.numel() or not (matrix >= 0).all():
            raise InputError("the response must be a matrix of probabilities, (recorded, true).")
        for column in ((matrix.sum(0) - 1).abs() > 1e-6).nonzero()[:1, 0].tolist():
            raise InputError(
                f"the response's column for the true count {column} adds up to "
                f"{matrix[:, column].sum():.7g}, not 1. Its rows are the recorded counts."
            )
        return matrix

    def outcomes(self, values: Sequence[float], counts: Floats) -> Floats:
        """Its rows."""
        return np.arange(len(self._at(values)), dtype=np.float64)

    def chance(self, values: Sequence[Tensor], seen: Tensor, count: Tensor) -> Tensor:
        """Its entries."""
        matrix = torch.nn.functional.pad(self._at(values).to(seen.device), (0, 0, 0, 1))
        rows, columns = matrix.shape
        return matrix[seen.long().clamp_max(rows - 1), count.long().clamp_max(columns - 1)]

    def draw(self, values: Sequence[float], counts: Floats, random: np.random.Generator) -> Floats:
        """By the same law."""
        sums, seen = self._at(values).numpy(force=True).cumsum(0), random.random(len(counts))
        column = np.minimum(counts, sums.shape[1] - 1).astype(np.int64)
        for each in np.unique(column):
            own = column == each
            seen[own] = np.searchsorted(sums[:, each], seen[own] * sums[-1, each], "right")
        return seen
