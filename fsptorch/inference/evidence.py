"""Data arranged for a batch of solves, each of which is scored against one part of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats
from fsptorch.errors import LimitError
from fsptorch.protocol.cells import Sample, protocol
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.view import View

LEAST = 1e-280  # A cell that is less likely than this counts as impossible.


class Evidence:
    """A spot is one time under one protocol.

    Args:
        parts: Data sets, or the replicates of one.

    Attributes:
        experiments: One for each protocol, with the times of all parts.
        first: The number of each experiment's first spot.
        placed: For each view, its samples, each with its spot and its part.
    """

    def __init__(self, parts: Sequence[Sequence[Sample]]) -> None:
        self.parts = parts
        protocols: dict[Any, list[tuple[int, Sample]]] = {}
        for part, samples in enumerate(parts):
            for sample in samples:
                protocols.setdefault(protocol(sample), []).append((part, sample))
        self.experiments: list[Experiment] = []
        self.placed: dict[View, list[tuple[Sample, int, int]]] = {}
        self.first, self.spots = list[int](), 0
        for (view, inputs), own in protocols.items():
            times = sorted({sample.time for _, sample in own})
            spot = {time: self.spots + i for i, time in enumerate(times)}
            self.placed.setdefault(view, []).extend((s, spot[s.time], part) for part, s in own)
            self.experiments.append(Experiment(times, 1, view, dict(inputs)))
            self.first.append(self.spots)
            self.spots += len(times)


@dataclass
class Scores:
    """The log-likelihood of each member. Parameters are in `Batch.units`.

    Attributes:
        value: (member,), −∞ for one that failed.
        gradient: (member, free).
        information: (member, free, free), Fisher's.
        hints: (member, 2): what the solve needed, as a start for one nearby.
        failed: The reason for each member that the data rule out.
        unsolved: The error for each that could not be solved.
    """

    value: Tensor
    gradient: Tensor
    information: Tensor
    hints: Floats
    failed: dict[int, str] = field(default_factory=dict)
    unsolved: dict[int, LimitError] = field(default_factory=dict)

    @classmethod
    def zeros(cls, setup: Setup) -> "Scores":
        """For each of its members, to be filled in."""
        like, count, size = setup.batch.values, len(setup.batch), len(setup.free)
        value, gradient, information = (like.new_zeros(count, *[size] * n) for n in range(3))
        return cls(value, gradient, information, np.full((count, 2), np.nan))

    def give_up(self, member: int, error: LimitError) -> None:
        """Note that a member could not be solved."""
        self.unsolved[member], self.value[member] = error, -np.inf


def place_of(sample: Sample, cell: int) -> str:
    """A cell in words."""
    seen = zip(sample.experiment.observe, sample.values[cell], strict=True)
    values = ", ".join(f"{name} = {value:g}" for name, value in seen)
    source = sample.source and f" of {sample.source}"
    return f"row {sample.rows[cell]}{source} ({sample}; {values})"
