"""One experiment: what is applied, when cells are sampled, and what is counted in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsptorch.errors import InputError, located, unknown
from fsptorch.model.network import Model
from fsptorch.model.values import as_mapping, as_number, as_numbers, as_texts
from fsptorch.protocol.signals import Steps


@dataclass(frozen=True, init=False)
class Experiment:
    """Snapshots of independent cells under one input protocol.

    Args:
        times: When cells are sampled, in any order. Results keep that order.
        cells: The cells per sample: one number, or one for each time.
        observe: What is counted, jointly, in each cell: species, or sums such as "nuc + cyto".
        inputs: `Steps` for each input that leaves its resting value. A number holds from 0.
    """

    times: tuple[float, ...]
    cells: tuple[float, ...]
    observe: tuple[str, ...]
    inputs: Mapping[str, Steps]

    def __init__(
        self,
        times: Any,
        cells: Any = 1,
        observe: Sequence[str] | None = None,
        inputs: Mapping[str, Steps | float] | None = None,
    ) -> None:
        times, cells = as_numbers(times, "times"), as_numbers(cells, "cells")
        if not times:
            raise InputError("times is empty. Give at least one time.")
        if len(cells) not in (1, len(times)):
            raise InputError(
                f"cells has {len(cells)} numbers for {len(times)} times. Give one, or one per time."
            )
        if min(cells) < 0:
            raise InputError(f"cells must not be negative, but one is {min(cells):g}.")
        signals = {
            name: given if isinstance(given, Steps) else _constant(name, given)
            for name, given in as_mapping(inputs, "inputs").items()
        }
        object.__setattr__(self, "times", times)
        object.__setattr__(self, "cells", cells * (len(times) // len(cells)))
        object.__setattr__(self, "observe", () if observe is None else as_texts(observe, "observe"))
        object.__setattr__(self, "inputs", signals)
        if min(times) < self.start:
            raise InputError(
                f"times has {min(times):g}, before the clock starts at {self.start:g}. "
                "It starts at 0, or at the earliest switch if that is negative."
            )

    def __hash__(self) -> int:
        return hash((self.times, self.cells, self.observe, frozenset(self.inputs.items())))

    @property
    def start(self) -> float:
        """When the cells are in the model's initial state."""
        return min([0.0, *(time for steps in self.inputs.values() for time in steps.times[:1])])

    def levels(self, model: Model, time: float) -> tuple[float, ...]:
        """The values of the model's inputs from that time on."""
        return tuple(
            self.inputs[name].at(time, resting) if name in self.inputs else resting
            for name, resting in model.inputs.items()
        )

    def check(self, model: Model) -> None:
        """Refuse names that the model does not have."""
        for name in self.inputs:
            if name not in model.inputs:
                raise InputError(f"inputs: {unknown('input', name, model.inputs)}")
        with located("observe"):
            readout(self.observe, model.species)


def readout(observe: Sequence[str], species: Sequence[str]) -> NDArray[np.int32]:
    """The matrix (observable, species) that turns a state into the observed counts."""
    matrix = np.zeros((len(observe), len(species)), np.int32)
    for row, text in zip(matrix, observe, strict=True):
        for name in map(str.strip, text.split("+")):
            if name not in species:
                hint = "" if name.isidentifier() else ' Give species, or sums such as "A + B".'
                raise InputError(unknown("species", name, species) + hint)
            row[species.index(name)] += 1
    return matrix


def as_experiments(given: Any, model: Model) -> list[Experiment]:
    """One experiment or several, each checked against the model."""
    if not isinstance(model, Model):
        raise InputError(f"model must be an ft.Model, not {model!r:.80}.")
    experiments = list(given) if isinstance(given, Sequence) else [given]
    if not experiments or not all(isinstance(e, Experiment) for e in experiments):
        raise InputError(f"expected an ft.Experiment or a list of them, not {given!r:.80}.")
    for experiment in {(e.observe, *e.inputs): e for e in experiments}.values():
        experiment.check(model)
    return experiments


def _constant(name: str, level: Any) -> Steps:
    if isinstance(level, Mapping):
        raise InputError(f'input "{name}": write ft.Steps({level!r:.80}).')
    return Steps({0.0: as_number(level, f'input "{name}"')})
