"""Two published gene models, each with an independent solve on a box. Times are in minutes."""

from itertools import pairwise

import numpy as np
import scipy.sparse as sp
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import fsptorch as ft

# The yeast gene STL1 under salt stress, as fitted in the SSIT package (Popinga et al., 2026).
STL1 = ft.Model(
    [
        "G1 -> G2; k12 * G1",
        "G2 -> G1; max(0, k21o * (1 - k21i * Hog1)) * G2",
        "G2 -> G3; k23 * G2",
        "G3 -> G2; k32 * G3",
        "G3 -> G4; k34 * G3",
        "G4 -> G3; k43 * G4",
        " -> RNA; kr1 * G1 + kr2 * G2 + kr3 * G3 + kr4 * G4",
        "RNA -> ; g * RNA",
    ],
    {"t0": 4.8416, "k12": 753.52, "k21o": 79198, "k21i": 2.8557, "g": 0.23021}
    | {"k23": 0.39852, "k32": 2.8594, "k34": 0.78228, "k43": 0.37263}
    | {"kr1": 0.070724, "kr2": 0.34795, "kr3": 68.515, "kr4": 5.6187},
    definitions={
        "s": "max(0, t - t0)",
        "u": "(1 - exp(-0.00414 * s)) * exp(-0.426 * s)",
        "Hog1": "9.3e9 * (u / (1 + u / 6.4e-4))^3.1",
    },
    initial=ft.Stationary({"G1": 1}),
)
STL1_TIMES = [0, 1, 2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 45, 50, 55]

DUSP1 = ft.Model(
    [
        "off -> on; kon * (1 + a1 * exp(-r1 * t) * (1 - exp(-r2 * t))) * off",
        "on -> off; koff * on",
        " -> RNA; kr * on",
        "RNA -> ; gr * RNA",
    ],
    {"koff": 0.014, "kon": 0.002, "kr": 1, "gr": 0.004, "a1": 20, "r1": 0.04, "r2": 0.1},
    initial=ft.Stationary({"off": 2}),
)
DUSP1_TIMES = [0, 10, 20, 30, 40, 50, 60, 75, 90, 120, 150, 180]


def _signal(s):
    u = -np.expm1(-0.00414 * s) * np.exp(-0.426 * s)
    return 9.3e9 * (u / (1 + u / 6.4e-4)) ** 3.1


def _stl1(t, theta):
    t0, k12, k21o, k21i, g, k23, k32, k34, k43, *made = theta
    k21 = k21o * (1 - k21i * _signal(t - t0)) if t > t0.real else k21o
    return [k12, k23, k34], [k21 if k21.real > 0 else 0, k32, k43], made, g


def _dusp1(t, theta):
    koff, kon, kr, gr, a1, r1, r2 = theta
    on = kon * (1 + a1 * np.exp(-r1 * t) * (1 - np.exp(-r2 * t)))
    return [2 * on, on], [koff, 2 * koff], [0, kr, 2 * kr], gr


def _solve(rates, theta, times, size, kinks):
    """RNA's distribution, (time, count), by SciPy's Radau. Complex parameters give derivatives."""
    n, stepped = np.arange(size), np.iscomplexobj(theta)
    birth = sp.diags_array([np.ones(size - 1), -1.0 * (n < size - 1)], offsets=[-1, 0])
    decay = sp.diags_array([n[1:] * 1.0, -1.0 * n], offsets=[1, 0])
    states = len(rates(0, theta)[2])
    moves = [(i, i + 1) for i in range(states - 1)] + [(i + 1, i) for i in range(states - 1)]
    unit = np.eye(states)
    parts = [sp.kron(np.outer(unit[j] - unit[i], unit[i]), sp.eye_array(size)) for i, j in moves]
    parts += [sp.kron(np.diag(row), birth) for row in unit] + [sp.kron(unit, decay)]
    stack = sp.csr_array(sp.vstack(parts))

    def weights(t):
        return np.hstack(rates(t, theta))

    def slope(t, y):
        w, (p, *s) = (
            weights(t),
            (stack @ y.reshape(-1, states * size).T).T.reshape(-1, len(parts), states * size),
        )
        return np.concatenate([w.real @ p, w.real @ s[0] + 1e20 * w.imag @ p]) if stepped else w @ p

    def generator(t):
        return sum(w * part for w, part in zip(weights(t), parts, strict=True))

    def jacobian(t):
        a = generator(t)
        return (
            sp.block_array([[a.real, None], [1e20 * a.imag, a.real]], format="csc")
            if stepped
            else a
        )

    rest = sp.lil_array(generator(0))
    rest[0] = 1
    y = sp.linalg.spsolve(sp.csc_array(rest), np.eye(1, states * size)[0].astype(rest.dtype))
    found = {0: np.concatenate([y.real, 1e20 * y.imag]) if stepped else y}
    edges = sorted({*times, *kinks})
    for begin, end in pairwise(edges):
        # Time runs from each edge, where the first steps are too short to add to a clock.
        path = solve_ivp(
            lambda t, y, begin=begin: slope(begin + 1e-12 + t, y),
            (0, end - begin),
            found[begin],
            "Radau",
            jac=lambda t, _, begin=begin: jacobian(begin + 1e-12 + t),
            rtol=1e-7,
            atol=1e-11,
        )
        assert path.success, path.message
        found[end] = path.y[:, -1]
    return np.array([found[t].reshape(-1, states, size).sum(1)[-1] for t in times])


def stl1(free=None, times=STL1_TIMES):
    """The distributions, or their derivatives in the logarithm of that parameter."""
    theta = np.array([*STL1.parameters.values()])
    crossings = [brentq(lambda s: theta[3] * _signal(s) - 1, *ends) for ends in [(0, 2), (2, 50)]]
    kinks = [t for t in theta[0] + np.array([0, *crossings]) if t < max(times)]
    if free:
        theta = theta * (1 + 1e-20j * (np.array([*STL1.parameters]) == free))
    return _solve(_stl1, theta, times, 330, kinks)


def dusp1():
    return _solve(_dusp1, np.array([*DUSP1.parameters.values()]), DUSP1_TIMES, 600, [])


STL1_START = dict(
    zip(
        STL1.parameters,
        [3.17, 78, 1.92e5, 3200, 0.294, 0.402, 1.62, 7.8, 2.28, 0.0468, 0.72, 59.4, 3.24],
        strict=True,
    )
)
DUSP1_START = dict(zip(DUSP1.parameters, [0.14, 0.14, 1, 0.01, 0.4, 0.04, 0.1], strict=True))


def stl1_cells(folder):
    counts = {"RNA": "RNA_STL1_total_TS3Full"}
    return ft.read_cells(
        folder / "filtered_data_2M_NaCl_Step.csv", counts=counts, where={"Replica": 1}
    )


def dusp1_cells(folder, counts=None):
    return ft.read_cells(
        folder / "DUSP1_Dex_100nM_Rep1_Rep2.csv", counts=counts or {"RNA": "RNA_nuc"}
    )
