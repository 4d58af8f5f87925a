"""The score of sets of designs, from their Fisher matrices."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import checkpoint, parallel_map
from fsptorch.errors import InputError
from fsptorch.information.criteria import NULL, Criterion

CHUNK = 500_000  # Numbers held at once, whatever the size of the search.
_FLOOR = 1e-13  # Of the largest information on offer in the sample.
_FAINT = 1e-8  # Of the same. A Fisher matrix is not promised to be right below this.
_USELESS = 0.01  # In ln θ. Twenty times as much would still leave a range of over tenfold.


@dataclass(frozen=True)
class Objective:
    """A criterion over prior samples. A set's matrices are added within each sample.

    A sample in which a set is singular must count against it without making its score infinite,
    so a zero eigenvalue counts as a floor that is far below any real one.

    Attributes:
        criterion: The criterion.
        free: The names of the matrices' rows.
        information: (sample, design, free, free), free of units.
        base: (sample, free, free), the information that is added to every set.
        units: (sample, free) to score on the linear scale, else None.
        blind: How many of the weakest directions are left out, since no set informs them
            in any sample.
        complete: Whether no other design, and no more cells, are on offer. Then a direction that
            all the designs together cannot learn in a sample counts the same for every set.
    """

    criterion: Criterion
    free: tuple[str, ...]
    information: Tensor
    base: Tensor
    units: Tensor | None
    blind: int = 0
    complete: bool = False

    @property
    def directions(self) -> int:
        """How many directions the score covers."""
        return max(self.criterion.directions(self.free) - self.blind, 1)

    @property
    def singles(self) -> Ints:
        """Each design as a set by itself."""
        return np.arange(self.information.shape[1])[:, None]

    def total(self, sets: Ints) -> Tensor:
        """The information of sets, (set, member), as (sample, set, free, free)."""
        return self.information[:, sets].sum(2) + self.base[:, None]

    def merit_of(self, matrices: Tensor) -> Tensor:
        """(sample, set), from (sample, set, free, free)."""
        eigenvalues = self._eigenvalues(matrices)
        if self._lost is not None:
            eigenvalues = self._eigenvalues(self._all).where(self._lost, eigenvalues)
        return self.criterion.merit(eigenvalues[..., -self.directions :])

    def _eigenvalues(self, matrices: Tensor) -> Tensor:
        units = None if self.units is None else self.units[:, None]
        return self.criterion.eigenvalues(matrices, self.free, units, self.floor)

    @cached_property
    def _all(self) -> Tensor:
        """(sample, 1, free, free), of all the designs together."""
        return (self.information.sum(1) + self.base)[:, None]

    @cached_property
    def _lost(self) -> Tensor | None:
        """(sample, 1, eigenvalue): those that no set can learn, if there are any."""
        if not self.complete:
            return None
        least = (_FAINT / _FLOOR * self.floor).clamp_max(_USELESS)
        # Unlifted, what one design of many tells could pass for the rounding of their sum.
        lift = 2 * NULL * self._all.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
        lifted = self._all + lift.expand(-1, -1, len(self.free)).diag_embed()
        lost = self.criterion.eigenvalues(lifted, self.free) - lift < least
        return lost if lost.any() else None

    @cached_property
    def floor(self) -> Tensor:
        """(sample, 1, 1), the same for all sets."""
        own, base = (f.diagonal(dim1=-2, dim2=-1).sum(-1) for f in (self.information, self.base))
        return (_FLOOR * (own.amax(1) + base)).clamp_min(1e-100)[:, None, None]

    def merits(self, sets: Ints) -> Tensor:
        """(sample, set)."""

        def part_of(part: Ints) -> Tensor:
            checkpoint()
            return self.merit_of(self.total(part))

        workers = len(sets) if self.base.device.type == "cpu" else 1
        return torch.cat(parallel_map(part_of, self._parts(sets), workers), 1)

    def _parts(self, sets: Ints) -> list[Ints]:
        return np.array_split(sets, min(len(sets), 1 + sets.size * self.base.numel() // CHUNK))

    def scores(self, sets: Ints) -> Tensor:
        """(set,)."""
        return self.criterion.score(self.merits(sets))

    def nullity(self, matrices: Tensor) -> Tensor:
        """How many directions are not informed; (sample, set), from (sample, set, free, free)."""
        null = self.criterion.eigenvalues(matrices, self.free) == 0
        return (null if self._lost is None else null | self._lost).sum(-1)

    @property
    def hopeless(self) -> int:
        """How many directions even all the designs together inform in no sample."""
        return int(self.nullity(self._all).min())

    def sighted(self, sets: Ints) -> "Objective":
        """The objective that is blind in as many directions as all these sets are."""
        blind = len(self.free)
        for part in self._parts(sets):
            blind = blind and min(blind, int(self.nullity(self.total(part)).min()))
        return replace(self, blind=blind)

    def check_sight(self, subject: str) -> None:
        """Refuse an objective that is blind in every direction."""
        if self.blind == self.criterion.directions(self.free):
            wanted = ", ".join(getattr(self.criterion, "interest", self.free))
            raise InputError(
                f"{subject} can tell anything about {wanted}: what is measured does not depend on "
                "that, or only together with other parameters. Choose more experiments, or "
                "change `observe`, the times, the cells or the inputs."
            )

    @property
    def ridge(self) -> Tensor:
        """(sample, 1, free, free). It lifts F clear of the floor, where no merit is concave."""
        return (1e4 * self.floor).expand(-1, -1, len(self.free)).diag_embed()

    def of_samples(self, chosen: slice) -> "Objective":
        """On some of the prior samples."""
        units = None if self.units is None else self.units[chosen]
        return replace(
            self, information=self.information[chosen], base=self.base[chosen], units=units
        )

    def lead(self, merits: Tensor, others: Tensor) -> Tensor:
        """Each sample's part in the logarithm of the gain over the others; (sample, set)."""
        if self.criterion.logarithmic:
            return (merits - others) / self.directions
        return (merits - others) / torch.minimum(merits.abs().mean(0), others.abs().mean(0))
