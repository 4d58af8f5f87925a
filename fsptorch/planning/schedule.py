"""A schedule for the bench, and what to expect from it."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.design.choice import Knowledge, Prospect, score_in_words
from fsptorch.design.question import Question
from fsptorch.dynamics.crew import Crew
from fsptorch.engine.operator import Floats
from fsptorch.model.values import Variable
from fsptorch.planning.designs import Designs
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.signals import Decaying, Signal

if TYPE_CHECKING:
    import pandas as pd

_SLIPS = 12  # Mistimed copies of the schedule.
_COLUMNS = "experiment", "time", "action", "what", "level", "cells"


@dataclass(frozen=True, eq=False)
class Schedule(Prospect):
    """What to do, and when. Ranges count only the sampling of cells, and trust the model.

    Attributes:
        experiments: One for each culture and way of observing it.
        cultures: The number of the culture, or well, of each, from 1.
        score: The criterion, averaged over the prior samples in `theta`.
        error: Its Monte Carlo standard error.
        label: What the score is.
        theta: Those samples, by name.
        failed: The reason, by number, for each that passed a limit and was left out.
        gain: How many times the information of the usual design it gives.
        blind: The number of directions left out of the score, since nothing informs them.
        information: (sample, free, free), its own, free of units.
        knowledge: What was known before.
        jitter: The standard deviation of the error in each time.
        jitter_loss: The mean share of the information that is lost to that.
        fresh: Whether the samples are others than those on which it was chosen.
        bound: No other sharing of the cells or wells gives more than this many times its
            information, on the samples on which it was chosen; None if that is not known.
        scored: How many designs the search scored.
        interrupted: Whether Ctrl-C ended the search.
        curves: If times were placed one by one: the times on offer, and for each sample after
            the first two, the score with it at each.
    """

    experiments: tuple[Experiment, ...]
    cultures: tuple[int, ...]
    score: float
    error: float
    label: str
    theta: dict[str, Tensor]
    failed: dict[int, str]
    gain: float
    blind: int
    information: Tensor
    knowledge: Knowledge
    jitter: float
    jitter_loss: float | None
    fresh: bool = False
    bound: float | None = None
    scored: int = 0
    interrupted: bool = False
    curves: tuple[Floats, Floats] | None = None
    design: Designs | None = None

    @property
    def cells(self) -> int:
        """In all."""
        return round(sum(sum(experiment.cells) for experiment in self.experiments))

    def rows(self) -> list[dict[str, Any]]:
        """Each thing to do, in order of time. A sample comes before a switch at the same time."""
        rows, seen = list[tuple[Any, ...]](), set()
        for culture, experiment in zip(self.cultures, self.experiments, strict=True):
            what = " and ".join(experiment.observe)
            pairs = zip(experiment.times, experiment.cells, strict=True)
            rows += [(culture, time, "sample", what, None, round(cells)) for time, cells in pairs]
            for name, signal in experiment.inputs.items() if culture not in seen else ():
                action = "flash" if isinstance(signal, Decaying) else "set"
                points = zip(signal.times, signal.values, strict=True)
                rows += [(culture, time, action, name, level, None) for time, level in points]
            seen.add(culture)
        rows.sort(key=lambda row: (row[1], row[0], row[2] != "sample"))
        return [dict(zip(_COLUMNS, row, strict=True)) for row in rows]

    def to_frame(self) -> "pd.DataFrame":
        """`rows` as a table."""
        import pandas as pd  # Slow to import, and only tables need it.

        return pd.DataFrame(self.rows())

    def to_csv(self) -> str:
        """The rows. Its only texts are names, which no spreadsheet takes for formulas."""
        text = io.StringIO()
        writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows())
        return text.getvalue()

    def __repr__(self) -> str:
        gain = "" if np.isnan(self.gain) else f", gain {self.gain:.3g}"
        lines = [f"Schedule: {score_in_words(self.label, self.score, self.error)}{gain}"]
        for row in self.rows():
            detail = (
                f"in {row['cells']:,} cells" if row["level"] is None else f"to {row['level']:.4g}"
            )
            culture = f"experiment {row['experiment']}: " * (max(self.cultures) > 1)
            lines.append(f"t = {row['time']:<8.6g} {culture}{row['action']} {row['what']} {detail}")
        return "\n  ".join(lines)


def appraise(
    question: Question,
    experiments: Sequence[Experiment],
    cultures: Sequence[int],
    usual: Sequence[Sequence[Experiment]],
    jitter: float,
    crew: Crew | None = None,
) -> Schedule:
    """Score the experiments together, beside the best of the usual sets and mistimed copies."""
    random = np.random.default_rng(question.seed)
    slips = [_mistimed(experiments, cultures, jitter, random) for _ in range(_SLIPS * (jitter > 0))]
    sets = [experiments, *usual, *slips]
    answer = question.answer([experiment for each in sets for experiment in each], crew)
    totals = torch.stack(
        [part.sum(1) for part in answer.objective.information.split([*map(len, sets)], 1)], 1
    )
    objective = replace(answer.objective, information=totals)
    objective = objective.sighted(objective.singles[:1])
    objective.check_sight("no schedule that was found")
    criterion, merits = objective.criterion, objective.merits(objective.singles)
    scores = criterion.score(merits)
    best = 1 + int(scores[1 : 1 + len(usual)].argmax())
    gain = float(criterion.gain(scores[0], scores[best], objective.directions))
    kept = criterion.gain(scores[1 + len(usual) :], scores[0], objective.directions)
    return Schedule(
        tuple(experiments),
        tuple(cultures),
        float(scores[0]),
        float(criterion.error(merits)[0]),
        criterion.label,
        answer.theta,
        answer.failed,
        np.inf if objective.sighted(np.array([[best]])).blind > objective.blind else gain,
        objective.blind,
        totals[:, 0],
        answer.knowledge,
        jitter,
        float(1 - kept.mean()) if slips else None,
    )


def _mistimed(
    experiments: Sequence[Experiment],
    cultures: Sequence[int],
    jitter: float,
    random: np.random.Generator,
) -> list[Experiment]:
    """Each time is off by its own normal error. Switches keep their order, and 0 is the start."""

    def slipped(times: Sequence[float]) -> Floats:
        return np.where(
            np.array(times) > 0, np.abs(times + random.normal(0, jitter, len(times))), times
        )

    def late(signal: Signal) -> Signal:
        moved = Variable(tuple(np.sort(slipped(signal.times)).tolist()))
        return signal.rebuilt(lambda each: moved if each is signal.variables[0] else each)

    inputs: dict[int, dict[str, Any]] = {}
    for culture, experiment in zip(cultures, experiments, strict=True):
        if culture not in inputs:
            inputs[culture] = {name: late(signal) for name, signal in experiment.inputs.items()}
    return [
        Experiment(slipped(each.times), each.cells, each.observe, inputs[culture])
        for culture, each in zip(cultures, experiments, strict=True)
    ]
