"""A stand-in for the light-switch yeast, whose reactions and priors the paper's text leaves out."""

import math

import numpy as np
import torch

import fsptorch as ft
from experiments.ruess.gene import draw_curves
from experiments.run import BLUE, Run
from experiments.switching import FREE

SIGNAL, HALF_LIVES = 44.79, {"b": 23.09, "d": 105.53, "m": 16.55}  # In minutes.
RANGES = {"mu_a": (0.25, 1), "V_a": (0.02, 0.2), "c": (0.25, 1), "r": (0.001, 0.02)}
PRIOR = ft.Prior({name: torch.distributions.Uniform(*ends) for name, ends in RANGES.items()})
YEAST = ft.Model(
    [
        " -> M; a * u",
        "M -> ; b * M",
        "M -> M + P; c * M",
        "P -> F; m * P",
        "P -> ; d * P",
        "F -> ; d * F",
    ],
    {n: sum(ends) / 2 for n, ends in RANGES.items()}
    | {n: math.log(2) / t for n, t in HALF_LIVES.items()},
    inputs={"u": 0},
    extrinsic={"a": ft.CIR("mu_a", "V_a", "r")},
)


def flashed(red: list[float], far_red: list[float], end: float) -> ft.Experiment:
    """Measured every 30 minutes."""
    signal = ft.Decaying(dict.fromkeys(red, 1) | dict.fromkeys(far_red, 0), SIGNAL)
    return ft.Experiment(np.arange(30, end + 1, 30), 1, ["F"], {"u": signal})


EARLIER = {f"red, far-red at {t}": flashed([0], [t], 360) for t in (30, 60, 90, 120)}
EARLIER |= {
    "red alone": flashed([0], [], 360),
    "red every 60": flashed([*range(0, 300, 60)], [], 300),
}
EARLIER |= {f"two {t} min pulses": flashed([0, 150], [t, 150 + t], 300) for t in (15, 30)}


def expected(run: Run, experiments: list[ft.Experiment]) -> dict[str, torch.Tensor]:
    """The prior mean of 1 / (F⁻¹)ᵢᵢ, for each parameter."""
    theta, method = PRIOR.sample(run.size(256, 2), run.seed), ft.SampleMoments()
    found = ft.fisher(
        YEAST, experiments, theta, free=FREE, log=False, method=method, device=run.device
    )
    return {name: ft.Ds([name])(found, FREE).mean(0).cpu() for name in FREE}


def compared(run: Run) -> None:
    """The experiments of the study of 2011."""
    found = expected(run, list(EARLIER.values()))
    run.results["2011"] = {
        name: dict(zip(EARLIER, own, strict=True)) for name, own in found.items()
    }
    with run.figure("compared", 1, 4, sharey=True) as axes:
        for ax, (name, own) in zip(axes, found.items(), strict=True):
            ax.barh(
                [f"{n} ({len(e.times)} samples)" for n, e in EARLIER.items()],
                own.numpy(),
                color=BLUE,
            )
            ax.set_xlabel(f"information on {name}")


def fig2(run: Run) -> None:
    """The flashes and times that tell most about r."""
    lab = ft.Lab(
        run.size(360, 90),
        ["F"],
        {"u": ft.Flashes(half_life=SIGNAL)},
        step=15,
        samples=run.size(10, 4),
        cells=1,
    )
    options = {"free": FREE, "log": False, "method": ft.SampleMoments(), "seed": run.seed}
    options |= run.size({"samples": 8, "seconds": 240}, {"samples": 2, "steps": 1})
    strategy = ft.Sequential(run.size(None, 2))
    schedule = ft.search(
        YEAST, lab, PRIOR, criterion=ft.Ds(["r"]), strategy=strategy, device=run.device, **options
    )
    (best,), signal = schedule.experiments, schedule.experiments[0].inputs["u"]
    own, *others = expected(run, [best, *EARLIER.values()])["r"]
    flashes = dict(zip(signal.times, signal.values, strict=True))
    run.results["fig2"] = {
        "flashes": flashes,
        "times": best.times,
        "r": own,
        "gain": own / max(others),
    }
    with run.figure("fig2", 2, sharex=True, height_ratios=[6, 1]) as (top, bottom):
        draw_curves(top, schedule, "r")
        for level, colour, label in (1, "red", "red"), (0, "black", "far-red"):
            bottom.bar(
                [t for t, v in flashes.items() if v == level], 1, 5, color=colour, label=label
            )
        bottom.set(xlabel="time (min)", ylabel="flash", yticks=[])
        bottom.legend(loc="center left", bbox_to_anchor=(1, 0.5))
