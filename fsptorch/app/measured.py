"""A study's tables of cells, and the posterior that an earlier fit has saved."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fsptorch.app.designs import Template
from fsptorch.app.schema import DataSection, ExperimentSection
from fsptorch.app.views import read_view
from fsptorch.errors import Error, InputError, located
from fsptorch.files import read_text
from fsptorch.model.learned import Learned
from fsptorch.model.prior import Prior
from fsptorch.protocol.cells import Cells
from fsptorch.protocol.reading import read_cells

_MISFIT = "The model did not fit the earlier data, so this advice and its ranges are in doubt."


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


def _experiment(inputs: dict[str, Any], observe: Any, folder: Path) -> Any:
    return Template(ExperimentSection(times=0, inputs=inputs, observe=observe), [], folder)()


def written_prior(prior: Prior) -> dict[str, Any]:
    """That of a fit, for its result.json."""
    (learned,) = prior.learned
    return {
        "names": prior.names,
        **{key: getattr(learned, key).tolist() for key in ("centre", "covariance", "draws")},
        **{key: sorted(getattr(learned, key)) for key in ("cells", "experiments")},
    }


@contextmanager
def saved_result(folder: Path, command: str) -> Iterator[Any]:
    """A command's result.json. Whatever is amiss while it is taken apart gets one message."""
    with located(str(folder / "result.json")):
        try:
            yield json.loads(read_text(folder / "result.json"))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"this is not a result of `fsptorch {command}`.") from None


def read_fit(folder: Path) -> tuple[Prior, dict[str, Any]]:
    """The posterior that `fsptorch fit` left in a folder, and the whole of its result.json."""
    with saved_result(folder, "fit") as result:
        saved = result["prior"]
        draws, centre, covariance = (
            torch.tensor(saved[key], dtype=torch.float64, device="cpu")
            for key in ("draws", "centre", "covariance")
        )
        done = frozenset((tuple(times), tuple(names)) for times, names in saved["experiments"])
        caveat = "" if result["fits"] else _MISFIT
        learned = Learned(draws, centre, covariance, frozenset(saved["cells"]), done, caveat)
        return Prior({tuple(saved["names"]): learned}), result
