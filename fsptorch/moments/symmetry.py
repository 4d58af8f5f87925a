"""Cumulants that are always equal, as those of two like reporters are, need one equation."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from fsptorch.model.expression import renamed
from fsptorch.moments.channels import Channels
from fsptorch.moments.monomials import Power

Row = Mapping[Power, Mapping[int, int]]  # For each unknown, the weight of each coefficient.


def representatives(
    equations: Mapping[Power, Row], coefficients: Sequence[tuple[int, Power]], channels: Channels
) -> dict[Power, Power]:
    """For each unknown, the first that starts as it does and has the same equation.

    Classes are split until their members' equations agree, class by class.
    """
    model, count = channels.model, len(channels.model.species)
    states = model.initial.states(model.species)[0]
    if len(states) > 1 or not channels.affine:
        return {alpha: alpha for alpha in equations}
    formulas = [_formula(channels, *each) for each in coefficients]
    keys: dict[Power, Hashable] = {
        alpha: (sum(alpha), alpha[count:], sum(alpha) == 1 and int(states[0] @ alpha[:count]))
        for alpha in equations
    }
    classes = 0
    while True:
        first: dict[Hashable, Power] = {}
        chosen = {alpha: first.setdefault(key, alpha) for alpha, key in keys.items()}
        if len(first) in (classes, len(keys)):
            return chosen
        classes = len(first)
        for alpha, row in equations.items():
            terms: Counter[Hashable] = Counter()
            for beta, weights in row.items():
                for number, weight in weights.items():
                    terms[chosen[beta], formulas[number]] += weight
            keys[alpha] = chosen[alpha], frozenset(terms.items())


def _formula(channels: Channels, c: int, gamma: Power) -> Hashable:
    """What a coefficient is, whatever its species are called."""
    model, rate = channels.model, channels[c].rate
    own = [name for name in rate.names if name in model.species]
    places = [model.species.index(name) for name in own]
    hidden = model.closure(set(rate.names) - set(own)) & set(model.species)
    if hidden or channels.replaced.keys() & places:
        return c, gamma
    text = renamed(rate.text, {name: f"#{i}" for i, name in enumerate(own)})
    return text, tuple(gamma[i] for i in places), gamma[len(model.species) :]
