"""Birth and death, and the bursting gene, by three methods. Times are in minutes."""

import numpy as np
from scipy.stats import norm

import fsptorch as ft
from experiments.run import BLUE, GREEN, ORANGE, PURPLE, Run

FREE, CASES = ["k_off", "k_r"], {"I": 0.0126, "II": 0.603, "III": 39.8}
METHODS = {"FSP": ft.FSP(), "LNA": ft.LNA(), "sample moments": ft.SampleMoments()}
COLOURS = dict(zip(METHODS, [BLUE, PURPLE, GREEN], strict=True))
TIMES = np.arange(1, 10) * 200 / 9


def gene(alpha: float = 1) -> ft.Model:
    """It switches alpha times as fast."""
    reactions = ["off -> on; k_on * off", "on -> off; k_off * on", " -> RNA; k_r * on"]
    values = {"k_on": 0.05 * alpha, "k_off": 0.15 * alpha, "k_r": 5, "gamma": 0.05}
    return ft.Model([*reactions, "RNA -> ; gamma * RNA"], values, initial={"off": 1})


def fig1(run: Run) -> None:
    """The information of birth and death, beside Poisson's formula."""
    model = ft.Model([" -> RNA; k_r", "RNA -> ; gamma * RNA"], {"k_r": 1, "gamma": 1})
    k, t = np.geomspace(0.1, 100, 50), np.array([2.5, 5, 7.5, 10])[:, None]
    mean, experiment = k * (1 - np.exp(-t)), ft.Experiment(t.ravel(), 500, ["RNA"])
    exact = 500 * (np.stack([mean / k, k * t * np.exp(-t) - mean]) ** 2 / mean).sum(1)
    found = {
        name: ft.fisher(model, experiment, {"k_r": k}, log=False, method=m, device=run.device).cpu()
        for name, m in METHODS.items()
    }
    with run.figure("fig1", 1, 2) as axes:
        for i, (ax, name) in enumerate(zip(axes, model.parameters, strict=True)):
            for method, width in zip(METHODS, [5, 1.5, 2.5], strict=True):
                ax.loglog(k, found[method][:, i, i], color=COLOURS[method], lw=width, label=method)
            ax.loglog(k, exact[i], "--", color=ORANGE, label="Poisson's formula")
            ax.set(xlabel="mean RNA per cell", ylabel=f"information on {name}")
        axes[0].legend()
    error = abs(found["FSP"].diagonal(0, 1, 2).T.numpy() / exact - 1).max()
    run.results["fig1"] = {"largest relative error of the FSP": error}


def fig2(run: Run) -> None:
    """Three regimes of the bursting gene at rest."""
    with run.figure("fig2", 1, 3) as axes:
        for ax, (case, alpha) in zip(axes, CASES.items(), strict=True):
            rest, x = ft.stationary(gene(alpha), device=run.device), np.arange(130)
            ax.plot(rest.marginal("RNA")[:130].cpu(), color=BLUE, label="FSP")
            normal = norm.pdf(x, rest.mean("RNA").item(), rest.variance("RNA").item() ** 0.5)
            ax.plot(x, normal, color=PURPLE, label="Gaussian")
            ax.set(title=f"{case}: α = {alpha}", xlabel="RNA per cell", ylabel="probability")
            ax.set_ylim(0, min(ax.get_ylim()[1], 0.08))
        axes[0].legend()


def fig4(run: Run) -> None:
    """Det F against the speed of switching."""
    alpha = np.union1d(np.geomspace(0.01, 100, run.size(41, 3)), [*CASES.values()])
    theta, experiment = (
        {"k_on": 0.05 * alpha, "k_off": 0.15 * alpha},
        ft.Experiment(TIMES, 100, ["RNA"]),
    )
    run.results["fig4"] = {}
    with run.figure("fig4") as ax:
        for name, method in METHODS.items():
            options = {"free": FREE, "log": False, "method": method, "device": run.device}
            found = ft.D()(ft.fisher(gene(), experiment, theta, **options)).cpu()
            ax.loglog(alpha, found, color=COLOURS[name], label=name)
            run.results["fig4"][name] = {case: found[alpha == a][0] for case, a in CASES.items()}
        ax.secondary_xaxis("top").set_xticks([*CASES.values()], CASES)
        ax.set(xlabel="switching speed α", ylabel="det F")
        ax.legend()
