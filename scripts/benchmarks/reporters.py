"""The baseline for the gene with a fluctuating rate: raw moments by hand, and SciPy."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement, pairwise, product
from math import comb

import numpy as np
import scipy.sparse as sp
from scipy.integrate import solve_ivp
from scipy.linalg import expm_frechet
from scipy.sparse.linalg import expm_multiply

B, D = 0.03, 0.04


class Reporters:
    """Moments up to order 4 of a, and of M and P for each of one or two reporters."""

    def __init__(self, count: int) -> None:
        self.powers = [p for p in product(range(5), repeat=1 + 2 * count) if sum(p) <= 4]
        self.index = {power: i for i, power in enumerate(self.powers)}
        self.proteins = range(2, 1 + 2 * count, 2)
        # A is a sum of these, times 1, the light, c, r, r μ and r V / μ.
        parts = np.zeros((6, len(self.powers), len(self.powers)))
        for row, power in enumerate(self.powers):
            if n := power[0]:
                lower = self.index[(n - 1, *power[1:])]
                parts[3, row, row], parts[4, row, lower], parts[5, row, lower] = -n, n, n * (n - 1)
            for p in self.proteins:
                reactions = (
                    (1, 1, 0, p - 1, 1),
                    (0, B, p - 1, p - 1, -1),
                    (2, 1, p - 1, p, 1),
                    (0, D, p, p, -1),
                )
                for part, rate, reads, moves, step in reactions:
                    for k in range(1, power[moves] + 1):
                        other = list(power)
                        other[moves] -= k
                        other[reads] += 1
                        parts[part, row, self.index[tuple(other)]] += (
                            rate * comb(power[moves], k) * step**k
                        )
        self.parts = parts
        self._blocks = [
            [
                sp.csr_array(sp.kron(np.eye(5), part)),
                *(
                    sp.csr_array(sp.kron(np.eye(5, k=-j) * (np.arange(5) == 0), part))
                    for j in range(1, 5)
                ),
            ]
            for part in parts
        ]
        flat = sp.csr_array(
            sp.vstack([block.reshape(1, -1) for row in self._blocks for block in row])
        )
        self._used = np.unique(flat.indices)
        self._values = flat[:, self._used].toarray()
        self.pairs = list(combinations_with_replacement(self.proteins, 2))

    def _weights(self, theta: np.ndarray, light: float) -> np.ndarray:
        """(part, 5): each weight, and its derivatives in ln (mu_a, V_a, c, r)."""
        mu, v, c, r = (theta * (1 + 1e-30j * np.eye(5, 4, -1))).T
        weights = np.stack([np.ones(5), np.full(5, light), c, r, r * mu, r * v / mu])
        return np.where(np.arange(5) == 0, weights.real, weights.imag * 1e30)

    def _start(self, theta: np.ndarray) -> np.ndarray:
        mu, v = (theta * (1 + 1e-30j * np.eye(5, 4, -1))).T[:2]
        z, moment = np.zeros((5, len(self.powers)), complex), np.ones(5)
        for n in range(5):
            z[:, self.index[(n, *self.powers[0][1:])]] = moment
            moment = moment * (mu + n * v / mu)
        return np.vstack([z[0].real, z[1:].imag * 1e30])

    def path(
        self,
        theta: np.ndarray,
        times: Sequence[float],
        switches: Sequence[float],
        method: str,
        tolerance: float,
    ) -> np.ndarray:
        """(time, 5, moment). The light is on at 0 and flips at each switch."""

        @cache
        def propagators(light: float, span: float) -> list[tuple[np.ndarray, np.ndarray]]:
            a, *slopes = np.tensordot(self._weights(theta, light).T * span, self.parts, 1)
            return [expm_frechet(a, slope, check_finite=False) for slope in slopes]

        found, times = {0: self._start(theta)}, np.array(times)
        edges = [0, *(s for s in switches if s < times.max()), times.max()]
        for number, (begin, end) in enumerate(pairwise(edges)):
            stops, light = (
                np.unique([begin, *times[(times > begin) & (times < end)], end]),
                1 - number % 2,
            )
            if method == "expm":
                for a, b in pairwise(stops):
                    z, maps = found[a], propagators(light, b - a)
                    found[b] = z @ maps[0][0].T + [0 * z[0], *(slope @ z[0] for _, slope in maps)]
            elif begin < end:
                size = found[0].size
                data = self._weights(theta, light).ravel() @ self._values
                a, z = (
                    sp.csr_array((data, np.divmod(self._used, size)), (size, size)),
                    found[begin].ravel(),
                )
                if method == "expm_multiply":
                    rest = [z := expm_multiply(a * span, z) for span in np.diff(stops)]
                else:
                    rest = solve_ivp(
                        lambda _, y, a=a: a @ y,
                        (begin, end),
                        z,
                        method,
                        stops[1:],
                        rtol=tolerance,
                        atol=tolerance,
                    ).y.T
                found |= {stop: y.reshape(5, -1) for stop, y in zip(stops[1:], rest, strict=True)}
        return np.array([found[t] for t in times])

    def information(self, path: np.ndarray) -> np.ndarray:
        """On the log scale. The products carry what the sample covariances do."""
        groups = [*((p,) for p in self.proteins), *self.pairs]
        own = [self._place(*group) for group in groups]
        both = [[self._place(*one, *other) for other in groups] for one in groups]
        mean, slopes = path[:, 0, own], path[:, 1:, own]
        covariance = path[:, 0, both] - mean[:, :, None] * mean[:, None]
        return (slopes @ np.linalg.solve(covariance, slopes.swapaxes(1, 2))).sum(0)

    def _place(self, *variables: int) -> int:
        return self.index[tuple(map(variables.count, range(len(self.powers[0]))))]
