"""Score designs on common prior samples, and drop poor ones after a few of those."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fsptorch.design.question import Question
from fsptorch.engine.operator import Floats
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.scorers import Solving
from fsptorch.planning.stored import scorer

_CHUNK = 40_000  # Prior samples × samples of cells that are scored at once.


class Judge:
    """Heights are logarithms of how many times a first guess's information a design has.

    Attributes:
        objective: The criterion, on the prior samples that could be solved.
        solving: A scorer that takes times and levels off the grid too.
        scored: How many designs it has been given.
    """

    def __init__(self, bench: Bench, question: Question, pool: Designs) -> None:
        answer, problem = question.answer(bench.usual()), question.setup
        kept = np.delete(np.arange(len(problem.batch)), list(answer.failed))
        self.problem = replace(
            problem, batch=replace(problem.batch, values=problem.batch.values[kept])
        )
        self.bench, self.scorer, self.scored = bench, scorer(bench, self.problem), 0
        self.solving = Solving(bench, self.problem) if self.scorer.quick else self.scorer
        ends = [end for end in 4 ** np.arange(1, 10) if 2 * end <= len(kept)] + [len(kept)]
        self.stages = [slice(int(a), int(b)) for a, b in zip([0, *ends], ends, strict=False)]
        # What some random designs inform together stands for what any could.
        for few in pool[list(range(min(6, len(pool))))], pool:
            objective = replace(answer.objective, information=self.information(few))
            if not objective.hopeless:
                break
        replace(objective, blind=objective.hopeless).check_sight("no schedule that the lab can run")
        found = torch.cat([answer.objective.information, objective.information], 1)
        self.objective = objective = replace(objective, information=found, blind=objective.hopeless)
        self._unit = self.objective.scores(objective.singles).max()
        self._parts = [self.objective.of_samples(stage) for stage in self.stages]

    def information(self, designs: Designs) -> Tensor:
        """(prior sample, design, free, free)."""
        return torch.cat([self.scorer(designs, stage) for stage in self.stages])

    def height(self, merits: Floats) -> Floats:
        """(design,), from (prior sample, design)."""
        criterion = self.objective.criterion
        score = criterion.score(torch.from_numpy(merits))
        gain = criterion.gain(score, self._unit.cpu(), self.objective.directions)
        return gain.log().nan_to_num(-1e300, 1e300, -1e300).numpy()

    def __call__(
        self, designs: Designs, rivals: Floats | None = None, slack: Floats | float = 0
    ) -> tuple[Floats, Floats]:
        """Each design's height, and its merits (prior sample, design).

        Given each one's rival's merits, those that are sure to fall short of it by more than the
        slack are dropped, and get a height of minus infinity.
        """
        self.scored += len(designs)
        merits, alive = np.zeros((len(self.objective.base), len(designs))), np.arange(len(designs))
        for stage, objective in zip(self.stages, self._parts, strict=True):
            rows = len(alive) * (stage.stop - stage.start) * designs.samples.shape[1]
            for part in np.array_split(alive, min(len(alive), -(-rows // _CHUNK))) if rows else ():
                matrices = self.scorer(designs[part], stage).nan_to_num(0, 0, 0)
                merits[stage, part] = (
                    objective.merit_of(matrices + objective.base[:, None]).cpu().numpy()
                )
            # A few samples say little about a quantile, or a mean that the largest ones rule.
            if (
                rivals is not None
                and stage is not self.stages[-1]
                and objective.criterion.average == "default"
            ):
                own, other = (torch.from_numpy(m[: stage.stop, alive]) for m in (merits, rivals))
                ahead = self.objective.lead(own, other).nan_to_num(0, 1e3, -1e3)
                hope = ahead.mean(0) + 2 * ahead.std(0) / len(ahead) ** 0.5
                alive = alive[hope.numpy() >= -np.broadcast_to(slack, len(designs))[alive]]
        heights = np.full(len(designs), -np.inf)
        heights[alive] = self.height(merits[:, alive])
        return heights, merits
