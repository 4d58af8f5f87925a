"""The STL1 likelihood as a skilled SciPy user would write it. It shares no code with ours."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy.sparse as sp
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import spsolve


@dataclass(frozen=True)
class Yeast:
    """Times (time,), and the cells with each count at each, (time, count)."""

    times: np.ndarray
    cells: np.ndarray

    def log_likelihood(self, theta: np.ndarray, size: int, rtol: float, atol: float) -> float:
        """By BDF on that many counts. The explicit methods would need millions of steps."""
        t0, k12, k21o, k21i, g, k23, k32, k34, k43, *made = theta
        n, gene = np.arange(size), sp.diags_array([[k12, k23, k34], [0, k32, k43]], offsets=[-1, 1])
        gene = gene - sp.diags_array(gene.sum(0))
        birth = sp.diags_array([np.ones(size - 1), -1.0 * (n < size - 1)], offsets=[-1, 0])
        decay = sp.diags_array([g * n[1:], -g * n], offsets=[1, 0])
        counts, off = sp.eye_array(size), np.outer([1, -1, 0, 0], [0, 1, 0, 0])
        fixed = sp.kron(counts, gene) + sp.kron(birth, np.diag(made)) + sp.kron(decay, np.eye(4))
        fixed, timed = sp.csr_array(fixed), sp.csr_array(sp.kron(counts, off, "coo"))
        fixed.eliminate_zeros()

        def k21(s: float) -> float:
            u = -np.expm1(-0.00414 * s) * np.exp(-0.426 * s)
            return max(0, k21o * (1 - k21i * 9.3e9 * (u / (1 + u / 6.4e-4)) ** 3.1))

        rest = sp.csc_array(fixed + k21o * timed)
        start = np.append(1, spsolve(rest[1:, 1:], -rest[1:, [0]].toarray()[:, 0]))
        start, later = start / start.sum(), self.times[self.times > t0] - t0
        path = solve_ivp(
            lambda s, p: fixed @ p + k21(s) * (timed @ p),
            (0, later[-1]),
            start,
            "BDF",
            later,
            jac=lambda s, _: sp.csc_array(fixed + k21(s) * timed),
            first_step=1e-3,
            rtol=rtol,
            atol=atol,
        )
        p = np.vstack([np.tile(start, (len(self.times) - len(later), 1)), path.y.T])
        p = p.reshape(len(p), size, 4).sum(2)[:, : self.cells.shape[1]]
        return float((self.cells * np.log(p.clip(min=1e-300))).sum())

    def settings(self) -> list[tuple[int, float, float]]:
        """Those to choose from."""
        sizes = [self.cells.shape[1] + spare for spare in (5, 20, 50)]
        return list(product(sizes, 10.0 ** -np.arange(3, 7), 10.0 ** -np.arange(6, 11)))
