"""The last steps of a search: refine what is continuous, and buy whole cells."""

from dataclasses import replace

import numpy as np
import torch

from fsptorch.design import allocation
from fsptorch.design.allocation import Purse
from fsptorch.design.question import Question
from fsptorch.engine.operator import Floats
from fsptorch.errors import Error
from fsptorch.planning.designs import Designs
from fsptorch.planning.judge import Judge
from fsptorch.planning.rules import SHARE, VIEW, tidy
from fsptorch.planning.strategies import Climb
from fsptorch.planning.training import DesignObjective

_REFINEMENTS = 40


def refine(climb: Climb, question: Question) -> None:
    """Adam on whatever is continuous. It only ever improves on the best, so it may fail."""
    judge, objective = climb.judge, climb.judge.objective
    module = DesignObjective(
        question.model, judge.bench.lab, climb.best, free=question.free, device=question.device
    )
    if not module.weights.numel():
        return
    optimiser = torch.optim.Adam(module.parameters(), maximize=True)
    for turn in range(_REFINEMENTS):
        if climb.progress.spent >= 1:
            return
        optimiser.zero_grad()
        optimiser.param_groups[0]["lr"] = 0.008 * 0.92**turn
        try:
            with torch.enable_grad():
                merits = objective.merit_of(
                    (module.information(judge.problem) + objective.base)[:, None]
                )
                climb.offer(module.design, judge.height(merits.numpy(force=True)))
                objective.criterion.score(merits).sum().backward()
        except Error:  # Such as a level of 0, at which there is no gradient.
            return
        optimiser.step()
        module.constrain()


def whole_cells(judge: Judge, design: Designs) -> tuple[Floats, float | None]:
    """The whole cells in each sample, and the bound on them. One that gets none is dropped."""
    bench, lab, samples = judge.bench, judge.bench.lab, design.samples[0]
    cells, bound = bench.cells(samples), None
    costs = bench.rules.cell_cost[samples[:, VIEW].astype(np.int64)]
    while lab.budget is not None:
        taken = np.flatnonzero(samples[:, SHARE] > 0)
        each = torch.cat([judge.solving.per_cell(design, stage) for stage in judge.stages])
        objective = replace(judge.objective, information=each[:, 0, taken])
        purse = Purse(lab.budget - lab.sample_cost * len(taken), costs[taken], lab.cells or np.inf)
        cells = np.zeros(len(samples))
        cells[taken], bound = allocation.allocate(objective, purse)
        samples[:, SHARE] = cells * costs
        if cells[taken].all():
            break
    tidy(bench.rules, design.events[0], samples)
    return cells, bound
