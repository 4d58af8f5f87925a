"""Events: at a fixed time, some species are set to expressions in the counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fsptorch.errors import InputError, ModelError, located, unknown
from fsptorch.model.expression import Expression
from fsptorch.model.values import MAX_COUNT, as_expression, as_mapping, as_number

Events = Mapping[float, Mapping[str, Expression]]


def as_events(given: Any, species: Sequence[str]) -> Events:
    """In order of time."""
    if not isinstance(given, Mapping | None):
        raise InputError(f'events must be as {{25: {{"X": 50}}}}, not {given!r:.80}.')
    events: dict[float, dict[str, Expression]] = {}
    for key, changes in (given or {}).items():
        time = as_number(key, "an event's time")
        with located(f"the event at t = {time:g}"):
            if time < 0:
                raise InputError("it must not come before 0.")
            events[time] = {n: as_expression(e) for n, e in as_mapping(changes, "it").items()}
            for name in (n for own, e in events[time].items() for n in (own, *e.names)):
                if name not in species:
                    raise InputError(unknown("species", name, species))
    return dict(sorted(events.items()))


def after(events: Events, time: float, species: Sequence[str], states: np.ndarray) -> np.ndarray:
    """The states, (state, species), once the event at that time has set all its species at once."""
    counts, moved = dict(zip(species, torch.from_numpy(states.T * 1.0), strict=True)), states.copy()
    for name, formula in events[time].items():
        values = np.broadcast_to(formula(counts.__getitem__).numpy(), len(states))
        whole = (np.abs(values - values.round()) < 1e-6) & (values > -0.5) & (values <= MAX_COUNT)
        for row in np.flatnonzero(~whole)[:1]:
            where = ", ".join(f"{n} = {x}" for n, x in zip(species, states[row], strict=True))
            raise ModelError(
                f"the event at t = {time:g} makes {name} {values[row]:g} from {where}, which is no "
                "count. Use floor(...) or max(0, ...)."
            )
        moved[:, species.index(name)] = values.round()
    return moved
