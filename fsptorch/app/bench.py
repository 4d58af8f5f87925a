"""A schedule in words, as result.json, and in pictures."""

import math
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from fsptorch.app.axes import BLUE, ORANGE, plain
from fsptorch.app.plots import time_label
from fsptorch.app.report import Passage, Pictures
from fsptorch.app.result import described, framed
from fsptorch.app.study import Study
from fsptorch.app.summary import outlook
from fsptorch.planning.lab import Plate
from fsptorch.planning.schedule import Schedule

_MOST_CULTURES = 8


def content(schedule: Schedule) -> dict[str, Any]:
    """Its part of result.json."""
    own = ["cultures", "cells", "bound", "jitter", "jitter_loss", "fresh", "scored", "interrupted"]
    found = {"score": schedule.label, "best": described(schedule, own)}
    if schedule.curves:
        found["curves"] = {
            "times": schedule.curves[0].tolist(),
            "scores": schedule.curves[1].tolist(),
        }
    return framed(schedule, schedule.theta, schedule.failed, found)


def summarise(study: Study, schedule: Schedule) -> list[Passage]:
    """The verdict, then what to do."""
    plate, count = isinstance(study.designs, Plate), len(schedule.information)
    usual = "an evenly filled plate" if plate else "evenly spaced samples with the inputs always on"
    gain = f"gives {schedule.gain:.3g} times the information of {usual}"
    if not math.isfinite(schedule.gain):
        gain = f"informs parameters that cannot be told apart by {usual}"
    score = f"Its {schedule.label} is {schedule.score:.5g}"
    if schedule.theta:
        kind = "fresh" if schedule.fresh else "rows of the table of"
        score += f" ± {schedule.error:.2g}, on {count:,} {kind} prior samples"
    notes = [f"It takes {schedule.cells:,} cells, and {gain}.", f"{score}."]
    if schedule.interrupted:
        notes.insert(
            0, "The search was interrupted, so this is the best so far. Run it again to go on."
        )
    if schedule.bound is not None:
        what = "filling of the wells" if plate else "sharing of the cells among these samples"
        notes.append(
            f"No other {what} gives over {max(100 * (schedule.bound - 1), 0.01):.2g}% more."
        )
    if schedule.jitter_loss is not None:
        notes.append(
            f"If each time is off by about {schedule.jitter:g} {study.model.time_unit or 'units'}, "
            f"it loses {max(schedule.jitter_loss, 0):.1%} of its information."
        )
    if schedule.blind:
        notes.append(f"The score leaves out {schedule.blind} direction(s) that it does not inform.")
    head = Passage(
        f"{study.title}: the best of {schedule.scored:,} {'wells' if plate else 'schedules'}",
        notes=notes,
    )
    steps = _wells(study, schedule) if plate else _steps(study, schedule)
    return [head, steps, *outlook(study, schedule, schedule.theta, schedule.failed)]


def _time(study: Study) -> str:
    return time_label(study.model.time_unit)


def _steps(study: Study, schedule: Schedule) -> Passage:
    table = [["experiment", _time(study), "do"]]
    for row in schedule.rows():
        if row["level"] is None:
            words = f"count {row['what']} in {row['cells']:,} cells"
        else:
            words = f"{row['action']} {row['what']} to {row['level']:.4g}"
        table.append([str(row["experiment"]), f"{row['time']:.6g}", words])
    return Passage("At the bench", [row[max(schedule.cultures) == 1 :] for row in table])


def _wells(study: Study, schedule: Schedule) -> Passage:
    table = [["wells", "doses", _time(study), "count"]]
    for well, count in Counter(schedule.experiments).items():
        doses = ", ".join(f"{name} = {signal.values[0]:g}" for name, signal in well.inputs.items())
        table.append(
            [str(count), doses or "none", f"{well.times[0]:g}", " and ".join(well.observe)]
        )
    return Passage("The plate", table)


def pictures(study: Study, schedule: Schedule) -> list[Pictures]:
    """The report's own sections."""
    if isinstance(study.designs, Plate):
        return []
    caption = "Each input's level over time. A stem marks a sample, and its height the cells."
    found = [Pictures("Timeline", caption, partial(_timeline, study, schedule))]
    if schedule.curves:
        caption = "The score with one more sample at each time. A dot marks where it went."
        found.append(Pictures("Placing the samples", caption, partial(_curves, study, schedule)))
    return found


def _timeline(study: Study, schedule: Schedule) -> list[Figure]:
    figures, end = [], max(max(experiment.times) for experiment in schedule.experiments)
    for culture in sorted(set(schedule.cultures))[:_MOST_CULTURES]:
        own = [
            e for e, c in zip(schedule.experiments, schedule.cultures, strict=True) if c == culture
        ]
        figure = Figure((9, 1.9 + 1.1 * len(own[0].inputs)), layout="constrained")
        *panels, bottom = figure.subplots(len(own[0].inputs) + 1, sharex=True, squeeze=False)[:, 0]
        for panel, (name, signal) in zip(panels, own[0].inputs.items(), strict=True):
            edges, resting = [0, *signal.times, end], study.model.inputs[name]
            t = np.linspace(edges[:-1], edges[1:], 30).T
            level = [
                signal.level(i, torch.from_numpy(row), resting).numpy() for i, row in enumerate(t)
            ]
            panel.fill_between(t.ravel(), np.ravel(level), color=BLUE, alpha=0.25, linewidth=0)
            panel.plot(t.ravel(), np.ravel(level), color=BLUE, linewidth=1)
            panel.set_ylabel(name)
        for number, each in enumerate(own, 1):
            bottom.stem(
                each.times, each.cells, f"C{number}", basefmt=" ", label=" and ".join(each.observe)
            )
        bottom.set(
            xlabel=plain(_time(study)),
            ylabel="cells",
            xlim=(-0.03 * end, 1.03 * end),
            ylim=(0, None),
        )
        figure.legend(loc="outside upper right", ncols=len(own), frameon=False)
        figure.suptitle(f"Experiment {culture}" * (max(schedule.cultures) > 1))
        figures.append(figure)
    return figures


def _curves(study: Study, schedule: Schedule) -> list[Figure]:
    assert schedule.curves
    (times, curves), figure = schedule.curves, Figure((9, 4), layout="constrained")
    panel = figure.add_subplot(xlabel=plain(_time(study)), ylabel=schedule.label)
    panel.plot(times, curves.T, color=BLUE, linewidth=1)
    panel.plot(times[np.nanargmax(curves, 1)], np.nanmax(curves, 1), "o", color=ORANGE)
    return [figure]
