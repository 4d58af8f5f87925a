"""The bursting gene's Fisher matrices, held against the scatter of fits to simulated data."""

from typing import Any

import numpy as np

import fsptorch as ft
from experiments.fox_munsky.bursting import COLOURS, FREE, METHODS, TIMES, gene
from experiments.run import ORANGE, Run

PERIODS = 25 * np.logspace(-3, 1.5, 50)


def spaced(period: float) -> ft.Experiment:
    """The paper's five times include 0, which tells nothing."""
    return ft.Experiment(period * np.arange(1, 5), 1000, ["RNA"])


def tried(
    run: Run, model: ft.Model, experiment: ft.Experiment, name: str, ax: Any = None, turn: int = 0
) -> ft.Validation:
    """Exact data, fitted by the named method."""
    options = {"free": FREE, "datasets": run.size(200, 10), "device": run.device}
    options["seed"] = 100 * run.seed + turn
    found = ft.validate(model, experiment, method=METHODS[name], simulator=ft.FSP(), **options)
    if ax:
        ax.plot(*found.offsets.T, ".", color="grey", markersize=3, label="fits")
        ft.plot_ellipse(
            found.information, FREE, FREE, ax, color=COLOURS[name], lw=2, label="95% by Fisher"
        )
    return found


def fig3(run: Run) -> None:
    """All three likelihoods, where the gene is bimodal."""
    run.results["fig3"], experiment = {}, ft.Experiment(TIMES, 1000, ["RNA"])
    with run.figure("fig3", 1, 4, sharex=True, sharey=True) as axes:
        for ax, name in zip(axes, METHODS, strict=False):
            found = tried(run, gene(0.1), experiment, name, ax)
            ft.plot_ellipse(found.information, FREE, FREE, axes[3], color=COLOURS[name], label=name)
            run.results["fig3"][name] = found.to_frame().to_dict("records")
            ax.set_title(name)
        axes[0].legend(), axes[3].legend()


def fig5(run: Run) -> None:
    """The best sampling period: by E, by D (S1) and by E on the log scale (S2)."""
    designs, checked = ft.Grid(spaced, period=PERIODS), PERIODS[run.size(slice(None), [26])]
    fits = [tried(run, gene(), spaced(period), "FSP", turn=i) for i, period in enumerate(checked)]
    scale = np.array([gene().parameters[name] for name in FREE])
    variants = {
        "E": (ft.E(), False),
        "D (S1)": (ft.D(), False),
        "E, log scale (S2)": (ft.E(), True),
    }
    run.results["fig5"] = best = {title: {} for title in variants}
    with run.figure("fig5", 2, 3) as axes:
        for (top, bottom), (title, (criterion, log)) in zip(axes.T, variants.items(), strict=True):
            estimates = [
                f.offsets.numpy() if log else scale * np.exp(f.offsets.numpy()) for f in fits
            ]
            seen = criterion(np.linalg.pinv([np.cov(each.T) for each in estimates])).numpy()
            for name, method in METHODS.items():
                options = {"free": FREE, "log": log, "method": method, "device": run.device}
                values = criterion(ft.fisher(gene(), designs, **options)).cpu()
                top.loglog(PERIODS, values, color=COLOURS[name], label=name)
                bottom.loglog(values[np.isin(PERIODS, checked)], seen, ".", color=COLOURS[name])
                # The shortest that is as good as any, since some curves end in a plateau.
                best[title][name] = PERIODS[(values > 0.9999 * values.max()).numpy().argmax()]
            top.loglog(checked, seen, "^", color=ORANGE, markersize=4, label="FSP fits")
            top.set(xlabel="sampling period (min)", ylabel=title, ylim=(1e-4 * seen.max(), None))
            bottom.axline((1, 1), (10, 10), color="black", lw=0.5)
            limits = top.get_ylim()[0], 10 * seen.max()
            bottom.set(
                xlabel="expected by each method",
                ylabel="found by FSP fits",
                xlim=limits,
                ylim=limits,
            )
        axes[0, 0].legend()


def s3(run: Run) -> None:
    """All three likelihoods, at three periods."""
    periods = run.size([1.1, 6.1, 420], [6.1])
    with run.figure("s3", len(periods), 3, squeeze=False, sharex="row", sharey="row") as axes:
        for row, period in zip(axes, periods, strict=True):
            for ax, name in zip(row, METHODS, strict=True):
                tried(run, gene(), spaced(period), name, ax)
                ax.set_title(f"{name}, every {period} min")
