"""The gradient of a mean, beside SciPy's forward sensitivities."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
import torch

import fsptorch as ft
from scripts.benchmarks import baselines, systems
from scripts.benchmarks.rows import Row, timed

_CASES = ["10 states", "1 species", "30 parameters", "2 species, stiff", "4 species"]
_CASES += ["bursts of 20", "a smooth signal", "100 pulses"]


def _theirs(job: baselines.Job, setting: baselines.Setting, deadline: float = np.inf) -> np.ndarray:
    found = baselines.snapshots(job, setting, deadline)
    counts = np.indices(setting.box)[job.observed[-1]].ravel()
    return sum(found[t][1:].reshape(len(job.theta), -1) @ counts for t in job.designs[0])


def _ours(model: ft.Model, experiment: ft.Experiment, theta: np.ndarray) -> np.ndarray:
    logs = torch.tensor(np.log(theta), requires_grad=True)
    solution = ft.solve(model, experiment, dict(zip(model.parameters, logs.exp(), strict=True)))
    return torch.autograd.grad(solution.mean([*experiment.observe][-1]).sum(), logs)[0].numpy()


def _excess(found: np.ndarray, truth: np.ndarray) -> float:
    return np.abs(found - truth).max() / np.abs(truth).max() / baselines.PROMISE


def gradients() -> Iterator[Row]:
    """Of the last observed species' mean, summed over the times, in every ln θ."""
    cases = {name: systems.SIZES[name] for name in _CASES} | {"enzyme": systems.UNTUNED["enzyme"]}
    for name, (system, experiment) in cases.items():
        model, seconds = system.build(), []
        theta = np.array(list(model.parameters.values()))
        job = system.job(theta, [experiment])
        setting, truth = baselines.calibrate(job, system.roomy, _theirs, _excess)
        excess = _excess(_ours(model, experiment, theta), truth)
        for turn in range(1, 6):
            own = theta * (1 + 1e-3 * turn)
            sides = (
                partial(_ours, model, experiment, own),
                partial(_theirs, system.job(own, [experiment]), setting),
            )
            seconds.append([timed(side)[0] * 1e3 for side in sides])
        ours, scipy = (median(side) for side in zip(*seconds, strict=True))
        detail = (
            f"{ours:.0f} ms; SciPy {scipy:.0f} ms ({setting}); {excess:.0e} of the error allowed"
        )
        yield Row(
            f"gradients: {name}", f"{scipy / ours:.3g}×", "1×", scipy >= ours and excess < 1, detail
        )
