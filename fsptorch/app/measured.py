"""A study's tables of cells."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fsptorch.app.designs import read_experiment
from fsptorch.app.schema import DataSection, ExperimentSection
from fsptorch.app.views import read_view
from fsptorch.errors import Error, InputError, located
from fsptorch.files import read_text
from fsptorch.protocol.cells import Cells
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.reading import read_cells


def read_data(sections: Sequence[DataSection], folder: Path) -> list[Cells]:
    """Each [[data]]."""
    found = []
    for section in sections:
        arguments = section.model_dump(exclude_none=True)
        with located("data"):
            columns = {
                name: given for name, given in section.inputs.items() if isinstance(given, str)
            }
            signals = {name: given for name, given in section.inputs.items() if name not in columns}
            arguments["inputs"] = columns | dict(_experiment(signals, [], folder).inputs)
            arguments["detectors"] = read_view(section.detectors, folder).by_name()
            for name, own in (section.experiments or {}).items():
                with located(f'experiments, "{name}"'):
                    arguments["experiments"][name] = _experiment(own.inputs, own.observe, folder)
            cells = read_cells(folder / arguments.pop("file"), **arguments)
        # With its folder, since two rounds' tables often have one name.
        named = tuple(replace(sample, source=section.file) for sample in cells.samples)
        found.append(replace(cells, samples=named) if len(sections) > 1 else cells)
    return found


def section_for(table: Path, sections: Sequence[DataSection]) -> DataSection:
    """How to read a table: as `fsptorch simulate` has noted beside it, or as the study's one."""
    with suppress(Error, ValueError, KeyError, TypeError):
        noted = json.loads(read_text(table.with_name("result.json")))["data"]
        if noted["file"] == table.name:
            sections = [DataSection.model_validate(noted)]
    if len(sections) != 1:
        raise InputError("--data needs a study with just one [data], to say how the table is read.")
    return sections[0].model_copy(update={"file": str(table.absolute())})


def _experiment(inputs: dict[str, Any], observe: Any, folder: Path) -> Experiment:
    return read_experiment(ExperimentSection(times=0, inputs=inputs, observe=observe), folder)
