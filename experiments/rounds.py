"""Three rounds of design, measurement and fit, against three even ones, over many seeds."""

import numpy as np
from scipy.optimize import brentq
from tqdm import trange

import fsptorch as ft
from experiments.run import BLUE, GREY, Run, main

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
# With the light on throughout, the three rounds together sample every 20 minutes.
EVEN = [
    ft.Experiment(20 * np.arange(i + 1, 10, 3), CELLS, ["RNA"], {"light": 1}) for i in range(ROUNDS)
]


def pulse(length: float, first: float, gap: float) -> ft.Experiment | None:
    """Three samples too, within the same horizon."""
    times, light = first + gap * np.arange(3), ft.Steps({0: 1, length: 0})
    return ft.Experiment(times, CELLS, ["RNA"], {"light": light}) if times[-1] <= HORIZON else None


def campaign(
    run: Run, truth: dict, seed: int, designs: ft.Grid | None
) -> tuple[list[ft.Experiment], float]:
    """The experiments, and the final error in ln θ. Each fit takes all the data so far."""
    prior, model, done, data = PRIOR, GENE, [], []
    for turn in range(ROUNDS):
        options = {"seed": (run.seed * 1000 + seed) * ROUNDS + turn, "device": run.device}
        ranking = designs and ft.rank(
            model, designs, prior, add_prior=True, samples=run.size(16, 2), **options
        )
        done.append(ranking.best.experiments[0] if designs else EVEN[turn])
        data.append(ft.simulate(GENE, done[-1], truth, **options))
        fit = ft.fit(model, data, PRIOR, starts=2, **options)
        prior, model = fit.prior if designs else PRIOR, fit.model
    return done, float(
        np.sqrt(np.mean([np.log(float(fit.theta[n] / truth[n])) ** 2 for n in FREE]))
    )


def rounds(run: Run) -> None:
    """Each seed has its own truth, drawn from the prior."""
    full = {
        "length": [10, 30, 60, 100, 180],
        "first": [0, 5, 15, 40, 60, 100],
        "gap": [5, 15, 30, 60],
    }
    designs = ft.Grid(pulse, **run.size(full, {"length": [30], "first": [10, 40], "gap": [30]}))
    truths, known, rows = PRIOR.sample(run.size(32, 1), run.seed), PRIOR.information(FREE), []
    for seed in trange(run.size(32, 1), unit="seed", disable=None, leave=False):
        truth = {name: values[seed] for name, values in truths.items()}
        (chosen, error), (_, usual) = (campaign(run, truth, seed, own) for own in (designs, None))
        designed, even = (
            ft.fisher(GENE, each, truth, device=run.device).sum(0).cpu() for each in (chosen, EVEN)
        )
        # The even rounds need this many times the cells for as small a region of uncertainty.
        factor = brentq(
            lambda n, a, b: float((known + n * a).logdet() - (known + b).logdet()),
            1e-3,
            1e3,
            (even, designed),
        )
        rows.append((factor, error, usual))
    factor, error, usual = np.transpose(rows)
    run.results |= {
        "cells in each campaign": 3 * CELLS * ROUNDS,
        "share of the cells saved, quartiles": np.quantile(1 - 1 / factor, [0.25, 0.5, 0.75]),
        "r.m.s. error in ln θ": {
            "designed": np.mean(error**2) ** 0.5,
            "even": np.mean(usual**2) ** 0.5,
        },
        "seeds": [dict(zip(["factor", "designed", "even"], row, strict=True)) for row in rows],
    }
    with run.figure("rounds", 1, 2) as (left, right):
        left.hist(100 * (1 - 1 / factor), color=BLUE)
        left.set(xlabel="cells saved by design (%)", ylabel="seeds")
        right.plot(usual, error, "o", color=BLUE)
        right.axline((0, 0), slope=1, color=GREY)
        right.set(xlabel="error in ln θ, evenly spaced", ylabel="error in ln θ, designed")


if __name__ == "__main__":
    main(__doc__, [rounds])
