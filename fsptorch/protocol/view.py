"""What is measured in each cell, and through which detectors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, ModelError, unknown
from fsptorch.model.batch import Batch
from fsptorch.model.network import Model
from fsptorch.model.values import as_texts
from fsptorch.protocol.detectors import Detector, Range

Chain = tuple[Detector, ...]


class View(tuple[str, ...]):
    """The observables. Two views are equal only if their detectors are too.

    Attributes:
        chains: For each observable, its detectors in the order in which they act.
    """

    chains: tuple[Chain, ...]

    @classmethod
    def of(cls, observe: Any) -> "View":
        """From a list of observables, or a dictionary with a detector, several or None for each."""
        if isinstance(observe, View):
            return observe
        given = observe if isinstance(observe, Mapping) else {}
        view = cls(
            as_texts([*given] if observe is None or observe is given else observe, "observe")
        )
        view.chains = tuple(_as_chain(given.get(name), name) for name in view)
        return view

    def __eq__(self, other: object) -> bool:
        plain = ((),) * len(self)
        return tuple.__eq__(self, other) is True and self.chains == getattr(other, "chains", plain)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return repr(self.by_name() if any(self.chains) else tuple(self))

    def by_name(self) -> dict[str, Chain]:
        """Each observable's detectors."""
        return dict(zip(self, self.chains, strict=True))

    @property
    def continuous(self) -> list[bool]:
        """Whether each observable is an intensity."""
        return [bool(chain) and chain[-1].continuous for chain in self.chains]

    @property
    def parameters(self) -> dict[str, Range]:
        """Those that its detectors name, each with its range."""
        return ranges(detector for chain in self.chains for detector in chain)

    def check(self, model: Model) -> None:
        """Refuse a name that is none of the model's parameters."""
        for name in self.parameters:
            if name not in model.parameters:
                raise InputError(
                    f"a detector has an {unknown('parameter', name, model.parameters)}"
                )

    def check_values(self, batch: Batch) -> None:
        """Refuse a parameter outside its detector's range."""
        for name, (low, high) in self.parameters.items():
            values = batch.columns([name])[:, 0]
            for sample in (~((values >= low) & (values <= high))).nonzero()[:1, 0].tolist():
                raise ModelError(
                    f'for its detector, "{name}" must be from {low:g} to {high:g} '
                    f"{batch.describe(sample)}."
                )

    def draw(
        self, counts: Floats, theta: Mapping[str, float], random: np.random.Generator
    ) -> Floats:
        """What is recorded of some cells, (cell, observable)."""
        seen = counts.astype(np.float64)
        for column, chain in zip(seen.T, self.chains, strict=True):
            for detector in chain:
                column[:] = detector.draw(values_of(detector, theta), column, random)
        return seen


def ranges(detectors: Iterable[Detector]) -> dict[str, Range]:
    """The range that all of them allow to each parameter that they name."""
    found: dict[str, Range] = {}
    for name, (low, high) in (each for detector in detectors for each in detector.settings):
        if isinstance(name, str):
            before = found.get(name, (low, high))
            found[name] = max(low, before[0]), min(high, before[1])
    return found


def values_of(detector: Detector, theta: Mapping[str, Any]) -> list[Any]:
    """The detector's settings at those parameters."""
    return [theta[each] if isinstance(each, str) else each for each, _ in detector.settings]


def _as_chain(given: Any, name: str) -> Chain:
    chain = () if given is None else tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(isinstance(detector, Detector) for detector in chain):
        raise InputError(
            f'observe: "{name}" takes a detector such as ft.Binomial(0.5), a list of them, or '
            f"None, not {given!r:.80}."
        )
    if any(detector.continuous for detector in chain[:-1]):
        raise InputError(f'observe: Fluorescence must be the last detector of "{name}".')
    return chain
