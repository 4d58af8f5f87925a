"""Moment equations depend on no parameter's value, so those of the latest models are kept."""

import copy
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import torch

from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Ints
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model
from fsptorch.moments.central import Central
from fsptorch.moments.channels import Channels
from fsptorch.moments.closed import Closed
from fsptorch.moments.equations import Equations
from fsptorch.moments.method import MomentMethod

_Kind = TypeVar("_Kind", bound=Equations)
_MOST_KEPT = 500  # Linear equations, whose memory grows as the square.


@dataclass(unsafe_hash=True)
class Derivation:
    """All that the equations for some observables' cumulants, up to an order, depend on."""

    model: Model
    free: tuple[str, ...]
    method: MomentMethod
    device: torch.device
    observed: tuple[tuple[int, ...], ...]
    order: int
    _small: Closed | None = field(default=None, init=False, compare=False)

    @classmethod
    def of(cls, problem: Setup, matrix: Ints, order: int) -> "Derivation":
        """The matrix is (observable, species)."""
        assert isinstance(problem.method, MomentMethod)
        device, observed = problem.batch.values.device, tuple(map(tuple, matrix.tolist()))
        own = cls(problem.model, (*problem.free,), problem.method, device, observed, order)
        # A function of constants is worked out at once, and a module's weights may change.
        return own if problem.model.functions else _kept(own)

    @cached_property
    def channels(self) -> Channels:
        """Conserved totals replace a species each, if the equations then close."""
        channels = self._channels(True)
        return self._channels(False) if channels.unclosed and channels.replaced else channels

    def closed(self, problem: Setup, duration: float) -> Closed:
        """The linear equations at that problem's parameters, to run at most that long."""
        derived = self._small or self._closed()
        self._small = derived if derived.size <= _MOST_KEPT else None
        equations = _at(derived, problem)
        equations.duration = duration
        return equations

    def central(self, problem: Setup) -> Central:
        """The nonlinear ones."""
        return _at(self._central, problem)

    @torch.inference_mode(False)
    def _closed(self) -> Closed:
        return Closed(self._blank, self.channels, np.array(self.observed), self.order)

    @cached_property
    @torch.inference_mode(False)
    def _central(self) -> Central:
        channels = self._channels(False) if self.channels.replaced else self.channels
        return Central(self._blank, channels, np.array(self.observed), self.order, self.method)

    @torch.inference_mode(False)
    def _channels(self, reduced: bool) -> Channels:
        highest = max(self.order, self.method.order or 0, self.method.needs)
        like = self._blank.batch.values.new_zeros(0)
        return Channels(self.model, np.array(self.observed), highest, like, reduced)

    @property
    def _blank(self) -> Setup:
        """Without samples, so that none are kept."""
        names = tuple(self.model.parameters)
        values = torch.zeros(0, len(names), dtype=torch.float64, device=self.device)
        return Setup(self.model, Batch(names, values, (0,)), self.free, self.method)


@lru_cache(maxsize=8)
def _kept(derivation: Derivation) -> Derivation:
    """The first that was equal to it."""
    return derivation


def _at(equations: _Kind, problem: Setup) -> _Kind:
    equations = copy.copy(equations)
    equations.problem = problem
    return equations
