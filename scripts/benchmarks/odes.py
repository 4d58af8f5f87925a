"""Nonlinear moments and upstream ODEs, beside the same equations by hand in SciPy.

SciPy gets all samples as one vectorised system, which is far faster than a loop over them.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy.integrate import odeint, solve_ivp

import fsptorch as ft
from scripts.benchmarks import baselines
from scripts.benchmarks.rows import Row, timed

_STEP = 1e-30  # Of the complex step.
_TIMES = [0.5, 2.0, 6.0]
_SALT = [(0.0, 5.0, 1.0), (5.0, 20.0, 0.0), (20.0, 25.0, 1.0), (25.0, 40.0, 0.0)]
_READINGS = [10.0, 22.0, 40.0]


@dataclass(frozen=True)
class Setting:
    """The solver, its tolerance, and for the FSP the number of states."""

    method: str
    tolerance: float
    box: int = 0

    def __str__(self) -> str:
        return f"{self.method} at {self.tolerance:.0e}" + f", box {self.box}" * bool(self.box)

    def path(
        self, slope: Callable, start: np.ndarray, times: Sequence[float], unit: np.ndarray | float
    ) -> np.ndarray:
        """The unknowns at each time but the first. Below `unit`, errors are absolute."""
        tolerances = {"rtol": self.tolerance, "atol": self.tolerance * unit}
        if self.method == "LSODA":
            return odeint(slope, start, times, tfirst=True, mxstep=10**5, **tolerances)[1:]
        span = times[0], times[-1]
        return solve_ivp(slope, span, start, self.method, times[1:], **tolerances).y.T


def _toggle(state: Sequence, theta: Sequence) -> list:
    """The LNA: the means, then the covariances."""
    (x, y, xx, xy, yy), (k, n, a, g) = state, theta
    y = y + 1e-30
    hill = (y / 20) ** n
    free_x, free_y = 1 / (1 + hill), 1 / (1 + a * x * x)
    make_x, make_y, lose_y = 5 + k * free_x, 3 + 40 * free_y, g * y
    by_y, by_x = -k * n * hill / y * free_x * free_x, -80 * a * x * free_y * free_y
    return [
        make_x - x,
        make_y - lose_y,
        2 * (by_y * xy - xx) + make_x + x,
        by_y * yy + by_x * xx - (1 + g) * xy,
        2 * (by_x * xy - g * yy) + make_y + lose_y,
    ]


def _antisense(state: Sequence, theta: Sequence) -> list:
    """The same under the normal closure."""
    (x, y, xx, xy, yy), (k, q, a, g) = state, theta
    pairs, lose_x = a * (x * y + xy), g * x
    with_x, with_y = a * (y * xx + x * xy), a * (y * xy + x * yy)
    return [
        k - lose_x - pairs,
        q - y - pairs,
        k + lose_x + pairs - 2 * (g * xx + with_x),
        pairs - with_x - with_y - (1 + g) * xy,
        q + y + pairs - 2 * (yy + with_y),
    ]


def _moments(equations: Callable, theta: np.ndarray, fisher: bool, setting: Setting) -> np.ndarray:
    """Each sample's Fisher matrix, or its means and deviations. Theta is (parameter, sample)."""
    count, samples = theta.shape
    if not fisher:
        shape, values = ((5, samples), list(theta)) if samples > 1 else (5, theta[:, 0].tolist())

        def plain(_: float, y: np.ndarray) -> np.ndarray | list:
            if samples == 1:  # Python's own numbers are the fastest.
                return equations(y.tolist(), values)
            return np.concatenate(equations(y.reshape(shape), values))

        path = setting.path(plain, np.zeros(5 * samples), [0, *_TIMES], 1.0)
        x, y, xx, _, yy = path.reshape(-1, 5, samples).transpose(1, 2, 0)
        return np.stack([x, y, np.sqrt(xx), np.sqrt(yy)], 1)
    moved = list((theta[:, None] * (1 + _STEP * 1j * np.eye(count)[..., None])).reshape(count, -1))

    def slope(_: float, y: np.ndarray) -> np.ndarray:
        return np.concatenate(equations(y.view(complex).reshape(5, -1), moved)).view(float)

    unit = np.tile([1, _STEP], 5 * count * samples)
    path = np.ascontiguousarray(setting.path(slope, 0 * unit, [0, *_TIMES], unit))
    z = path.view(complex).reshape(-1, 5, count, samples).transpose(3, 0, 2, 1)
    square = [[2, 3], [3, 4]]
    inverse, slopes = np.linalg.inv(z[:, :, 0].real[..., square]), z.imag / _STEP
    means, shares = slopes[..., :2], inverse[:, :, None] @ slopes[..., square]
    spread = np.einsum("stiab,stjba->sij", shares, shares) / 2
    return (means @ inverse @ means.swapaxes(2, 3)).sum(1) + spread


def _kinase(theta: np.ndarray, fisher: bool, setting: Setting) -> np.ndarray:
    """Each sample's Fisher matrix, or its distributions. Row 0 is the kinase, and the rest p."""
    basal, k, g, on, off = theta
    shape = 1 + len(theta) * fisher, 1 + setting.box, theta.shape[1]
    decay = np.arange(1, setting.box)[:, None] * g

    def slope(_: float, y: np.ndarray, salt: float) -> np.ndarray:
        z, change = y.reshape(shape), np.empty(shape)
        active, p = z[:, 0], z[:, 1:]
        made = k * active
        born, lost = (basal + made[0]) * p, decay * p[:, 1:]
        change[:, 0] = -(on * salt + off) * active
        change[0, 0] += on * salt
        if fisher:
            change[4, 0] += on * salt * (1 - active[0])
            change[5, 0] -= off * active[0]
            made[1], made[2] = basal, made[0]
            born[1:] += made[1:, None] * p[0]
            lost[3] += lost[0]
        change[:, 1:] = -born
        born[:, :-1] -= lost
        change[:, 2:] += born[:, :-1]
        change[:, 1:-1] += lost
        return change.ravel()

    z, found = np.zeros(shape), []
    z[0, 1] = 1
    for begin, end, salt in _SALT:
        stops = [t for t in _READINGS if begin < t <= end]
        times = sorted({begin, *stops, end})
        path = setting.path(partial(slope, salt=salt), z.ravel(), times, 1e-3)
        z, found = path[-1], [*found, *path[: len(stops)]]
    p = np.reshape(found, (-1, *shape))[:, :, 1:].transpose(3, 0, 1, 2)
    if not fisher:
        return p[:, :, 0]
    weight = np.divide(1, p[:, :, :1], np.zeros_like(p[:, :, :1]), where=p[:, :, :1] > 1e-12)
    return ((p[:, :, 1:] * weight) @ p[:, :, 1:].swapaxes(2, 3)).sum(1)


@dataclass(frozen=True)
class Case:
    """A model with its method, and the same by hand."""

    model: ft.Model
    experiment: ft.Experiment
    method: ft.FSP | ft.LNA | ft.Gaussian
    theirs: Callable[[np.ndarray, bool, Setting], np.ndarray]
    boxes: Sequence[int] = (0,)

    def ours(self, theta: np.ndarray, fisher: bool) -> np.ndarray:
        """What `theirs` gives."""
        given = self.model, self.experiment, dict(zip(self.model.parameters, theta, strict=True))
        if fisher:
            return ft.fisher(*given, method=self.method).numpy()
        found = ft.solve(*given, method=self.method)
        if isinstance(self.method, ft.FSP):
            return found.marginal("RNA").numpy()
        means, variances = ([f(name) for name in "xy"] for f in (found.mean, found.variance))
        return np.stack([*means, *(variance.sqrt() for variance in variances)], 1)

    def excess(self, found: np.ndarray, truth: np.ndarray, fisher: bool) -> float:
        """The worst sample's error over the promised one."""
        if fisher:
            return baselines.error(found, truth) / baselines.PROMISE
        if not isinstance(self.method, ft.FSP):
            return np.abs(found / truth - 1).max() / 1e-5
        found = np.pad(found, [(0, 0), (0, 0), (0, truth.shape[2] - found.shape[2])])
        return np.abs(found - truth).sum(2).max() / 1e-6

    def calibrate(self, theta: np.ndarray, fisher: bool) -> Setting:
        """The fastest setting that keeps the promise for each sample."""
        truth = self.truth(theta, fisher)

        def enough(setting: Setting) -> bool:
            with np.errstate(all="ignore"):  # A loose tolerance may overshoot zero.
                return self.excess(self.theirs(theta, fisher, setting), truth, fisher) < 1

        least = bisect_left(self.boxes, True, key=lambda box: enough(Setting("RK45", 1e-8, box)))
        box, tolerances = self.boxes[least], 10 ** -np.arange(3, 11, 0.5)
        # LSODA reserves a dense Jacobian, so it suits only one sample.
        settings = [
            next(filter(enough, (Setting(method, each, box) for each in tolerances)))
            for method in ["RK45", "DOP853", *["LSODA"] * (theta.shape[1] == 1)]
        ]
        calls = {setting: partial(self.theirs, theta, fisher, setting) for setting in settings}
        return min(calls, key=lambda setting: min(timed(calls[setting])[0] for _ in range(3)))

    def truth(self, theta: np.ndarray, fisher: bool) -> np.ndarray:
        """Far more accurate than the promise."""
        return self.theirs(theta, fisher, Setting("DOP853", 1e-11, self.boxes[-1]))

    def samples(self, count: int, random: np.random.Generator) -> np.ndarray:
        """(parameter, sample): within about 1% if alone, and else 20%."""
        centre = np.array(list(self.model.parameters.values()))[:, None]
        spread = 0.01 if count == 1 else 0.2
        return centre * np.exp(spread * random.standard_normal((len(centre), count)))


CASES = {
    "lna": Case(
        ft.Model(
            [
                " -> x; 5 + k / (1 + (y / 20)^n)",
                "x -> ; x",
                " -> y; 3 + 40 / (1 + a * x^2)",
                "y -> ; g * y",
            ],
            {"k": 50, "n": 2.1, "a": 0.002, "g": 1.2},
        ),
        ft.Experiment(_TIMES, 1, ["x", "y"]),
        ft.LNA(),
        partial(_moments, _toggle),
    ),
    "closure": Case(
        ft.Model(
            [" -> x; k", " -> y; q", "x + y -> ; a * x * y", "x -> ; g * x", "y -> ; y"],
            {"k": 60, "q": 40, "a": 0.05, "g": 0.7},
        ),
        ft.Experiment(_TIMES, 1, ["x", "y"]),
        ft.Gaussian(closure="normal"),
        partial(_moments, _antisense),
    ),
    "upstream": Case(
        ft.Model(
            [" -> RNA; basal + k * kinase", "RNA -> ; g * RNA"],
            {"basal": 0.2, "k": 2, "g": 0.1, "on": 0.5, "off": 0.2},
            inputs={"salt": 0},
            odes={"kinase": "on * salt * (1 - kinase) - off * kinase"},
        ),
        ft.Experiment(_READINGS, 1, ["RNA"], {"salt": ft.Pulses(0, 5, 20, 2)}),
        ft.FSP(),
        _kinase,
        range(20, 71),
    ),
}


def odes() -> Iterator[Row]:
    """Each case's `solve` and `fisher`, on 1 sample and on 1,000, at new values each time."""
    for (name, case), fisher, count in product(CASES.items(), (False, True), (1, 1000)):
        random, seconds = np.random.default_rng(0), []
        theta = case.samples(count, random)
        setting = case.calibrate(theta, fisher)
        case.ours(theta[:, :1], fisher)
        for _ in range(15 if count == 1 else 3):
            theta = theta * np.exp(1e-3 * random.standard_normal(theta.shape))
            own, found = timed(partial(case.ours, theta, fisher))
            seconds.append((own, timed(partial(case.theirs, theta, fisher, setting))[0]))
        own, scipy = np.min(seconds, 0) * 1e3
        excess = case.excess(found, case.truth(theta, fisher), fisher)
        detail = (
            f"{own:.1f} ms; SciPy {scipy:.1f} ms ({setting}); {excess:.0e} of the error allowed"
        )
        label = f"{name}: {'fisher' if fisher else 'solve'} ×{count}"
        yield Row(label, f"{scipy / own:.3g}×", "1×", scipy >= own and excess < 1, detail)
