"""Each workload times the public call, checks its answer, and yields rows for the table."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

import fsptorch as ft
from fsptorch.planning.designs import Bench
from fsptorch.planning.strategies import scattered
from scripts.benchmarks import (
    baselines,
    calls,
    fits,
    gradients,
    large,
    machine,
    odes,
    peers,
    systems,
)
from scripts.benchmarks.reporters import Reporters
from scripts.benchmarks.rows import Row, timed
from tests import ruess
from tests.catalogue import telegraph, total_error

_MEMORY = 2.0  # GiB, for the toggle study.


def speed_up(name: str, ratio: float, target: float, error: float, detail: str) -> Row:
    """A row for a speed-up, which counts only if the answer keeps the promise."""
    reached = ratio >= target and error < baselines.PROMISE
    return Row(name, f"{ratio:.3g}×", f"{target:g}×", reached, f"{detail}; error {error:.0e}")


def one_fim(
    name: str,
    system: systems.System,
    experiment: ft.Experiment,
    target: float,
    repeats: int,
    dopri5: bool = False,
) -> Row:
    """One Fisher matrix, with the two sides interleaved, at slightly new values each time."""
    model = system.build()
    centre = np.array(list(model.parameters.values()))
    setting, _ = baselines.calibrate(system.job(centre, [experiment]), system.roomy)

    def ours(theta: np.ndarray) -> torch.Tensor:
        return ft.fisher(
            system.build(), experiment, dict(zip(model.parameters, theta, strict=True))
        )

    ours(centre)
    seconds, random = [], np.random.default_rng(0)
    for _ in range(repeats):
        theta = centre * np.exp(0.01 * random.standard_normal(len(centre)))
        job = system.job(theta, [experiment])
        own, fim = timed(partial(ours, theta))
        seconds.append((own, timed(partial(baselines.fims, job, setting))[0]))
    truth = baselines.converged(job, system.roomy) * experiment.cells[0]
    own, scipy = (median(side) for side in zip(*seconds, strict=True))
    detail = f"{own * 1e3:.0f} ms; SciPy {scipy:.2f} s ({setting})"
    if dopri5:
        taken, _ = timed(partial(baselines.fims, job, replace(setting, method="dopri5")))
        detail += f"; dopri5 {taken:.1f} s"
    ratio = median(other / own for own, other in seconds)
    return speed_up(name, ratio, target, baselines.error(fim[None].numpy(), truth), detail)


def toggle_fim() -> Iterator[Row]:
    """Design (2, 3, 9) at the true parameters, from x = 6, y = 30."""
    study = systems.toggle_study()
    experiment = study.designs[study.designs.settings.index({"beta": 2, "dt": 3, "uv": 9})]
    model = study.model.replace(initial={"x": 6, "y": 30})
    yield one_fim("toggle-fim", systems.toggle(model), experiment, 30, 9, dopri5=True)


def fims(
    name: str, models: dict[str, tuple[systems.System, ft.Experiment]], target: float
) -> Iterator[Row]:
    """One Fisher matrix of each, building the `Model` included."""
    for model, (system, experiment) in models.items():
        yield one_fim(f"{name}: {model}", system, experiment, target, 5)


def toggle_study(samples: int = 100, solves: int = 3) -> Iterator[Row]:
    """All 672 designs on 100 samples. SciPy is timed on a random few of its 5,600 solves."""
    study = systems.toggle_study()
    run = _child(f"rank_toggle({samples}, 1)")
    peak, detail = run["peak"], f"{run['seconds']:.0f} s"
    yield Row("toggle-study memory", f"{peak:.2f} GiB", f"{_MEMORY:g} GiB", peak < _MEMORY, detail)
    system, theta = systems.toggle(study.model), study.prior.sample(samples)
    protocols = systems.by_protocol(study.designs)

    seconds, errors, random = [], [], np.random.default_rng(0)
    for _ in range(solves):
        sample, designs = random.integers(samples), random.choice(protocols)
        values = {name: float(theta[name][sample]) for name in study.model.parameters}
        own = [study.designs[i] for i in designs]
        job = system.job(np.array(list(values.values())), own)
        finer = ft.fisher(study.model, own, values, method=ft.FSP(1e-9)).numpy() / own[0].cells[0]
        setting, truth = baselines.calibrate(job, system.roomy, known=finer)
        seconds.append(timed(partial(baselines.fims, job, setting))[0])
        print(f"  SciPy: {seconds[-1]:.1f} s ({setting})", file=sys.stderr, flush=True)
        fims = ft.fisher(study.model, study.designs, values)[designs].numpy()
        errors.append(baselines.error(fims, truth * study.designs[0].cells[0]))
    scipy = np.mean(seconds) * samples * len(protocols)
    each = ", ".join(f"{s:.1f}" for s in seconds)
    detail = f"{run['seconds']:.0f} s; SciPy {scipy / 3600:.1f} h, scaled from solves of {each} s"
    yield speed_up("toggle-study", scipy / run["seconds"], 100, max(errors), detail)


def bursting(name: str, alpha: float, samples: int = 1000, solves: int = 8) -> Iterator[Row]:
    """50 periods on samples within twofold. SciPy is timed on a random few of them."""
    model = telegraph(k_on=0.05 * alpha, k_off=0.15 * alpha)
    theta = ft.Prior({n: ft.lognormal(value, 2) for n, value in model.parameters.items()}).sample(
        samples
    )
    periods = 25 * np.logspace(-3, 1.5, 50)
    designs = [ft.Experiment(dt * np.arange(1, 5), 1, ["RNA"]) for dt in periods]
    ft.fisher(model, designs)
    own, fims = timed(partial(ft.fisher, model, designs, theta))
    seconds, errors = [], []
    for sample in np.random.default_rng(0).choice(samples, solves):
        values = np.array([float(column[sample]) for column in theta.values()])
        job = systems.telegraph_job(values, designs)
        setting, truth = baselines.calibrate(job, (2, int(60 + 2.5 * values[2] / values[3])))
        seconds.append(timed(partial(baselines.fims, job, setting))[0])
        errors.append(baselines.error(fims[sample].numpy(), truth))
    scipy = np.mean(seconds) * samples
    detail = f"{own:.1f} s; SciPy {scipy:.0f} s, scaled from {solves} solves (the last {setting})"
    yield speed_up(name, scipy / own, 30, max(errors), detail)


def small() -> Iterator[Row]:
    """One telegraph solve, without sensitivities."""
    centre, experiment = np.array([0.05, 0.1, 5, 0.5]), ft.Experiment([300])
    model, random, seconds = telegraph(), np.random.default_rng(0), []

    def theirs(job: baselines.Job, setting: baselines.Setting, deadline: float) -> np.ndarray:
        return baselines.snapshots(baselines.without_sensitivities(job), setting, deadline)[
            300
        ].sum(1)

    def ours(theta: np.ndarray) -> np.ndarray:
        values = dict(zip(model.parameters, theta, strict=True))
        return ft.solve(model, experiment, values).marginal("RNA").numpy()

    job = systems.telegraph_job(centre, [experiment])
    setting, _ = baselines.calibrate(job, (2, 70), theirs, lambda a, b: total_error(a, b) / 1e-6)
    ours(centre)
    for _ in range(31):
        theta = centre * np.exp(0.01 * random.standard_normal(4))
        job = systems.telegraph_job(theta, [experiment])
        own, found = timed(partial(ours, theta))
        seconds.append((own, timed(partial(theirs, job, setting, np.inf))[0]))
    error = total_error(found, baselines.converged(job, (2, 70), theirs))
    own, scipy = (median(side) * 1e3 for side in zip(*seconds, strict=True))
    detail = f"{own:.1f} ms; SciPy {scipy:.1f} ms ({setting}); error {error:.0e}"
    yield Row("small", f"{scipy / own:.3g}×", "2×", scipy / own >= 2 and error < 1e-6, detail)


def dual_reporter(samples: int = 1000, solves: int = 40) -> Iterator[Row]:
    """The unplanned dual-reporter experiment over a prior, deriving the equations included."""
    theta = ft.Prior({n: ft.lognormal(ruess.GENE.parameters[n], 2) for n in ruess.FREE}).sample(
        samples
    )
    times, rows = np.arange(30, 301, 30), torch.stack(list(theta.values()), 1).numpy()
    experiment, hand = ft.Experiment(times, 1, ["P_1", "P_2"]), Reporters(2)

    def ours(theta: Any) -> torch.Tensor:
        model = ft.dual_reporter(ruess.GENE)
        return ft.fisher(model, experiment, theta, free=ruess.FREE, method=ft.SampleMoments())

    def theirs(method: str, tolerance: float) -> np.ndarray:
        return np.array(
            [
                hand.information(hand.path(row, times, [], method, tolerance))
                for row in rows[:solves]
            ]
        )

    ft.fisher(
        telegraph(), ft.Experiment([1], 1, ["RNA"]), method=ft.Gaussian()
    )  # Loads the kernels.
    first = timed(partial(ours, None))[0]
    yield Row("dual: derivation", f"{first:.2f} s", "2 s", first < 2, "with one Fisher matrix")
    truth, settings = theirs("expm", 0), [("expm", 0.0), ("expm_multiply", 0.0)]
    for method in "RK23", "RK45":
        tolerances = (
            t
            for t in 10.0 ** -np.arange(3, 12)
            if baselines.error(theirs(method, t), truth) < baselines.PROMISE
        )
        settings.append((method, next(tolerances)))
    best = min(settings, key=lambda setting: timed(partial(theirs, *setting))[0])
    runs = [
        (timed(partial(ours, theta)), timed(partial(theirs, *best))[0] * samples / solves)
        for _ in range(3)
    ]
    own, scipy = median(run[0][0] for run in runs), median(run[1] for run in runs)
    detail = f"{own:.2f} s; SciPy {scipy:.1f} s, scaled from {solves} solves by {best[0]}"
    yield speed_up(
        "dual-reporter",
        scipy / own,
        30,
        baselines.error(runs[0][0][1][:solves].numpy(), truth),
        detail,
    )


def switch_search() -> Iterator[Row]:
    """Designs scored per second in a whole search, against `expm_frechet` for each design."""
    lab = partial(ft.Lab, 300, inputs={"g": ft.Switch()}, step=1, cells=1)
    theta = np.array([ruess.GENE.parameters[name] for name in ruess.FREE])
    options = {"criterion": ft.Ds(["mu_a"]), "free": ruess.FREE, "method": ft.SampleMoments()}
    for name, model, observe in ("single", ruess.GENE, ["P"]), ("dual", ruess.DUAL, ["P_1", "P_2"]):
        search, hand = partial(ft.search, model, lab(observe), **options), Reporters(len(observe))
        search(steps=1)
        own, found = timed(partial(search, steps=600, seed=1))
        bench = Bench(lab(observe), model)
        # The baseline gets the winner, and designs such as the chains begin with.
        pool = scattered(bench, 10, (0,))
        designs = [
            *found.experiments,
            *(bench.experiments(pool[[n]], np.ones(10))[0] for n in range(10)),
        ]
        began = time.perf_counter()
        paths = [hand.path(theta, e.times, e.inputs["g"].times, "expm", 0) for e in designs]
        scipy = (time.perf_counter() - began) / len(designs)
        error = baselines.error(found.information.numpy(), hand.information(paths[0])[None])
        detail = f"{found.scored / own:,.0f} a second; SciPy {1 / scipy:.1f}"
        yield speed_up(f"switch-search: {name}", scipy * found.scored / own, 500, error, detail)


def toggle_search(seconds: float = 200) -> Iterator[Row]:
    """A free UV pattern against the best of the grid, with its cells, samples and horizon."""
    study = systems.toggle_study()
    uv = ft.Switch([0, 4, 6, 9, 14], switches=6)
    lab = ft.Lab(3600 * 19.5, ["x", "y"], {"UV": uv}, step=1800, samples=3, cells=100)
    found = ft.search(
        study.model,
        lab,
        study.prior,
        criterion=ft.E(),
        samples=4,
        seconds=seconds,
        strategy=ft.Annealing(4),
    )
    grid = study.designs[study.designs.settings.index({"beta": 2, "dt": 3, "uv": 9})]
    ratio = found.score / float(ft.E()(ft.fisher(study.model, grid, found.theta)).mean())
    yield Row(
        "toggle-search",
        f"{ratio:.2f}×",
        "1×",
        ratio > 1,
        f"on fresh samples: {found.experiments[0]}",
    )


def threads(samples: int = 16) -> Iterator[Row]:
    """The toggle study on two threads against one."""
    one, two = (_child(f"rank_toggle({samples}, {count})")["seconds"] for count in (1, 2))
    detail = f"{samples} samples: {one:.1f} s on one, {two:.1f} s on two"
    yield Row("threads", f"{one / two:.2f}×", "1.7×", one / two >= 1.7, detail)


def scaling() -> Iterator[Row]:
    """Ten times the samples, in time and in the process's peak memory."""
    few, many = (_child(f"sweep_bursting({samples})") for samples in (1000, 10_000))
    ratio, detail = many["seconds"] / few["seconds"], f"{few['seconds']:.1f} s for 1,000 samples"
    yield Row("scaling: time", f"{ratio:.1f}×", "11×", ratio <= 11, detail)
    ratio, detail = many["peak"] / few["peak"], f"{few['peak']:.2f} GiB for 1,000 samples"
    yield Row("scaling: memory", f"{ratio:.2f}×", "1.1×", ratio <= 1.1, detail)


def start_up() -> Iterator[Row]:
    """The command's help, and the first Fisher matrix in a new process."""
    command = [os.path.join(os.path.dirname(sys.executable), "fsptorch"), "--help"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    seconds = median(timed(run)[0] for _ in range(5))
    yield Row("start-up: --help", f"{seconds:.2f} s", "0.5 s", seconds <= 0.5, "")
    _child("first_fim()")  # Fills the kernel cache.
    seconds = median(_child("first_fim()")["seconds"] for _ in range(5))
    yield Row("start-up: first FIM", f"{seconds:.2f} s", "2 s", seconds <= 2, "beyond import torch")


def _child(call: str) -> dict[str, float]:
    """Run a function of `fresh` in a new process."""
    code = f"from scripts.benchmarks import fresh; fresh.{call}"
    done = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


WORKLOADS = {
    "toggle-fim": toggle_fim,
    "untuned": partial(fims, "untuned", systems.UNTUNED, 20),
    "tuned": partial(fims, "tuned", systems.TUNED, 20),
    "sizes": partial(fims, "sizes", systems.SIZES, 1),
    "gradients": gradients.gradients,
    "calls": calls.calls,
    "commands": calls.commands,
    "inner-loop": machine.inner_loop,
    "toggle-study": toggle_study,
    "bursting-sweep": partial(bursting, "bursting-sweep", 1),
    "bursting-stiff": partial(bursting, "bursting-stiff", 1000),
    "small": small,
    "dual-reporter": dual_reporter,
    "switch-search": switch_search,
    "toggle-search": toggle_search,
    "stl1-likelihood": fits.stl1_likelihood,
    "stl1-gradient": fits.stl1_gradient,
    "fits": fits.fits,
    "odes": odes.odes,
    "table": fits.table,
    "simulation": peers.simulation,
    "large": large.large,
    "large-threads": large.on_two_threads,
    "threads": threads,
    "scaling": scaling,
    "start-up": start_up,
}
