"""The toggle switch of toggle.toml. Its times are in seconds."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

import fsptorch as ft
from experiments.run import GREY, Run

HOUR, STUDY = 3600, tomllib.loads((Path(__file__).parents[1] / "toggle.toml").read_text("utf-8"))
TOGGLE = ft.Model(**STUDY["model"] | {"initial": {"x": 6, "y": 30}})
BELIEF = next(iter(STUDY["prior"].values()))
PRIOR = ft.Prior({tuple(TOGGLE.parameters): ft.lognormal(**BELIEF)})
GUESS = dict(zip(TOGGLE.parameters, BELIEF["median"], strict=True))


def pulse(beta: float, dt: float, uv: float) -> ft.Experiment:
    """UV from 1 h on, for beta hours, and three samples dt hours apart."""
    steps = ft.Steps({HOUR: uv, HOUR * (1 + beta): 0})
    return ft.Experiment(HOUR * dt * np.arange(1, 4), 100, ["x", "y"], {"UV": steps})


def _checked(run: Run, name: str, hours: list[float], free: list[str]) -> None:
    experiment, size = ft.Experiment(np.multiply(hours, HOUR), 1000, ["x", "y"]), len(free) - 1
    options = {"datasets": run.size(200, 10), "iterations": run.size(200, 2), "seed": run.seed}
    found = ft.validate(TOGGLE, experiment, free=free, device=run.device, **options)
    run.results[name] = found.to_frame().to_dict("records")
    with run.figure(name, size, size, squeeze=False) as axes:
        axes[0, 0].figure.set_size_inches(max(1.9 * size, 5), max(1.7 * size, 3.6))
        for (row, column), ax in np.ndenumerate(axes):
            ax.plot(
                *found.offsets[:, [column, row + 1]].T, ".", color=GREY, markersize=3, label="fits"
            )
            ft.plot_ellipse(
                found.information,
                free,
                [free[column], free[row + 1]],
                ax,
                lw=2,
                label="95% by Fisher",
            )
            ax.set_visible(column <= row)
            ax.tick_params("x", labelrotation=30 * (size > 1))
        axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right")


def fig6(run: Run) -> None:
    """Fits of two parameters, in Fisher's ellipse."""
    _checked(run, "fig6", [2], ["b_x", "alpha_yx"])


def s4(run: Run) -> None:
    """Likewise for all seven."""
    _checked(run, "s4", run.size([1, 4, 8], [1, 2]), list(TOGGLE.parameters))


def _ranked(run: Run, name: str, model: ft.Model, samples: dict) -> ft.Ranking:
    """Score the grid at the first estimate, over the prior, and at the truth."""
    full = {"beta": [1, 2, 3, 4], "dt": np.arange(1, 7, 0.5), "uv": range(1, 15)}
    axes = run.size(full, {"beta": [2, 3], "dt": [3, 4], "uv": [6, 9]})
    beliefs = {
        "first estimate": {n: [v] for n, v in GUESS.items()},
        "over the prior": samples,
        "truth": None,
    }
    options = {"criterion": ft.E(), "device": run.device, "progress": True}
    found = {
        k: ft.rank(model, ft.Grid(pulse, **axes), prior, **options) for k, prior in beliefs.items()
    }
    with run.figure(name, 3, len(axes["beta"]), sharex=True, sharey=True) as panels:
        for row, (title, ranking) in zip(panels, found.items(), strict=True):
            scores = ranking.scores.cpu().view(*map(len, axes.values()))
            for ax, beta, own in zip(row, axes["beta"], scores, strict=True):
                image = ax.pcolormesh(axes["uv"], axes["dt"], own, vmin=0, vmax=scores.max())
                ax.set(
                    title=f"{title}: pulse β = {beta} h", xlabel="UV (J/m²)", ylabel="period Δt (h)"
                )
            best = ranking.best.settings[0]
            row[axes["beta"].index(best["beta"])].plot(best["uv"], best["dt"], "r*", markersize=12)
            image.figure.colorbar(image, ax=row, label="smallest eigenvalue of F")
    run.results[name] = {
        title: [each.best.settings[0], each.best.score] for title, each in found.items()
    }
    return found["over the prior"]


def fig7(run: Run) -> None:
    """The design space, and Table 2."""
    samples = PRIOR.sample(run.size(100, 2), run.seed)
    start = ft.solve(TOGGLE, ft.Experiment([3 * HOUR])).as_start()
    if run.reference:
        table = pd.read_csv(run.reference / "toggle_parameter_samples.csv")[: run.size(100, 2)]
        samples, p = (
            {n: table[n] for n in GUESS},
            pd.read_csv(run.reference / "toggle_initial_distribution.csv"),
        )
        start = ft.StateTable({"x": p.x_LacI, "y": p.y_cI}, p.p / p.p.sum())
    ranking = _ranked(run, "fig7", TOGGLE.replace(initial=start), samples)
    a, b = (ranking.space.index(pulse(*design)) for design in [(2, 3, 9), (3, 4, 6)])
    choices = {
        "single": ranking.best,
        "greedy": ranking.choose(2, greedy=True),
        "simultaneous": ranking.choose(2),
    }
    run.results["table2"] = {
        way: [choice.settings, choice.score] for way, choice in choices.items()
    }
    run.results["table2"]["samples in which (2, 3, 9) beats (3, 4, 6)"] = ranking.wins(a, b)
    with run.figure("fig7e") as ax:
        ax.loglog(*ranking.merits[:, [b, a]].T.cpu(), ".")
        ax.axline((1, 1), (10, 10), color="black", lw=0.5)
        ax.set(
            xlabel="E of (β, Δt, UV) = (3, 4, 6)",
            ylabel="E of (2, 3, 9)",
            title="Each prior sample",
        )


def s7(run: Run) -> None:
    """The same from a stationary start, with its sensitivities."""
    model = TOGGLE.replace(initial=ft.Stationary({"x": 6, "y": 30}))
    _ranked(run, "s7", model, PRIOR.sample(run.size(16, 1), run.seed))
