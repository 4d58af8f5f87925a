"""Systems whose distributions are known without the solver. Every method is held against them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm
from scipy.special import comb, gammaln

import fsptorch as ft


@dataclass(frozen=True)
class Exact:
    """`law(t, **parameters)` is the distribution of what is observed, and takes complex values."""

    model: ft.Model
    experiment: ft.Experiment
    law: Callable

    def distributions(self, **changes):
        values = {**self.model.parameters, **changes}
        return np.array([self.law(t, **values) for t in self.experiment.times])

    def information(self):
        """On the log scale, with derivatives by complex step."""
        times = len(self.experiment.times)
        p = self.distributions().real.reshape(times, -1)
        steps = [{name: v * (1 + 1e-20j)} for name, v in self.model.parameters.items()]
        s = np.array([self.distributions(**step).imag.reshape(times, -1) * 1e20 for step in steps])
        weight = np.array(self.experiment.cells)[:, None] / np.where(p > 1e-200, p, np.inf)
        return np.einsum("itx,jtx,tx->ij", s, s, weight)

    def errors(self, method=None, **options):
        """The error in the distribution and in the Fisher matrix, each over the promised one."""
        solution = ft.solve(self.model, self.experiment, method=method, **options)
        found = solution.marginal(*self.experiment.observe).cpu().numpy()
        fim = ft.fisher(self.model, self.experiment, method=method, **options).cpu().numpy()
        return total_error(found, self.distributions()) / 1e-6, fim_error(
            fim, self.information()
        ) / 1e-4


def total_error(found, exact):
    """The largest L1 distance between distributions, (time, count, ...), of any lengths."""
    shape = np.maximum(found.shape, exact.shape)
    a, b = (np.pad(p, [(0, n) for n in shape - p.shape]) for p in (found, exact))
    return np.abs(a - b).reshape(len(a), -1).sum(1).max()


def fim_error(found, exact):
    """The largest relative error along a direction that holds 1e-8 of the largest eigenvalue."""
    values, vectors = np.linalg.eigh(np.asarray(exact))
    strong = values > 1e-8 * values[-1]
    basis = vectors[:, strong] / np.sqrt(values[strong])
    return np.abs(np.linalg.eigvalsh(basis.T @ np.asarray(found) @ basis) - 1).max()


def poisson(mean, size=120):
    n = np.arange(size)
    return np.exp(n * np.log(mean) - mean - gammaln(n + 1))


def binomial(total, p):
    n = np.arange(total + 1)
    return comb(total, n) * p**n * (1 - p) ** (total - n)


def birth_death(k=10.0, g=1.0, **options):
    return ft.Model([" -> RNA; k", "RNA -> ; g * RNA"], {"k": k, "g": g}, **options)


def immigration(k=10.0, **options):
    return ft.Model([" -> X; k", "X -> ; g * X"], {"k": k, "g": 1.0}, **options)


def telegraph(**values):
    reactions = [
        "G_off -> G_on; k_on * G_off",
        "G_on -> G_off; k_off * G_on",
        "G_on -> G_on + RNA; k_r * G_on",
        "RNA -> ; gamma * RNA",
    ]
    defaults = {"k_on": 0.05, "k_off": 0.15, "k_r": 5.0, "gamma": 0.05}
    return ft.Model(reactions, defaults | values, initial={"G_off": 1})


def _pulse_mean(t, k, g):
    return k / g * (np.exp(-g * max(t - 1.5, 0)) - np.exp(-g * (t - 1)))


def _export_means(t, k, e, g):
    nuclear = k / e * (1 - np.exp(-e * t))
    return nuclear, k / g * (1 - np.exp(-g * t)) - k * (np.exp(-e * t) - np.exp(-g * t)) / (g - e)


def _dimers(t, a, b):
    dimers = np.arange(7)
    join, split = a * (12 - 2 * dimers) * (11 - 2 * dimers) / 2, b * dimers
    matrix = np.diag(join[:-1], -1) + np.diag(split[1:], 1) - np.diag(join + split)
    return expm(matrix * t)[:, 0]


def _bursts(t, k_on, k_off, k_r, gamma):
    n, on = np.arange(60), np.diag([0, 1])
    decay, birth = np.diag(n[1:], 1) - np.diag(n), np.eye(60, k=-1) - np.eye(60)
    switch = np.array([[-k_on, k_off], [k_on, -k_off]])
    matrix = (
        np.kron(switch, np.eye(60)) + np.kron(on, k_r * birth) + np.kron(np.eye(2), gamma * decay)
    )
    return expm(matrix * t)[:, 0].reshape(2, 60).sum(0)


def _late_mean(t, k, g, s):
    return k / g * (1 - np.exp(-g * (t - s)))


def _relay_mean(t, a, d, g):
    """From Y' = a - d Y and X' = Y - g X."""
    return _export_means(t, a, d, g)[1] / d


def _negative_binomial(shape, b):
    n = np.arange(200)
    return np.cumprod(np.append((1 + b) ** -shape, (shape + n) / (n + 1) * b / (1 + b)))


_EXPORT = ft.Model(
    [" -> nuc; k", "nuc -> cyto; e * nuc", "cyto -> ; g * cyto"], {"k": 3, "e": 1.3, "g": 0.6}
)

CATALOGUE = {
    "birth and death": Exact(
        birth_death(),
        ft.Experiment([0.5, 2, 7], [100, 200, 50], ["RNA"]),
        lambda t, k, g: poisson(k / g * (1 - np.exp(-g * t))),
    ),
    "rare counts": Exact(
        birth_death(k=1e-4),
        ft.Experiment([0.01, 1], 1, ["RNA"]),
        lambda t, k, g: poisson(-k / g * np.expm1(-g * t)),
    ),
    "decay": Exact(
        ft.Model(["X -> ; g * X"], {"g": 0.3}, initial={"X": 40}),
        ft.Experiment([1, 10], 10, ["X"]),
        lambda t, g: binomial(40, np.exp(-g * t)),
    ),
    "pulse": Exact(
        ft.Model([" -> X; k * u", "X -> ; g * X"], {"k": 40, "g": 0.4}, inputs={"u": 0}),
        ft.Experiment([1.25, 3, 12], 10, ["X"], {"u": ft.Steps({1: 1, 1.5: 0})}),
        lambda t, k, g: poisson(_pulse_mean(t, k, g)),
    ),
    "export, jointly": Exact(
        _EXPORT,
        ft.Experiment([0.7, 3], 10, ["nuc", "cyto"]),
        lambda t, **v: np.outer(*(poisson(mean, 50) for mean in _export_means(t, **v))),
    ),
    "export, in total": Exact(
        _EXPORT,
        ft.Experiment([0.5, 1.5, 4], 10, ["nuc + cyto"]),
        lambda t, **v: poisson(sum(_export_means(t, **v))),
    ),
    "long tail": Exact(
        ft.Model(["X -> 2 X; r * X"], {"r": 1}, initial={"X": 1}),
        ft.Experiment([1.5], 1, ["X"]),
        lambda t, r: np.append(0, np.exp(-r * t) * (1 - np.exp(-r * t)) ** np.arange(400)),
    ),
    "dimers": Exact(
        ft.Model(
            ["2 M -> D; a * M * (M - 1) / 2", "D -> 2 M; b * D"],
            {"a": 0.2, "b": 0.7},
            initial={"M": 12},
        ),
        ft.Experiment([0.2, 2], 10, ["D"]),
        _dimers,
    ),
    "bursts": Exact(
        telegraph(k_on=0.4, k_off=0.7, k_r=6, gamma=0.5),
        ft.Experiment([1, 3, 8], 10, ["RNA"]),
        _bursts,
    ),
    "periodic rate": Exact(
        ft.Model([" -> X; k * (1 + sin(w * t))", "X -> ; g * X"], {"k": 3, "w": 2, "g": 0.7}),
        ft.Experiment([0.5, 1.2, 2], 10, ["X"]),
        lambda t, k, w, g: poisson(
            _late_mean(t, k, g, 0)
            + k * (g * np.sin(w * t) - w * np.cos(w * t) + w * np.exp(-g * t)) / (g**2 + w**2)
        ),
    ),
    "free delay": Exact(
        ft.Model([" -> X; k * (t > s)", "X -> ; g * X"], {"k": 4, "g": 0.7, "s": 0.6}),
        ft.Experiment([0.8, 1.2, 2], 10, ["X"]),
        lambda t, **v: poisson(_late_mean(t, **v)),
    ),
    "upstream ode": Exact(
        ft.Model(
            [" -> X; Y", "X -> ; g * X"], {"a": 5, "d": 1.5, "g": 0.6}, odes={"Y": "a - d * Y"}
        ),
        ft.Experiment([0.4, 1, 2], 10, ["X"]),
        lambda t, **v: poisson(_relay_mean(t, **v)),
    ),
    "geometric bursts at rest": Exact(
        ft.Model(
            [" -> geometric(b) X; k", "X -> ; X"], {"k": 1.5, "b": 0.8}, initial=ft.Stationary()
        ),
        ft.Experiment([0, 0.3], 10, ["X"]),
        lambda t, k, b: _negative_binomial(k, b),
    ),
}
