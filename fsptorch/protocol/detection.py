"""Distributions and cumulants as the detectors show them, with their derivatives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import comb, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.duals import as_columns, as_duals
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import LimitError, ModelError
from fsptorch.model.batch import Batch
from fsptorch.protocol.view import Chain, View, ranges, values_of

_MOST_NUMBERS = 3e8
_CHUNK = 1e6  # Numbers that are held at once, where the work can be cut.


@dataclass(frozen=True)
class Detection:
    """One view at some parameter samples.

    Attributes:
        view: The observables and their detectors.
        batch: All the samples.
        free: The parameters whose derivatives follow p in z, each in its unit.
    """

    view: View
    batch: Batch
    free: Sequence[str]

    def __post_init__(self) -> None:
        self.view.check_values(self.batch)

    def groups(self, sample: Ints) -> list[Ints]:
        """The places in that list of samples that can share their detectors' matrices."""
        if not self.view.parameters:
            return [np.arange(len(sample))]
        values = self.batch.columns(list(self.view.parameters))[sample]
        keys = sample[:, None] if values.requires_grad else values.cpu().numpy()
        group = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        return [np.flatnonzero(group == each) for each in range(group.max() + 1)]

    def everywhere(self, z: Tensor, counts: Ints, sample: int) -> tuple[Tensor, list[Floats]]:
        """(n, outcome of each observable, ..., column), and those outcomes.

        An intensity's density is multiplied by the spacing of its outcomes.

        Args:
            z: (n, state, column).
            counts: (state, observable).
            sample: Whose detectors to use.
        """
        y, axes = _on_grid(z, counts)
        for axis, chain in enumerate(self.view.chains):
            if chain:
                seen, matrices = self._law(chain, axes[axis], sample)
                _check_size(y.numel() / len(axes[axis]) * len(seen))
                y = _through(y.movedim(1 + axis, 1), *matrices(seen), "yx,nx...->ny...")
                y = y.movedim(1, 1 + axis) * (seen[1] - seen[0] if chain[-1].continuous else 1)
                axes[axis] = seen
        return y, axes

    def at(self, z: Tensor, counts: Ints, sample: int, seen: Floats) -> Iterator[Tensor]:
        """For runs of the given outcomes, the probabilities or densities, (n, outcome, column)."""
        grid, axes = _on_grid(z, counts)
        laws = [
            self._law(c, axis, sample)[1] for c, axis in zip(self.view.chains, axes, strict=True)
        ]
        size = max(int(_CHUNK // max(grid[:, 0].numel(), *map(len, axes))), 16)
        for part in np.split(seen, range(size, len(seen), size)):
            y = grid
            for axis, matrices in enumerate(laws):
                values, place = np.unique(part[:, axis], return_inverse=True)
                matrix, slopes = matrices(values)
                if axis:
                    slopes = {column: slope[place] for column, slope in slopes.items()}
                    y = _through(y, matrix[place], slopes, "yx,nyx...->ny...")
                else:
                    y = _through(y, matrix, slopes, "yx,nx...->ny...")[:, place]
            yield y

    def peak(self, sample: int) -> float | None:
        """If there are intensities, the highest density that any state gives. A count of 0 does."""
        chains = (c for c, own in zip(self.view.chains, self.view.continuous, strict=True) if own)
        laws = [self._law(chain[-1:], np.zeros(1), sample) for chain in chains]
        return prod(float(law(seen)[0].detach().max()) for seen, law in laws) if laws else None

    def _law(
        self, chain: Chain, counts: Floats, sample: int
    ) -> tuple[Floats, Callable[[Floats], tuple[Tensor, dict[int, Tensor]]]]:
        """The outcomes, and for any of them the chances with their derivatives by column."""
        row = self.batch.values[sample]
        theta, stages = dict(zip(self.batch.names, row.unbind(), strict=True)), [counts]
        numbers = dict(zip(self.batch.names, row.tolist(), strict=True))
        for detector in chain:
            stages.append(detector.outcomes(values_of(detector, numbers), stages[-1]))

        def matrices(seen: Floats) -> tuple[Tensor, dict[int, Tensor]]:
            if not chain:
                return row.new_tensor(seen[:, None] == counts), {}
            points = [row.new_tensor(each) for each in (*stages[:-1], seen)]

            def chance(**moved: Tensor) -> Tensor:
                matrix = None
                for detector, before, after in zip(chain, points, points[1:], strict=False):
                    _check_size(len(before) * len(after))
                    given = values_of(detector, theta | moved)
                    values = [v if isinstance(v, Tensor) else row.new_tensor(v) for v in given]
                    own = detector.chance(values, after[:, None], before)
                    matrix = own if matrix is None else own @ matrix
                return matrix  # type: ignore[return-value]

            free = [name for name in ranges(chain) if name in self.free]
            return chance(), {1 + self.free.index(n): self._slope(chance, n, sample) for n in free}

        return stages[-1], matrices

    def _slope(self, chance: Callable[..., Tensor], name: str, sample: int) -> Tensor:
        value, unit = self.batch.columns([name])[sample, 0], self.batch.units([name])[sample, 0]
        slope = torch.autograd.functional.jvp(
            lambda moved: chance(**{name: moved}), value, unit, create_graph=value.requires_grad
        )[1]
        if not slope.isfinite().all():
            raise ModelError(
                f'its detector has no derivative in "{name}" {self.batch.describe(sample)}. '
                "Move it off the end of its range, or leave it out of `free`. In a detector of "
                "your own, look for 0 × ln 0."
            )
        return slope

    def cumulants(self, z: Tensor, powers: Sequence[tuple[int, ...]], samples: Any) -> Tensor:
        """From those of the counts, (sample · n, power, column), up to the fourth order.

        If each molecule adds the cumulant function a(s), and b(s) is added once, then
        K(s) becomes K(a(s)) + b(s).
        """
        if not any(self.view.chains):
            return z
        count, theta = len(self.free), {}
        for name in self.view.parameters:
            value, unit = (f([name])[samples] for f in (self.batch.columns, self.batch.units))
            jet = torch.cat([value, unit * z.new_tensor([name == n for n in self.free])], 1)
            theta[name] = as_duals(jet.repeat_interleave(len(z) // len(jet), 0), count)
        found: dict[Any, Any] = dict(zip(powers, as_duals(z, count).unbind(2), strict=True))
        for axis, chain in enumerate(self.view.chains):
            for detector in chain:
                each, once = detector.cumulants(values_of(detector, theta))
                before, found = found, {}
                for alpha in powers:
                    n = alpha[axis]
                    found[alpha] = sum(
                        _bell(n, m, each) * before[(*alpha[:axis], m, *alpha[axis + 1 :])]
                        for m in range(min(n, 1), n + 1)
                    ) + (once[n - 1] if n == sum(alpha) > 0 else 0)
        return as_columns(torch.stack(list(found.values()), 2), z.shape[2])


def _bell(n: int, m: int, a: Sequence[Any]) -> Any:
    """Bell's partial polynomial, from Faà di Bruno's formula."""
    if not (n and m):
        return int(n == m)
    return sum(comb(n - 1, i) * a[i] * _bell(n - 1 - i, m - 1, a) for i in range(n - m + 1))


def _on_grid(z: Tensor, counts: Ints) -> tuple[Tensor, list[Floats]]:
    """Add up the states that have the same counts: (n, count, ..., column), and those counts."""
    axes, places = zip(*(np.unique(c, return_inverse=True) for c in counts.T), strict=True)
    shape = [len(axis) for axis in axes]
    _check_size(len(z) * prod(shape) * z.shape[2])
    place = torch.from_numpy(np.ravel_multi_index(places, shape)).to(z.device)
    grid = z.new_zeros(len(z), prod(shape), z.shape[2]).index_add(1, place, z)
    return grid.unflatten(1, shape), [axis * 1.0 for axis in axes]


def _through(z: Tensor, matrix: Tensor, slopes: dict[int, Tensor], rule: str) -> Tensor:
    """K z, where each column also gains the derivative of K times p."""
    result = torch.einsum(rule, matrix, z).clone()
    for column, slope in slopes.items():
        result[..., column] += torch.einsum(rule, slope, z[..., 0])
    return result


def _check_size(numbers: float) -> None:
    if numbers > _MOST_NUMBERS:
        raise LimitError(
            f"the detectors would need a table of {numbers:.1e} numbers, past the limit of "
            f"{_MOST_NUMBERS:.0e}. Observe fewer species jointly, or use ft.SampleMoments()."
        )
