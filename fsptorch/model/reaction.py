"""One reaction, written as "scheme; propensity"."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fsptorch.errors import InputError, located
from fsptorch.model.expression import NAME, Expression
from fsptorch.model.functions import Function

_TERM = re.compile(rf"\s*(?:([0-9]{{1,6}})\s*\*?\s*)?({NAME})\s*")
_BURST = re.compile(rf"geometric\s*\((.*)\)\s*\*?\s*({NAME})")
_FORM = 'Write "reactants -> products; propensity", as in "2 A -> B; k * A * (A - 1) / 2".'


@dataclass(frozen=True)
class Reaction:
    """A reaction of a model.

    Attributes:
        place: Its number and text, for messages.
        scheme: Its text before the propensity.
        change: The net change in each species that it names, reactants first.
        propensity: Its rate, written out in full.
        burst: The species of which it also makes a geometric number, and the mean of that.
    """

    place: str
    scheme: str
    change: dict[str, int]
    propensity: Expression
    burst: tuple[str, Expression] | None = None

    @classmethod
    def parse(cls, text: str, number: int, functions: Mapping[str, Function]) -> "Reaction":
        """Read the model's reaction of that number."""
        place = f'reaction {number}, "{text if len(text) <= 200 else text[:200] + "…"}"'
        with located(place):
            scheme, _, propensity = text.partition(";")
            if "<-" in scheme or "<=" in scheme:
                raise InputError("write a reversible reaction as two reactions, one each way.")
            sides = scheme.split("->")
            if len(sides) != 2:
                raise InputError(f'expected one "->". {_FORM}')
            if not propensity.strip():
                raise InputError(f'expected ";" and a propensity. {_FORM}')
            if (
                scheme.count("geometric(") > sides[1].count("geometric(")
                or scheme.count("geometric(") > 1
            ):
                raise InputError("a reaction may have one geometric burst, among its products.")
            burst = None
            if match := _BURST.search(sides[1]):
                burst = match[2], Expression(match[1], functions)
                sides[1] = sides[1].replace(match[0], f"0 {match[2]}")
            reactants, products = map(_side, sides)
            if not reactants and not products:
                raise InputError(f"both sides are empty. {_FORM}")
            change = {name: products[name] - reactants[name] for name in [*reactants, *products]}
            return cls(place, scheme, change, Expression(propensity.strip(), functions), burst)


def _side(text: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    if text.strip() in ("", "0", "∅"):
        return counts
    for term in text.split("+"):
        match = _TERM.fullmatch(term)
        if not match:
            raise InputError(
                f'"{term.strip()}" is not a species or a whole multiple of one. {_FORM}'
            )
        counts[match[2]] += int(match[1] or 1)
    return counts
