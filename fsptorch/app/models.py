"""A study's [model], written out or from a file."""

from functools import partial
from pathlib import Path
from typing import Any

from fsptorch.app.beliefs import read_start
from fsptorch.app.schema import ModelSection, built
from fsptorch.errors import InputError, located
from fsptorch.model.extrinsic import CIR, Static
from fsptorch.model.network import Model
from fsptorch.model.reporter import dual_reporter
from fsptorch.model.start import Stationary
from fsptorch.model.values import as_number


def read_model(section: ModelSection, folder: Path) -> Model:
    """Paths start from the folder."""
    arguments = section.model_dump(
        include={"parameters", "inputs", "definitions", "odes", "extrinsic", "time_unit"}
    )
    for name, law in section.extrinsic.items():
        with located(f"extrinsic.{name}"):
            kind = Static if law.reversion is None else CIR
            arguments["extrinsic"][name] = built(kind, law.model_dump(exclude_none=True))
    if section.events:
        arguments["events"] = _events(section.events)
    make, start = partial(_made, section, folder, arguments), section.initial
    resting = start == "stationary" or (isinstance(start, dict) and "stationary" in start)
    if resting and not (len(start) == 1 and isinstance(start["stationary"], dict | str)):
        raise InputError(
            "initial: write { stationary = {} }, with any counts inside, "
            "as in { stationary = { G_off = 1 } }."
        )
    start = start["stationary"] if resting else start
    if isinstance(start, str):
        species = make(None).species
        with located(f"initial, {start}"):
            start = read_start(folder / start, species)
    model = make(Stationary(start) if resting else start)
    return dual_reporter(model, section.dual_reporter.shared) if section.dual_reporter else model


def _made(section: ModelSection, folder: Path, arguments: dict[str, Any], start: Any) -> Model:
    if sum(each is not None for each in (section.reactions, section.sbml, section.antimony)) != 1:
        raise InputError("give just one of `reactions`, `sbml` and `antimony`.")
    if section.reactions is not None:
        if section.molecules is not None:
            raise InputError("`molecules` goes with `sbml` or `antimony`. Remove it.")
        return Model(section.reactions, **arguments, initial=start)
    source = section.sbml or section.antimony or ""
    read = Model.from_sbml if section.sbml else Model.from_antimony
    written = "->" in source or "=>" in source
    with located("antimony" if written else source):
        given = {key: value for key, value in arguments.items() if value}
        return read(
            source if written else folder / source,
            molecules=section.molecules,
            **given,
            initial=start,
        )


def _events(given: list[dict[str, Any]]) -> dict[float, dict[str, Any]]:
    """Each is a table of the time, `t`, and the species' new counts."""
    events = {
        as_number(each.get("t"), "an event's `t`"): {n: v for n, v in each.items() if n != "t"}
        for each in given
    }
    if len(events) < len(given):
        raise InputError("two events have the same time. Merge them.")
    return events
