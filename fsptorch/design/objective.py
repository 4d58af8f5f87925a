"""The score of sets of designs, from their Fisher matrices."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import checkpoint, parallel_map
from fsptorch.errors import InputError
from fsptorch.information.criteria import Criterion

CHUNK = 500_000  # Numbers held at once, whatever the size of the search.


@dataclass(frozen=True)
class Objective:
    """A criterion over prior samples. A set's matrices are added within each sample.

    Attributes:
        criterion: The criterion.
        free: The names of the matrices' rows.
        information: (sample, design, free, free), free of units.
        base: (sample, free, free), the information that is added to every set.
        units: (sample, free) to score on the linear scale, else None.
        blind: How many of the weakest directions are left out, since no set informs them.
    """

    criterion: Criterion
    free: tuple[str, ...]
    information: Tensor
    base: Tensor
    units: Tensor | None
    blind: int = 0

    @property
    def directions(self) -> int:
        """How many directions the score covers."""
        return self.criterion.directions(self.free) - self.blind

    @property
    def singles(self) -> Ints:
        """Each design as a set by itself."""
        return np.arange(self.information.shape[1])[:, None]

    def total(self, sets: Ints) -> Tensor:
        """The information of sets, (set, member), as (sample, set, free, free)."""
        return self.information[:, sets].sum(2) + self.base[:, None]

    def merit_of(self, matrices: Tensor) -> Tensor:
        """(sample, set), from (sample, set, free, free)."""
        units = None if self.units is None else self.units[:, None]
        eigenvalues = self.criterion.eigenvalues(matrices, self.free, units)
        return self.criterion.merit(eigenvalues[..., self.blind :])

    def merits(self, sets: Ints) -> Tensor:
        """(sample, set)."""

        def part_of(part: Ints) -> Tensor:
            checkpoint()
            return self.merit_of(self.total(part))

        parts = min(len(sets), 1 + sets.size * self.base.numel() // CHUNK)
        workers = parts if self.base.device.type == "cpu" else 1
        return torch.cat(parallel_map(part_of, np.array_split(sets, parts), workers), 1)

    def scores(self, sets: Ints) -> Tensor:
        """(set,)."""
        return self.criterion.score(self.merits(sets))

    def worthless(self, scores: Tensor) -> bool:
        """Whether none is better than a singular matrix's."""
        return bool(
            scores.max() <= self.criterion.score(scores.new_tensor([self.criterion.worthless]))
        )

    def sighted(self, sets: Ints) -> tuple["Objective", Tensor]:
        """The objective with the fewest blind directions that lets a set score, and the merits."""
        for blind in range(self.criterion.directions(self.free)):
            objective = replace(self, blind=blind)
            merits = objective.merits(sets)
            if not self.worthless(self.criterion.score(merits)):
                return objective, merits
        wanted = getattr(self.criterion, "interest", self.free)
        raise InputError(
            f"no design can tell anything about {', '.join(wanted)}: what is measured does not "
            "depend on that, or only together with other free parameters. Change `observe`, the "
            "times or the inputs, or leave fewer parameters free."
        )
