"""Three large models. SciPy is given a sparse matrix on the states that fsptorch found."""

import resource
from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from scipy.integrate import RK23, RK45, OdeSolver
from scipy.sparse.linalg import expm_multiply

import fsptorch as ft
from fsptorch.fsp.lattice import locate
from scripts.benchmarks.rows import Row, timed

_V = 6.0221415e8
GOUTSIAS = ft.Model(
    [
        "RNA -> RNA + M; 0.043 * RNA",
        "M -> ; 0.0007 * M",
        "DNA_D -> DNA_D + RNA; 0.0715 * DNA_D",
        "RNA -> ; 0.0039 * RNA",
        f"DNA + D -> DNA_D; {0.012e9 / _V} * DNA * D",
        "DNA_D -> DNA + D; 0.4791 * DNA_D",
        f"DNA_D + D -> DNA_2D; {0.00012e9 / _V} * DNA_D * D",
        "DNA_2D -> DNA_D + D; 0.8765e-11 * DNA_2D",
        f"2 M -> D; {0.05e9 / _V / 2} * M * (M - 1)",
        "D -> 2 M; 0.5 * D",
    ],
    initial={"M": 2, "D": 6, "DNA": 2},
)
_RING = [(1, 2), (2, 3), (3, 1)]
REPRESSILATOR = ft.Model(
    [text for i, j in _RING for text in (f" -> X{i}; 100 / (1 + 20 * X{j}^6)", f"X{i} -> ; X{i}")],
    initial={"X1": 21},
)
STIFF_TOGGLE = ft.Model(
    [" -> U; 5000 / (1 + V^2.5)", "U -> ; U", " -> V; 1600 / (1 + U^1.5)", "V -> ; V"],
    initial={"U": 100},
)
MODELS = {
    "repressilator": (REPRESSILATOR, 10),
    "stiff toggle": (STIFF_TOGGLE, 30),
    "Goutsias": (GOUTSIAS, 300),
}
_TRIAL = 300  # Rate × time.
_STEPS = 60


def large() -> Iterator[Row]:
    """SciPy's explicit methods cost the same throughout, so a short stretch is scaled."""
    for model, end in (
        (REPRESSILATOR, 1),
        (STIFF_TOGGLE, 3),
        (GOUTSIAS, 20),
    ):  # Compiles the kernels.
        ft.solve(model, ft.Experiment([end]))
    for name, (model, end) in MODELS.items():
        try:
            own, found = timed(partial(ft.solve, model, ft.Experiment([end])))
        except ft.LimitError as error:
            yield Row(f"large: {name}", "refused", "5×", False, str(error)[:90])
            continue
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        exported = ft.generator(model, ft.Experiment([end]))
        entries = exported.matrix.values().numpy(), tuple(exported.matrix.indices().numpy())
        matrix, start = sp.csr_array(entries, exported.matrix.shape), exported.start.numpy()
        span = _TRIAL / abs(matrix.diagonal()).max()
        # From the first state alone, a short stretch would not reach the rates that limit the step.
        rows = locate(exported.states.int().numpy(), found.states.int().numpy())
        start = np.bincount(rows[rows >= 0], found.probability[0, rows >= 0], len(start))
        paces = [_pace(method, matrix, start) for method in (RK23, RK45)]
        scipy = end * min(timed(partial(expm_multiply, matrix * span, start))[0] / span, *paces)
        lost, states = float(found.lost_mass.max()), found.effort.states
        detail = f"{own:.1f} s, {states:,} states, {peak:.1f} GiB; SciPy {scipy:.1f} s"
        yield Row(
            f"large: {name}", f"{scipy / own:.3g}×", "5×", scipy / own >= 5 and lost < 1e-6, detail
        )


def _pace(method: type[OdeSolver], matrix: sp.csr_array, start: np.ndarray) -> float:
    """Seconds for a unit of time. The first steps are left out, since they outrun its stability."""
    solver = method(lambda _, p: matrix @ p, 0, start, np.inf, rtol=1e-4, atol=1e-10)

    def go_on() -> float:
        before = solver.t
        for _ in range(_STEPS):
            solver.step()
        return solver.t - before

    go_on()
    seconds, span = timed(go_on)
    return seconds / span


def on_two_threads() -> Iterator[Row]:
    """One model, whose rows the threads share."""
    seconds = []
    for threads in 2, 1, 2, 1:
        torch.set_num_threads(threads)
        seconds.append(timed(partial(ft.solve, GOUTSIAS, ft.Experiment([140])))[0])
    two, one = min(seconds[::2]), min(seconds[1::2])
    detail = f"Goutsias to t = 140: {one:.1f} s on one, {two:.1f} s on two"
    yield Row("large-threads", f"{one / two:.2f}×", "1×", one > two, detail)
