"""A second copy of a gene in the same cell."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fsptorch.errors import InputError, LimitError
from fsptorch.model.expression import NAME, renamed
from fsptorch.model.network import Model, as_model
from fsptorch.model.reaction import Reaction
from fsptorch.model.start import StateTable, Stationary
from fsptorch.model.values import as_selection

_MOST_STARTS = 2_000_000


def dual_reporter(model: Model, shared: Sequence[str] = ()) -> Model:
    """The model with two copies of its species, so that `P` becomes `P_1` and `P_2`.

    The copies have the same parameters, inputs, ODEs and extrinsic rates.

    Args:
        model: The reaction network.
        shared: Species of which the cell has only one pool, such as a transcription factor.
    """
    as_model(model)
    shared = as_selection(shared, "shared", "species", model.species) if shared else ()
    own = {name for name in model.species if name not in shared}
    if not own:
        raise InputError("every species is shared, so there is nothing to copy.")
    own |= {name for name in model.definitions if model.closure([name]) & own}
    copies = [{name: f"{name}_{number}" for name in own} for number in (1, 2)]
    taken = {*model.variables, *model.parameters, *model.inputs, *model.definitions, *model.odes}
    for name in sorted((taken - own) & {new for copy in copies for new in copy.values()}):
        raise InputError(f'a copy would be called "{name}", which is taken. Rename one of them.')

    reactions = [
        _written(reaction, copy)
        for number, copy in enumerate(copies)
        for reaction, reads in zip(model.reactions, model.reads, strict=True)
        if not number or own & {*reaction.change, *reads}
    ]
    definitions = {
        copy.get(name, name): renamed(expression.text, copy)
        for copy in copies
        for name, expression in model.definitions.items()
    }
    start = _paired(model, copies)
    initial = Stationary(start) if model.stationary else start
    events = {
        time: {copy.get(n, n): renamed(e.text, copy) for copy in copies for n, e in changes.items()}
        for time, changes in model.events.items()
    }
    return model.replace(
        reactions=reactions, definitions=definitions, initial=initial, events=events
    )


def _written(reaction: Reaction, names: Mapping[str, str]) -> str:
    scheme = re.sub(
        rf"geometric\s*\(.*\)|{NAME}", lambda word: names.get(word[0], word[0]), reaction.scheme
    )
    return f"{scheme}; {renamed(reaction.propensity.text, names)}"


def _paired(model: Model, copies: Sequence[Mapping[str, str]]) -> StateTable | dict[str, float]:
    """The copies start independently, given the shared species."""
    states, p = model.initial.states(model.species)
    common = [name not in copies[0] for name in model.species]
    group = np.unique(states * common, axis=0, return_inverse=True)[1].ravel()
    if (np.bincount(group) ** 2).sum() > _MOST_STARTS:
        raise LimitError(
            f"two copies would have more than {_MOST_STARTS:,} starting states. Use ft.Stationary."
        )
    members = [np.flatnonzero(group == each) for each in range(group.max() + 1)]
    rows = np.concatenate([np.reshape(np.meshgrid(each, each), (2, -1)) for each in members], 1)
    counts = {
        copy.get(name, name): states[row, column]
        for copy, row in zip(copies, rows, strict=True)
        for column, name in enumerate(model.species)
    }
    if len(p) > 1:
        return StateTable(counts, p[rows].prod(0) / np.bincount(group, p)[group[rows[0]]])
    odes = dict(zip(model.odes, model.ode_start, strict=True))
    return {name: float(count[0]) for name, count in counts.items()} | odes
