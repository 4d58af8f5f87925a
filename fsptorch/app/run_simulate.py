"""What `fsptorch simulate` does."""

from functools import partial
from pathlib import Path
from typing import Any

from fsptorch.app import output, plots
from fsptorch.app.launch import alone
from fsptorch.app.report import Passage, Pictures
from fsptorch.app.result import written_experiment
from fsptorch.app.trials import drawn_in_words, prepared, simulator
from fsptorch.errors import located
from fsptorch.protocol.experiment import Experiment
from fsptorch.simulation.snapshots import simulate

_MOST_ROWS = 30


def run_simulate(
    path: Path, out: Path, design: Path | None, fit: Path | None, seed: int | None, device: str
) -> None:
    """Draw one data set at the model's values, or at those of a fit."""
    output.check(out, "simulate", "cells.csv", design=design)
    place = alone(device)
    with located(str(path)):
        study, experiments = prepared(path, design, fit, seed, place.device)
        options = {"replicates": study.replicates, "seed": study.file.seed, "device": place.device}
        cells = simulate(study.model, experiments, method=simulator(study), **options)  # type: ignore[arg-type]
    rows = [
        [str(s), name, f"{len(column):,}", f"{column.mean():.4g} ± {column.std():.3g}"]
        for s in cells.samples
        for name, column in zip(s.experiment.observe, s.values.T, strict=True)
    ]
    notes = [
        *drawn_in_words(study, experiments),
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
    answer = output.Answer("simulate", place.device, content, passages, pictures, files)
    output.publish(study, answer, out)


def _reading(experiments: list[Experiment], columns: list[Any]) -> dict[str, Any]:
    """The [data] that reads the table."""
    continuous = {
        name: kind
        for each in experiments
        for name, kind in zip(each.observe, each.observe.continuous, strict=True)
    }
    section = {
        "file": "cells.csv",
        **{name.rstrip("_"): name for name in columns if name not in continuous},
        "counts": [name for name in continuous if not continuous[name]],
        "intensities": [name for name in continuous if continuous[name]],
    }
    own = {str(i): written_experiment(each) for i, each in enumerate(experiments, 1)}
    if len(own) > 1:
        done = {i: {key: each[key] for key in ("inputs", "observe")} for i, each in own.items()}
        return section | {"experiments": done}
    observe = own["1"]["observe"]
    return section | {
        "inputs": own["1"]["inputs"],
        "detectors": observe if isinstance(observe, dict) else {},
    }
