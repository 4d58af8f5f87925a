"""One experiment: what is applied, when cells are sampled, and what is counted in them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsptorch.errors import InputError, LimitError, located, unknown
from fsptorch.model.network import Model, as_model
from fsptorch.model.values import Variable, as_mapping
from fsptorch.protocol.signals import Curve, Signal, Steps, as_signal
from fsptorch.protocol.view import View

MAX_CELLS = 10**12  # Far below where a float stops counting in ones.
_AT_REST = Steps({})


@dataclass(frozen=True, init=False)
class Experiment:
    """Snapshots of independent cells under one input protocol.

    Args:
        times: When cells are sampled, in any order. Results keep that order.
        cells: The cells per sample: one number, or one for each time.
        observe: What is counted, jointly, in each cell: species, or sums such as "nuc + cyto".
            A dictionary gives each a detector, a list of them, or None.
        inputs: A signal, such as `Steps`, for each input that leaves its resting value. A number
            holds from 0, and so does a function of time.
    """

    times: tuple[float, ...]
    cells: tuple[float, ...]
    observe: View
    inputs: Mapping[str, Signal]
    variables: tuple[Variable, Variable] = field(compare=False, repr=False)

    def __init__(
        self,
        times: Any,
        cells: Any = 1,
        observe: Sequence[str] | Mapping[str, Any] | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        named = {"times": times, "cells": cells}.items()
        variables = tuple(v if isinstance(v, Variable) else Variable.of(v, n) for n, v in named)
        times, cells = (variable.numbers for variable in variables)
        if not times:
            raise InputError("times is empty. Give at least one time.")
        if len(cells) not in (1, len(times)):
            raise InputError(
                f"cells has {len(cells)} numbers for {len(times)} times. Give one, or one per time."
            )
        if min(cells) < 0:
            raise InputError(f"cells must not be negative, but one is {min(cells):g}.")
        check_cells(max(cells))
        signals = {n: as_signal(given, n) for n, given in as_mapping(inputs, "inputs").items()}
        object.__setattr__(self, "variables", variables)
        object.__setattr__(self, "times", times)
        object.__setattr__(self, "cells", cells * (len(times) // len(cells)))
        object.__setattr__(self, "observe", View.of(observe))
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

    @property
    def outline(self) -> tuple[tuple[float, ...], tuple[str, ...]]:
        """Its times, and its observables and inputs in words, by which it is known again."""
        done = (f"{name} = {signal}" for name, signal in self.inputs.items())
        return tuple(sorted(set(self.times))), tuple(sorted([*self.observe, *done]))

    def cells_at(self, index: int, like: Tensor) -> Tensor:
        """The cells at the time of that index, differentiable."""
        return self.variables[1].tensor(like).expand(len(self.times))[index]

    def pieces(self, time: float) -> dict[str, int]:
        """The piece of each signal that holds from that time on."""
        return {name: signal.piece(time) for name, signal in self.inputs.items()}

    def levels(self, model: Model, pieces: Mapping[str, int]) -> tuple[Hashable, ...]:
        """`Signal.key` of each of the model's inputs, in those pieces."""
        return tuple(
            self.inputs[name].key(pieces[name], resting) if name in pieces else resting
            for name, resting in model.inputs.items()
        )

    def varies(self, model: Model, pieces: Mapping[str, int]) -> bool:
        """Whether an input changes within those pieces."""
        return not all(isinstance(level, float) for level in self.levels(model, pieces))

    def input_values(
        self, model: Model, pieces: Mapping[str, int], t: Tensor, watch: Any = None
    ) -> Tensor:
        """(time, input), for t (time, 1). The user's own functions run under the watch."""
        columns = [t[:, :0]]
        for name, resting in model.inputs.items():
            signal = self.inputs.get(name, _AT_REST)
            with watch if watch and isinstance(signal, Curve) else nullcontext():
                columns.append(signal.level(pieces.get(name, 0), t, resting))
        return torch.cat(columns, 1)

    @property
    def kinks(self) -> NDArray[np.float64]:
        """Where its signals are not smooth, other than between pieces."""
        return np.array([time for signal in self.inputs.values() for time in signal.kinks])

    @property
    def tracked(self) -> list[Variable]:
        """Its times, cells and levels that ask for gradients."""
        own = [*self.variables, *(v for signal in self.inputs.values() for v in signal.variables)]
        return [variable for variable in own if variable.source is not None]

    def rebuilt(self, change: Callable[[Variable], Variable]) -> "Experiment":
        """The experiment with each of its variables changed."""
        times, cells = map(change, self.variables)
        inputs = {name: signal.rebuilt(change) for name, signal in self.inputs.items()}
        return Experiment(times, cells, self.observe, inputs)

    def check(self, model: Model) -> None:
        """Refuse names that the model does not have."""
        for name in self.inputs:
            if name not in model.inputs:
                raise InputError(f"inputs: {unknown('input', name, model.inputs)}")
        with located("observe"):
            readout(self.observe, model.species)
            self.observe.check(model)


def check_cells(cells: float) -> None:
    """Refuse a number past the limit."""
    if cells > MAX_CELLS:
        raise LimitError(f"{cells:.3g} cells pass the limit of {MAX_CELLS:.0e}. Plan for fewer.")


def readout(observe: Sequence[str], species: Sequence[str]) -> NDArray[np.int64]:
    """The matrix (observable, species) that turns a state into the observed counts."""
    matrix = np.zeros((len(observe), len(species)), np.int64)
    for row, text in zip(matrix, observe, strict=True):
        for name in map(str.strip, text.split("+")):
            if name not in species:
                hint = "" if name.isidentifier() else ' Give species, or sums such as "A + B".'
                raise InputError(unknown("species", name, species) + hint)
            row[species.index(name)] += 1
    return matrix


def as_experiments(given: Any, model: Model) -> list[Experiment]:
    """One experiment or several, each checked against the model."""
    as_model(model)
    experiments = given if isinstance(given, Sequence) else [given]
    if not experiments or not all(isinstance(e, Experiment) for e in experiments):
        raise InputError(f"expected an ft.Experiment or a list of them, not {given!r:.80}.")
    for experiment in {(e.observe, *e.inputs): e for e in experiments}.values():
        experiment.check(model)
    return [e.rebuilt(Variable.now) if e.tracked else e for e in experiments]


def as_experiment(given: Any, model: Model) -> Experiment:
    """Just one."""
    experiments = as_experiments(given, model)
    if not isinstance(given, Experiment):
        raise InputError("expected one experiment, not a list. Make one call for each.")
    return experiments[0]
