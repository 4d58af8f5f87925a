"""What a fit has learned, as a belief for a prior."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Learned:
    """A posterior over some positive parameters.

    Attributes:
        draws: (draw, name).
        centre: (name,), of the normal law of ln θ that stands for it as a density.
        covariance: (name, name), of the same.
        cells: Some marks of each of the samples that it has counted.
        experiments: The outline of each experiment that those came from.
        caveat: A sentence, if the fit is not to be trusted.
    """

    draws: Tensor
    centre: Tensor
    covariance: Tensor
    cells: frozenset[int]
    experiments: frozenset[tuple[tuple[float, ...], tuple[str, ...]]]
    caveat: str = ""
