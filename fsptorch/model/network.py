"""The reaction network that every method reads."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from inspect import signature
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from fsptorch.errors import InputError, located, unknown
from fsptorch.model.events import as_events
from fsptorch.model.expression import Apply, Expression, degree
from fsptorch.model.extrinsic import CIR, Static
from fsptorch.model.functions import Function
from fsptorch.model.reaction import Reaction
from fsptorch.model.start import StateTable, Stationary
from fsptorch.model.values import as_expression, as_mapping, as_number, as_texts

_KINDS = "species", "parameter", "input", "definition", "ode", "extrinsic rate"


class Model:
    """A stochastic reaction network. It cannot be changed; `replace` makes a variant.

    Args:
        reactions: Each as "scheme; propensity", such as "RNA -> ; gamma * RNA".
        parameters: The value of each parameter.
        inputs: The resting value of each input that an experiment can set.
        definitions: Named expressions for propensities and other definitions to use.
        initial: Starting values by name (others are 0), a `StateTable`, or `Stationary`.
        odes: The rate of change of each upstream quantity, which is the same in all cells.
        extrinsic: Rates that differ between cells, each as `CIR` or `Static`.
        events: For some times, the count that each of some species is set to then.
        functions: Python functions or `nn.Module`s that expressions may call by name.
        time_unit: A label for outputs.

    Attributes:
        species: In order of first appearance in the reactions.
        stoichiometry: (reaction, species), the net changes, without bursts.
        initial: The starting counts, or those from which the stationary start is reached.
        reads: For each reaction, the names on which it depends, through definitions too.
    """

    def __init__(
        self,
        reactions: Sequence[str],
        parameters: Mapping[str, float] | None = None,
        *,
        inputs: Mapping[str, float] | None = None,
        definitions: Mapping[str, str | float] | None = None,
        initial: Mapping[str, float] | StateTable | Stationary | None = None,
        odes: Mapping[str, str] | None = None,
        extrinsic: Mapping[str, CIR | Static] | None = None,
        events: Mapping[float, Mapping[str, str | float]] | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        time_unit: str | None = None,
    ) -> None:
        self._texts = as_texts(reactions, "reactions")
        if not self._texts:
            raise InputError("a model needs at least one reaction.")
        named = as_mapping(functions, "functions").items()
        self.functions = MappingProxyType({n: Function(f'function "{n}"', f) for n, f in named})
        self.reactions = tuple(
            Reaction.parse(text, n, self.functions) for n, text in enumerate(self._texts, 1)
        )
        self.species = tuple(dict.fromkeys(s for r in self.reactions for s in r.change))
        changes = [[r.change.get(s, 0) for s in self.species] for r in self.reactions]
        self.stoichiometry = np.array(changes, np.int32)
        self.parameters = _numbers(parameters, "parameter")
        self.inputs = _numbers(inputs, "input")
        self.definitions = MappingProxyType(_ordered(self._parse(definitions, "definition")))
        self.odes = MappingProxyType(self._parse(odes, "ode"))
        self.extrinsic = MappingProxyType(as_mapping(extrinsic, "extrinsic"))
        for name, law in self.extrinsic.items():
            if not isinstance(law, CIR | Static):
                raise InputError(
                    f'extrinsic rate "{name}" must be an ft.CIR or an ft.Static, not {law!r:.80}.'
                )
        self.events = MappingProxyType(as_events(events, self.species))
        self.time_unit, self.stationary = time_unit, isinstance(initial, Stationary)
        with located("initial"):
            self._set_start(initial.start if isinstance(initial, Stationary) else initial)
        self._check_names()
        self._check_spelling()
        self._check_upstream()
        self.reads = tuple(
            self.closure([*r.propensity.names, *(r.burst[1].names if r.burst else ())])
            for r in self.reactions
        )

    @classmethod
    def from_sbml(cls, source: Any, *, molecules: float | None = None, **changes: Any) -> "Model":
        """Read SBML of level 2 or 3, from a file or from text.

        Args:
            source: Its path, or the text.
            molecules: How many a unit of amount is; by default as its units say, or else 1.
            changes: Any of the constructor's arguments. A name in `parameters`, `inputs`,
                `definitions` or `extrinsic` takes that role, and `initial` adds to the file's.
        """
        return cls._imported("from_sbml", source, molecules, changes)

    @classmethod
    def from_antimony(
        cls, source: Any, *, molecules: float | None = None, **changes: Any
    ) -> "Model":
        """Likewise for Antimony."""
        return cls._imported("from_antimony", source, molecules, changes)

    @classmethod
    def _imported(
        cls, reader: str, source: Any, molecules: float | None, changes: dict[str, Any]
    ) -> "Model":
        from fsptorch.model.sbml import changes as changing
        from fsptorch.model.sbml import documents  # Slow to import.

        for name in changes.keys() - {*signature(cls).parameters}:
            raise InputError(unknown("argument", name, signature(cls).parameters))
        return cls(**changing.arguments(getattr(documents, reader)(source), molecules, changes))

    def _parse(self, given: Mapping[str, Any] | None, kind: str) -> dict[str, Expression]:
        parsed = {}
        for name, text in as_mapping(given, f"{kind}s").items():
            with located(f'{kind} "{name}"'):
                parsed[name] = as_expression(text, self.functions)
        return parsed

    def _set_start(self, start: Any) -> None:
        self._start = start if isinstance(start, StateTable) else as_mapping(start, "the start")
        counts = {} if isinstance(start, StateTable) else dict(start or {})
        self.ode_start = tuple(as_number(counts.pop(name, 0), f'"{name}"') for name in self.odes)
        self.initial = start if isinstance(start, StateTable) else StateTable(counts, 1)
        for name in self.initial.counts:
            if name not in self.species:
                raise InputError(unknown("species", name, self.species))

    @property
    def variables(self) -> tuple[str, ...]:
        """What differs between cells: the species, then the extrinsic rates."""
        return *self.species, *self.extrinsic

    def is_linear(self, expressions: Sequence[Expression]) -> bool:
        """Whether they are all written as linear in the counts."""
        names = [*self.parameters, *self.inputs, *self.odes, *self.extrinsic, "t"]
        degrees: dict[str, Any] = dict.fromkeys(names, 0) | dict.fromkeys(self.species, 1)
        found = self.evaluate(expressions, degrees, apply=degree)
        return all(degree(operator.pos, each) <= 1 for each in found)

    @cached_property
    def timed(self) -> tuple[bool, ...]:
        """For each reaction, whether time or an input can change its rate."""
        return tuple(not own.isdisjoint({"t", *self.inputs, *self.odes}) for own in self.reads)

    @cached_property
    def varies(self) -> bool:
        """Whether rates change with time even while the inputs do not."""
        return any(not reads.isdisjoint({"t", *self.odes}) for reads in self.reads)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "reads"):
            raise AttributeError("a Model cannot be changed. Use model.replace(...).")
        super().__setattr__(name, value)

    def replace(self, **changes: Any) -> "Model":
        """A model with the given constructor arguments replaced."""
        arguments = self.__getstate__()
        for name in changes.keys() - arguments.keys():
            raise InputError(f"replace: {unknown('argument', name, arguments)}")
        return Model(**arguments | changes)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "reactions": self._texts,
            "parameters": dict(self.parameters),
            "inputs": dict(self.inputs),
            "definitions": {name: e.text for name, e in self.definitions.items()},
            "initial": Stationary(self._start) if self.stationary else self._start,
            "odes": {name: e.text for name, e in self.odes.items()},
            "extrinsic": dict(self.extrinsic),
            "events": {t: {n: e.text for n, e in own.items()} for t, own in self.events.items()},
            "functions": {name: function.body for name, function in self.functions.items()},
            "time_unit": self.time_unit,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Model.__init__(self, **state)

    def evaluate(
        self,
        expressions: Sequence[Expression],
        values: Mapping[str, Tensor],
        on_read: Callable[[Tensor], Tensor] = lambda value: value,
        apply: Apply = operator.call,
    ) -> list[Tensor]:
        """Evaluate some of the model's expressions elementwise.

        Args:
            expressions: Propensities, for instance.
            values: All that they read but definitions, broadcastable together.
            on_read: Applied to a variable at each place that reads it.
            apply: Does each operation.
        """
        scope, wanted = dict(values), self.closure(n for e in expressions for n in e.names)

        def lookup(name: str) -> Tensor:
            return on_read(scope[name])

        for name, expression in self.definitions.items():
            if name in wanted:
                scope[name] = expression(lookup, apply)
        return [expression(lookup, apply) for expression in expressions]

    def _check_names(self) -> None:
        kinds: dict[str, str] = {"t": "time"}
        groups = (
            self.species,
            self.parameters,
            self.inputs,
            self.definitions,
            self.odes,
            self.extrinsic,
        )
        for kind, names in zip(_KINDS, groups, strict=True):
            for name in names:
                if name == "t":
                    raise InputError(f'"t" is time. Give the {kind} another name.')
                if kinds.setdefault(name, kind) != kind:
                    raise InputError(f'"{name}" is declared as {kinds[name]} and as {kind}.')
        places = [(f'definition "{name}"', e) for name, e in self.definitions.items()]
        places += [(f'ode "{name}"', e) for name, e in self.odes.items()]
        places += [(r.place, r.propensity) for r in self.reactions]
        for place, expression in places + self._fixed():
            with located(place):
                expression.check_names(kinds)

    def _fixed(self) -> list[tuple[str, Expression]]:
        """The expressions that may read only parameters, with their places."""
        bursts = [(f"{r.place}: a burst's mean", r.burst[1]) for r in self.reactions if r.burst]
        laws = self.extrinsic.items()
        return bursts + [(f'extrinsic rate "{n}"', e) for n, law in laws for e in law.formulas]

    def _check_upstream(self) -> None:
        """Refuse what an ODE, a burst's mean or an extrinsic rate may not depend on."""
        for name, expression in self.odes.items():
            reads = self.closure(expression.names)
            for other in sorted(reads & {"t", *self.variables}):
                raise InputError(
                    f'ode "{name}" reads "{other}". It may read parameters, inputs and other odes.'
                )
            if expression.jumps or any(
                self.definitions[n].jumps for n in reads & {*self.definitions}
            ):
                raise InputError(f'ode "{name}" must be continuous. Make its switch an input.')
        for place, expression in self._fixed():
            for other in sorted(
                self.closure(expression.names) - {*self.parameters, *self.definitions}
            ):
                raise InputError(f'{place} may read only parameters, not "{other}".')

    def _check_spelling(self) -> None:
        """Refuse a species that can never be present, if another differs from it only in case."""
        for name, changes in zip(self.species, self.stoichiometry.T, strict=True):
            bursts = any(r.burst and r.burst[0] == name for r in self.reactions)
            absent = (
                changes.max() <= 0
                and not (bursts or self.events)
                and name not in self.initial.counts
            )
            for twin in self.species if absent else ():
                if twin != name and twin.lower() == name.lower():
                    raise InputError(
                        f'species "{name}" is never made. Did you mean "{twin}"? '
                        "If not, give its count in `initial`."
                    )

    def closure(self, names: Iterable[str]) -> frozenset[str]:
        """The names with all that their definitions read."""
        found = set(names)
        for name in reversed(self.definitions):
            if name in found:
                found.update(self.definitions[name].names)
        return frozenset(found)

    def __repr__(self) -> str:
        values = ", ".join(f"{name} = {value:g}" for name, value in self.parameters.items())
        laws = [f"{name} ~ {law}" for name, law in self.extrinsic.items()]
        laws += [f"{name} = {e.text}" for name, e in self.definitions.items()]
        laws += [f"d{name}/dt = {e.text}" for name, e in self.odes.items()]
        laws += [
            f"at t = {t:g}, {n} becomes {e.text}"
            for t in self.events
            for n, e in self.events[t].items()
        ]
        return "\n  ".join(
            [f"Model of {', '.join(self.species)}", *self._texts, *laws, values]
        ).rstrip()


def as_model(model: object) -> Model:
    """Refuse anything but a model."""
    if not isinstance(model, Model):
        raise InputError(f"model must be an ft.Model, not {model!r:.80}.")
    return model


def _numbers(given: Mapping[str, float] | None, kind: str) -> Mapping[str, float]:
    items = as_mapping(given, f"{kind}s").items()
    return MappingProxyType({name: as_number(value, f'{kind} "{name}"') for name, value in items})


def _ordered(parsed: Mapping[str, Expression]) -> dict[str, Expression]:
    """The definitions, each after those that it reads."""
    try:
        order = list(
            TopologicalSorter({name: e.names for name, e in parsed.items()}).static_order()
        )
    except CycleError as error:
        raise InputError(f"definitions go in a circle: {' -> '.join(error.args[1])}.") from None
    return {name: parsed[name] for name in order if name in parsed}
