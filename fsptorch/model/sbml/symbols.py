"""What each identifier of an SBML model stands for, with species as counts of molecules."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fsptorch.errors import InputError, located, unknown
from fsptorch.model.expression import Expression
from fsptorch.model.sbml import mathml
from fsptorch.model.sbml.documents import molecules_per


class Symbols:
    """Of one model.

    Args:
        model: libSBML's.
        molecules: In each unit of substance, if the user says so.
        given: The values that the user gives, each as formulas read it.
        named: All that the user gives a role.

    Attributes:
        rules: The assignment rules, by variable.
        assigned: The initial assignments, likewise.
        evaluated: The names whose values have been put into a formula.
    """

    def __init__(
        self, model: Any, molecules: float | None, given: Mapping[str, float], named: set[str]
    ) -> None:
        self.model, self.molecules, self.given, self.named = model, molecules, given, named
        self.evaluated: set[str] = set()
        self.functions = {each.getId(): each for each in model.getListOfFunctionDefinitions()}
        self.taken = {"t"} | {
            e.getId()
            for e in model.getListOfAllElements()
            if not e.getElementName().endswith(("arameter", "Definition"))
        }
        self.taken |= {parameter.getId() for parameter in model.getListOfParameters()}
        self._time = self.fresh("t_")
        self.rules = {
            r.getVariable(): r
            for r in model.getListOfRules()
            if r.isAssignment() and r.getVariable() not in named
        }
        self.assigned = {each.getSymbol(): each for each in model.getListOfInitialAssignments()}
        self._values: dict[str, float | None] = {}
        self.reactions_read: set[str] = set()

    def fresh(self, name: str) -> str:
        """That name, or one like it, which nothing else has."""
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def name(self, identifier: str) -> str:
        """In the model that is made, where "t" is time."""
        return self._time if identifier == "t" else identifier

    def tree(self, element: Any) -> Any:
        """An element's formula, without calls."""
        return mathml.inlined(element.getMath() if element else None, self.functions)

    def text(self, element: Any) -> str:
        """The same as text."""
        return mathml.written(self.tree(element), self.symbol)

    def symbol(self, identifier: str) -> str:
        """The text for its value in a formula. For a species that may be a concentration."""
        element = self.model.getElementBySId(identifier)
        if self.model.getSpecies(identifier):
            size = self.size(identifier)
            return f"({self.name(identifier)} / {size})" if size else self.name(identifier)
        if self.model.getReaction(identifier):
            self.reactions_read.add(identifier)
        elif self.model.getSpeciesReference(identifier):
            return repr(self.value(identifier))
        elif not (
            element
            and (self.model.getParameter(identifier) or self.model.getCompartment(identifier))
        ):
            raise InputError(
                unknown("name", identifier, sorted(self.taken - {"", "t", self._time}))
            )
        return self.name(identifier)

    def scale(self, identifier: str) -> float | None:
        """The molecules in a species' unit of substance, or None if that is taken to be one."""
        unit = (
            self.model.getSpecies(identifier).getSubstanceUnits() or self.model.getSubstanceUnits()
        )
        return self.molecules or molecules_per(self.model, unit or "substance")

    def size(self, identifier: str) -> str:
        """The text for the molecules in a unit of a species' symbol, or "" for 1."""
        if identifier in self.named:
            return ""
        species, scale = self.model.getSpecies(identifier), self.scale(identifier) or 1
        home = self.model.getCompartment(species.getCompartment())
        dense = (
            not species.getHasOnlySubstanceUnits()
            and home
            and home.getSpatialDimensionsAsDouble() != 0
        )
        parts = (
            [self.name(home.getId())] * bool(dense) + [repr(scale)] * (scale != 1) if home else []
        )
        return f"({' * '.join(parts)})" if len(parts) > 1 else "".join(parts)

    def counted(self, identifier: str, text: str) -> str:
        """A formula for a symbol's value, as one for the variable that is made of it."""
        size = self.model.getSpecies(identifier) and self.size(identifier)
        return f"{text} * {size}" if size else text

    def number(self, text: str) -> float:
        """The value of a formula at the start."""

        def lookup(name: str) -> torch.Tensor:
            self.evaluated.add(name)
            value = 0.0 if name == "t" else self.value("t" if name == self._time else name)
            return torch.tensor(value, dtype=torch.float64, device="cpu")

        return float(Expression(text)(lookup))

    def value(self, identifier: str) -> float:
        """A variable's at the start. For a species, the count."""
        if identifier not in self._values:
            self._values[identifier] = None
            with located(f'"{identifier}"'):
                self._values[identifier] = self._first(identifier)
        value = self._values[identifier]
        if value is None:
            raise InputError(f'the initial value of "{identifier}" depends on itself.')
        return value

    def _first(self, identifier: str) -> float:
        model, formula = self.model, self.rules.get(identifier) or self.assigned.get(identifier)
        if identifier in self.given:
            value = self.given[identifier]
        elif formula:
            value = self.number(self.counted(identifier, self.text(formula)))
        elif species := model.getSpecies(identifier):
            value = species.getInitialAmount() if species.isSetInitialAmount() else math.nan
            if species.isSetInitialConcentration():
                value = species.getInitialConcentration() * self.value(species.getCompartment())
            value *= self.scale(identifier) or 1
        elif home := model.getCompartment(identifier):
            value = home.getSize() if home.isSetSize() else math.nan
        elif reference := model.getSpeciesReference(identifier):
            value = reference.getStoichiometry()
        else:
            parameter = model.getParameter(identifier)
            value = parameter.getValue() if parameter and parameter.isSetValue() else math.nan
        if not math.isfinite(value):
            raise InputError("it has no initial value. Give it one.")
        return float(value)
