"""What is observed, and its detectors, as a study file writes them."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from fsptorch.app.schema import built
from fsptorch.errors import InputError, located, unknown
from fsptorch.protocol.columns import rows_with
from fsptorch.protocol.detectors import (
    Binomial,
    Bins,
    Detector,
    FalseSpots,
    Fluorescence,
    Response,
    Saturation,
)
from fsptorch.protocol.tables import Table
from fsptorch.protocol.view import View

_KINDS = {k.__name__: k for k in (Binomial, FalseSpots, Bins, Saturation, Fluorescence, Response)}


def read_view(given: Any, folder: Path) -> View:
    """From a list of observables, or a table with a detector or a list of them for each."""
    if not isinstance(given, dict):
        return View.of(given)
    chains = {}
    for name, own in given.items():
        with located(f'the detector of "{name}"'):
            listed = own if isinstance(own, list) else [own] * (own != {})
            chains[name] = [_detector(each, folder) for each in listed]
    return View.of(chains)


def read_views(given: Any, folder: Path) -> list[View]:
    """Likewise, or a list of those."""
    several = isinstance(given, list) and any(isinstance(each, list | dict) for each in given)
    return [read_view(each, folder) for each in (given if several else [given])]


def written_view(view: View) -> Any:
    """As `read_view` takes it."""
    if not any(view.chains):
        return list(view)
    return {name: [*map(_written, chain)] for name, chain in view.by_name().items()}


def _detector(given: Any, folder: Path) -> Detector:
    if not isinstance(given, dict) or not isinstance(given.get("detector"), str):
        raise InputError(
            'write it as { detector = "Binomial", probability = 0.5 }, or {} for none.'
        )
    settings = dict(given)
    if (kind := settings.pop("detector")) not in _KINDS:
        raise InputError(unknown("detector", kind, _KINDS))
    if isinstance(settings.get("control"), dict):
        settings["control"] = _control(settings["control"], folder)
    return built(_KINDS[kind], settings)


def _control(given: dict[str, Any], folder: Path) -> Any:
    file, column, where = given.get("file"), given.get("column"), given.get("where", {})
    sound = isinstance(file, str) and isinstance(column, str) and isinstance(where, dict)
    if not sound or given.keys() - {"file", "column", "where"}:
        raise InputError(
            'write control = { file = "blank.csv", column = "FITC" }, with any `where`.'
        )
    with located(f"control, {file}"):
        table = Table.read(folder / str(file), [str(column), *where])
        for name, wanted in where.items():
            table = table[rows_with(table, name, wanted)]
        table.column(str(column))
        return table.numbers([str(column)])[str(column)]


def _written(detector: Detector) -> dict[str, Any]:
    settings = {f.name: getattr(detector, f.name) for f in fields(detector) if f.init}
    plain = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in settings.items()}
    return {"detector": type(detector).__name__} | {k: v for k, v in plain.items() if v != ()}
