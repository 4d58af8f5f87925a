"""The scored design space."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from fsptorch.design import sets
from fsptorch.design.choice import Choice, Knowledge
from fsptorch.design.objective import Objective
from fsptorch.design.space import Space
from fsptorch.engine.operator import Ints
from fsptorch.information.criteria import Criterion, as_criterion
from fsptorch.model.values import as_whole

if TYPE_CHECKING:
    import pandas as pd

MAX_EXPERIMENTS = 20
_DRAWS = 255


class Ranking:
    """Every design's score. Nothing asked of it needs another solve.

    Attributes:
        space: The designs.
        free: The parameters to be estimated.
        theta: The prior samples that were used, by name, each (sample,).
        failed: The reason, by number, for each sample that passed a limit and was left out.
        merits: (sample, design): ln D, ln Ds, E or A.
        scores: (design,), their average over the prior.
        errors: (design,), its Monte Carlo standard error.
    """

    def __init__(
        self,
        space: Space,
        objective: Objective,
        knowledge: Knowledge,
        theta: Mapping[str, Tensor],
        failed: Mapping[int, str],
    ) -> None:
        self.space, self.free, self.theta, self.failed = space, objective.free, theta, failed
        self._knowledge, objective = knowledge, replace(objective, complete=True)
        self._objective, self.criterion = objective.sighted(objective.singles), objective.criterion
        replace(objective, blind=objective.hopeless).check_sight("no design or set of them")
        self.merits = self._objective.merits(objective.singles)
        self.scores = self.criterion.score(self.merits)
        self.errors = self.criterion.error(self.merits)

    @property
    def information(self) -> Tensor:
        """Each design's own Fisher matrix, (sample, design, free, free), as `fisher` gives it."""
        matrices, units = self._objective.information, self._objective.units
        return (
            matrices if units is None else matrices / (units[..., None] * units[:, None])[:, None]
        )

    @property
    def needs_several(self) -> bool:
        """Whether no single design tells anything that the criterion counts, though sets do."""
        return self._objective.blind == self.criterion.directions(self.free)

    @cached_property
    def best(self) -> Choice:
        """The best single experiment."""
        return self.top(1)[0]

    def top(self, count: int = 5) -> list[Choice]:
        """The best single experiments, best first."""
        order = self.scores.argsort(descending=True, stable=True)[: as_whole(count, "count", 1)]
        return [
            self._choice(self._objective, np.array([index]), place == 0)
            for place, index in enumerate(order.tolist())
        ]

    def choose(self, count: int, *, greedy: bool = False) -> Choice:
        """The best several experiments.

        Args:
            count: How many. A design may be chosen more than once.
            greedy: Take the best, then the best to add to it, and so on, in place of choosing
                them together. That suits a lab that may stop after any of them.
        """
        count = as_whole(count, "count", 1, MAX_EXPERIMENTS)
        if count == 1:
            return self.best
        if greedy:
            return self._choice(*sets.greedy(self._objective, count), False)
        return self._choice(*sets.simultaneous(self._objective, count))

    def by(self, criterion: Criterion) -> "Ranking":
        """The same designs and samples under another criterion."""
        objective = replace(self._objective, criterion=as_criterion(criterion))
        return Ranking(self.space, objective, self._knowledge, self.theta, self.failed)

    def wins(self, design: int, other: int) -> int:
        """The number of prior samples in which one design beats another, given their indices."""
        one, two = (as_whole(i, "an index", 0, len(self.space) - 1) for i in (design, other))
        return int((self.merits[:, one] > self.merits[:, two]).sum())

    def to_frame(self) -> "pd.DataFrame":
        """A row for each design, best first, indexed by its place in the space."""
        import pandas as pd  # Slow to import, and only tables need it.

        scores = pd.DataFrame({"score": self.scores.tolist(), "error": self.errors.tolist()})
        frame = pd.DataFrame(self.space.settings).join(scores, lsuffix="_")
        return frame.sort_values("score", ascending=False, kind="stable")

    def _gain(self, objective: Objective, chosen: Ints, score: Tensor) -> float:
        """Against the median design, or the median of random sets of as many."""
        if len(chosen) == 1:
            others, scores = objective.singles, self.scores
        else:
            others = np.random.default_rng(0).integers(len(self.space), size=(_DRAWS, len(chosen)))
            scores = objective.scores(others)
        typical = int(scores.argsort(stable=True)[len(scores) // 2])
        own, usual = (objective.sighted(each[None]).blind for each in (chosen, others[typical]))
        if max(own, usual) > objective.blind:
            return np.inf if own < usual else 0.0 if own > usual else np.nan
        return float(self.criterion.gain(score, scores[typical], objective.directions))

    def _choice(self, objective: Objective, chosen: Ints, proven: bool) -> Choice:
        objective.check_sight(f"no choice of {len(chosen)} experiment(s)")
        criterion, merits = objective.criterion, objective.merits(chosen[None])[:, 0]
        score = criterion.score(merits)
        return Choice(
            indices=tuple(chosen.tolist()),
            settings=tuple(self.space.settings[i] for i in chosen),
            experiments=tuple(self.space[i] for i in chosen),
            score=float(score),
            error=float(criterion.error(merits)),
            label=criterion.label,
            gain=self._gain(objective, chosen, score),
            blind=objective.blind,
            proven=proven,
            information=objective.information[:, chosen].sum(1),
            knowledge=self._knowledge,
        )

    def __repr__(self) -> str:
        head = f"Ranking of {self.space!r}, on {len(self.merits):,} prior sample(s)"
        top = [] if self.needs_several else self.top()
        return "\n  ".join([head, *(repr(choice).removeprefix("Choice ") for choice in top)])
