"""The best parameters that a fit found, and how well they are known."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, LimitError
from fsptorch.inference.scoring import CONVERGED
from fsptorch.inference.target import Points, Target
from fsptorch.information.uncertainty import covariance, unlearnable
from fsptorch.model.learned import Learned
from fsptorch.model.network import Model
from fsptorch.model.prior import Z95, Prior
from fsptorch.protocol.cells import Cells

if TYPE_CHECKING:
    import pandas as pd

_DRAWS = 128
_MARKS = 24
_HALVINGS = 8


@dataclass(frozen=True)
class Start:
    """Where one start ended.

    Attributes:
        status: "converged"; "outpaced" by another; "unfinished"; or "failed".
        log_likelihood: There.
        theta: The free parameters there.
        reason: Why it failed.
    """

    status: str
    log_likelihood: float
    theta: dict[str, float]
    reason: str


class Fit:
    """Errors come from the Fisher matrix. They count the sampling of cells, and trust the model.

    Attributes:
        free: The parameters that were estimated.
        theta: Their values, ready to pass as `theta`.
        log_likelihood: At those.
        starts: Where each start ended.
        converged: Whether the best of them reached a maximum.
        failed: If no start could be scored, why. Then the values are NaN.
        data: The cells.
    """

    def __init__(self, target: Target, ends: Points, status: np.ndarray, seed: int) -> None:
        self.target, self.ends, self.seed, self.free = target, ends, seed, tuple(target.free)
        best = int(ends.value.argmax())
        self.best, self.converged = ends[[best]], status[best] == CONVERGED
        self.failed = "" if np.isfinite(ends.value[best]) else ends.reason[0] or "it has no slope."
        self.x: Floats = np.nan * ends.x[best] if self.failed else ends.x[best]
        self.data = Cells(tuple(target.datasets[ends.dataset[0]]))
        self.log_likelihood = float(self.best.parts.sum())
        self.starts = [
            Start(str(state), float(parts.sum()), self._named(np.exp(x)), reason)
            for state, parts, x, reason in zip(status, ends.parts, ends.x, ends.reason, strict=True)
        ]
        self.theta = dict(zip(self.free, self._tensor(np.exp(self.x)), strict=False))

    def _named(self, values: Floats) -> dict[str, float]:
        return dict(zip(self.free, values.tolist(), strict=False))

    def _tensor(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self.target.settings.device)

    @cached_property
    def model(self) -> Model:
        """The model with the fitted values."""
        self.check()
        model = self.target.model
        return model.replace(parameters={**model.parameters, **self._named(np.exp(self.x))})

    def check(self) -> None:
        """Refuse to go on from a fit that failed."""
        if self.failed:
            raise LimitError(f"this fit failed: {self.failed}")

    @cached_property
    def information(self) -> Tensor:
        """(free, free): the data's Fisher matrix in ln θ, less what replicates take up."""
        whole, size = self.best.information[0], len(self.free)
        cross = whole[size:, :size]
        return self._tensor(
            whole[:size, :size] - cross.T @ np.linalg.lstsq(whole[size:, size:], cross)[0]
        )

    @property
    def precision(self) -> Tensor:
        """The same with the prior's."""
        return self.information + self._tensor(self.target.beliefs.information)

    @cached_property
    def covariance(self) -> Tensor:
        """(free, free), of ln θ. What cannot be learned has an infinite variance."""
        return covariance(self.precision)

    @property
    def errors(self) -> dict[str, float]:
        """The standard error of each ln θ. A small one is the relative error of θ."""
        return self._named(self.covariance.diagonal().sqrt().cpu().numpy())

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The 95% range of each parameter, by those errors, within what is possible."""
        reach = Z95 * np.array([*self.errors.values()])[:, None] * [-1, 1]
        with np.errstate(over="ignore"):
            ends = np.exp(self.x[: len(self.free), None] + reach).clip(
                *self.target.beliefs.possible.T[..., None]
            )
        return dict(zip(self.free, map(tuple, ends.tolist()), strict=True))

    @property
    def at_bounds(self) -> list[str]:
        """The parameters that ended at a bound, where errors mean little."""
        room = np.minimum(self.x - self.target.low, self.target.high - self.x)
        return [name for name, own in self._named(room).items() if own < 1e-6]

    @cached_property
    def unlearnable(self) -> list[str]:
        """What these data cannot tell, in words."""
        return unlearnable(self.information[None], self.free)

    @property
    def replicates(self) -> dict[str, dict[str, float]]:
        """For each replicate, its own values of the parameters that vary."""
        target, values = self.target, np.exp(self.target.spreading @ self.x)
        parts = target.parts[self.best.dataset[0] * target.days :]
        return {
            part[0].replicate: {self.free[i]: float(own[i]) for i in target.varying}
            for part, own in zip(parts, values, strict=False)
            if target.varying
        }

    @property
    def spread(self) -> dict[str, float]:
        """For those, the standard deviation of ln θ between replicates."""
        names = [self.free[i] for i in self.target.varying]
        return dict(zip(names, self.target.spread(self.x).tolist(), strict=True))

    @property
    def _size(self) -> int:
        return len(self.x) - len(self.target.varying)

    @property
    def aic(self) -> float:
        """2 k − 2 ln L; lower is better. A parameter that varies counts once for each replicate."""
        return 2 * self._size - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """Likewise, k ln(cells) − 2 ln L."""
        return self._size * math.log(len(self.data)) - 2 * self.log_likelihood

    @cached_property
    def _normal(self) -> Floats:
        """The covariance of x, which the bounds keep finite."""
        return np.linalg.inv(self.best.information[0] + self.target.believed + self.target.vague)

    def plausible(self, count: int, seed: int) -> tuple[Floats, float]:
        """Draws of x from the normal approximation, and the share that it got wrong.

        Those that the true posterior rules out, as along a curved ridge, are drawn in.
        """
        from scipy.special import chdtri  # Slow to import, and seldom needed.

        self.check()
        target, values, vectors = self.target, *np.linalg.eigh(self._normal)
        normal = np.random.default_rng(seed).standard_normal((-(-count // 2), len(self.x)))
        steps = np.concatenate([normal, -normal])[:count] * np.sqrt(values.clip(min=0)) @ vectors.T
        steps = (self.x + steps).clip(target.low, target.high) - self.x
        doubtful, wrong = np.arange(count), list[int]()
        while len(doubtful) and len(wrong) < _HALVINGS:
            near = self.best[np.zeros(len(doubtful), np.int64)]
            value = target(self.x + steps[doubtful], near.dataset, near, False).value
            doubtful = doubtful[near.value - value > chdtri(len(self.x), 1e-4) / 2]
            wrong.append(len(doubtful))
            steps[doubtful] /= 2
        steps[doubtful] = 0
        return self.x + steps, wrong[0] / count

    @cached_property
    def approximation(self) -> tuple[Floats, float]:
        """`plausible`, for the draws of `prior`."""
        return self.plausible(_DRAWS, self.seed)

    @property
    def normal(self) -> tuple[Floats, Floats]:
        """The mean and the covariance of the normal approximation of ln θ."""
        return self.x[: len(self.free)], self._normal[: len(self.free), : len(self.free)]

    @property
    def prior(self) -> Prior:
        """That approximation of the posterior, for the next design or the next fit."""
        return self.as_prior(self.approximation[0][:, : len(self.free)], *self.normal)

    def as_prior(self, logs: Floats, centre: Floats, spread: Floats) -> Prior:
        """Those draws of ln θ, (draw, free), which know the data that they have counted."""
        cells = frozenset(m for s in self.data.samples for m in s.marks[:_MARKS].tolist())
        done = frozenset(each.outline for each in self.data.experiments)
        for earlier in self.target.beliefs.prior.learned:
            cells, done = cells | earlier.cells, done | earlier.experiments
        draws, mean, square = map(torch.from_numpy, (np.exp(logs), centre, (spread + spread.T) / 2))
        return Prior({self.free: Learned(draws, mean, square, cells, done)})

    def to_frame(self) -> "pd.DataFrame":
        """A row for each parameter."""
        import pandas as pd  # Slow to import, and only tables need it.

        rows = [(n, float(self.theta[n]), self.errors[n], *self.ranges[n]) for n in self.free]
        return pd.DataFrame(rows, columns=["parameter", "value", "error", "low", "high"])

    def notes(self) -> list[str]:
        """What to know before trusting the values."""
        notes = [] if self.converged else ["The fit stopped before it reached a maximum."]
        if self.at_bounds:
            notes.append(f"At a bound, so without a sound error: {', '.join(self.at_bounds)}.")
        failed = [start.reason for start in self.starts if start.status == "failed"]
        if failed:
            notes.append(f"{len(failed)} start(s) failed. For one, {failed[0]}")
        return notes + self.unlearnable

    def __repr__(self) -> str:
        if self.failed:
            return f"Fit that failed: {self.failed}"
        width = max(map(len, self.free))
        rows = [
            f"{name:{width}}  {float(self.theta[name]):<10.4g}  95%: {low:.3g} to {high:.3g}"
            for name, (low, high) in self.ranges.items()
        ]
        scores = f"ln L = {self.log_likelihood:.2f}, AIC = {self.aic:.1f}"
        return "\n  ".join([f"Fit to {len(self.data):,} cells: {scores}", *rows, *self.notes()])


def as_fit(fit: object) -> Fit:
    """Refuse anything but a fit that has values."""
    if not isinstance(fit, Fit):
        raise InputError(f"expected the result of ft.fit, not {fit!r:.80}.")
    fit.check()
    return fit
