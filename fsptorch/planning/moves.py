"""Random small changes to designs, which keep the lab's limits."""

import numpy as np
from numpy import random

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats
from fsptorch.planning.rules import RUN, SHARE, TIME, VIEW, Rules, allows, tidy

_TRIES = 30


@compiled
def propose(
    rules: Rules, events: Floats, samples: Floats, seed: int, patterns: float, linked: bool
) -> tuple[Floats, Floats]:
    """A neighbour of each design, or the design itself if none is found.

    Args:
        rules: The limits.
        events: (design, track, event, 2).
        samples: (design, sample, 4).
        seed: Of this call. Numba's generator is its own, and apart for each thread.
        patterns: The chance of changing the inputs, and not the samples.
        linked: Whether a change to one may reach the other.
    """
    random.seed(seed)
    new_events, new_samples = events.copy(), samples.copy()
    for n in range(len(events)):
        own, taken = new_events[n], new_samples[n]
        for _ in range(_TRIES):
            for _ in range(1 + (random.random() < 0.25)):  # Some ridges take two changes at once.
                inputs = len(own) > 0 and random.random() < patterns
                if inputs and linked and random.random() < 0.3:
                    _slide(rules, own, taken)
                elif inputs:
                    _change_track(rules, own, taken)
                else:
                    _change_sample(rules, own, taken)
                if inputs or linked:
                    tidy(rules, own, taken)
            if allows(rules, own, taken) and (
                _differ(own, events[n]) or _differ(taken, samples[n])
            ):
                break
            own[:], taken[:] = events[n], samples[n]
    return new_events, new_samples


@compiled
def _differ(a: Floats, b: Floats) -> bool:
    for i in range(a.size):  # noqa: SIM110  Numba has no generators.
        if a.flat[i] != b.flat[i]:
            return True
    return False


@compiled
def _length(rules: Rules) -> float:
    """A whole number of steps, most often a small one."""
    return np.floor((2 + rules.horizon / 2) ** (random.random() ** 2))


@compiled
def _shift(rules: Rules) -> float:
    return _length(rules) * (2 * random.randint(2) - 1)


@compiled
def _somewhere(rules: Rules, events: Floats, samples: Floats) -> float:
    """Any time, or one close to something that happens."""
    kind, time = random.random(), float(random.randint(int(rules.horizon) + 1))
    if kind < 0.3 and len(events):
        near = events[random.randint(len(events)), random.randint(events.shape[1]), 0]
    else:
        near = samples[random.randint(len(samples)), TIME] if kind < 0.5 else np.inf
    if near < np.inf:
        time = near + _shift(rules) * (random.random() < 0.8)
    return min(max(time, 0.0), rules.horizon) if kind < 0.97 else 0.0


@compiled
def _change_track(rules: Rules, events: Floats, samples: Floats) -> None:
    """The last two places of a track are always free."""
    track = random.randint(len(events))
    own, i, kind = events[track], track % len(rules.resting), random.random()
    count = int((own[:, 0] < np.inf).sum())
    level = rules.levels[i, random.randint(rules.choices[i])]
    k, run = random.randint(max(count, 1)), 1 + random.randint(2)
    if count and kind < 0.55:
        own[k : k + run, 0] = np.maximum(own[k : k + run, 0] + _shift(rules), 0)
    elif count and kind < 0.65 and (rules.choices[i] > 2 or rules.flashes[i]):
        own[k, 1] = level
    elif count and kind < 0.72:
        own[k : k + run, 0] = np.inf
    else:
        if count and kind < 0.86:  # Put it elsewhere.
            own[k : k + run, 0] = np.inf
        begin = _somewhere(rules, events, samples)
        end, after = begin + max(_length(rules), np.ceil(rules.pulse[i] - 1e-9)), rules.resting[i]
        for j in range(count):
            after = own[j, 1] if own[j, 0] <= end else after
            if begin <= own[j, 0] <= end:
                own[j, 0] = np.inf
        if rules.flashes[i] or not (rules.levels[i] == after).any() or random.random() < 0.1:
            after = rules.levels[i, random.randint(rules.choices[i])]
        own[-2, 0], own[-2, 1] = begin, level
        if random.random() < (0.3 if rules.flashes[i] else 0.85):
            own[-1, 0], own[-1, 1] = end, after


@compiled
def _slide(rules: Rules, events: Floats, samples: Floats) -> None:
    """Move all that happens in a window of one experiment."""
    run, shift, inputs = random.randint(rules.runs), _shift(rules), len(rules.resting)
    a, b = _somewhere(rules, events, samples), _somewhere(rules, events, samples)
    begin, end = min(a, b), max(a, b) if random.random() < 0.7 else rules.horizon
    ramp = random.random() < 0.3

    def moved(time: float) -> float:
        """A ramp stretches the window, and carries along what follows it."""
        if ramp:
            return time + np.round(shift * min(max((time - begin) / (end - begin + 1), 0), 1))
        return time + shift * (begin <= time <= end)

    for track in range(run * inputs, (run + 1) * inputs):
        for k in range(events.shape[1]):
            events[track, k, 0] = moved(events[track, k, 0])
    for s in range(len(samples)):
        if samples[s, RUN] == run:
            samples[s, TIME] = moved(samples[s, TIME])


@compiled
def _change_sample(rules: Rules, events: Floats, samples: Floats) -> None:
    own, kind = samples[random.randint(len(samples))], random.random()
    if own[SHARE] > 0 and kind < 0.25 and rules.budget < np.inf:
        own[SHARE] = (
            0 if kind < 0.05 else min(max(own[SHARE] * 2 ** random.normal(0, 0.7), 0.01), 100)
        )
    elif own[SHARE] > 0 and kind < 0.55:
        own[TIME] += _shift(rules)
    elif own[SHARE] > 0 and kind < 0.65 and len(rules.cell_cost) > 1:
        own[VIEW] = random.randint(len(rules.cell_cost))
    else:
        own[TIME], own[SHARE] = _somewhere(rules, events, samples), own[SHARE] or 1.0
        if random.random() < 0.4:  # Good times come in runs, so join one at its end.
            step = max(np.ceil(rules.spacing - 1e-9), 1.0) * (2 * random.randint(2) - 1)
            own[TIME] = samples[random.randint(len(samples)), TIME]
            while (samples[:, TIME] == own[TIME]).sum() > 1:
                own[TIME] += step
        if random.random() < 0.3:
            own[RUN], own[VIEW] = random.randint(rules.runs), random.randint(len(rules.cell_cost))
