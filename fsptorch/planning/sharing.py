"""Share cells among given samples, or wells among doses and times."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import log, prod
from typing import Any

import numpy as np
import torch

from fsptorch.design import allocation
from fsptorch.design.allocation import Purse
from fsptorch.design.question import Question
from fsptorch.design.space import check_size
from fsptorch.dynamics.crew import Crew
from fsptorch.errors import InputError, located
from fsptorch.model.network import Model
from fsptorch.model.prior import Z95
from fsptorch.model.values import as_mapping, as_number, as_selection, as_whole
from fsptorch.planning.lab import Plate
from fsptorch.planning.schedule import Schedule, appraise
from fsptorch.protocol.experiment import Experiment, as_experiments, check_cells


@torch.inference_mode(False)
@torch.no_grad()
def allocate(
    model: Model,
    experiments: Any,
    prior: Any = None,
    *,
    cells: int | None = None,
    fold: Mapping[str, float] | None = None,
    **options: Any,
) -> Schedule:
    """Share whole cells among the experiments' times. Times that get none are left out.

    Args:
        model: The reaction network.
        experiments: One or a list. Their own cell numbers are not used.
        prior: As for `rank`.
        cells: The total, to be shared for the best score.
        fold: In its place, the widest 95% range for some parameters, as a fold change in the median
            prior sample. Then it finds the fewest cells that give that, with what is known already.
        **options: Those of `rank`, from `criterion` to `device`.
    """
    question, given = Question.of(model, prior, **options), as_experiments(experiments, model)
    if (cells is None) == (fold is None):
        raise InputError('give either cells, or a wanted precision such as fold={"k": 1.2}.')
    singles = [Experiment([t], 1, e.observe, e.inputs) for e in given for t in e.times]
    check_size(len(singles))
    if cells is not None:
        purse = Purse(as_whole(cells, "cells", 1), np.ones(len(singles)))
        check_cells(purse.budget)
        amounts, bound = allocation.allocate(question.answer(singles).objective, purse)
    else:
        wanted = as_mapping(fold, "fold")
        as_selection(list(wanted), "fold", "free parameter", question.free)
        if min(as_number(each, "fold") for each in wanted.values()) <= 1:
            raise InputError("a fold change must be above 1, as 1.2 is for about ±20%.")
        variances = {
            question.free.index(name): (log(each) / Z95) ** 2 for name, each in wanted.items()
        }
        answer = question.answer(singles)
        known = answer.knowledge.prior + answer.knowledge.earlier
        amounts, bound = allocation.fewest(answer.objective, known, variances), None
        if not amounts.any():
            raise InputError("that precision is already had, from the prior and any earlier data.")
    parts = np.split(amounts, np.cumsum([len(e.times) for e in given])[:-1])
    chosen = {
        number: Experiment(np.array(e.times)[own > 0], own[own > 0], e.observe, e.inputs)
        for number, (e, own) in enumerate(zip(given, parts, strict=True), 1)
        if own.any()
    }
    even = [Experiment(e.times, amounts.mean(), e.observe, e.inputs) for e in given]
    found = appraise(question, list(chosen.values()), list(chosen), [even], 0)
    # A precision is not the criterion, so a gain in that would mislead.
    return replace(found, bound=bound, gain=found.gain if fold is None else np.nan)


def fill(
    question: Question, fresh: Question, plate: Plate, jitter: float, crew: Crew, progress: bool
) -> Schedule:
    """The best wells. The usual plate spreads them evenly over all that is on offer."""
    check_size(len(plate.observe) * len(plate.times) * prod(map(len, plate.doses.values())))
    wells = [
        plate.well(view, time, **dict(zip(plate.doses, doses, strict=True)))
        for view, time, *doses in product(plate.observe, plate.times, *plate.doses.values())
    ]
    with located("controls"):
        controls = [plate.well(plate.observe[0], **control) for control in plate.controls]
    objective = question.answer(
        as_experiments(wells + controls, question.model), crew, progress
    ).objective
    own, fixed = objective.information.split([len(wells), len(controls)], 1)
    objective = replace(objective, information=own, base=objective.base + fixed.sum(1))
    spare = plate.wells - len(controls)
    amounts, bound = allocation.allocate(objective, Purse(spare, np.ones(len(wells))))
    chosen = controls + [
        well for well, count in zip(wells, amounts, strict=True) for _ in range(int(count))
    ]
    even = [
        Experiment(w.times, plate.cells * spare / len(wells), w.observe, w.inputs) for w in wells
    ]
    found = appraise(fresh, chosen, range(1, len(chosen) + 1), [controls + even], jitter, crew)
    return replace(found, bound=bound, scored=len(wells))
