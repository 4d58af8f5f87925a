"""What `fsptorch simulate` and `fsptorch validate` do."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fsptorch.app import FIT_FOLDER, output, plots
from fsptorch.app.designs import Template
from fsptorch.app.launch import alone
from fsptorch.app.measured import saved_result
from fsptorch.app.report import Passage, Pictures
from fsptorch.app.result import Result, written_experiment
from fsptorch.app.schema import ExperimentSection
from fsptorch.app.study import Study
from fsptorch.app.summary import protocol_in_words
from fsptorch.design.space import Space
from fsptorch.errors import located
from fsptorch.fsp.method import FSP
from fsptorch.inference.validation import validate
from fsptorch.moments.method import LNA, Gaussian
from fsptorch.protocol.experiment import Experiment
from fsptorch.simulation.paths import Gillespie
from fsptorch.simulation.snapshots import simulate

_MOST_ROWS = 30


def run_simulate(
    path: Path, out: Path, design: Path | None, fit: Path | None, seed: int | None, device: str
) -> None:
    """Draw one data set at the model's values, or at those of a fit."""
    output.check(out, "simulate")
    place = alone(device).device
    with located(str(path)):
        study, experiments = _prepared(path, design, fit, seed, place)
        options = {"replicates": study.replicates, "seed": study.file.seed, "device": place}
        cells = simulate(study.model, experiments, method=_simulator(study), **options)  # type: ignore[arg-type]
    rows = [
        [str(s), name, f"{len(column):,}", f"{column.mean():.4g} ± {column.std():.3g}"]
        for s in cells.samples
        for name, column in zip(s.experiment.observe, s.values.T, strict=True)
    ]
    notes = [
        *_in_words(study, experiments),
        f"To fit them: fsptorch fit {path} --data {out / 'cells.csv'}",
    ]
    passages = [
        Passage(f"{study.title}: {cells!r}, simulated", notes=notes),
        Passage("Samples", [["sample", "observable", "cells", "mean ± s.d."], *rows[:_MOST_ROWS]]),
    ]
    frame = cells.to_frame()
    content = {
        "experiments": [*map(written_experiment, experiments)],
        "data": _reading(experiments, [*frame]),
    }
    pictures = [Pictures("The cells", "Each sample's histogram.", partial(plots.histograms, cells))]
    files = {"cells.csv": frame.to_csv(index=False)}
    output.publish(study, output.Answer("simulate", place, content, passages, pictures, files), out)


def run_validate(
    path: Path, out: Path, design: Path | None, fit: Path | None, seed: int | None, device: str
) -> None:
    """Draw many, and fit each."""
    output.check(out, "validate")
    place = alone(device).device
    with located(str(path)):
        study, experiments = _prepared(path, design, fit, seed, place)
        options, experiments = study.fit_arguments(), [*experiments, *study.earlier]
        options["free"] = study.file.design.free or study.file.fit.free
        options = {k: v for k, v in options.items() if k not in ("starts", "seconds", "outliers")}
        options |= {"datasets": study.file.simulate.datasets, "simulator": _simulator(study)}
        found = validate(study.model, experiments, **options, device=place, progress=True)
    frame, free = found.to_frame(), list(found.truth)
    table = [
        ["parameter", "expected error", "error found", "bias", "95% ranges that hold the truth"]
    ]
    table += [
        [n, f"{a:.3g}", f"{b:.3g}", f"{bias:+.2g}", f"{share:.1%}"]
        if a < 100
        else [n, "cannot be learned", "–", "–", "–"]
        for n, a, b, bias, share in frame.values
    ]
    notes = [
        "Errors and biases are of ln θ: 0.05 is about 5%, or a 95% range of ×1.1.",
        "Each fit began at the truth, and had no prior.",
    ]
    notes += [
        f"{len(found.failed)} more data set(s) could not be fitted: {why}"
        for why in found.failed[:1]
    ]
    passages = [
        Passage(f"{study.title}. {found.verdict}", notes=_in_words(study, experiments)),
        Passage("The estimates", table, notes),
    ]
    content = {
        "experiments": [*map(written_experiment, experiments)],
        **{key: getattr(found, key) for key in ("truth", "doubtful", "coverage", "failed")},
        "parameters": frame.to_dict("records"),
        "information": found.information.tolist(),
        "offsets": found.offsets.tolist(),
    }
    known = {"Fisher's 95% region": found.information[None]}
    caption = "Each dot is the fit of one simulated data set, as fold changes from the truth."
    pictures = [
        Pictures(
            "Estimates and ellipses",
            caption,
            partial(plots.pairs, known, free, found.offsets.numpy()),
        )
    ]
    output.publish(study, output.Answer("validate", place, content, passages, pictures), out)


def _prepared(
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
        experiments = [Template(each, [], folder)() for each in sections]
        return _repeated(experiments, best.get("settings", []))


def _simulator(study: Study) -> Any:
    named = {"FSP": FSP, "Gillespie": Gillespie, "Gaussian": Gaussian, "LNA": LNA}
    kind = named.get(study.file.simulate.method or "")
    return study.method if kind in (None, type(study.method)) else kind()


def _in_words(study: Study, experiments: list[Experiment]) -> list[str]:
    counts, unit = [*Counter(experiments).items()][:_MOST_ROWS], study.model.time_unit
    lines = [f"{n} times: " * (n > 1) + protocol_in_words(each, unit) for each, n in counts]
    values = ", ".join(f"{name} = {value:.4g}" for name, value in study.model.parameters.items())
    return [*lines, f"The cells are drawn with {values}."]


def _reading(experiments: list[Experiment], columns: list[Any]) -> dict[str, Any]:
    """The [data] that reads the table."""
    kinds = {
        n: c
        for each in experiments
        for n, c in zip(each.observe, each.observe.continuous, strict=True)
    }
    labels = {name.rstrip("_"): name for name in columns if name not in kinds}
    measured = {
        key: [n for n, c in kinds.items() if c == wanted]
        for key, wanted in [("counts", False), ("intensities", True)]
    }
    own = {str(i): written_experiment(each) for i, each in enumerate(experiments, 1)}
    section = {"file": "cells.csv", **labels, **measured}
    if len(own) > 1:
        return section | {
            "experiments": {
                i: {k: each[k] for k in ("inputs", "observe")} for i, each in own.items()
            }
        }
    observe = own["1"]["observe"]
    return section | {
        "inputs": own["1"]["inputs"],
        "detectors": observe if isinstance(observe, dict) else {},
    }
