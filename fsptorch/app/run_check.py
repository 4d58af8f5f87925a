"""What `fsptorch check` does. Its run times are scaled from one small trial solve."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fsptorch.app.launch import alone
from fsptorch.app.report import Passage
from fsptorch.app.study import Study
from fsptorch.design.space import Space
from fsptorch.errors import LimitError, located
from fsptorch.fsp.method import FSP
from fsptorch.inference.fitting import fit
from fsptorch.information.fisher import fisher
from fsptorch.planning.find import SECONDS
from fsptorch.planning.lab import Lab
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.protocol.tree import Tree
from fsptorch.solving import solve

_TRIAL_WORK = 1e9
_STEPS = 25  # Of a usual fit.


def run_check(path: Path, device: str) -> None:
    """Read the study, and report on it."""
    place = alone(device)
    with located(str(path)):
        study = Study.read(path)
        model, method = study.model, study.method
        if isinstance(method, FSP):
            study = replace(
                study, method=replace(method, max_work=min(method.max_work, _TRIAL_WORK))
            )
        parts = "species", "reactions", "parameters"
        sizes = ", ".join(f"{len(getattr(model, part))} {part}" for part in parts)
        notes = [line.strip() for line in repr(model).splitlines()[1:]]
        notes += [f"Inputs: {', '.join(model.inputs)}."] * bool(model.inputs)
        notes.append(f"Cells start {'at rest' if model.stationary else 'from the given counts'}.")
        passages = [Passage(f"{study.title}: {sizes}, by {type(method).__name__}", notes=notes)]
        for heading, wanted, report in (
            ("Design", study.offered, _design),
            ("Fit", study.file.data, _fit),
        ):
            if wanted:
                lines: list[str] = []
                try:
                    report(study, place.device, lines)
                except LimitError as error:
                    lines.append(
                        f"A short trial did not finish, so it will be slow, or refused: {error}"
                    )
                passages.append(Passage(heading, notes=lines))
    print(*passages, f"The study is valid. Times are rough, for {place}.", sep="\n\n")


def _design(study: Study, device: torch.device, lines: list[str]) -> None:
    question, offered = study.question(), study.designs
    samples = len(question.setup.batch)
    lines.append(f"{len(question.free)} free parameter(s), on {samples:,} prior sample(s).")
    if isinstance(offered, Space):
        experiments = as_experiments(offered, study.model)
        lines.append(f"{len(experiments):,} design(s).")
    elif isinstance(offered, Lab):
        levels = {name: max(own.levels) for name, own in offered.inputs.items()}
        experiments = [Experiment([offered.horizon], 1, offered.observe[0], levels)]
    else:
        doses = {name: max(own) for name, own in offered.doses.items()}
        experiments = [offered.well(offered.observe[0], max(offered.times), **doses)]
    trial = experiments[len(experiments) // 2]
    options: dict[str, Any] = {"method": study.method, "device": device}
    seconds = _timed(lambda: fisher(study.model, trial, free=question.free, **options))
    evidence = repr(solve(study.model, trial, **options)).splitlines()[1].strip()
    lines.append(f"One experiment: {evidence}.")
    if isinstance(offered, Lab):
        limit = (study.file.search and study.file.search.seconds) or SECONDS
        lines.append(f"The search takes about {_in_words(limit + 4 * samples * seconds)}.")
        return
    # The trial is mostly overhead if the model is small, and a batch shares that.
    work = max(seconds - 0.004, seconds / 8) * _length(study, experiments) / _length(study, [trial])
    seconds = 5 + 0.5 * work * samples / torch.get_num_threads()
    lines.append(f"`fsptorch design` takes about {_in_words(seconds)}.")


def _fit(study: Study, device: torch.device, lines: list[str]) -> None:
    lines += [f"{cells!r}." for cells in study.data]
    options: dict[str, Any] = study.fit_arguments() | {
        "starts": 1,
        "iterations": 0,
        "device": device,
    }
    seconds = _timed(lambda: fit(study.model, study.data, study.prior, **options))
    starts, chains = study.file.fit.starts, study.file.posterior
    points = _STEPS * (starts if isinstance(starts, int) else 8)
    if chains:
        points += (chains.chains or 8) * ((chains.draws or 250) + (chains.warmup or 100))
    seconds = 5 + 0.7 * seconds * points / torch.get_num_threads()
    lines.append(f"`fsptorch fit` takes about {_in_words(seconds)}.")


def _timed(call: Callable[[], object]) -> float:
    """The first call also loads compiled code, so it counts only if that is a small part."""
    for _ in range(2):
        began = time.perf_counter()
        call()
        if (seconds := time.perf_counter() - began) > 30:
            break
    return seconds


def _length(study: Study, experiments: Sequence[Experiment]) -> float:
    """The time that has to be solved for, with what is shared counted once."""
    level, total = Tree(study.model, experiments).roots, 1e-9
    while level:
        total += sum(stretch.end - stretch.start for stretch in level)
        level = [child for stretch in level for child in stretch.branches.values()]
    return total


def _in_words(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds > 5400 else ("min", 60) if seconds > 90 else ("s", 1)
    return f"{float(f'{seconds / size:.1g}'):g} {unit}"
