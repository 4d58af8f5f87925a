"""The solved distributions of one experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Scope
from fsptorch.errors import InputError, LimitError, UnsuitedError
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.walk import Effort
from fsptorch.model.start import StateTable
from fsptorch.model.values import as_texts
from fsptorch.protocol.experiment import readout

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_ARRAY = 10**9


@dataclass(frozen=True, eq=False)
class Solution:
    """The distribution at each of an experiment's times, for each batch member.

    Wherever a species is asked for, a sum such as "nuc + cyto" will do. A mean or a variance may
    also be that of one of the model's definitions.

    Attributes:
        species: The model's species.
        times: (time,), in the order given.
        states: (state, species), int64.
        probability: (*batch, time, state).
        lost_mass: (*batch, time), the probability that left the state set.
        effort: The states, steps and products that it took.
    """

    species: tuple[str, ...]
    times: Tensor
    states: Tensor
    probability: Tensor
    lost_mass: Tensor
    effort: Effort
    _problem: Problem
    _sharpened: Callable[[tuple[str, int]], "Solution"]
    _given: Callable[[], Scope]

    @property
    def integrator(self) -> str:
        """The names of the integrators that took steps, the busiest first."""
        return " and ".join(name for name, _ in self.effort.steps.most_common()) or "No integrator"

    def marginal(self, *species: str) -> Tensor:
        """The joint distribution of some species, (*batch, time, count, ...), counting from 0."""
        counts = self._counts([name for each in species for name in as_texts(each, "species")])
        sizes, leading = (counts.amax(0) + 1).tolist(), self.probability.shape[:-1]
        if np.prod([*leading, *sizes], dtype=float) > _LARGEST_ARRAY:
            raise LimitError(
                f"this marginal would have the shape {(*leading, *sizes)}. "
                "Ask for fewer species, or use `states` and `probability`."
            )
        cell = torch.zeros_like(counts[:, 0])
        for size, column in zip(sizes, counts.T, strict=True):
            cell = cell * size + column
        flat = self.probability.new_zeros(*leading, int(np.prod(sizes)))
        return flat.index_add(-1, cell, self.probability).view(*leading, *sizes)

    def mean(self, species: str) -> Tensor:
        """(*batch, time). If it rests on the far tail, the model is solved again more finely."""
        return self._moment(species, 0)

    def variance(self, species: str) -> Tensor:
        """(*batch, time). Likewise."""
        return self._moment(species, 1)

    def _moment(self, species: str, which: int) -> Tensor:
        values, model, solution = self._values(species).detach(), self._problem.model, self
        doubt = moment_doubt(
            self._problem, self.probability.detach(), self.lost_mass, values, which
        )
        if not (doubt <= 1).all():
            if species not in model.definitions:
                solution = self._sharpened((species, which))
            elif reads := model.closure([species]) & {*self.species}:
                solution = self._sharpened((" + ".join(reads), 1))
        return moments(solution.probability, solution._values(species))[which]

    def _values(self, name: str) -> Tensor:
        """In each state, as (..., state)."""
        model = self._problem.model
        if not isinstance(name, str) or name not in model.definitions:
            return self._counts([name])[:, 0].double()
        if not model.closure([name]).isdisjoint(model.species[len(self.species) :]):
            raise UnsuitedError(
                f'"{name}" reads an extrinsic rate, which a solution does not keep.'
            )
        scope = self._given() | dict(zip(self.species, self.states.T.double(), strict=True))
        value = model.evaluate([model.definitions[name]], scope)[0] + 0 * scope["t"]
        return value.reshape(*self.lost_mass.shape, -1).where(self.probability != 0, 0)

    def covariance(self, one: str, other: str) -> Tensor:
        """(*batch, time). Likewise."""
        self._counts([one, other])
        apart = self.variance(one) + self.variance(other)
        return (self.variance(f"{one} + {other}") - apart) / 2

    def to_frame(self, species: Sequence[str] | None = None) -> "pd.DataFrame":
        """The marginals: a row for each batch member, time, species and count."""
        import pandas as pd  # Slow to import, and only tables need it.

        frames = []
        for name in self.species if species is None else as_texts(species, "species"):
            p = self.marginal(name).numpy(force=True)
            p = p.reshape(-1, self.times.numel(), p.shape[-1])
            member, time, count = p.nonzero()
            batch = {"member": member} if self.lost_mass.ndim > self.times.ndim else {}
            times = self.times.reshape(-1).numpy(force=True)[time]
            own = {"time": times, "species": name, "count": count, "probability": p[p != 0]}
            frames.append(pd.DataFrame(batch | own))
        return pd.concat(frames, ignore_index=True)

    def without_time(self) -> "Solution":
        """At the first time, taken as an endless wait."""
        return replace(
            self,
            times=self.times[0] + torch.inf,
            probability=self.probability[..., 0, :],
            lost_mass=self.lost_mass[..., 0],
            _sharpened=partial(_sharpened_at_rest, self),
        )

    def as_start(self) -> StateTable:
        """The distribution at the latest time, to use as another model's `initial`."""
        if self.probability.ndim > self.times.ndim + 1:
            raise InputError("a start is one distribution, but this solution holds a batch.")
        p = self.probability.detach().reshape(self.times.numel(), -1)[self.times.argmax()]
        return StateTable(dict(zip(self.species, self.states.T, strict=True)), p / p.sum())

    def _counts(self, names: object) -> Tensor:
        observe = as_texts(names, "species")
        if not observe:
            raise InputError(f"name at least one species: {', '.join(self.species)}.")
        matrix = torch.from_numpy(readout(observe, self.species)).to(self.states.device)
        return (self.states[:, None] * matrix).sum(-1)

    def __repr__(self) -> str:
        batch = tuple(self.lost_mass.shape[: self.lost_mass.ndim - self.times.ndim])
        when = f"at {len(self.times)} time(s)" if self.times.ndim else "at rest"
        return (
            f"Solution of {', '.join(self.species)} {when}"
            f"{f', batch {batch}' if batch else ''}\n"
            f"  {len(self.states):,} states, lost mass at most {self.lost_mass.max():.1e}\n"
            f"  {self.integrator}: {self.effort.steps.total():,} steps, "
            f"{self.effort.products:,} products"
        )


def _sharpened_at_rest(found: Solution, moment: tuple[str, int]) -> Solution:
    return found._sharpened(moment).without_time()


def moments(p: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of counts under distributions p, both (..., state)."""
    mass = p.sum(-1)
    # Counting from the likeliest state makes a certain count exact.
    origin = counts.expand_as(p).gather(-1, p.argmax(-1, keepdim=True))[..., 0].detach()
    offset = counts - origin[..., None]
    shift = (p * offset).sum(-1) / mass
    return origin + shift, (p * (offset - shift[..., None]) ** 2).sum(-1) / mass


def moment_doubt(problem: Problem, p: Tensor, lost: Tensor, counts: Tensor, which: int) -> Tensor:
    """The estimated error of the mean (0) or the variance (1), over the allowed one."""
    tolerance, (mean, variance) = problem.method.tolerance, moments(p, counts)
    # What went astray would be about as far from the mean as the furthest state, or beyond.
    far = 1.5 * ((counts - mean[..., None]).abs() * (p != 0)).amax(-1) + (lost > 0)
    astray, value = lost + problem.step_tolerance, variance.sqrt() if which else mean
    slack = 10 * tolerance * value + 1e-3 * tolerance  # Near zero, the error is absolute.
    return astray * far**2 / (slack * value.maximum(slack)) if which else astray * far / slack
