"""The experiments that `fsptorch simulate` and `fsptorch validate` try out."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from fsptorch.app import FIT_FOLDER
from fsptorch.app.designs import read_experiment
from fsptorch.app.result import Result
from fsptorch.app.saved import saved_result
from fsptorch.app.schema import ExperimentSection
from fsptorch.app.study import Study
from fsptorch.app.summary import protocol_in_words
from fsptorch.design.space import Space
from fsptorch.fsp.method import FSP
from fsptorch.moments.method import LNA, Gaussian
from fsptorch.protocol.experiment import Experiment
from fsptorch.simulation.paths import Gillespie

_MOST_LISTED = 30


def prepared(
    path: Path, design: Path | None, fit: Path | None, seed: int | None, device: torch.device
) -> tuple[Study, list[Experiment]]:
    """The study, and the experiments of a saved design, or else the best that it offers."""
    study = Study.read(path, seed)
    fit = fit or (FIT_FOLDER if study.file.data and (FIT_FOLDER / "result.json").exists() else None)
    study = study.after(fit) if fit else study
    if design:
        return study, _saved(design)
    if study.offered is None:
        return study, list(study.experiments().values())
    offered, days = study.designs, study.replicates
    if isinstance(offered, Space) and len(offered) == 1 and not (days and days.budget):
        return study, list(offered)
    print("Finding the best design first. To take a saved one, give --design.", file=sys.stderr)
    if not isinstance(offered, Space):
        return study, list(study.search(device=device, progress=True).experiments)
    best = Result.of(study, study.rank(device=device, progress=True)).answer
    return study, _repeated(list(best.experiments), list(best.settings))


def _repeated(experiments: list[Experiment], settings: list[Any]) -> list[Experiment]:
    counts = [int(own.get("replicates", 1)) for own in settings] or [1] * len(experiments)
    return [each for each, count in zip(experiments, counts, strict=True) for _ in range(count)]


def _saved(folder: Path) -> list[Experiment]:
    with saved_result(folder, "design") as result:
        best = result["best"]
        sections = [ExperimentSection.model_validate(each) for each in best["experiments"]]
        experiments = [read_experiment(each, folder) for each in sections]
        return _repeated(experiments, best.get("settings", []))


def simulator(study: Study) -> Any:
    """The method that draws the cells."""
    named = {"FSP": FSP, "Gillespie": Gillespie, "Gaussian": Gaussian, "LNA": LNA}
    kind = named.get(study.file.simulate.method or "")
    return study.method if kind in (None, type(study.method)) else kind()


def drawn_in_words(study: Study, experiments: list[Experiment]) -> list[str]:
    """What was done, and at which values."""
    counts, unit = [*Counter(experiments).items()][:_MOST_LISTED], study.model.time_unit
    lines = [f"{n} times: " * (n > 1) + protocol_in_words(each, unit) for each, n in counts]
    values = ", ".join(f"{name} = {value:.4g}" for name, value in study.model.parameters.items())
    return [*lines, f"The cells are drawn with {values}."]
