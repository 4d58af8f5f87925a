"""What is known of an SBML model so far."""

from fsptorch.model.expression import Expression
from fsptorch.model.sbml.mathml import names_in
from fsptorch.model.sbml.symbols import Symbols


class Draft:
    """The model that is being made.

    Attributes:
        moved: The variables that events set.
        rated: The rate rules, by variable.
        changing: The species that reactions change.
        counts: Those, and the ones that events set from them.
        laws: Each reaction's rate, which a formula may read.
        before: For each variable that events switch, the name of its first value.
        written_in: The constants that events read to set a species.
    """

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.model = symbols, symbols.model
        self.parameters: dict[str, float] = {}
        self.definitions: dict[str, str] = {}
        self.odes: dict[str, str] = {}
        self.initial: dict[str, float] = {}
        self.events: dict[float, dict[str, str]] = {}
        self.laws: dict[str, str] = {}
        self.before: dict[str, str] = {}
        self.written_in: set[str] = set()
        model = self.model
        self.moved = {
            a.getVariable() for e in model.getListOfEvents() for a in e.getListOfEventAssignments()
        }
        self.rated = {rule.getVariable(): rule for rule in model.getListOfRules() if rule.isRate()}
        reacting = {
            reference.getSpecies()
            for r in model.getListOfReactions()
            for reference in [*r.getListOfReactants(), *r.getListOfProducts()]
        }
        self.changing = {
            s.getId()
            for s in model.getListOfSpecies()
            if s.getId() in reacting and not s.getBoundaryCondition()
        }
        self.counts = self.changing | {
            each.getVariable()
            for event in model.getListOfEvents()
            for each in event.getListOfEventAssignments()
            if model.getSpecies(each.getVariable())
            and each.isSetMath()
            and names_in(each.getMath()) & self.changing
        }

    def fixed(self, text: str) -> bool:
        """Whether a formula keeps its first value."""
        varying = {"t", *self.counts, *self.moved, *self.rated, *self.symbols.reactions_read}
        return all(
            name not in varying and (name not in self.symbols.rules or self._fixed_rule(name))
            for name in Expression(text).names
        )

    def _fixed_rule(self, name: str) -> bool:
        self.symbols.value(name)  # Refuses a circle.
        return self.fixed(self.symbols.text(self.symbols.rules[name]))
