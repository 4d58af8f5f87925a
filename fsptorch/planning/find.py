"""Find the schedule that tells most."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from fsptorch.design.question import Question
from fsptorch.dynamics.crew import Crew, Ranks
from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, interruptible
from fsptorch.model.network import Model
from fsptorch.model.values import as_number, as_seconds, as_whole
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.finishing import refine, whole_cells
from fsptorch.planning.judge import Judge
from fsptorch.planning.lab import Lab, Plate
from fsptorch.planning.schedule import Schedule, appraise
from fsptorch.planning.sharing import fill
from fsptorch.planning.strategies import Annealing, Climb, Strategy, scattered
from fsptorch.progress import Progress

SECONDS = 60
_SAMPLES = 16
_FRESH = 64


class _Finding(NamedTuple):
    """What one process found."""

    height: float
    design: Designs
    cells: Floats
    bound: float | None
    curves: list[Floats]
    scored: int
    interrupted: bool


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
    limit = as_seconds(SECONDS if seconds is None and steps is None else seconds)
    if jitter < 0:
        raise InputError(f"jitter must not be negative, but it is {jitter:g}.")
    if question.samples is None and belief.names:
        question = replace(question, samples=min(belief.rows or _SAMPLES, _SAMPLES))
    count = len(question.setup.batch)
    # The winner is scored on other samples than it was chosen on, or else on all of a table.
    fresh, is_fresh = question, bool(belief.names and not belief.rows)
    if belief.names:
        samples = belief.rows or max(count, _FRESH)
        fresh = replace(question, samples=samples, seed=(question.seed + 1) % 2**32)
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
    path = None if checkpoint is None else Path(checkpoint)
    if path and not crew.leads:
        path = Path(f"{path}.{crew.rank}")
    hidden, seed = None if progress and crew.leads else True, (question.seed, crew.rank)
    with tqdm(total=100, unit="%", disable=hidden, leave=False) as bar, crew.together():
        budget = Progress(limit, path, identity, bar)
        judge = Judge(bench, question, scattered(bench, 24, (question.seed,)))
        climb, interrupted = Climb(judge, budget, seed, crew.size, steps, bench.plain()), True
        with suppress(KeyboardInterrupt), interruptible():
            strategy.run(climb)
            if isinstance(strategy, Annealing):
                refine(climb, question)
            interrupted = False
        cells, bound = whole_cells(judge, climb.best)
        own = _Finding(
            climb.height, climb.best, cells, bound, climb.curves, judge.scored, interrupted
        )
        found: list[_Finding] = crew.gather(own)
    best = max(found, key=lambda each: each.height)
    runs = [run for run, _, _ in bench.groups(best.design.samples[0])]
    cultures = (np.unique(runs, return_inverse=True)[1] + 1).tolist()
    usual = [[experiment] for experiment in bench.usual()]
    return replace(
        appraise(fresh, bench.experiments(best.design, best.cells), cultures, usual, jitter, crew),
        fresh=is_fresh,
        bound=best.bound,
        scored=sum(each.scored for each in found),
        interrupted=any(each.interrupted for each in found),
        curves=(bench.slots * bench.step, np.array(best.curves)) if best.curves else None,
        design=best.design,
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
