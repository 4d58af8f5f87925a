"""Designs as arrays, and the one test of whether a lab can run them. Times are in steps.

A design's `events` are (track, event, 2): a time and a level, ascending and filled up with
infinity. A track is one input in one experiment. Its `samples` are (sample, 4), with the columns
named below; one whose share of the budget is 0 is not taken.
"""

from typing import NamedTuple

import numpy as np

from fsptorch.engine.compiled import compiled
from fsptorch.engine.operator import Floats, Ints, Mask

TIME, RUN, VIEW, SHARE = range(4)
_SLACK = 1e-9


class Rules(NamedTuple):
    """A lab's limits. Arrays are by input, unless they say otherwise."""

    horizon: float
    spacing: float
    runs: int
    hours: Floats  # (window, 2)
    budget: float
    sample_cost: float
    cell_cost: Floats  # (view,)
    levels: Floats  # (input, level), filled up with the highest.
    choices: Ints
    resting: Floats
    flashes: Mask
    switches: Ints
    pulse: Floats
    gap: Floats
    dose: Floats
    washout: Mask
    unattended: Mask


@compiled
def last_sample(samples: Floats, run: int) -> float:
    """When that experiment ends; 0 if it has no sample."""
    last = 0.0
    for s in range(len(samples)):
        if samples[s, SHARE] > 0 and samples[s, RUN] == run:
            last = max(last, samples[s, TIME])
    return last


@compiled
def tidy(rules: Rules, events: Floats, samples: Floats) -> None:
    """Sort each track, and drop the events that change nothing or come too late to be seen."""
    for track in range(len(events)):
        own, i = events[track], track % len(rules.resting)
        for k in range(1, len(own)):
            while k and own[k, 0] < own[k - 1, 0]:
                for c in range(2):
                    own[k, c], own[k - 1, c] = own[k - 1, c], own[k, c]
                k -= 1
        end, level, count = last_sample(samples, track // len(rules.resting)), rules.resting[i], 0
        for k in range(len(own)):
            idle = own[k, 1] == level and (not rules.flashes[i] or level == rules.resting[i])
            if own[k, 0] < end and not idle:
                level = own[k, 1]
                own[count, 0], own[count, 1] = own[k, 0], level
                count += 1
        for k in range(count, len(own)):
            own[k, 0], own[k, 1] = np.inf, 0


@compiled
def _attended(rules: Rules, time: float) -> bool:
    found = False
    for w in range(len(rules.hours)):
        found |= rules.hours[w, 0] - _SLACK <= time <= rules.hours[w, 1] + _SLACK
    return found


@compiled
def allows(rules: Rules, events: Floats, samples: Floats) -> bool:
    """Whether the design keeps every limit."""
    cost = 0.0
    for s in range(len(samples)):
        if samples[s, SHARE] > 0:
            time = samples[s, TIME]
            if not (0 <= time <= rules.horizon and _attended(rules, time)):
                return False
            cost += rules.sample_cost + rules.cell_cost[int(samples[s, VIEW])]
            for r in range(s):
                if samples[r, SHARE] > 0 and samples[r, RUN] == samples[s, RUN]:
                    apart = abs(samples[r, TIME] - time)
                    if apart == 0 and samples[r, VIEW] == samples[s, VIEW]:
                        return False
                    if 0 < apart < rules.spacing - _SLACK:
                        return False
    for track in range(len(events)):
        i, end = track % len(rules.resting), last_sample(samples, track // len(rules.resting))
        since, level, dose = 0.0, rules.resting[i], 0.0
        for k in range(events.shape[1]):
            time, new = events[track, k, 0], events[track, k, 1]
            if time == np.inf:
                break
            least = (
                rules.gap[i] if rules.flashes[i] or level == rules.levels[i, 0] else rules.pulse[i]
            )
            if (
                k >= rules.switches[i]
                or time < 0
                or (k and (time <= since or time - since < least - _SLACK))
                or not rules.levels[i, 0] <= new <= rules.levels[i, -1]
                or not (rules.unattended[i] or _attended(rules, time))
                or (new < level and not rules.washout[i])
            ):
                return False
            dose, since, level = dose + level * (min(time, end) - min(since, end)), time, new
        if dose + level * max(end - since, 0) > rules.dose[i] * (1 + 1e-12):
            return False
    return 0 < cost <= rules.budget


@compiled
def sift(rules: Rules, events: Floats, samples: Floats) -> Mask:
    """Tidy a batch of designs, and say which are allowed."""
    good = np.empty(len(events), np.bool_)
    for n in range(len(events)):
        tidy(rules, events[n], samples[n])
        good[n] = allows(rules, events[n], samples[n])
    return good
