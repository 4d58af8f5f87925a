"""Measured cells, sample by sample."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError, located
from fsptorch.model.network import Model, as_model
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.numerals import UNITS

if TYPE_CHECKING:
    import pandas as pd

_RUNS = 32
_ODD = 0x2545F4914F6CDD1D


@dataclass(frozen=True, eq=False)
class Sample:
    """The cells that were measured alike at one time.

    Attributes:
        experiment: Its one time, its cells, what was observed, and the inputs.
        values: (cell, observable).
        rows: (cell,), where each stands in its table.
        condition: Its label, or "".
        replicate: Likewise.
        source: The name of its table, or "".
        stated: Whether a whole experiment was given, so that other inputs are known to rest.
    """

    experiment: Experiment
    values: Floats
    rows: Ints
    condition: str = ""
    replicate: str = ""
    source: str = ""
    stated: bool = True

    @property
    def time(self) -> float:
        """When it was taken."""
        return self.experiment.times[0]

    @cached_property
    def tally(self) -> tuple[Floats, Ints, Ints]:
        """The different outcomes, (outcome, observable); each cell's; and the cells with each."""
        values = self.values.copy()
        for column, chain in zip(values.T, self.experiment.observe.chains, strict=True):
            column[:] = chain[-1].recorded(column) if chain else column
        outcomes, which = distinct_rows(values)
        return outcomes, which, np.bincount(which)

    @cached_property
    def fingerprint(self) -> str:
        """It changes with the values, the labels, and what was done."""
        done = f"{self.experiment} {self.replicate}".encode()
        cells = self.values[np.lexsort(self.values.T)]
        return hashlib.sha256(cells.tobytes() + done).hexdigest()[:16]

    @cached_property
    def marks(self) -> Ints:
        """Hashes of stretches of its columns, ascending, by which its cells are known again.

        A stretch has so many changes of value that it does not recur by chance.
        """
        found = [np.zeros(0, np.int64)]
        for column in np.ascontiguousarray(self.values.T):
            first = np.flatnonzero(np.diff(column, prepend=np.nan))
            runs = column[first].view(np.int64)
            runs = (runs ^ (runs >> 29)) * _ODD + np.diff(first, append=len(column))
            length = min(len(runs), _RUNS)
            if length >= _RUNS // 2:
                hashes = np.zeros(len(runs) - length + 1, np.int64)
                for i in range(length):
                    hashes = ((hashes ^ (hashes >> 31)) + runs[i : i + len(hashes)]) * _ODD
                found.append(hashes)
        return np.unique(np.concatenate(found))

    def __str__(self) -> str:
        replicate = self.replicate and f"replicate {self.replicate}"
        return ", ".join(filter(None, [self.condition, replicate, f"t = {self.time:g}"]))


@dataclass(frozen=True, eq=False)
class Cells:
    """A data set, as `read_cells` gives it. Its length is the number of cells.

    Attributes:
        samples: Its cells, by condition, replicate and time.
        time_unit: If the table states one.
    """

    samples: tuple[Sample, ...]
    time_unit: str | None = None

    def __len__(self) -> int:
        return sum(len(sample.values) for sample in self.samples)

    @property
    def experiments(self) -> list[Experiment]:
        """What was done, as `fisher` takes it: one for each protocol and replicate."""
        groups: dict[Any, list[Sample]] = {}
        for sample in self.samples:
            groups.setdefault((sample.replicate, protocol(sample)), []).append(sample)
        return [joined(group) for group in groups.values()]

    def check(self, model: Model) -> None:
        """Refuse what does not suit the model."""
        unit = UNITS.get((model.time_unit or "").casefold(), model.time_unit)
        if self.time_unit and unit and self.time_unit != unit:
            raise InputError(
                f"the table's times are in {self.time_unit}, but the model's time_unit is "
                f"{model.time_unit}. Convert one of them."
            )
        for sample in {(protocol(each), each.stated): each for each in self.samples}.values():
            with located(sample.source or "data"):
                sample.experiment.check(model)
                for name in () if sample.stated else model.inputs:
                    if name not in sample.experiment.inputs:
                        raise InputError(
                            f'the data do not say what the input "{name}" was. '
                            "In `inputs`, give it a column, a level or a signal."
                        )

    def to_frame(self) -> "pd.DataFrame":
        """One row for each cell."""
        import pandas as pd  # Slow to import, and only tables need it.

        keys = [
            key for key in ("condition", "replicate") if any(getattr(s, key) for s in self.samples)
        ]
        taken, frames = {name for sample in self.samples for name in sample.experiment.observe}, []
        for sample in self.samples:
            view = sample.experiment.observe
            columns = {key + "_" * (key in taken): getattr(sample, key) for key in (*keys, "time")}
            for name, values, continuous in zip(
                view, sample.values.T, view.continuous, strict=True
            ):
                columns[name] = values if continuous else pd.array(values, "Int64")
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def __repr__(self) -> str:
        names = dict.fromkeys(name for sample in self.samples for name in sample.experiment.observe)
        counts = {k: len({getattr(s, k) for s in self.samples}) for k in ("condition", "replicate")}
        more = "".join(f", {count} {kind}s" for kind, count in counts.items() if count > 1)
        times = len({sample.time for sample in self.samples})
        return f"{len(self):,} cells of {', '.join(names)} at {times} time(s){more}"


def protocol(sample: Sample) -> tuple[Any, ...]:
    """What samples of one experiment have in common."""
    return sample.experiment.observe, frozenset(sample.experiment.inputs.items())


def joined(samples: Sequence[Sample]) -> Experiment:
    """The experiment of samples with one protocol."""
    first, times = samples[0].experiment, [sample.time for sample in samples]
    return Experiment(times, [len(s.values) for s in samples], first.observe, first.inputs)


def distinct_rows(values: Floats) -> tuple[Floats, Ints]:
    """The different rows in order, and the place of each row. NumPy's own way is far slower."""
    place = np.zeros(len(values), np.int64)
    for column in values.T:
        own, which = np.unique(column, return_inverse=True)
        place = (
            np.unique(place * len(own) + which, return_inverse=True)[1] if place.any() else which
        )
    rows = np.empty((place.max() + 1, values.shape[1]))
    rows[place] = values
    return rows, place


def as_samples(data: Any, model: Model) -> list[Sample]:
    """Those of a data set, or of a list of them, checked against the model."""
    listed = list(data) if isinstance(data, Iterable) and not isinstance(data, str) else [data]
    if not listed or not all(isinstance(each, Cells) for each in listed):
        raise InputError(
            f"data must come from ft.read_cells, alone or in a list, not {data!r:.80}."
        )
    if len({each.time_unit for each in listed} - {None}) > 1:
        raise InputError("the tables' times are in different units. Convert them to one.")
    for each in listed:
        each.check(as_model(model))
    return [sample for each in listed for sample in each.samples]
