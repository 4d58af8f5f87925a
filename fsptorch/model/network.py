"""The reaction network that every method reads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from fsptorch.errors import InputError, located, unknown
from fsptorch.model.expression import Expression
from fsptorch.model.reaction import Reaction
from fsptorch.model.start import StateTable
from fsptorch.model.values import as_mapping, as_number, as_texts


class Model:
    """A stochastic reaction network. It cannot be changed; `replace` makes a variant.

    Args:
        reactions: Each as "scheme; propensity", such as "RNA -> ; gamma * RNA".
        parameters: The value of each parameter.
        inputs: The resting value of each input that an experiment can set.
        definitions: Named expressions for propensities and other definitions to use.
        initial: Starting counts by species (others are 0), or a `StateTable`.
        time_unit: A label for outputs.

    Attributes:
        species: In order of first appearance in the reactions.
        stoichiometry: (reaction, species), the net changes.
    """

    def __init__(
        self,
        reactions: Sequence[str],
        parameters: Mapping[str, float] | None = None,
        *,
        inputs: Mapping[str, float] | None = None,
        definitions: Mapping[str, str | float] | None = None,
        initial: Mapping[str, int] | StateTable | None = None,
        time_unit: str | None = None,
    ) -> None:
        self._texts = as_texts(reactions, "reactions")
        if not self._texts:
            raise InputError("a model needs at least one reaction.")
        self.reactions = tuple(Reaction.parse(text, n) for n, text in enumerate(self._texts, 1))
        self.species = tuple(dict.fromkeys(s for r in self.reactions for s in r.change))
        changes = [[r.change.get(s, 0) for s in self.species] for r in self.reactions]
        self.stoichiometry = np.array(changes, np.int32)
        self.parameters = _numbers(parameters, "parameter")
        self.inputs = _numbers(inputs, "input")
        self.definitions = MappingProxyType(_definitions(definitions))
        self.time_unit = time_unit
        with located("initial"):
            is_table = isinstance(initial, StateTable)
            self.initial: StateTable = initial if is_table else StateTable(initial or {}, 1)  # type: ignore[assignment, arg-type]
            for name in self.initial.counts:
                if name not in self.species:
                    raise InputError(unknown("species", name, self.species))
        self._check_names()
        self._check_spelling()
        self.reads = tuple(self._closure(r.propensity.names) for r in self.reactions)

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
            "initial": self.initial,
            "time_unit": self.time_unit,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Model.__init__(self, **state)

    def propensities(
        self,
        reactions: Sequence[int],
        values: Mapping[str, Tensor],
        on_read: Callable[[Tensor], Tensor] = lambda value: value,
    ) -> list[Tensor]:
        """Evaluate some reactions elementwise.

        Args:
            reactions: Their positions.
            values: The species, parameters and inputs that they read, broadcastable together.
            on_read: Applied to a variable at each place that reads it.
        """
        scope = dict(values)

        def lookup(name: str) -> Tensor:
            return on_read(scope[name])

        for name, expression in self.definitions.items():
            if any(name in self.reads[r] for r in reactions):
                scope[name] = expression(lookup)
        return [self.reactions[r].propensity(lookup) for r in reactions]

    def _check_names(self) -> None:
        kinds: dict[str, str] = {}
        groups = self.species, self.parameters, self.inputs, self.definitions
        for kind, names in zip(
            ("species", "parameter", "input", "definition"), groups, strict=True
        ):
            for name in names:
                if name == "t":
                    raise InputError(f'"t" is time. Give the {kind} another name.')
                if kinds.setdefault(name, kind) != kind:
                    raise InputError(f'"{name}" is declared as {kinds[name]} and as {kind}.')
        places = [(f'definition "{name}"', e) for name, e in self.definitions.items()]
        for place, expression in places + [(r.place, r.propensity) for r in self.reactions]:
            with located(place):
                if "t" in expression.names:
                    raise InputError(
                        "rates that depend on t are not supported. "
                        "Declare an input and switch it in the experiment."
                    )
                expression.check_names(kinds)

    def _check_spelling(self) -> None:
        """Refuse a species that can never be present, if another differs from it only in case."""
        for name, changes in zip(self.species, self.stoichiometry.T, strict=True):
            absent = changes.max() <= 0 and name not in self.initial.counts
            for twin in self.species if absent else ():
                if twin != name and twin.lower() == name.lower():
                    raise InputError(
                        f'species "{name}" is never made. Did you mean "{twin}"? '
                        "If not, give its count in `initial`."
                    )

    def _closure(self, names: Iterable[str]) -> frozenset[str]:
        """The names with all that their definitions read."""
        found = set(names)
        for name in reversed(self.definitions):
            if name in found:
                found.update(self.definitions[name].names)
        return frozenset(found)

    def __repr__(self) -> str:
        values = ", ".join(f"{name} = {value:g}" for name, value in self.parameters.items())
        return "\n  ".join([f"Model of {', '.join(self.species)}", *self._texts, values]).rstrip()


def _numbers(given: Mapping[str, float] | None, kind: str) -> Mapping[str, float]:
    items = as_mapping(given, f"{kind}s").items()
    return MappingProxyType({name: as_number(value, f'{kind} "{name}"') for name, value in items})


def _definitions(given: Mapping[str, str | float] | None) -> dict[str, Expression]:
    """The parsed definitions, each after those that it reads."""
    parsed = {}
    for name, text in as_mapping(given, "definitions").items():
        with located(f'definition "{name}"'):
            parsed[name] = Expression(
                text if isinstance(text, str) else repr(as_number(text, "it"))
            )
    try:
        order = list(
            TopologicalSorter({name: e.names for name, e in parsed.items()}).static_order()
        )
    except CycleError as error:
        raise InputError(f"definitions go in a circle: {' -> '.join(error.args[1])}.") from None
    return {name: parsed[name] for name in order if name in parsed}
