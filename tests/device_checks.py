"""One call of each feature, given a device and a kernel. Devices must agree on the results."""

from functools import partial

import numpy as np
import torch

import fsptorch as ft
from tests.catalogue import telegraph

INDUCED = ft.Model(
    [" -> N; k * u", "N -> C; e * N", "C -> ; g * C"], {"k": 2, "e": 1, "g": 0.7}, inputs={"u": 0.2}
)
DESIGNS = ft.Grid(
    lambda off, dt: ft.Experiment(
        [dt, 2 * dt, 3 * dt], 50, ["C"], {"u": ft.Steps({0.5: 1, off: 0})}
    ),
    off=[1, 2],
    dt=[0.7, 1.5],
)
K = {"k": np.array([0.5, 3.0])}


def _on(device, integrator):
    return {"device": device, "method": ft.FSP(integrator=integrator)}


def _solve(device, kernel):
    solution = ft.solve(INDUCED, DESIGNS[0], K, **_on(device, ft.Automatic(kernel)))
    return torch.stack(
        [solution.mean("N + C"), solution.variance("C"), solution.marginal("N")[..., 1]]
    )


def _stiff(device, kernel):
    model, experiment = telegraph(k_on=50, k_off=150, k_r=1), ft.Experiment([5, 30], 1, ["RNA"])
    return ft.fisher(
        model, experiment, free=["k_r", "gamma"], **_on(device, ft.ShiftInvert(kernel))
    )


def _runge_kutta(device, _):
    return ft.solve(INDUCED, DESIGNS[0], K, **_on(device, ft.Torchdiffeq())).mean("C")


def _generator(device, kernel):
    exported = ft.generator(INDUCED, DESIGNS[0], K, **_on(device, ft.Automatic(kernel)))
    return exported.matrix.to_dense() @ exported.start[0] @ exported.states.double()


def _rank(device, kernel):
    ranking = ft.rank(
        INDUCED,
        DESIGNS,
        {"k": ft.lognormal(2, 2)},
        samples=4,
        log=False,
        earlier=[DESIGNS[0], np.eye(3)],
        add_prior=True,
        **_on(device, ft.Automatic(kernel)),
    )
    pair = ranking.by(ft.Ds(["k", "e"], average=0.3)).choose(2)
    figures = [pair.score, pair.gain, pair.after["g"].median, len(pair.unlearnable)]
    return torch.cat([ranking.scores, ranking.errors, ranking.scores.new_tensor(figures)])


def _varying(integrator, device, kernel):
    model = ft.Model(
        [" -> X; k * u * Y * (t > s)", "X -> ; X"],
        {"k": 3, "s": 0.2},
        inputs={"u": 0},
        odes={"Y": "1 - Y"},
    )
    experiment = ft.Experiment([0.5, 1], 1, ["X"], {"u": ft.Ramp({0: 1, 0.7: 2})})
    return ft.fisher(model, experiment, **_on(device, integrator(kernel)))


def _bursts_at_rest(device, kernel):
    model = ft.Model(
        [" -> geometric(b) X; k", "X -> ; X"], {"k": 1, "b": 0.3}, initial=ft.Stationary()
    )
    return ft.fisher(model, ft.Experiment([0.1], 1, ["X"]), K, **_on(device, ft.Automatic(kernel)))


def _gradient(device, kernel):
    given = torch.tensor([1.0, 0.6, 1.5], dtype=torch.float64, device=device, requires_grad=True)
    k, off, time = given
    experiment = ft.Experiment([time], 5, ["N"], {"u": ft.Steps([(0.2, 1), (off, 0.1)])})
    information = ft.fisher(
        INDUCED, experiment, {"k": k}, free=["k"], **_on(device, ft.Automatic(kernel))
    )
    return torch.autograd.grad(information.sum(), given)[0]


def _moments(method, reactions, device, kernel):
    laws = {"a": ft.CIR("k", "v", 0.5)}
    model = ft.Model(
        reactions, {"k": 2, "v": 0.4}, inputs={"u": 0.2}, extrinsic=laws, initial=ft.Stationary()
    )
    k = torch.tensor([2.0, 3.0], dtype=torch.float64, device=device, requires_grad=True)
    experiment = ft.Experiment([0.3, 0.9], 1, ["C"], {"u": ft.Steps({0: 1, 0.5: 0.1})})
    information = ft.fisher(
        model, experiment, {"k": k}, method=method(kernel=kernel), device=device
    )
    return torch.cat([information.detach().flatten(), *torch.autograd.grad(information.sum(), k)])


def _mixture(device, kernel):
    model = ft.Model([" -> X; a", "X -> ; X"], {"v": 0.1}, extrinsic={"a": ft.Static(1, "v")})
    options = _on(device, ft.Automatic(kernel))
    experiment = ft.Experiment([0.5], 1, ["X"])
    return ft.solve(model, experiment, **options).variance("X") + ft.fisher(
        model, experiment, **options
    )


def _search(device, kernel):
    lab = ft.Lab(3, ["C"], {"u": ft.Switch(switches=2)}, step=1, samples=3, budget=100)
    options = {"method": ft.SampleMoments(kernel=kernel), "device": device, "free": ["k", "e"]}
    return ft.search(INDUCED, lab, K, strategy=ft.Annealing(8), steps=5, **options).information


SEEN = ft.Experiment(
    [0.7, 2], 40, {"N": ft.Binomial("g"), "C": ft.Fluorescence("e", 1, 2)}, {"u": ft.Steps({0: 1})}
)


def _detectors(device, kernel):
    both = ft.FSP(integrator=ft.Automatic(kernel)), ft.SampleMoments(kernel=kernel)
    return torch.stack([ft.fisher(INDUCED, SEEN, method=m, device=device) for m in both])


def _likelihood(device, kernel):
    k = torch.tensor([2.0, 3.0], dtype=torch.float64, device=device, requires_grad=True)
    data = ft.simulate(INDUCED, SEEN, method=ft.Gillespie(), device=device)
    both = ft.FSP(integrator=ft.Automatic(kernel)), ft.SampleMoments(kernel=kernel)
    total = sum(ft.log_likelihood(INDUCED, data, {"k": k}, method=m) for m in both)
    return torch.cat([total.detach(), *torch.autograd.grad(total.sum(), k)])


def _fit(device, kernel):
    data = ft.simulate(INDUCED, DESIGNS[0], method=ft.Gillespie(), device=device)
    found = ft.fit(INDUCED, data, free=["k"], starts=1, **_on(device, ft.Automatic(kernel)))
    misfit = ft.check_fit(found).matches[0].misfit
    return torch.stack([found.theta["k"], found.covariance[0, 0], found.theta["k"] * misfit])


def _snapshots(device, kernel):
    both = ft.FSP(integrator=ft.Automatic(kernel)), ft.SampleMoments(kernel=kernel)
    drawn = [ft.simulate(INDUCED, DESIGNS[0], method=m, device=device) for m in both]
    means = [sample.values.mean() for cells in drawn for sample in cells.samples]
    return torch.tensor(means, dtype=torch.float64, device=device)


FEATURES = {
    "solve": _solve,
    "fisher": lambda device, kernel: ft.fisher(
        INDUCED, DESIGNS, K, **_on(device, ft.Automatic(kernel))
    ),
    "stiff": _stiff,
    "torchdiffeq": _runge_kutta,
    "generator": _generator,
    "rank": _rank,
    "magnus": partial(_varying, ft.Chebyshev),
    "radau": partial(_varying, ft.ShiftInvert),
    "bursts at rest": _bursts_at_rest,
    "gradient": _gradient,
    "cumulants": partial(_moments, ft.SampleMoments, [" -> C; a * u", "C -> ; C"]),
    "dense": partial(_moments, ft.Gaussian, [" -> N; 1e3 * a * u", "N -> C; 1e4 * N", "C -> ; C"]),
    "closure": partial(
        _moments,
        partial(ft.Gaussian, closure="lognormal"),
        [" -> C; 9 * a * u", "C -> ; 4 * C + C^2"],
    ),
    "mixture": _mixture,
    "search": _search,
    "detectors": _detectors,
    "likelihood": _likelihood,
    "fit": _fit,
    "snapshots": _snapshots,
}
