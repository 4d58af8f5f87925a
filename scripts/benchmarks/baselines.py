"""What a skilled user would write without fsptorch. It shares no code with the package."""

import time
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
import torch
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import expm_multiply
from torchdiffeq import odeint

PROMISE = 1e-4


@dataclass(frozen=True)
class Job:
    """One parameter set under one input protocol.

    Attributes:
        changes: (reaction, species).
        rates: Gives each reaction's rate from the counts, the parameters and the input.
        theta: The free parameters.
        start: The starting states, (state, species), and their probabilities.
        switches: (time, input level), from time 0.
        designs: The sample times of each design that uses this protocol.
        observed: The axes that are measured.
        signal: The input's level at each time, in place of switches. The rates are linear in it.
    """

    changes: Sequence[Sequence[int]]
    rates: Callable[[np.ndarray, np.ndarray, float], list]
    theta: np.ndarray
    start: tuple[np.ndarray, np.ndarray]
    switches: Sequence[tuple[float, float]]
    designs: Sequence[Sequence[float]]
    observed: Sequence[int]
    signal: Callable[[float], float] | None = None


@dataclass(frozen=True)
class Setting:
    """The box, the solver and its tolerance."""

    box: tuple[int, ...]
    method: str = "RK45"
    tolerance: float = 1e-9

    def __str__(self) -> str:
        tolerance = "" if self.method == "expm_multiply" else f" at {self.tolerance:.0e}"
        return f"{self.method}{tolerance}, box {'×'.join(map(str, self.box))}"


Answer = Callable[[Job, Setting, float], np.ndarray]
Excess = Callable[[np.ndarray, np.ndarray], float]


def error(fim: np.ndarray, truth: np.ndarray) -> float:
    """The largest relative error along a direction holding 1e-8 of the largest eigenvalue."""
    worst = 0.0
    for found, exact in zip(fim, truth, strict=True):
        values, vectors = np.linalg.eigh(exact)
        strong = values > 1e-8 * values[-1]
        basis = vectors[:, strong] / np.sqrt(values[strong])
        worst = max(worst, np.abs(np.linalg.eigvalsh(basis.T @ found @ basis) - 1).max())
    return float(worst)


def _generators(job: Job, box: tuple[int, ...], level: float) -> list[sp.csr_array]:
    """A and each θ ∂A/∂θ on the box, by complex step."""
    counts = np.indices(box).reshape(len(box), -1)
    size, matrices = counts.shape[1], []
    rows, columns, inside = [np.arange(size)], [np.arange(size)], []
    for change in job.changes:
        to = counts + np.array(change)[:, None]
        inside.append(((to >= 0) & (to < np.array(box)[:, None])).all(0))
        rows.append(np.ravel_multi_index(to[:, inside[-1]], box))
        columns.append(np.flatnonzero(inside[-1]))
    for j in range(-1, len(job.theta)):
        theta = job.theta * (1 + 1e-30j * (np.arange(len(job.theta)) == j))
        rates = [np.broadcast_to(r, size) for r in job.rates(counts * 1.0, theta, level)]
        rates = [np.real(r) if j < 0 else np.imag(r) * 1e30 for r in rates]
        values = np.concatenate([-sum(rates), *(r[k] for r, k in zip(rates, inside, strict=True))])
        matrix = sp.csr_array(
            (values, (np.concatenate(rows), np.concatenate(columns))), (size,) * 2
        )
        matrix.eliminate_zeros()
        matrices.append(matrix)
    return matrices


def _system(job: Job, box: tuple[int, ...], level: float) -> sp.csr_array:
    """The block matrix that moves p and its sensitivities together."""
    a, *derivatives = _generators(job, box, level)
    if not derivatives:
        return a
    blocks = [
        [a if j == i else None for j in range(len(job.theta) + 1)]
        for i in range(len(job.theta) + 1)
    ]
    for row, derivative in zip(blocks[1:], derivatives, strict=True):
        row[0] = derivative
    return sp.block_array(blocks, format="csr")


def _csr(matrix: sp.csr_array, device: torch.device | str) -> torch.Tensor:
    parts = (torch.from_numpy(a) for a in (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings(action="ignore"):  # That CSR is in beta.
        return torch.sparse_csr_tensor(*parts, matrix.shape, device=device, check_invariants=False)


def _dopri5(
    matrix: torch.Tensor, z: torch.Tensor, times: np.ndarray, setting: Setting
) -> torch.Tensor:
    tolerances = {"rtol": setting.tolerance, "atol": setting.tolerance * 1e-4}
    return odeint(lambda _, y: matrix @ y, z, z.new_tensor([0, *times]), **tolerances)[1:]


def _start(job: Job, box: tuple[int, ...]) -> np.ndarray:
    states, probability = job.start
    inside = (states < box).all(1)
    z = np.zeros((1 + len(job.theta), *box))
    z[(0, *states[inside].T)] = probability[inside]
    return z


def _advance(
    system: sp.csr_array,
    z: np.ndarray,
    times: np.ndarray,
    setting: Setting,
    deadline: float,
    driven: tuple[Callable[[float], float], sp.csr_array] | None,
) -> Sequence[np.ndarray]:
    def check_time() -> None:
        if time.perf_counter() > deadline:
            raise TimeoutError

    def slope(t: float, y: np.ndarray) -> np.ndarray:
        check_time()
        return system @ y + driven[0](t) * (driven[1] @ y) if driven else system @ y

    if setting.method == "expm_multiply":
        # It cannot be interrupted, and takes a product for each unit of this at the very least.
        if (
            abs(system.diagonal()).max() * times[-1] * system.nnz * 1e-10
            > deadline - time.perf_counter()
        ):
            raise TimeoutError
        path = [z]
        for span in np.diff(times, prepend=0):
            check_time()
            path.append(expm_multiply(system * span, path[-1]))
        return path[1:]
    tolerances = {"rtol": setting.tolerance, "atol": setting.tolerance * 1e-4}
    if setting.method == "dopri5":
        return _dopri5(_csr(system, "cpu"), torch.from_numpy(z), times, setting).numpy()
    extra = {"jac": system.tocsc()} if setting.method in ("BDF", "Radau") else {}
    return solve_ivp(slope, (0, times[-1]), z, setting.method, times, **tolerances, **extra).y.T


def snapshots(job: Job, setting: Setting, deadline: float = np.inf) -> dict[float, np.ndarray]:
    """At each time and switch, p and its sensitivities as (column, *box), from one solve."""
    z = _start(job, setting.box)
    times, found = np.unique(np.concatenate(job.designs)), {0.0: z}
    systems = {level: _system(job, setting.box, level) for level in {u for _, u in job.switches}}
    switches = [switch for switch in job.switches if switch[0] < times[-1]]
    driven = job.signal and (job.signal, _system(job, setting.box, 1.0) - systems[0.0])
    for (begin, level), (end, _) in pairwise([*switches, (times[-1], 0)]):
        stops = np.append(times[(times > begin) & (times < end)], end)
        path = _advance(
            systems[level], found[begin].ravel(), stops - begin, setting, deadline, driven
        )
        found |= {stop: y.reshape(z.shape) for stop, y in zip(stops, path, strict=True)}
    return found


def fims(job: Job, setting: Setting, deadline: float = np.inf) -> np.ndarray:
    """The log-scale Fisher matrix of each design, for one cell per time."""
    return _information(job, setting, snapshots(job, setting, deadline))


def _information(job: Job, setting: Setting, found: dict[float, np.ndarray]) -> np.ndarray:
    hidden = tuple(1 + axis for axis in range(len(setting.box)) if axis not in job.observed)
    each = {}
    for stop, z in found.items():
        z = z.sum(hidden).reshape(len(z), -1)
        # On a wide box, the explicit methods' noise in the far tail would pass for information.
        least = max(min(1e-14, setting.tolerance * 1e-8), 0 if _narrow(setting.box) else 1e-15)
        z = z[:, z[0] > least]
        each[stop] = (z[1:] / z[0]) @ z[1:].T
    return np.array([sum(each[stop] for stop in design) for design in job.designs])


def batched_dopri5(
    jobs: Sequence[Job], setting: Setting, device: torch.device
) -> tuple[float, np.ndarray]:
    """One parameter set's protocols as one system: the seconds of integration, and the matrices."""
    times = np.unique([t for job in jobs for design in job.designs for t in design])
    switches = sorted({t for job in jobs for t, _ in job.switches if t < times[-1]})
    levels = {level for job in jobs for _, level in job.switches}
    systems = {level: _system(jobs[0], setting.box, level) for level in levels}
    start = np.stack([_start(job, setting.box) for job in jobs])
    found, seconds = {0.0: start}, 0.0
    for begin, end in pairwise([*switches, times[-1]]):
        blocks = [systems[[u for t, u in job.switches if t <= begin][-1]] for job in jobs]
        matrix = _csr(sp.csr_array(sp.block_diag(blocks, "csr")), device)
        stops = np.append(times[(times > begin) & (times < end)], end)
        z, began = torch.from_numpy(found[begin].ravel()).to(device), time.perf_counter()
        path = _dopri5(matrix, z, stops - begin, setting)
        float(path[-1, 0])  # Waits for the device.
        seconds += time.perf_counter() - began
        found |= dict(zip(stops, path.cpu().numpy().reshape(-1, *start.shape), strict=True))
    own = [{stop: z[j] for stop, z in found.items()} for j in range(len(jobs))]
    return seconds, np.concatenate(
        [_information(j, setting, z) for j, z in zip(jobs, own, strict=True)]
    )


def without_sensitivities(job: Job) -> Job:
    """The job of finding the distribution alone."""
    return replace(job, theta=job.theta[:0], rates=lambda x, _, u: job.rates(x, job.theta, u))


def _boxes(job: Job, roomy: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The boxes that leave out counts less likely than 1e-5, 1e-6, ... 1e-15."""
    found = snapshots(without_sensitivities(job), _careful(roomy))
    p = np.array([np.abs(z[0]) for z in found.values()])
    others = [tuple(1 + b for b in range(len(roomy)) if b != a) for a in range(len(roomy))]
    marginals = [p.sum(axes).max(0) for axes in others]
    return [
        tuple(int(np.flatnonzero(marginal > 10.0**-digits)[-1]) + 1 for marginal in marginals)
        for digits in range(5, 16)
    ]


def _narrow(box: tuple[int, ...]) -> bool:
    """Whether factorising is cheap, so that an implicit method is the one to try first."""
    return np.prod(box) / max(box) < 10


def _careful(box: tuple[int, ...]) -> Setting:
    return Setting(box, "Radau", 1e-8) if _narrow(box) else Setting(box, "RK45", 1e-9)


def converged(job: Job, roomy: tuple[int, ...], answer: Answer = fims) -> np.ndarray:
    """The answer, far more accurate than the promise."""
    return answer(job, _careful(_boxes(job, roomy)[-2]), np.inf)


def calibrate(
    job: Job,
    roomy: tuple[int, ...],
    answer: Answer = fims,
    excess: Excess = lambda a, b: error(a, b) / PROMISE,
    known: np.ndarray | None = None,
) -> tuple[Setting, np.ndarray]:
    """The fastest setting whose error over the promised one is below 1, and the true answer.

    A known answer spares the largest solves. If it is wrong, no setting will match it.
    """
    boxes = _boxes(job, roomy)
    truth = answer(job, _careful(boxes[-2]), np.inf) if known is None else known

    def enough(box: tuple[int, ...]) -> bool:
        return excess(answer(job, _careful(box), np.inf), truth) < 0.9

    most = 4 if known is not None and enough(boxes[4]) else len(boxes) - 2
    box = boxes[bisect_left(boxes, True, hi=most, key=enough)]
    methods = ["RK23", "RK45", *["expm_multiply"] * (job.signal is None)]
    if _narrow(box):  # On a wide box, one of its factorisations outlasts the others' whole solves.
        methods.insert(0, "BDF")
    best, seconds = Setting(box), np.inf
    for method in methods:
        for tolerance in 10.0 ** -np.arange(3, 10):
            setting, began = Setting(box, method, tolerance), time.perf_counter()
            try:
                accurate = excess(answer(job, setting, began + seconds), truth) < 1
            except TimeoutError:
                break
            if accurate and (taken := time.perf_counter() - began) < seconds:
                best, seconds = setting, taken
            if accurate or method == "expm_multiply":
                break
    if seconds == np.inf:
        raise RuntimeError(f"no baseline is accurate enough on the box {box}")
    return best, truth
