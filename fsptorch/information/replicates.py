"""Days differ. Some parameters vary between replicates, lognormally about a shared value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsptorch.errors import InputError, unknown
from fsptorch.model.values import as_mapping, as_number


@dataclass(frozen=True)
class Replicates:
    """How replicates differ, and what they cost.

    Attributes:
        spread: For each parameter that varies, the standard deviation of its logarithm: 0.2 is
            about 20%. A fit takes it as a guess that is worth two replicates, and updates it.
        cost: Of one more replicate, in cells.
        budget: In cells, for the cells and the replicates together. With it, a design also
            chooses the number of replicates. Without it, each experiment is one replicate.
    """

    spread: Mapping[str, float]
    cost: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        given = as_mapping(self.spread, "spread").items()
        spread = {name: as_number(value, f'the spread of "{name}"') for name, value in given}
        if not spread or not all(0 < value <= 3 for value in spread.values()):
            raise InputError('spread must give some parameters a number up to 3, as {"k": 0.2}.')
        object.__setattr__(self, "spread", spread)
        if (self.cost is None) != (self.budget is None):
            raise InputError("a replicate's cost and the budget go together.")
        if self.cost is not None and not 0 < as_number(self.cost, "cost") < as_number(
            self.budget, "budget"
        ):
            raise InputError("the cost must be positive, and below the budget.")

    def columns(self, free: Sequence[str]) -> list[int]:
        """The places of those that vary among the free parameters."""
        for name in self.spread.keys() - {*free}:
            raise InputError(f"replicates: {unknown('free parameter', name, free)}")
        return [free.index(name) for name in self.spread]

    def shared(self, information: Tensor, free: Sequence[str]) -> Tensor:
        """What one replicate, with that F in ln θ, tells of the shared values: (F⁻¹ + Σ)⁻¹."""
        variances = information.new_zeros(len(free))
        variances[self.columns(free)] = information.new_tensor([*self.spread.values()]) ** 2
        blur = variances.new_ones(len(free)).diag() + information * variances
        found = torch.linalg.solve(blur, information)
        return (found + found.mT) / 2


def as_replicates(replicates: Any) -> Replicates | None:
    """Refuse anything else."""
    if not isinstance(replicates, Replicates | None):
        raise InputError(
            f'replicates must be as ft.Replicates({{"k": 0.2}}), not {replicates!r:.80}.'
        )
    return replicates
