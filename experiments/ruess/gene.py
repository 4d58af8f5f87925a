"""The gene whose transcription rate fluctuates. Information is for one cell at each time."""

from typing import Any

import numpy as np

import fsptorch as ft
from experiments.run import BLUE, ORANGE, Run
from experiments.switching import FREE, GENE

REPORTERS = {"single": (GENE, ["P"]), "dual": (ft.dual_reporter(GENE), ["P_1", "P_2"])}
METHODS = {"": ft.SampleMoments(), ", Gaussian": ft.Gaussian()}


def information(
    run: Run, model: ft.Model, experiment: ft.Experiment, method: Any
) -> dict[str, float]:
    """1 / (F⁻¹)ᵢᵢ for each parameter."""
    found = ft.fisher(model, experiment, free=FREE, log=False, method=method, device=run.device)
    return {name: float(ft.Ds([name])(found, FREE)) for name in FREE}


def searched(run: Run, reporter: str, target: str, **options: Any) -> ft.Schedule:
    """Up to 12 switches, and ten times, for one parameter."""
    model, observe = REPORTERS[reporter]
    lab = ft.Lab(300, observe, {"g": ft.Switch(switches=12)}, step=1, samples=10, cells=1)
    options |= {"free": FREE, "log": False, "method": ft.SampleMoments(), "seed": run.seed}
    budget = run.size({"seconds": 50}, {"steps": 2})
    return ft.search(model, lab, criterion=ft.Ds([target]), device=run.device, **budget, **options)


def table1(run: Run) -> None:
    """Unplanned and optimal experiments, with one reporter and two."""
    run.results["table1"] = table = {}
    for reporter, (model, observe) in REPORTERS.items():
        # The paper's dual column matches only with the times one unit earlier.
        unplanned = ft.Experiment(np.arange(30, 301, 30) - (reporter == "dual"), 1, observe)
        best = {n: searched(run, reporter, n).experiments[0] for n in run.size(FREE, ["r"])}
        for label, method in METHODS.items():
            table[f"unplanned {reporter}{label}"] = information(run, model, unplanned, method)
            own = {n: information(run, model, each, method)[n] for n, each in best.items()}
            table[f"optimal {reporter}{label}"] = own
        designs = {n: {"switches": e.inputs["g"].times, "times": e.times} for n, e in best.items()}
        run.results[f"optimal {reporter} designs"] = designs


def draw_curves(ax: Any, schedule: ft.Schedule, name: str) -> None:
    """The information with one more sample at each time, and where that sample went."""
    times, scores = schedule.curves
    ax.plot(times, np.exp(scores).T, color=BLUE, lw=1)
    ax.plot(times[np.nanargmax(scores, 1)], np.exp(np.nanmax(scores, 1)), "o", color=ORANGE)
    ax.legend(ax.lines[-2:], ["with one more sample then", "chosen"], ncols=2, loc="upper center")
    ax.margins(y=0.15)
    ax.set_ylim(bottom=0)
    ax.set_ylabel(f"information on {name}")


def fig1(run: Run) -> None:
    """The paper's own procedure: a pattern, and then the times one by one."""
    run.results["fig1"] = {}
    with run.figure("fig1", 2, 2, sharex=True, height_ratios=[1, 3]) as axes:
        for (top, bottom), name in zip(axes.T, ["r", "V_a"], strict=True):
            schedule = searched(run, "single", name, strategy=ft.Sequential())
            (experiment,) = schedule.experiments
            signal = experiment.inputs["g"]
            top.stairs([1, *signal.values], [0, *signal.times, 300], fill=True, color=BLUE)
            top.set(
                title=f"To learn {name}", ylabel="gene", yticks=[0, 1], yticklabels=["off", "on"]
            )
            draw_curves(bottom, schedule, name)
            bottom.set_xlabel("time (arbitrary units)")
            run.results["fig1"][name] = information(run, GENE, experiment, ft.SampleMoments())[name]
