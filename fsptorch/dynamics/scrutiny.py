"""Solve a model's ODEs, and again wherever the steps' own estimates of their errors may be fooled.

A step may pass over something narrow. And a quantity that regrows from almost nothing magnifies the
absolute error that was allowed down there.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Scope
from fsptorch.dynamics.landmarks import scan
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.turns import adds_negatives, show_turns
from fsptorch.dynamics.upstream import Upstream
from fsptorch.dynamics.watch import Watch
from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import LimitError
from fsptorch.protocol.experiment import Experiment

_FLOOR = 1e-4  # Of a quantity's size. Below it, errors are absolute.
_LOWEST = 1e-280  # Of those floors.
_NEAR = 1e3  # The least ratio of two floors whose solutions are compared.
_DEFECT = 1e3  # Times the tolerance. A step whose slope is off by this has passed over something.
_LOW, _HIGH = 1e-7, 1e-2  # Of a quantity's size. Between them, its rise shows what drives it.
_STEEPEST = 7  # A power of the time since a switch. A quantity that is only fed rises no faster.


@torch.no_grad()
def upstream_of(problem: Setup, experiment: Experiment, samples: Ints) -> Upstream:
    """For samples that ascend."""
    found = _regrown(_first(problem, experiment, samples))
    signed = adds_negatives(problem.model, scope := _at_knots(found))
    show_turns(problem.model, scope, watch := Watch(len(scope["t"])), signed)
    # Twice is enough. Where a quantity rests on a kink, new crossings would never cease.
    for _ in range(2 * bool(watch.parts)):
        found.kinks, missed = _missed(found, signed)
        if not len(missed):
            break
        found = _regrown(found.again(found.floor, np.union1d(found.cuts, missed)))
    return found


def _first(problem: Setup, experiment: Experiment, samples: Ints) -> Upstream:
    floor = np.full((len(problem.model.odes), len(samples)), _FLOOR)
    try:
        return Upstream(problem, experiment, samples, floor)
    except LimitError:  # An absolute error may have taken what was dying out through zero.
        for rows, low in (np.array(problem.model.ode_start)[:, None] != 0, _LOWEST), (True, 1e-100):
            with suppress(LimitError):
                return Upstream(problem, experiment, samples, np.where(rows, low, floor))
        raise


def _regrown(found: Upstream) -> Upstream:
    """With ever lower floors for what regrows, until that changes nothing.

    A leap may fail for being too short, where an error takes the quantity through zero; or too
    long, where it rises from a kink or from rounding.
    """
    steep = _steep(found)
    for row in np.flatnonzero(steep.any(1)):
        doubtful = steep & (np.arange(len(steep)) == row)[:, None]
        for leap in None, _LOWEST, 1 / _NEAR:
            while finer := _moved(found, doubtful, leap or 1e-6 * found.floor):
                doubtful, found = doubtful & _apart(found, finer), finer
            if coarser := _moved(found, doubtful, _NEAR):  # This floor may be low enough already.
                doubtful &= _apart(found, coarser)
        for sample in found.samples[doubtful[row]]:
            raise LimitError(
                f'the ode "{[*found.model.odes][row]}" regrows from a level too low to follow '
                f"{found.problem.batch.describe(sample)}. Rounding or a kink in its rate may hide "
                "that level. Give it a small constant source."
            )
    return found


def _moved(found: Upstream, rows: Mask, factor: Floats | float) -> Upstream | None:
    """With the floors of those rows times a factor, if they can move and it can be solved."""
    floor = np.maximum(found.floor * np.where(rows, factor, 1), _LOWEST)
    if rows.any() and (floor != found.floor)[rows].all():
        with suppress(LimitError):
            return found.again(floor, found.cuts)
    return None


def _steep(found: Upstream) -> Mask:
    """(ode, sample): whether, while it is small, it ever rises faster than a power."""
    begins, ends, curves = (each.numpy(force=True) for each in found.knots)
    levels = np.abs(curves[:, :2, ..., 0].cumsum(1)).transpose(1, 0, 3, 2)
    before, after = levels / found.size.numpy(force=True)
    breaks = [time for signal in found.experiment.inputs.values() for time in signal.breaks]
    switches = np.unique([found.experiment.start, *breaks])
    # A switch on its way up from almost nothing does not begin the rise anew.
    steps = np.arange(len(begins))[:, None, None]
    low, high = (np.maximum.accumulate(steps * at) for at in (before < _LOW, before > _HIGH))
    since = switches[np.searchsorted(switches, begins, "right") - 1][
        np.where(low > high, low, steps)
    ]
    with np.errstate(all="ignore"):
        fed = before * ((ends[steps] - since) / (begins[steps] - since)) ** _STEEPEST
    return ((after > fed) & (after > _LOW) & (before > 0) & (before < _HIGH)).any(0)


def _apart(one: Upstream, other: Upstream) -> Mask:
    """(ode, sample): whether they differ by far more than the tolerance."""
    times = one.knots[1].repeat(len(one.samples))
    sample = one.samples.repeat(len(one.knots[1]))
    change = (one.at(sample, times) - other.at(sample, times))[..., 0].abs()
    largest = change.unflatten(0, (len(one.samples), -1)).amax(1).T
    return (largest > 100 * one.tolerance * one.size).numpy(force=True)


def _at_knots(found: Upstream) -> Scope:
    """Where each step begins, and where the last of each span ends."""
    scopes, members = [], np.arange(len(found.samples))
    for pieces, (begins, ends, _) in found.parts:
        times = np.append(begins.numpy(force=True), float(ends[-1]))
        scopes.append(found.scope(pieces, members.repeat(len(times)), np.tile(times, len(members))))
    return {name: torch.cat([scope[name] for scope in scopes]) for name in scopes[0]}


def _missed(found: Upstream, signed: bool) -> tuple[list[Floats], Floats]:
    """Each sample's kinks; and a time in each excursion or bell that a step passed over."""
    begins, count = found.knots[0].numpy(force=True), len(found.samples)
    kinks, missed = [np.zeros(0)] * count, [np.zeros(0)]

    def watched(pieces: Mapping[str, int], members: Ints, times: Floats, watch: Watch) -> Tensor:
        scope = found.scope(pieces, members, times)
        show_turns(found.model, scope, watch, signed)
        return 0 * scope["t"]

    for pieces, begin, end in found.spans(cut=False):
        if end <= begin:
            continue
        spans = np.tile([float(begin), float(end)], (count, 1))
        landmarks = scan(partial(watched, pieces), spans, [begins] * count)
        for member, own in enumerate(landmarks):
            kinks[member] = np.append(kinks[member], own.times)
            for column in np.unique(own.columns):
                times = own.times[own.columns == column]
                passed = np.diff(np.searchsorted(begins, times)) == 0
                missed.append((times[1:] + times[:-1])[passed] / 2)
        zeros = [np.setdiff1d(own.fences, np.append(own.times, begins)) for own in landmarks]
        members, times = np.arange(count).repeat([*map(len, zeros)]), np.concatenate(zeros)
        if len(times):
            missed.append(times[_defects(found, pieces, members, times) > _DEFECT])
    return kinks, np.concatenate(missed)


def _defects(found: Upstream, pieces: Mapping[str, int], members: Ints, times: Floats) -> Floats:
    """How far the steps' slopes are from the ODEs' rates there, in tolerances for a step."""
    (begins, ends, curves), model = found.knots, found.model
    scope, t = found.scope(pieces, members, times), begins.new_tensor(times)
    step = torch.bucketize(t, begins[1:], right=True)
    length, sample = (ends - begins)[step], found.samples[members]
    early, late = (t - 1e-5 * length).maximum(begins[step]), (t + 1e-5 * length).minimum(ends[step])
    slopes = (found.at(sample, late) - found.at(sample, early))[..., 0] / (late - early)[:, None]
    rates = torch.broadcast_tensors(scope["t"], *model.evaluate([*model.odes.values()], scope))
    size = curves[step, :2, members, :, 0].abs().sum(1) + _FLOOR * found.size.T[members]
    defects = (torch.cat(rates[1:], 1) - slopes).abs() * length[:, None] / size
    return defects.amax(1).numpy(force=True) / max(found.tolerance, 1e-9)
