"""From a table to samples of cells. No cell is dropped, except by a filter that the user gave."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError, located, unknown
from fsptorch.model.values import MAX_COUNT, as_mapping, as_number
from fsptorch.protocol.cells import Cells, Sample, distinct_rows
from fsptorch.protocol.columns import in_one_unit, label_key, labels_of, rows_with, times_of
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.numerals import is_missing, parse_number, parse_time
from fsptorch.protocol.signals import as_signal
from fsptorch.protocol.tables import Table
from fsptorch.protocol.view import View

MAX_SAMPLES = 10_000


def read_cells(
    source: Any,
    *,
    time: str | float = "time",
    counts: Any = None,
    intensities: Any = None,
    wide: str | None = None,
    where: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    condition: str | None = None,
    experiments: Mapping[Any, Experiment] | None = None,
    replicate: str | None = None,
    detectors: Mapping[str, Any] | None = None,
    sheet: str | None = None,
) -> Cells:
    """Read a table of cells.

    Args:
        source: A CSV, TSV or Excel file, or a DataFrame.
        time: The column of times, or the one time of all the cells.
        counts: The column of each species or sum, as {"RNA": "RNA_total"}; or a list of those
            whose columns have their own names. A sample need not have them all.
        intensities: Likewise, for those that a `Fluorescence` detector measured.
        wide: In place of the three above, the one observable of a table with a column per time.
        where: For some columns, the value or the values of the rows to keep.
        inputs: For each of the model's inputs, the column of its level, a level, or a signal.
        condition: The column that names each row's condition.
        experiments: For each condition, the `Experiment` whose inputs and detectors it had.
        replicate: The column that names each row's replicate.
        detectors: By observable, as in `Experiment`.
        sheet: Of a workbook; by default the one that has the columns.
    """
    name = Path(source).name if isinstance(source, str | os.PathLike) else ""
    if not name and not hasattr(source, "columns"):
        raise InputError(f"source must be a file's path or a DataFrame, not {source!r:.80}.")
    with located(name or "the table"):
        counted, measured = _columns(counts, "counts"), _columns(intensities, "intensities")
        if (wide is None) == (not counted and not measured) or counted.keys() & measured.keys():
            raise InputError(
                "name each observable once: in `counts` and `intensities`, or in `wide`."
            )
        if experiments is not None and condition is None:
            raise InputError("`experiments` needs `condition`, the column that names them.")
        if not isinstance(where or {}, Mapping):
            raise InputError(f"where must be a dictionary by column, not {where!r:.80}.")
        inputs, columns = as_mapping(inputs, "inputs"), counted | measured
        doses = {name: column for name, column in inputs.items() if isinstance(column, str)}
        others = [*(where or {}), *doses.values(), *filter(None, [condition, replicate])]
        timed = [time] if isinstance(time, str) and wide is None else []
        expected = list(dict.fromkeys(map(str, [*timed, *columns.values(), *others])))
        fits = None if wide is None else parse_time
        table = Table.read(Path(source) if name else source, expected, fits, sheet)
        for column, wanted in (where or {}).items():
            table = table[rows_with(table, str(column), wanted)]
        protocols = _Protocols(
            table=table,
            source=name,
            observables=[wide] if wide else list(columns),
            measured=None if wide else set(measured),
            detectors=View.of(detectors).by_name(),
            inputs=inputs,
            doses=doses,
            condition=condition,
            experiments=experiments,
            replicate=replicate,
        )
        if wide is None:
            return _long(protocols, time, [table.column(each) for each in columns.values()])
        return _wide(protocols, [table.column(str(each)) for each in others])


@dataclass
class _Protocols:
    """What was done to each row's cell."""

    table: Table
    source: str
    observables: list[str]
    measured: set[str] | None
    detectors: Mapping[str, Any]
    inputs: Mapping[str, Any]
    doses: Mapping[str, str]
    condition: str | None
    experiments: Mapping[Any, Experiment] | None
    replicate: str | None

    def __post_init__(self) -> None:
        for name in self.detectors.keys() - {*self.observables}:
            raise InputError(f"detectors: {unknown('observable', name, self.observables)}")
        self.conditions, conditions = labels_of(self.table, self.condition)
        self.replicates, replicates = labels_of(self.table, self.replicate)
        levels = self.table.numbers(
            [self.table.header[self.table.column(c)] for c in self.doses.values()]
        )
        self.keys = (
            np.stack([conditions, replicates, *(levels[c] for c in self.doses.values())], 1) * 1.0
        )
        given = self.experiments or {}
        if not (
            isinstance(given, Mapping) and all(isinstance(e, Experiment) for e in given.values())
        ):
            raise InputError(
                "experiments must be a dictionary with an ft.Experiment for each condition."
            )
        self.known = {label_key(label): experiment for label, experiment in given.items()}
        if self.experiments is not None:
            absent = np.array([label_key(label) not in self.known for label in self.conditions])
            problem = "`experiments` has no {cell}. Add it, or leave its rows out with `where`"
            self.table.refuse(absent[conditions], self.table.column(str(self.condition)), problem)

    def groups(self, *more: Floats) -> Iterator[Ints]:
        """The positions of the rows that agree in their protocol, and in those columns."""
        place = distinct_rows(np.column_stack([self.keys, *more]))[1]
        if place.max() >= MAX_SAMPLES:
            raise InputError(
                f"the rows fall into {place.max() + 1:,} samples, past the limit of "
                f"{MAX_SAMPLES:,}. Check the columns of the time, the inputs and the labels."
            )
        yield from np.split(np.argsort(place, kind="stable"), np.bincount(place).cumsum()[:-1])

    def sample(self, rows: Ints, time: float, values: Floats, columns: Mapping[str, int]) -> Sample:
        """From those rows, their values, and the column of each observable that they have."""
        condition, replicate, *levels = self.keys[rows[0]]
        label = self.conditions[int(condition)]
        stated = self.known.get(label_key(label))
        inputs = dict(self.inputs) | dict(zip(self.doses, levels, strict=True))
        own = {n: chain for n, chain in stated.observe.by_name().items() if chain} if stated else {}
        applied = dict(stated.inputs) if stated else {}
        for name in (inputs.keys() & applied.keys()) | (own.keys() & self.detectors.keys()):
            raise InputError(
                f'"{name}" is set both for the table and in the experiment of "{label}".'
            )
        for name in own.keys() - {*self.observables}:
            raise InputError(
                f'the experiment of "{label}": {unknown("observable", name, self.observables)}'
            )
        view = View.of({name: own.get(name, self.detectors.get(name)) for name in columns})
        for (name, column), each, continuous in zip(
            columns.items(), values.T, view.continuous, strict=True
        ):
            if self.measured is not None and continuous != (name in self.measured):
                raise InputError(
                    f'"{name}" belongs in `intensities` if, and only if, `detectors` gives it an '
                    "ft.Fluorescence."
                )
            if not continuous:
                problem = "{cell} is not a count. Those are whole numbers, from 0"
                self.refuse(
                    rows[(each < 0) | (each > MAX_COUNT) | (each != each.round())], column, problem
                )
        signals = {n: as_signal(given, n) for n, given in inputs.items()} | applied
        with located(f"row {self.table.rows[rows[0]]}"):
            experiment = Experiment([time], len(rows), view, signals)
        doses = [f"{name} = {level:g}" for name, level in zip(self.doses, levels, strict=True)]
        label, day = ", ".join(filter(None, [label, *doses])), self.replicates[int(replicate)]
        return Sample(
            experiment, values + 0.0, self.table.rows[rows], label, day, self.source, bool(stated)
        )

    def refuse(self, rows: Ints, column: int, problem: str) -> None:
        """Raise for the rows at those positions, if there are any."""
        if len(rows):
            self.table.refuse(np.bincount(rows, minlength=len(self.keys)) > 0, column, problem)


def _long(protocols: _Protocols, time: str | float, columns: list[int]) -> Cells:
    table = protocols.table
    values, samples = table.values(columns), []
    times, unit = (
        times_of(table, time)
        if isinstance(time, str)
        else (np.full(len(values), as_number(time, "time")), "")
    )
    table.refuse(
        np.isnan(values).sum(1) == len(columns),
        columns[0],
        "the value is missing. Fill it in, or delete the row",
    )
    for rows in protocols.groups(times):
        missing = np.isnan(values[rows])
        held = np.flatnonzero(~missing.all(0))
        for i in held:
            problem = (
                "the value is missing, though other cells of its sample have one. Fill it in or "
                "delete the row. If it is from another slide, name the slides in `condition`"
            )
            protocols.refuse(rows[missing[:, i]], columns[i], problem)
        named = {protocols.observables[i]: columns[i] for i in held}
        samples.append(protocols.sample(rows, times[rows[0]], values[rows][:, held], named))
    for i in np.flatnonzero(np.isnan(values).all(0)):
        raise InputError(
            f'column "{table.header[columns[i]]}" is empty in all the rows that are kept.'
        )
    return Cells(tuple(samples), unit or None)


def _wide(protocols: _Protocols, others: list[int]) -> Cells:
    table, stamps = protocols.table, {}
    for column, name in enumerate(table.header):
        if column in others:
            continue
        if stamp := parse_time(name):
            stamps[column] = stamp
            continue
        cells = [str(cell).strip() for cell in table.distinct(column)[0]]
        numbers = np.array([parse_number(cell, ".") for cell in cells])
        numbering = len(cells) == len(table.rows) and (np.diff(numbers) == 1).all()
        if not (numbering or all(map(is_missing, cells))):
            raise InputError(
                f'column {column + 1}, "{name}", has values, but its header is no time such as '
                '"10min". Rename it, or delete it.'
            )
    times, unit = in_one_unit(list(stamps.values()), "")
    if len(set(times)) < len(times) or not (unit or (np.diff(times) > 0).all()):
        raise InputError(
            'the header must name each time once, in order or with a unit, as "10min".'
        )
    values, samples = table.values(list(stamps)), []
    for rows in protocols.groups():
        for column, time, own in zip(stamps, times, values[rows].T, strict=True):
            filled = rows[: np.flatnonzero(~np.isnan(own)).max(initial=-1) + 1]
            own = own[: len(filled)]
            problem = "the value is missing, though the column goes on. Close the gap"
            protocols.refuse(filled[np.isnan(own)], column, problem)
            if len(filled):
                samples.append(
                    protocols.sample(filled, time, own[:, None], {protocols.observables[0]: column})
                )
    if not samples:
        raise InputError("no column of times has any value.")
    return Cells(tuple(samples), unit or None)


def _columns(given: Any, what: str) -> dict[str, str]:
    named = given if isinstance(given, Mapping) else {n: n for n in View.of(given)}
    if not all(isinstance(text, str) for pair in named.items() for text in pair):
        raise InputError(f'{what} must give each observable its column, as {{"RNA": "RNA_total"}}.')
    return dict(named)
