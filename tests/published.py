"""Two published gene models, each with an independent solve on a box. Times are in minutes."""

from itertools import chain, pairwise

import numpy as np
import scipy.sparse as sp
from scipy.integrate import odeint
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


def _solve(rates, thetas, times, size, kinks):
    """RNA's distribution, then its derivative for each complex theta after the first.

    That is (theta, time, count), by LSODA. Its Jacobian leaves out how p drives the derivatives.
    """
    n, states = np.arange(size), len(rates(0, thetas[0])[2])
    birth = sp.diags_array([np.ones(size - 1), -1.0 * (n < size - 1)], offsets=[-1, 0])
    decay = sp.diags_array([n[1:] * 1.0, -1.0 * n], offsets=[1, 0])
    moves = [(i, i + 1) for i in range(states - 1)] + [(i + 1, i) for i in range(states - 1)]
    unit, rows, offsets = np.eye(states), states * size, range(states, -states - 1, -1)
    parts = [sp.kron(sp.eye_array(size), np.outer(unit[j] - unit[i], unit[i])) for i, j in moves]
    parts += [sp.kron(birth, np.diag(row)) for row in unit] + [sp.kron(decay, unit)]
    stack = sp.csr_array(sp.vstack(parts))
    stack.eliminate_zeros()
    bands = np.array(
        [[np.roll(np.pad(a.diagonal(k), (0, abs(k))), max(k, 0)) for k in offsets] for a in parts]
    )

    def weights(t, count=None):
        found = (rates(t, theta) for theta in thetas[:count])
        return np.array([[*chain(*lists), last] for *lists, last in found])

    def generator(w):
        return sp.dia_array((np.tensordot(w, bands, 1), offsets), (rows, rows))

    def slope(t, y):
        w, z = weights(t), y.reshape(-1, rows)
        driven = 1e20 * w.imag @ (stack @ z[0]).reshape(-1, rows)
        return ((generator(w[0].real) @ z.T).T + driven).ravel()

    def jacobian(t):
        return np.tile(np.tensordot(weights(t, 1)[0], bands, 1), len(thetas))

    def rest(w):
        a = sp.lil_array(generator(w))
        a[0] = 1
        return sp.linalg.spsolve(sp.csc_array(a), np.eye(1, rows)[0].astype(a.dtype))

    start = np.array([rest(w) for w in weights(0)])
    found = {0: np.append(start[0].real, 1e20 * start[1:].imag)}
    for begin, end in pairwise(sorted({*times, *kinks})):
        # Time runs from each edge, where the first steps are too short to add to a clock.
        found[end] = odeint(
            lambda y, t, begin=begin: slope(begin + 1e-12 + t, y),
            found[begin],
            [0, end - begin],
            Dfun=lambda _, t, begin=begin: jacobian(begin + 1e-12 + t),
            ml=states,
            mu=states,
            rtol=1e-9,
            atol=1e-13,
            tcrit=[end - begin],
            mxstep=100_000,
        )[-1]
    return np.stack([found[t].reshape(-1, size, states).sum(2) for t in times], 1)


def stl1(free=(), times=STL1_TIMES):
    """The distributions, then their derivatives in the logarithms of those parameters."""
    theta, names = np.array([*STL1.parameters.values()]), np.array([*STL1.parameters])
    crossings = [brentq(lambda s: theta[3] * _signal(s) - 1, *ends) for ends in [(0, 2), (2, 50)]]
    kinks = [t for t in theta[0] + np.array([0, *crossings]) if t < max(times)]
    moved = [theta * (1 + 1e-20j * (names == name)) for name in free]
    return _solve(_stl1, [theta, *moved], times, 330, kinks)


def dusp1():
    return _solve(_dusp1, [np.array([*DUSP1.parameters.values()])], DUSP1_TIMES, 600, [])[0]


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
