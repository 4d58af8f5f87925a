"""SBML's reactions as schemes with propensities."""

import math
from collections import Counter
from itertools import accumulate, product
from typing import Any

import torch

from fsptorch.errors import InputError
from fsptorch.model.expression import Expression
from fsptorch.model.sbml import mathml
from fsptorch.model.sbml.documents import molecules_per
from fsptorch.model.sbml.draft import Draft
from fsptorch.model.values import as_number


def reactions_of(draft: Draft, reaction: Any) -> list[str]:
    """One, or two if it is reversible, or none if it changes no count."""
    symbols, law = draft.symbols, reaction.getKineticLaw()
    if reaction.isSetFast() and reaction.getFast():
        raise InputError('a "fast" reaction is not supported. Give it a large rate.')
    tree, local = symbols.tree(law), {}
    for parameter in (
        law.getListOfLocalParameters() if law.getLevel() == 3 else law.getListOfParameters()
    ):
        local[parameter.getId()] = name = symbols.fresh(f"{reaction.getId()}_{parameter.getId()}")
        draft.parameters[name] = as_number(
            parameter.getValue() if parameter.isSetValue() else math.nan,
            f'parameter "{parameter.getId()}"',
        )

    def symbol(identifier: str) -> str:
        return identifier if identifier in local.values() else symbols.symbol(identifier)

    for own, name in local.items():
        tree.renameSIdRefs(own, name)
    left, right = (
        _side(draft, each) for each in (reaction.getListOfReactants(), reaction.getListOfProducts())
    )
    draft.laws[reaction.getId()] = whole = mathml.written(tree, symbol)
    if not (left or right):
        return []
    ways = [(left, right, whole)]
    if reaction.getReversible():
        plain = _without_rules(draft, tree)
        products = {each.getSpecies() for each in reaction.getListOfProducts()}
        made = (products - {*left}) | {*(right - left)}
        halves = mathml.split(
            plain, lambda term: not made or bool(mathml.names_in(term) & made), symbol
        )
        # Without products, the way back reads no reactant.
        if halves and (made or {*map(symbols.name, left)}.isdisjoint(Expression(halves[1]).names)):
            ways = [(left, right, halves[0]), (right, left, halves[1])]
        for used, _, text in (
            ways if len(ways) > 1 else [(left, right, mathml.written(plain, symbol))]
        ):
            _probe(draft, text, used, sorted({*left, *right}), len(ways) > 1)
    scale = _extent(draft, [*left, *right])
    factor = f"{scale!r} * " * (scale != 1)
    return [
        f"{_scheme(draft, a)} -> {_scheme(draft, b)}; {factor + text if factor else _bare(text)}"
        for a, b, text in ways
    ]


def _without_rules(draft: Draft, tree: Any) -> Any:
    """With the formula of each rule that varies in place of its variable."""
    rules = draft.symbols.rules

    def formula(name: str) -> Any:
        varies = name in rules and not draft.fixed(name)
        return _without_rules(draft, draft.symbols.tree(rules[name])) if varies else None

    return mathml.substituted(tree, formula)


def _scheme(draft: Draft, side: Counter[str]) -> str:
    return " + ".join(f"{n} " * (n != 1) + draft.symbols.name(s) for s, n in side.items())


def _side(draft: Draft, references: Any) -> Counter[str]:
    counts: Counter[str] = Counter()
    for reference in references:
        species = reference.getSpecies()
        own = reference.getId()
        amount = reference.getStoichiometry()
        if not draft.model.getSpecies(species):
            raise InputError(f'it names the species "{species}", which is not declared.')
        formula = (
            draft.symbols.text(reference.getStoichiometryMath())
            if reference.isSetStoichiometryMath()
            else own
        )
        if formula and not draft.fixed(formula):
            raise InputError(f'the stoichiometry of "{species}" varies, which is not supported.')
        amount = draft.symbols.number(formula) if formula else amount
        if species in draft.changing:
            if not (amount >= 0 and float(amount).is_integer()):
                raise InputError(
                    f'the stoichiometry of "{species}" is {amount:g}, not a whole number.'
                )
            counts[species] += int(amount)
    return +counts


def _extent(draft: Draft, species: list[str]) -> float:
    """The events in a unit of a kinetic law. Each changes a species by so many of its units."""
    scales = {draft.symbols.scale(name) or 1 for name in species}
    extent = draft.symbols.molecules or molecules_per(draft.model, draft.model.getExtentUnits())
    if len(scales) > 1 or not math.isclose(extent or max(scales), max(scales)):
        raise InputError("its species and its extent are in different units. Give `molecules`.")
    return scales.pop()


def _probe(draft: Draft, text: str, used: Counter[str], species: list[str], parted: bool) -> None:
    """Refuse a reversible law, or a half of one, that is no propensity at some small counts."""
    points = torch.tensor(
        [*product([0, 1, 7], repeat=min(len(species), 6))], dtype=torch.float64, device="cpu"
    )
    counts = {draft.symbols.name(s): points[:, i % 6] for i, s in enumerate(species)}

    def lookup(name: str) -> torch.Tensor:
        known = name in draft.parameters
        return (
            counts[name]
            if name in counts
            else points.new_tensor(draft.parameters[name] if known else draft.symbols.number(name))
        )

    if not draft.symbols.reactions_read & {*Expression(text).names}:
        rate = Expression(text)(lookup) + 0 * points[:, 0]
        starved = sum((counts[draft.symbols.name(s)] == 0 for s in used), points[:, 0] < 0)
        if parted:
            wrong = (rate < 0) | rate.isnan() | (starved * rate != 0)
        else:
            # A law that is kept whole may stop at a limit, as k * (3 - X) does. A solve checks it.
            wrong = (rate < 0) & (points.amax(1) < 2)
        if wrong.any():
            raise InputError(
                "its law is reversible, but cannot be split into a forward and a backward "
                "propensity. Write it as two irreversible reactions."
            )


def _bare(text: str) -> str:
    """Without the brackets around the whole."""
    depths = accumulate((character == "(") - (character == ")") for character in text[:-1])
    return text[1:-1] if text.startswith("(") and min(depths) > 0 else text
