"""Three rounds of design, measurement and fit, against three even ones, over many seeds."""

import numpy as np
from scipy.optimize import brentq
from torch import Tensor
from tqdm import trange

import fsptorch as ft
from experiments.run import GREY, Run, main

GENE = ft.Model(
    [
        "off -> on; k_on * (0.1 + light) * off",
        "on -> off; k_off * on",
        " -> RNA; k_r * on",
        "RNA -> ; g * RNA",
    ],
    {"k_on": 0.1, "k_off": 0.15, "k_r": 5, "g": 0.05},
    inputs={"light": 0},
    initial=ft.Stationary({"off": 1}),
)
PRIOR = ft.Prior({name: ft.lognormal(value, 3) for name, value in GENE.parameters.items()})
FREE, CELLS, ROUNDS, HORIZON = list(GENE.parameters), 200, 3, 180
# The three rounds together sample every 20 minutes.
EVEN = {
    name: [
        ft.Experiment(20 * np.arange(i + 1, 10, 3), CELLS, ["RNA"], {"light": light})
        for i in range(ROUNDS)
    ]
    for name, light in {
        "light on": 1,
        "light off halfway": ft.Steps({0: 1, HORIZON / 2: 0}),
    }.items()
}


def pulse(length: float, first: float, gap: float) -> ft.Experiment | None:
    """Three samples too, within the same horizon."""
    times, light = first + gap * np.arange(3), ft.Steps({0: 1, length: 0})
    return ft.Experiment(times, CELLS, ["RNA"], {"light": light}) if times[-1] <= HORIZON else None


def campaign(run: Run, truth: dict, seed: int, plan: ft.Grid | list) -> tuple[Tensor, float]:
    """Its information at the truth, and its error in ln θ. Each fit takes all the data so far."""
    prior, model, done, data = PRIOR, GENE, [], []
    for turn in range(ROUNDS):
        options = {"seed": (run.seed * 1000 + seed) * ROUNDS + turn, "device": run.device}
        if isinstance(plan, ft.Grid):
            ranking = ft.rank(
                model, plan, prior, add_prior=True, samples=run.size(16, 2), **options
            )
            done += ranking.best.experiments
        else:
            done.append(plan[turn])
        data.append(ft.simulate(GENE, done[-1], truth, **options))
        fit = ft.fit(model, data, PRIOR, starts=2, **options)
        prior, model = fit.prior, fit.model
    errors = [np.log(float(fit.theta[n] / truth[n])) for n in FREE]
    return ft.fisher(GENE, done, truth, device=run.device).sum(0).cpu(), np.mean(np.square(errors))


def saved(designed: Tensor, even: Tensor) -> float:
    """The share of the cells that design saves, for as small a region of uncertainty."""
    known = PRIOR.information(FREE)
    goal = (known + designed).logdet()
    return 1 - 1 / brentq(lambda n: float((known + n * even).logdet() - goal), 1e-3, 1e3)


def rounds(run: Run) -> None:
    """Each seed has its own truth, drawn from the prior."""
    full = {
        "length": [10, 30, 60, 100, 180],
        "first": [0, 5, 15, 40, 60, 100],
        "gap": [5, 15, 30, 60],
    }
    grid = ft.Grid(pulse, **run.size(full, {"length": [30], "first": [10, 40], "gap": [30]}))
    plans, truths = {"designed": grid} | EVEN, PRIOR.sample(run.size(32, 1), run.seed)
    shares, squares = {name: [] for name in EVEN}, {name: [] for name in plans}
    for seed in trange(run.size(32, 1), unit="seed", disable=None, leave=False):
        truth = {name: values[seed] for name, values in truths.items()}
        found = {name: campaign(run, truth, seed, plan) for name, plan in plans.items()}
        for name in plans:
            squares[name].append(found[name][1])
        for name in EVEN:
            shares[name].append(100 * saved(found["designed"][0], found[name][0]))
    run.results |= {
        "cells in each campaign": 3 * CELLS * ROUNDS,
        "% of the cells saved, quartiles": {
            n: np.quantile(v, [0.25, 0.5, 0.75]) for n, v in shares.items()
        },
        "r.m.s. error in ln θ": {name: np.mean(own) ** 0.5 for name, own in squares.items()},
    }
    with run.figure("rounds", 1, 2) as (left, right):
        left.boxplot([*shares.values()], tick_labels=[f"against even,\n{name}" for name in EVEN])
        left.axhline(0, color=GREY, lw=0.5)
        left.set_ylabel("cells saved by design (%)")
        labels = ["designed", *(f"even,\n{name}" for name in EVEN)]
        right.boxplot(np.sqrt([*squares.values()]).T, tick_labels=labels)
        right.set(ylabel="error in ln θ", ylim=(0, None))


if __name__ == "__main__":
    main(__doc__, [rounds])
