"""SBML and Antimony, from a file or from text, as libSBML's documents."""

import os
import threading
from pathlib import Path
from typing import Any

import libsbml as sb

from fsptorch.errors import InputError
from fsptorch.files import read_text
from fsptorch.model.sbml.mathml import AVOGADRO

Source = str | os.PathLike[str]
_ANTIMONY = threading.Lock()  # The library keeps its models in global state.
_TIMES = {1: "s", 60: "min", 3600: "h", 86400: "d"}


def from_sbml(source: Source) -> Any:
    """The document, if it is valid and needs no package."""
    text = source if isinstance(source, str) and source.lstrip().startswith("<") else _text(source)
    # The text is decoded by now, whatever its first line says of that.
    body = text.lstrip("\ufeff \t\r\n")
    body = body.partition("?>")[2] if body.startswith("<?xml") else body
    document = sb.readSBMLFromString(f'<?xml version="1.0" encoding="UTF-8"?>{body}')
    if document.getLevel() == 3 and document.getModel():
        for plugin in map(document.getPlugin, range(document.getNumPlugins())):
            if plugin.getPackageName() != "l3v2extendedmath" and document.getPackageRequired(
                plugin.getURI()
            ):
                raise InputError(f'the SBML package "{plugin.getPackageName()}" is not supported.')
    for error in map(document.getError, range(document.getNumErrors())):
        if error.isError() or error.isFatal():
            words = " ".join(error.getMessage().split())
            raise InputError(f"this is not valid SBML. Line {error.getLine()}: {words:.400}")
    if document.getModel() is None or document.getLevel() not in (2, 3):
        raise InputError("this holds no SBML model of level 2 or 3.")
    return document


def from_antimony(source: Source) -> Any:
    """Likewise. Text is told from a path by its arrows."""
    import antimony

    text = (
        source if isinstance(source, str) and ("->" in source or "=>" in source) else _text(source)
    )
    with _ANTIMONY:
        antimony.clearPreviousLoads()
        antimony.clearDirectories()
        if text is not source:
            antimony.addDirectory(str(Path(source).absolute().parent))
        if antimony.loadAntimonyString(text.lstrip("\ufeff")) < 0:
            raise InputError(f"this is not valid Antimony. {antimony.getLastError().strip()}")
        return from_sbml(antimony.getSBMLString(antimony.getMainModuleName()))


def _text(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a file's path or its text, not {source!r:.80}.")
    return read_text(Path(source))


def molecules_per(model: Any, unit: str) -> float | None:
    """In that unit of substance; None if the model leaves it open, or at level 2's default."""
    definition = model.getUnitDefinition(unit)
    parts = (
        [(u.getKind(), _size(u), u.getExponentAsDouble()) for u in definition.getListOfUnits()]
        if definition
        else []
    )
    if not definition and unit in ("", "substance"):
        return None
    sizes = {
        sb.UNIT_KIND_ITEM: 1,
        sb.UNIT_KIND_DIMENSIONLESS: 1,
        sb.UNIT_KIND_MOLE: AVOGADRO,
        sb.UNIT_KIND_AVOGADRO: AVOGADRO,
    }
    total = 1.0
    for kind, size, exponent in parts or [(sb.UnitKind_forName(unit), 1, 1)]:
        if kind not in sizes:
            raise InputError(f'the unit "{unit}" is no number of molecules. Give `molecules`.')
        total *= (size * sizes[kind]) ** exponent
    return total


def time_unit(model: Any) -> str | None:
    """As the model states it."""
    unit = model.getTimeUnits() if model.getLevel() == 3 else "time"
    definition = model.getUnitDefinition(unit)
    if definition and definition.getNumUnits() == 1 and definition.getUnit(0).isSecond():
        return _TIMES.get(round(_size(definition.getUnit(0)), 6), unit)  # type: ignore[call-overload]
    return "s" if unit == "second" else None


def _size(unit: Any) -> float:
    return float(unit.getMultiplier() * 10.0 ** unit.getScale())
