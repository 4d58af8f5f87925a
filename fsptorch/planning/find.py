"""Find the schedule that tells most."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from fsptorch.design import allocation
from fsptorch.design.allocation import Purse
from fsptorch.design.question import Question
from fsptorch.dynamics.crew import Crew, Ranks
from fsptorch.engine.operator import Floats
from fsptorch.errors import Error, InputError, interruptible
from fsptorch.model.network import Model
from fsptorch.model.values import as_number, as_whole
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.judge import Judge
from fsptorch.planning.lab import Lab, Plate
from fsptorch.planning.rules import SHARE, VIEW, tidy
from fsptorch.planning.schedule import Schedule, appraise
from fsptorch.planning.sharing import fill
from fsptorch.planning.strategies import Annealing, Climb, Strategy, scattered
from fsptorch.planning.training import DesignObjective
from fsptorch.progress import Progress

SECONDS = 60
_SAMPLES = 16
_FRESH = 64
_REFINEMENTS = 40


@torch.inference_mode(False)
@torch.no_grad()
def search(
    model: Model,
    lab: Lab | Plate,
    prior: Any = None,
    *,
    strategy: Strategy | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    jitter: float = 0.0,
    checkpoint: str | PathLike[str] | None = None,
    group: Any = None,
    progress: bool = False,
    **options: Any,
) -> Schedule:
    """Find the switches, times and cells that would tell most. Ctrl-C gives the best so far.

    Args:
        model: The reaction network.
        lab: What can be done.
        prior: As for `rank`.
        strategy: By default `Annealing()`.
        seconds: For the search itself, before the winner is scored. With no `steps`, 60 by default.
        steps: For each chain. With these alone, a seed gives the same schedule every time.
        jitter: The standard deviation of the error in each time, whose cost is reported.
        checkpoint: A file to keep the search in, and to resume it from.
        group: A torch.distributed process group to share the chains.
        progress: Whether to show a progress bar, if on a terminal.
        **options: Those of `rank`, from `criterion` to `device`. `samples` is 16 by default.
    """
    question, crew = Question.of(model, prior, **options), Crew() if group is None else Ranks(group)
    belief, jitter = question.prior, as_number(jitter, "jitter")
    if jitter < 0 or (seconds is not None and as_number(seconds, "seconds") <= 0):
        raise InputError("seconds must be positive, and jitter not negative.")
    if question.samples is None and belief.names:
        question = replace(question, samples=min(belief.rows or _SAMPLES, _SAMPLES))
    count = len(question.setup.batch)
    fresh = replace(
        question, samples=belief.rows or max(count, _FRESH), seed=(question.seed + 1) % 2**32
    )
    fresh, is_fresh = fresh if belief.names else question, bool(belief.names and not belief.rows)
    if isinstance(lab, Plate):
        if strategy or seconds or steps or checkpoint:
            raise InputError(
                "a plate is filled directly, and takes no strategy, seconds, steps or checkpoint."
            )
        return replace(fill(question, fresh, lab, jitter, crew, progress), fresh=is_fresh)
    strategy, bench = Annealing() if strategy is None else strategy, Bench(lab, model)
    if not isinstance(strategy, Strategy):
        raise InputError(
            f"strategy must be ft.Annealing() or ft.Sequential(), not {strategy!r:.80}."
        )
    steps = None if steps is None else as_whole(steps, "steps", 1)

    identity = _identity(question, lab, strategy, steps, crew.size)
    crew.begin(identity, [])
    path = (
        None
        if checkpoint is None
        else Path(f"{Path(checkpoint)}{f'.{crew.rank}' * (crew.rank > 0)}")
    )
    hidden, seed = None if progress and crew.leads else True, (question.seed, crew.rank)
    with tqdm(total=100, unit="%", disable=hidden, leave=False) as bar, crew.together():
        budget = Progress(seconds or (None if steps else SECONDS), path, identity, bar)
        judge = Judge(bench, question, scattered(bench, 24, (question.seed,)))
        climb, interrupted = Climb(judge, budget, seed, crew.size, steps, bench.plain()), True
        with suppress(KeyboardInterrupt), interruptible():
            strategy.run(climb)
            if isinstance(strategy, Annealing):
                _refine(climb, question)
            interrupted = False
        cells, bound = _cells(judge, climb.best)
        found = crew.gather(
            (climb.height, climb.best, cells, bound, climb.curves, judge.scored, interrupted)
        )
    _, design, cells, bound, curves, _, _ = max(found, key=lambda each: each[0])
    runs = [run for run, _, _ in bench.groups(design.samples[0])]
    cultures = (np.unique(runs, return_inverse=True)[1] + 1).tolist()
    usual = [[experiment] for experiment in bench.usual()]
    return replace(
        appraise(
            fresh,
            bench.experiments(design, cells),
            cultures,
            usual,
            jitter,
            None if group is None else Ranks(group),
        ),
        fresh=is_fresh,
        bound=bound,
        scored=sum(each[5] for each in found),
        interrupted=any(each[6] for each in found),
        curves=(bench.slots * bench.step, np.array(curves)) if curves else None,
        design=design,
    )


def _identity(question: Question, *settings: object) -> str:
    """A digest of all that decides the search, but for the bodies of Python functions."""
    model, (done, matrix) = question.model, question.earlier
    start = [array.tolist() for array in model.initial.states(model.species)]
    parts = model.__getstate__() | {"functions": list(model.functions)}
    asked = (
        question.criterion,
        question.free,
        question.log,
        question.add_prior,
        question.seed,
        question.method,
    )
    text = repr(
        [parts, start, asked, done, matrix.tolist(), question.setup.batch.values.tolist(), settings]
    )
    return hashlib.sha256(text.encode()).hexdigest()


def _refine(climb: Climb, question: Question) -> None:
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


def _cells(judge: Judge, design: Designs) -> tuple[Floats, float | None]:
    """The whole cells in each sample, and the bound on them. One that gets none is dropped."""
    bench, lab, samples = judge.bench, judge.bench.lab, design.samples[0]
    cells, bound = bench.cells(samples), None
    while lab.budget is not None:
        taken = np.flatnonzero(samples[:, SHARE] > 0)
        each = torch.cat([judge.solving.per_cell(design, stage) for stage in judge.stages])[
            :, 0, taken
        ]
        costs = bench.rules.cell_cost[samples[taken, VIEW].astype(np.int64)]
        purse = Purse(lab.budget - lab.sample_cost * len(taken), costs, lab.cells or np.inf)
        cells = np.zeros(len(samples))
        cells[taken], bound = allocation.allocate(replace(judge.objective, information=each), purse)
        samples[:, SHARE] = cells * bench.rules.cell_cost[samples[:, VIEW].astype(np.int64)]
        if cells[taken].all():
            break
    tidy(bench.rules, design.events[0], samples)
    return cells, bound
