"""The log posterior that a fit climbs and a chain samples.

Its argument x is ln θ of the free parameters, then each replicate's offsets from those that vary.
The offsets are normal with an uncertain variance, which makes them Student's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import Error, InputError, LimitError, ModelError
from fsptorch.fsp.method import FSP
from fsptorch.inference.beliefs import Beliefs
from fsptorch.inference.evidence import Scores
from fsptorch.inference.likelihood import likelihood_of
from fsptorch.information.replicates import Replicates
from fsptorch.model.batch import Batch
from fsptorch.protocol.cells import Sample
from fsptorch.protocol.columns import label_key

_WORTH = 2  # Of the spread that the user states, in replicates.
_FARTHEST = 10.0  # Offset.
_HOPELESS = 100.0  # A point that is this much less likely than the last need not be resolved.


@dataclass
class Points:
    """The target at some members' x.

    Attributes:
        x: (member, coordinate).
        dataset: (member,).
        value: (member,), −∞ where it failed.
        parts: (member, replicate), the log-likelihoods.
        gradient: (member, coordinate).
        information: (member, coordinate, coordinate), the data's and the replicates'.
        hints: (member, replicate, 2), for the next solve.
        reason: (member,), why it failed, or "".
        limited: (member,), whether it failed at a limit, which a larger one might lift.
    """

    x: Floats
    dataset: Ints
    value: Floats
    parts: Floats
    gradient: Floats
    information: Floats
    hints: Floats
    reason: np.ndarray
    limited: Mask

    def __getitem__(self, rows: np.ndarray | list[int]) -> "Points":
        return Points(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __setitem__(self, rows: np.ndarray, other: "Points") -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)


@dataclass(frozen=True)
class Settings:
    """How the data are scored."""

    replicates: Replicates | None
    outliers: float
    method: Method
    device: torch.device


def by_day(samples: Sequence[Sample], settings: Settings) -> list[list[Sample]]:
    """The samples of each replicate, or all together if nothing varies."""
    if not settings.replicates:
        return [list(samples)]
    days: dict[str, list[Sample]] = {}
    for sample in samples:
        days.setdefault(label_key(sample.replicate), []).append(sample)
    if "" in days:
        raise InputError("the data do not say each cell's replicate. Read them with `replicate`.")
    return list(days.values())


class Target:
    """For one data set, or for several that are fitted separately.

    Attributes:
        days: The number of replicates in each, or 1 if nothing varies between them.
        parts: The samples of each data set's replicates.
        spreading: (replicate, free, coordinate), from x to each replicate's ln θ.
        low: (coordinate,).
        high: Likewise.
        believed: (coordinate, coordinate), the prior's information.
    """

    def __init__(
        self, beliefs: Beliefs, datasets: Sequence[Sequence[Sample]], settings: Settings
    ) -> None:
        self.beliefs, self.datasets, self.settings = beliefs, datasets, settings
        self.model, self.free, replicates = beliefs.model, beliefs.free, settings.replicates
        self.varying = replicates.columns(self.free) if replicates else []
        self.guess = np.array([*replicates.spread.values()] if replicates else [])
        self.parts = [day for samples in datasets for day in by_day(samples, settings)]
        self.days = len(self.parts) // len(datasets)
        self.likelihood = likelihood_of(self.parts, settings.method, settings.outliers)
        size, offsets = len(self.free), self.days * len(self.varying)
        self.spreading = np.tile(np.eye(size, size + offsets), (self.days, 1, 1))
        for day, own in enumerate(np.split(size + np.arange(offsets), self.days)):
            self.spreading[day, self.varying, own] = 1
        self.low = np.pad(beliefs.low, (0, offsets), constant_values=-_FARTHEST)
        self.high = np.pad(beliefs.high, (0, offsets), constant_values=_FARTHEST)
        self.believed = np.pad(beliefs.information, (0, offsets))

    def by(self, method: Method) -> "Target":
        """The same by another method. Only the FSP allows for outliers."""
        outliers = self.settings.outliers * isinstance(method, FSP)
        return Target(
            self.beliefs, self.datasets, replace(self.settings, method=method, outliers=outliers)
        )

    @property
    def identity(self) -> str:
        """A text that differs between different targets."""
        cells = [s.fingerprint for own in self.datasets for s in own]
        probes = self.beliefs(
            np.stack([self.beliefs.start, (self.beliefs.low + self.beliefs.high) / 2])
        )[0]
        settings = replace(self.settings, device=torch.device("cpu"))
        numbers = np.concatenate([self.low, self.high, probes]).round(6).tolist()
        return f"{self.model.__getstate__()} {self.free} {numbers} {settings} {cells}"

    @property
    def vague(self) -> Floats:
        """(coordinate, coordinate), the information of a uniform law within the bounds."""
        return np.diag(12 / (self.high - self.low) ** 2)

    def offsets(self, x: Floats) -> Floats:
        """(..., replicate, varying)."""
        return x[..., len(self.free) :].reshape(*x.shape[:-1], self.days, len(self.varying))

    def spread(self, x: Floats) -> Floats:
        """(..., varying). The shared value takes up one degree of freedom."""
        squares = _WORTH * self.guess**2 + (self.offsets(x) ** 2).sum(-2)
        return np.sqrt(squares / (_WORTH + self.days - 1))

    def setup(self, x: Floats, free: Sequence[str]) -> Setup:
        """With a member for each row of x and each replicate."""
        logs = np.einsum("rfc,mc->fmr", self.spreading, x).reshape(len(self.free), -1)
        theta = dict(zip(self.free, np.exp(logs), strict=True))
        batch = Batch.of(self.model, theta, self.settings.device)
        # Messages name a member by its values, since its place here means nothing to the user.
        return Setup(self.model, replace(batch, shape=()), free, self.settings.method)

    @torch.no_grad()
    def __call__(
        self, x: Floats, dataset: Ints, near: Points | None = None, slopes: bool = True
    ) -> Points:
        """At those x. Points nearby make it cheaper, and let it give up on what is far worse."""
        count, days, size = len(x), self.days, len(self.free)
        part, hints, bar = (dataset[:, None] * days + np.arange(days)).ravel(), None, None
        if near:
            hints = near.hints.reshape(-1, 2)
            bar = (near.parts - _HOPELESS - 0.05 * (days > 1) * np.abs(near.parts)).ravel()
        try:
            scores = self.likelihood(self.setup(x, self.free if slopes else ()), part, hints, bar)
        except (ModelError, LimitError) as error:  # Which member it was is found by halving.
            found = self.nowhere(x, dataset, error)
            for half in np.array_split(np.arange(count), 2) if count > 1 else ():
                found[half] = self(x[half], dataset[half], near[half] if near else None, slopes)
            return found
        found = self.nowhere(x, dataset)
        found.parts = scores.value.cpu().numpy().reshape(count, days)
        found.hints = scores.hints.reshape(count, days, 2)
        for member, reason in (scores.failed | scores.unsolved).items():
            found.reason[member // days] = str(reason)
            found.limited[member // days] |= isinstance(reason, LimitError)
        value, found.gradient[:, :size] = self.beliefs(x[:, :size])
        squares = (_WORTH + days - 1) * self.spread(x) ** 2
        found.value = value + found.parts.sum(1) - (_WORTH + days) / 2 * np.log(squares).sum(1)
        pull = (_WORTH + days) * self.offsets(x) / squares[:, None]
        found.gradient[:, size:] = -pull.reshape(count, -1)
        own = np.arange(size, x.shape[1])
        found.information[:, own, own] = np.tile(self.spread(x) ** -2, days)
        if slopes:
            self._add_slopes(found, scores)
        sound = np.isfinite(found.value + found.gradient.sum(1) + found.information.sum((1, 2)))
        found.value[~sound], found.gradient[~sound], found.information[~sound] = -np.inf, 0, 0
        return found

    def _add_slopes(self, found: Points, scores: Scores) -> None:
        shape = *found.parts.shape, len(self.free)
        gradient, information = (
            np.nan_to_num(each.cpu().numpy()).clip(-1e100, 1e100)
            for each in (scores.gradient, scores.information)
        )
        found.gradient += np.einsum("rfc,mrf->mc", self.spreading, gradient.reshape(shape))
        turned = self.spreading.transpose(0, 2, 1)
        found.information += (turned @ information.reshape(*shape, -1) @ self.spreading).sum(1)

    def nowhere(self, x: Floats, dataset: Ints, error: Error | None = None) -> Points:
        """Points that have no likelihood."""
        count, days = len(x), self.days
        value, parts = np.full(count, -np.inf), np.full((count, days), -np.inf)
        slopes = np.zeros(x.shape), np.zeros((*x.shape, x.shape[1]))
        hints = np.full((count, days, 2), np.nan)
        reasons = np.full(count, str(error or ""), object)
        limited = np.full(count, isinstance(error, LimitError))
        return Points(x.copy(), dataset.copy(), value, parts, *slopes, hints, reasons, limited)
