"""What `fsptorch solve` does."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fsptorch.app import output, plots
from fsptorch.app.axes import plain, plot_distribution, plot_mean
from fsptorch.app.launch import alone
from fsptorch.app.report import Passage, Pictures
from fsptorch.app.study import Study
from fsptorch.errors import located
from fsptorch.fsp.method import FSP
from fsptorch.fsp.solution import Solution
from fsptorch.solving import solve

_MOST_ROWS = 25


def run_solve(path: Path, out: Path, fit: Path | None, device: str) -> None:
    """Solve the study's experiments at the model's values, or at those of a fit."""
    with located(str(path)):
        study = Study.read(path)
        study = study.after(fit) if fit else study
        named = study.experiments()
    output.check(out, "solve", *["distributions.csv"] * isinstance(study.method, FSP))
    place, model, unit = alone(device), study.model, study.model.time_unit
    passages, pictures, content, tables = [], [], [], []
    for name, experiment in named.items():
        with located(f"{path}: {name}"):
            found = solve(model, experiment, method=study.method, device=place.device)  # type: ignore[call-overload]
            names = list(dict.fromkeys(experiment.observe or model.species))
            moments = {
                n: (found.mean(n).tolist(), found.variance(n).sqrt().tolist()) for n in names
            }
        own: dict[str, Any] = {"name": name, "times": experiment.times}
        own["species"] = {n: {"mean": mean, "sd": sd} for n, (mean, sd) in moments.items()}
        if isinstance(found, Solution):
            own["lost_mass"] = found.lost_mass.tolist()
            tables.append(found.to_frame(names).assign(experiment=output.as_text(name)))
        rows = [
            [f"{time:g}", *(f"{mean[i]:.4g} ± {sd[i]:.3g}" for mean, sd in moments.values())]
            for i, time in enumerate(experiment.times)
        ]
        table = [[plots.time_label(unit), *names], *rows[:: -(-len(rows) // _MOST_ROWS)]]
        passages.append(Passage(f"{name}: mean ± standard deviation", table))
        caption = "Molecules in each cell, before any detector."
        pictures.append(Pictures(name, caption, partial(_figures, found, names, unit)))
        content.append(own)
    values = "those fitted in " + str(fit) if fit else "the model's values"
    head = Passage(f"{study.title}: {len(named)} experiment(s), solved at {values}")
    files = {"distributions.csv": pd.concat(tables).to_csv(index=False)} if tables else {}
    answer = output.Answer(
        "solve", place.device, {"experiments": content}, [head, *passages], pictures, files
    )
    output.publish(study, answer, out)


def _figures(solution: Any, names: list[str], unit: str | None) -> list[Figure]:
    each = 2 if isinstance(solution, Solution) else 1  # Moments give no distribution.
    figure, panels = plots.panels(each * len(names), 2, 4.5)
    for i, name in enumerate(names):
        plot_mean(solution, name, panels[each * i]).set_xlabel(plain(plots.time_label(unit)))
        if each == 2:
            plot_distribution(solution, name, panels[each * i + 1])
    return [figure]
