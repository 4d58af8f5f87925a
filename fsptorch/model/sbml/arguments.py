"""An SBML model as the arguments of `Model`."""

import math
from typing import Any

from fsptorch.errors import InputError, located
from fsptorch.model.sbml.documents import time_unit
from fsptorch.model.sbml.draft import Draft
from fsptorch.model.sbml.events import add_event, time_of
from fsptorch.model.sbml.reactions import reactions_of
from fsptorch.model.values import MAX_COUNT


def completed(draft: Draft) -> dict[str, Any]:
    """From all of its parts."""
    _refuse(draft)
    model, name = draft.model, draft.symbols.name
    for element in [
        *model.getListOfCompartments(),
        *model.getListOfSpecies(),
        *model.getListOfParameters(),
    ]:
        _declare(draft, element)
    reactions = []
    for reaction in model.getListOfReactions():
        with located(f'reaction "{reaction.getId()}"'):
            reactions += reactions_of(draft, reaction)
    reactions += [f"{name(s)} -> {name(s)}; 0" for s in sorted(draft.counts - draft.changing)]
    timed = []
    for number, event in enumerate(model.getListOfEvents(), 1):
        with located(place := f'event "{event.getId() or number}"'):
            timed.append((*time_of(draft, event), place, event))
    for when, text, place, event in sorted(timed, key=lambda each: each[0]):
        with located(place):
            together = [other for t, _, _, other in timed if t == when and other is not event]
            add_event(draft, when, text, event, together)
    draft.definitions |= {name(r): draft.laws[r] for r in draft.symbols.reactions_read}
    own = {
        key: getattr(draft, key)
        for key in ("parameters", "definitions", "odes", "initial", "events")
    }
    return own | {
        "reactions": reactions,
        "inputs": {},
        "extrinsic": {},
        "time_unit": time_unit(model),
    }


def _refuse(draft: Draft) -> None:
    model = draft.model
    if any(rule.isAlgebraic() for rule in model.getListOfRules()):
        raise InputError("an algebraic rule is not supported. Solve it for one variable.")
    if model.getNumConstraints():
        raise InputError("a constraint is not supported. Remove it.")
    if any(each.isSetConversionFactor() for each in [model, *model.getListOfSpecies()]):
        raise InputError("a conversion factor is not supported. Put it in the stoichiometry.")
    for species in sorted(draft.counts & {*draft.rated, *draft.symbols.rules}):
        raise InputError(f'species "{species}" is changed by a rule and by a reaction or an event.')
    for species in sorted(draft.changing):
        if model.getSpecies(species).getConstant():
            raise InputError(f'species "{species}" is constant, but a reaction changes it.')


def _declare(draft: Draft, element: Any) -> None:
    symbols, identifier = draft.symbols, element.getId()
    name, kind = symbols.name(identifier), element.getElementName()
    with located(f'{kind} "{identifier}"'):
        if identifier in draft.counts:
            draft.initial[name] = _count(draft, identifier)
        elif identifier in symbols.given:
            draft.parameters[name] = symbols.given[identifier]
        elif identifier in symbols.rules:
            draft.definitions[name] = symbols.counted(
                identifier, symbols.text(symbols.rules[identifier])
            )
        elif identifier in draft.rated:
            if identifier in draft.moved or (
                kind == "species" and not draft.fixed(symbols.size(identifier) or "1")
            ):
                raise InputError(
                    "a rate rule is not supported with an event, or in a changing compartment."
                )
            draft.odes[name] = symbols.counted(identifier, symbols.text(draft.rated[identifier]))
            draft.initial[name] = symbols.value(identifier)
        elif identifier in symbols.assigned and draft.fixed(
            text := symbols.text(symbols.assigned[identifier])
        ):
            draft.definitions[name] = symbols.counted(identifier, text)
        elif kind == "parameter":
            draft.parameters[name] = symbols.value(identifier)
        elif kind == "species" or element.isSetSize() or identifier in symbols.assigned:
            draft.definitions[name] = repr(symbols.value(identifier))
        else:  # A compartment without a size is of no account while only amounts are used.
            inside = [s for s in draft.model.getListOfSpecies() if s.getCompartment() == identifier]
            if any(identifier in symbols.size(s.getId()) for s in inside):
                raise InputError("it has no size, which concentrations need.")


def _count(draft: Draft, identifier: str) -> float:
    value, scale = draft.symbols.value(identifier), draft.symbols.scale(identifier) or 1
    whole = (scale != 1 and value >= 0.5) or math.isclose(
        value, round(value), rel_tol=1e-9, abs_tol=1e-9
    )
    if not (whole and 0 <= value <= MAX_COUNT):
        raise InputError(
            f"it starts at {value:.6g} molecules, which is no count from 0 to {MAX_COUNT:.0e}. "
            "Say how many molecules a unit of its amount is, with `molecules`."
        )
    return round(value)
