"""SBML's events at fixed times."""

from typing import Any

import libsbml as sb

from fsptorch.errors import InputError
from fsptorch.model.expression import Expression, renamed
from fsptorch.model.sbml import mathml
from fsptorch.model.sbml.draft import Draft

_RISING = sb.AST_RELATIONAL_GEQ, sb.AST_RELATIONAL_GT, sb.AST_RELATIONAL_EQ
_FALLING = sb.AST_RELATIONAL_LEQ, sb.AST_RELATIONAL_LT, sb.AST_RELATIONAL_EQ


def time_of(draft: Draft, event: Any) -> tuple[float, str]:
    """When it happens, as a number and as a formula."""
    trigger = draft.symbols.tree(event.getTrigger())
    sides = mathml.children(trigger)
    clock = [side.getType() == sb.AST_NAME_TIME for side in sides]
    rising = (clock == [True, False] and trigger.getType() in _RISING) or (
        clock == [False, True] and trigger.getType() in _FALLING
    )
    if not rising or not draft.fixed(text := mathml.written(sides[clock[0]], draft.symbols.symbol)):
        raise InputError(
            f'the trigger "{sb.formulaToL3String(trigger)}" is not supported. Only events at '
            "fixed times are, as in time >= 25."
        )
    if event.isSetDelay():
        raise InputError("a delay is not supported. Add it to the trigger's time.")
    when = draft.symbols.number(text)
    strict = trigger.getType() in (sb.AST_RELATIONAL_GT, sb.AST_RELATIONAL_LT)
    if when <= 0 and event.getTrigger().getInitialValue() and not (when == 0 and strict):
        raise InputError(
            "it never happens, since its trigger is true from before the start. Use time > 0."
        )
    return (when, text) if when >= 0 else (0.0, "0")


def add_event(draft: Draft, when: float, time: str, event: Any, together: list[Any]) -> None:
    """A species gets an event. Anything else becomes a definition that switches in time."""
    symbols = draft.symbols
    others = {a.getVariable() for other in together for a in other.getListOfEventAssignments()}
    for assignment in event.getListOfEventAssignments():
        variable, text = assignment.getVariable(), symbols.text(assignment)
        name, reads = symbols.name(variable), {*Expression(text).names}
        if others & {variable, *reads}:
            raise InputError(
                f'another event sets "{variable}", or what it reads, then too. Merge them.'
            )
        if variable in draft.counts:
            count = _of_counts(draft, symbols.counted(variable, text), when, time)
            rounded = (symbols.scale(variable) or 1) != 1
            draft.events.setdefault(when, {})[name] = f"floor({count} + 0.5)" if rounded else count
        elif (
            variable in symbols.rules
            or name not in {*draft.parameters, *draft.definitions}
            or not draft.fixed(renamed(text, {name: "1", "t": "1"}))
        ):
            raise InputError(f'"{variable}" can be set only from itself and from what is constant.')
        else:
            before = symbols.fresh(f"{name}_before")
            for kind in draft.parameters, draft.definitions:
                if name in kind:
                    kind[before] = kind.pop(name)  # type: ignore[assignment]
            draft.before.setdefault(name, before)
            after = renamed(symbols.counted(variable, text), {name: before, "t": time})
            # A stationary start holds t at 0, and comes before the event.
            passed = f"t {'>=' if when else '>'} {time}"
            draft.definitions[name] = f"piecewise({after}, {passed}, {before})"


def _of_counts(draft: Draft, text: str, when: float, time: str) -> str:
    """A formula for an event, with the values of all that it reads but counts written in."""
    values = {"t": repr(when)}
    counts = map(draft.symbols.name, draft.counts)
    for name in {*Expression(f"{text} + {time}").names} - {"t", *counts}:
        if not draft.fixed(name):
            raise InputError(
                f'it sets a species from "{name}", which varies. Use species and constants.'
            )
        draft.written_in.add(name)
        values[name] = f"({draft.symbols.number(name)!r})"
    return renamed(text, values)
