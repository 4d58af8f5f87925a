"""The scored design space."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fsptorch.design import sets
from fsptorch.design.choice import Choice, Knowledge
from fsptorch.design.objective import Objective
from fsptorch.design.space import Space
from fsptorch.engine.operator import Ints
from fsptorch.errors import InputError
from fsptorch.information.criteria import Criterion
from fsptorch.model.values import as_whole

MAX_EXPERIMENTS = 20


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
        self._knowledge = knowledge
        self._objective, self.merits = objective.sighted(objective.singles)
        self.criterion = objective.criterion
        self.scores = self.criterion.score(self.merits)
        self.errors = self.criterion.error(self.merits)

    @property
    def information(self) -> Tensor:
        """Each design's own Fisher matrix, (sample, design, free, free), as `fisher` gives it."""
        matrices, units = self._objective.information, self._objective.units
        return (
            matrices if units is None else matrices / (units[..., None] * units[:, None])[:, None]
        )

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
        """The number of prior samples in which one design beats another."""
        return int((self.merits[:, design] > self.merits[:, other]).sum())

    def _choice(self, objective: Objective, chosen: Ints, proven: bool) -> Choice:
        criterion, merits = objective.criterion, objective.merits(chosen[None])[:, 0]
        typical = int(self.scores.argsort(stable=True)[len(self.scores) // 2])
        score, usual = criterion.score(merits), objective.scores(np.full((1, len(chosen)), typical))
        gain = criterion.gain(score, usual[0], objective.directions)
        return Choice(
            indices=tuple(chosen.tolist()),
            settings=tuple(self.space.settings[i] for i in chosen),
            experiments=tuple(self.space[i] for i in chosen),
            score=float(score),
            error=float(criterion.error(merits)),
            label=criterion.label,
            gain=float(torch.inf if objective.worthless(usual) and score > usual else gain),
            blind=objective.blind,
            proven=proven,
            information=objective.information[:, chosen].sum(1),
            knowledge=self._knowledge,
        )

    def __repr__(self) -> str:
        head = f"Ranking of {self.space!r}, on {len(self.merits):,} prior sample(s)"
        return "\n  ".join([head, *(repr(choice).removeprefix("Choice ") for choice in self.top())])


def as_criterion(criterion: object) -> Criterion:
    """Refuse anything but a criterion."""
    if not isinstance(criterion, Criterion):
        raise InputError(
            f"criterion must be ft.D(), ft.A(), ft.E() or ft.Ds([...]), not {criterion!r:.80}."
        )
    return criterion
