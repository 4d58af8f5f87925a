"""An imported model with the user's changes, as the arguments of `Model`."""

from collections.abc import Mapping
from typing import Any

from fsptorch.errors import InputError, unknown
from fsptorch.model.expression import Expression, renamed
from fsptorch.model.extrinsic import Extrinsic
from fsptorch.model.sbml.arguments import completed
from fsptorch.model.sbml.draft import Draft
from fsptorch.model.sbml.symbols import Symbols
from fsptorch.model.start import Stationary
from fsptorch.model.values import as_expression, as_mapping, as_number

_KINDS = "parameters", "inputs", "definitions", "extrinsic"


def arguments(document: Any, molecules: float | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A name that the changes give a kind leaves the kind that it had."""
    if molecules is not None and as_number(molecules, "molecules") <= 0:
        raise InputError(f"molecules must be positive, not {molecules:g}.")
    given = {kind: as_mapping(changes.get(kind), kind) for kind in (*_KINDS, "odes")}
    values = {n: as_number(v, f'"{n}"') for kind in _KINDS[:2] for n, v in given[kind].items()}
    named = {name for kind in _KINDS for name in given[kind]}
    draft = Draft(Symbols(document.getModel(), molecules, values, named))
    found = completed(draft)
    for name in sorted(draft.written_in & (named - {*given["parameters"]})):
        raise InputError(f'an event sets a species by "{name}", so that can only be a parameter.')
    kept = {
        n: first for n, first in draft.before.items() if n in named or first in found["parameters"]
    }
    _keep_names(found, kept, draft)
    known = [name for kind in _KINDS for name in found[kind]]
    formulas = [*map(as_expression, [*given["definitions"].values(), *given["odes"].values()])]
    formulas += [
        f for law in given["extrinsic"].values() if isinstance(law, Extrinsic) for f in law.formulas
    ]
    for name in values.keys() - {*known, *(n for each in formulas for n in each.names)}:
        raise InputError(unknown("parameter or input", name, known))
    for kind, own in given.items():
        for other in given:
            found[other] = {n: v for n, v in found[other].items() if other == kind or n not in own}
        found[kind] |= own
    _fix_unread(found, draft.symbols.evaluated, formulas)
    events = changes.get("events") or {}
    found["events"] = found["events"] | dict(events) if isinstance(events, Mapping) else events
    start = changes.get("initial")
    inner = start.start if isinstance(start, Stationary) else start
    counts = {
        name: value
        for name, value in found["initial"].items()
        if name not in named or name in draft.counts
    }
    merged = counts | dict(inner or {}) if isinstance(inner, Mapping | None) else inner
    found["initial"] = Stationary(merged) if isinstance(start, Stationary) else merged
    return found | {k: v for k, v in changes.items() if k not in (*given, "events", "initial")}


def _keep_names(found: dict[str, Any], before: Mapping[str, str], draft: Draft) -> None:
    """What an event switches keeps its name for its first value, and is read as name_now."""
    names = {name: draft.symbols.fresh(f"{name}_now") for name in before}
    names |= {first: name for name, first in before.items()}
    found["parameters"] = {names.get(n, n): value for n, value in found["parameters"].items()}
    for kind in "definitions", "odes":
        found[kind] = {names.get(n, n): renamed(text, names) for n, text in found[kind].items()}
    found["reactions"] = [renamed(text, names) for text in found["reactions"]]


def _fix_unread(found: dict[str, Any], evaluated: set[str], formulas: list[Expression]) -> None:
    """A parameter that only a start or an event read has been written in, and cannot vary."""
    texts = [text.partition(";")[2] for text in found["reactions"]]
    texts += [*found["definitions"].values(), *found["odes"].values()]
    read = {name for each in [*map(as_expression, texts), *formulas] for name in each.names}
    for name in [n for n in found["parameters"] if n in evaluated and n not in read]:
        found["definitions"][name] = found["parameters"].pop(name)
