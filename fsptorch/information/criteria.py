"""Criteria that turn a Fisher matrix into one number. Larger is better for all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fsptorch.errors import InputError
from fsptorch.model.values import as_selection, as_tensor, as_texts

# In a matrix free of units, an eigenvalue below this share of the largest is rounding.
NULL = 1e-11


@dataclass(frozen=True)
class Criterion(ABC):
    """A function of the eigenvalues, and a way to average it over the prior.

    Attributes:
        average: By default the mean of ln D, ln Ds, E or A. "mean" is the plain mean, also of
            D and Ds. A number between 0 and 1 is that quantile: 0.1 plans for bad luck.
    """

    _: KW_ONLY
    average: Literal["default", "mean"] | float = "default"
    logarithmic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        quantile = isinstance(self.average, float) and 0 < self.average < 1
        if not quantile and self.average not in ("default", "mean"):
            raise InputError(
                f'average must be "default", "mean" or a quantile between 0 and 1, '
                f"not {self.average!r}."
            )

    def __call__(self, information: Any, free: Sequence[str] = ()) -> Tensor:
        """The criterion of matrices (..., free, free), as (...). Ds needs the names, `free`."""
        matrix = information if isinstance(information, Tensor) else as_tensor(information, "F")
        if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or not matrix.isfinite().all():
            raise InputError(f"F must be finite and (..., n, n); its shape is {(*matrix.shape,)}.")
        free = as_texts(free, "free")
        if free and len(free) != matrix.shape[-1]:
            raise InputError(f"free has {len(free)} names, but F has {matrix.shape[-1]} rows.")
        diagonal = matrix.detach().double().diagonal(dim1=-2, dim2=-1)
        units = torch.where(diagonal > 0, diagonal, 1).rsqrt()
        balanced = matrix * units[..., None] * units[..., None, :]
        merit = self.merit(self.eigenvalues(balanced, free, units))
        return merit.exp() if self.logarithmic else merit

    def eigenvalues(
        self,
        matrix: Tensor,
        free: Sequence[str],
        units: Tensor | None = None,
        floor: Tensor | float = 0.0,
    ) -> Tensor:
        """Those of F / (units unitsᵀ), ascending, given F free of units.

        Those that are only rounding become the floor, (..., 1), before the units are applied.
        """
        kept, part = self._part(matrix, free)
        values = torch.linalg.eigvalsh(part)
        size = matrix.diagonal(dim1=-2, dim2=-1)[..., kept].sum(-1, keepdim=True)
        values = values.where(values > NULL * size, floor)
        if units is None:
            return values
        return _rescaled(part, values.detach(), units[..., kept]).where(values > 0, 0)

    def _part(self, matrix: Tensor, free: Sequence[str]) -> tuple[list[int] | slice, Tensor]:
        """The parameters that count, and the information on them."""
        return slice(None), matrix

    def directions(self, free: Sequence[str]) -> int:
        """How many eigenvalues there are."""
        return len(free)

    @abstractmethod
    def merit(self, eigenvalues: Tensor) -> Tensor:
        """The criterion, or its logarithm if `logarithmic`. It is concave in F."""

    @abstractmethod
    def gain(self, score: Tensor, other: Tensor, directions: int) -> Tensor:
        """The factor on F that would raise the other score to this one."""

    def score(self, merit: Tensor) -> Tensor:
        """Average (sample, ...) over the prior."""
        if isinstance(self.average, float):
            return _order_statistic(merit, self.average)
        return self._terms(merit).mean(0)

    def error(self, merit: Tensor) -> Tensor:
        """The score's Monte Carlo standard error, as for independent samples; NaN for one."""
        if len(merit) == 1:
            return torch.full_like(merit[0], torch.nan)
        if isinstance(self.average, float):
            spread = (self.average * (1 - self.average) / len(merit)) ** 0.5
            low, high = (_order_statistic(merit, self.average + s) for s in (-spread, spread))
            return (high - low) / 2
        error: Tensor = self._terms(merit).std(0) / len(merit) ** 0.5
        return error

    def _terms(self, merit: Tensor) -> Tensor:
        return merit.exp() if self.logarithmic and self.average == "mean" else merit

    @property
    def label(self) -> str:
        """What the score is, in words."""
        name = "ln " * (self.logarithmic and self.average != "mean") + type(self).__name__
        if isinstance(self.average, float):
            return f"{self.average:g} quantile of {name}"
        return f"mean {name}"


@dataclass(frozen=True)
class D(Criterion):
    """det F: the smallest volume of uncertainty."""

    logarithmic: ClassVar[bool] = True

    def merit(self, eigenvalues: Tensor) -> Tensor:
        """Σ ln λ."""
        return eigenvalues.log().sum(-1)

    def gain(self, score: Tensor, other: Tensor, directions: int) -> Tensor:
        """The ratio of determinants, per direction."""
        ratio = (score / other).log() if self.average == "mean" else score - other
        return (ratio / directions).exp()


@dataclass(frozen=True)
class Ds(D):
    """The determinant of the Schur complement: D for some parameters, with the others unknown.

    Attributes:
        interest: The names of the parameters that matter.
    """

    interest: Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "interest", as_texts(self.interest, "interest"))

    def directions(self, free: Sequence[str]) -> int:
        """One for each parameter of interest."""
        if not free:
            raise InputError("Ds needs the names of F's rows: call it as criterion(F, free=[...]).")
        return len(as_selection(self.interest, "interest", "free parameter", free))

    def _part(self, matrix: Tensor, free: Sequence[str]) -> tuple[list[int] | slice, Tensor]:
        """The Schur complement."""
        self.directions(free)
        kept = [free.index(name) for name in self.interest]
        rest = [i for i in range(len(free)) if i not in kept]
        own, cross = matrix[..., kept, :][..., kept], matrix[..., rest, :][..., kept]
        inverse = torch.linalg.pinv(matrix[..., rest, :][..., rest], rtol=NULL, hermitian=True)
        return kept, own - cross.mT @ inverse @ cross


@dataclass(frozen=True)
class E(Criterion):
    """The smallest eigenvalue of F: the worst-known combination, as well known as can be."""

    def merit(self, eigenvalues: Tensor) -> Tensor:
        """The least λ."""
        return eigenvalues[..., 0]

    def gain(self, score: Tensor, other: Tensor, directions: int) -> Tensor:
        """The ratio."""
        return score / other


@dataclass(frozen=True)
class A(Criterion):
    """−trace F⁻¹: the smallest sum of variances."""

    def merit(self, eigenvalues: Tensor) -> Tensor:
        """−Σ 1 / λ."""
        return -eigenvalues.reciprocal().sum(-1)

    def gain(self, score: Tensor, other: Tensor, directions: int) -> Tensor:
        """The ratio of the summed variances."""
        return other / score


def as_criterion(criterion: object) -> Criterion:
    """Refuse anything but a criterion."""
    if not isinstance(criterion, Criterion):
        raise InputError(
            f"criterion must be ft.D(), ft.A(), ft.E() or ft.Ds([...]), not {criterion!r:.80}."
        )
    return criterion


def _rescaled(matrix: Tensor, values: Tensor, units: Tensor) -> Tensor:
    """The eigenvalues of matrix / (units unitsᵀ), given the matrix's own."""
    # A factor's singular values keep small eigenvalues that badly matched units would lose.
    vectors = torch.linalg.eigh(matrix.detach()).eigenvectors
    axes, singular, _ = torch.linalg.svd(vectors * values.sqrt()[..., None, :] / units[..., None])
    axes = axes.flip(-1) / units[..., None]
    # This is zero, but carries the gradient, which that of `eigh` cannot where two λ agree.
    change = (axes * ((matrix - matrix.detach()) @ axes)).sum(-2)
    return singular.flip(-1) ** 2 + change


def _order_statistic(values: Tensor, share: float) -> Tensor:
    """A quantile over the first axis. Interpolation would make NaN of infinite values."""
    place = min(max(round(share * (len(values) - 1)), 0), len(values) - 1)
    return values.kthvalue(place + 1, 0).values
