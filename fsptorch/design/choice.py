"""One or more chosen experiments, and what to expect from them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import isnan

import torch
from torch import Tensor

from fsptorch.design.space import Settings, describe
from fsptorch.information.uncertainty import covariance, unlearnable
from fsptorch.model.prior import Z95
from fsptorch.protocol.experiment import Experiment


@dataclass(frozen=True)
class Fold:
    """A 95% range as a fold change: from θ / fold to θ × fold. Infinite if nothing bounds it.

    Attributes:
        median: Over the prior samples.
        percentile_90: Nine prior samples in ten do at least this well.
    """

    median: float
    percentile_90: float


@dataclass(frozen=True)
class Knowledge:
    """What is known before the new experiments. Matrices are (sample, free, free), free of units.

    Attributes:
        free: The names of the matrices' rows.
        values: (sample, free), the parameters.
        prior: The prior's information.
        earlier: That of earlier experiments.
    """

    free: tuple[str, ...]
    values: Tensor
    prior: Tensor
    earlier: Tensor

    def folds(self, information: Tensor) -> dict[str, Fold]:
        """The ranges under that information. NaN for a parameter that is not positive."""
        variances = covariance(information).diagonal(dim1=-2, dim2=-1)
        folds = (Z95 * variances.sqrt()).exp().sort(0).values
        last = len(folds) - 1
        median = (folds[last // 2] + folds[-(-last // 2)]) / 2
        both = torch.stack([median, folds[-(-9 * last // 10)]], 1)
        both[(self.values <= 0).any(0)] = torch.nan
        return {name: Fold(*pair) for name, pair in zip(self.free, both.tolist(), strict=True)}


class Prospect:
    """What to expect from some information, given what is known."""

    information: Tensor
    knowledge: Knowledge

    @cached_property
    def before(self) -> dict[str, Fold]:
        """Each parameter's range from the prior and the earlier experiments."""
        return self.knowledge.folds(self.knowledge.prior + self.knowledge.earlier)

    @cached_property
    def after(self) -> dict[str, Fold]:
        """The same, with these experiments added."""
        return self.knowledge.folds(
            self.knowledge.prior + self.knowledge.earlier + self.information
        )

    @cached_property
    def unlearnable(self) -> list[str]:
        """What these and the earlier experiments cannot tell, or only to within tenfold."""
        return unlearnable(self.knowledge.earlier + self.information, self.knowledge.free)


@dataclass(frozen=True, eq=False)
class Choice(Prospect):
    """Experiments to run. Ranges count only the sampling of cells, and trust the model.

    Attributes:
        indices: Their places in the design space.
        settings: The design variables of each.
        experiments: The experiments.
        score: The criterion, averaged over the prior.
        error: Its Monte Carlo standard error.
        label: What the score is.
        gain: How many times the information of a typical choice of as many they give.
        blind: The number of directions left out of the score, since nothing on offer informs them.
        proven: Whether no other choice of as many designs scores higher on these samples.
        information: (sample, free, free), their own, free of units.
        knowledge: What was known before.
    """

    indices: tuple[int, ...]
    settings: tuple[Settings, ...]
    experiments: tuple[Experiment, ...]
    score: float
    error: float
    label: str
    gain: float
    blind: int
    proven: bool
    information: Tensor
    knowledge: Knowledge

    def __str__(self) -> str:
        runs = Counter(map(describe, self.settings))
        return " and ".join(
            f"{count} × " * (count > 1) + f"({text})" for text, count in runs.items()
        )

    def __repr__(self) -> str:
        return f"Choice {self}: {score_in_words(self.label, self.score, self.error)}"


def score_in_words(label: str, score: float, error: float) -> str:
    """With its error, if it has one."""
    return f"{label} = {score:.5g}" + ("" if isnan(error) else f" ± {error:.2g}")
