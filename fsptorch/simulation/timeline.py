"""An experiment cut into spans, in each of which every propensity is a straight line in time."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from fsptorch.dynamics.drive import Drive, Exposure
from fsptorch.dynamics.jets import Scope
from fsptorch.dynamics.scrutiny import upstream_of
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import LimitError
from fsptorch.protocol.experiment import Experiment
from fsptorch.simulation.program import Program

_BEND = 1e-4  # How far a propensity may be from its chord, relative to itself.
_MOST_SPANS = 200_000
_LEAST_SPANS = 200  # Where rates vary. It bounds the error at counts between the probes.
_PROBES = np.append(np.arange(8), np.geomspace(10, 1e5, 13).round())


@dataclass(frozen=True)
class Timeline:
    """For some samples.

    Attributes:
        program: The propensities.
        edges: (span + 1,), which include every time of a sample, a switch or an event.
        coefficients: (sample, span, 2, coefficient), at the beginning and at the end.
    """

    program: Program
    edges: Floats
    coefficients: Floats

    @classmethod
    @torch.no_grad()
    def of(
        cls, setup: Setup, experiment: Experiment, samples: Ints, wait: float, longest: float
    ) -> "Timeline":
        """After a wait at rest, and with no span longer than that."""
        start, end = experiment.start, max(experiment.times)
        marks = [*setup.model.events, *(t for s in experiment.inputs.values() for t in s.breaks)]
        upstream = upstream_of(setup, experiment, samples) if setup.model.odes else None

        def drive(begin: float, finish: float) -> Drive:
            exposure = Exposure(experiment, experiment.pieces(begin), begin, finish, upstream)
            return Drive(setup, [exposure], samples)

        # The first span is there even without a wait, so that a sample at the start has one to end.
        rest = drive(start, start).resting()
        program, held = _coefficients(rest, np.array([start]))
        ends = [start + _even(np.array([-wait, 0]), longest)[1:] if wait else np.array([start])]
        values = [np.broadcast_to(held[:, :, None], (len(samples), len(ends[0]), 2, held.shape[2]))]
        for begin, finish in pairwise(sorted({start, end, *(t for t in marks if start < t < end)})):
            own, stops = drive(begin, finish), np.array(experiment.times)
            fences = [each.fences for each in own.landmarks] if own.varies else []
            inner = int(_LEAST_SPANS * (finish - begin) / (end - start)) if own.varies else 0
            fences.append(np.linspace(begin, finish, 2 + inner))
            edges = _even(np.unique(np.concatenate([stops, *fences]).clip(begin, finish)), longest)
            edges = _straightened(own, edges) if own.varies and any(setup.model.timed) else edges
            spans = np.stack([edges[:-1], edges[1:]], 1)
            _, found = _coefficients(own, _inside(own, spans, [0, 1]).ravel())
            ends.append(edges[1:])
            values.append(found.reshape(len(samples), len(edges) - 1, 2, -1))
        return cls(program, np.concatenate([[start - wait], *ends]), np.concatenate(values, 1))


def _even(edges: Floats, longest: float) -> Floats:
    counts = np.ceil(np.diff(edges) / longest).clip(min=1)
    _check(counts.sum())
    parts = [
        np.linspace(a, b, int(n) + 1)[1:] for (a, b), n in zip(pairwise(edges), counts, strict=True)
    ]
    return np.concatenate([edges[:1], *parts])


def _check(spans: float) -> None:
    if spans > _MOST_SPANS:
        raise LimitError("a rate changes too often for paths to be simulated. Use ft.FSP().")


def _straightened(drive: Drive, edges: Floats) -> Floats:
    """Halve the spans in which a propensity bends, at any of many counts."""
    model, done = drive.problem.model, [edges]
    timed = [r.propensity for r, own in zip(model.reactions, model.timed, strict=True) if own]
    mixed = np.random.default_rng(0).choice(_PROBES, (len(model.variables), 16))
    probes = np.concatenate([np.tile(_PROBES, (len(mixed), 1)), mixed], 1)
    counts = dict(zip(model.variables, torch.from_numpy(probes), strict=True))
    spans, typical = np.stack([edges[:-1], edges[1:]], 1), None
    while len(spans):
        _check(sum(map(len, done)))
        scope = _scope(drive, _inside(drive, spans, [0, 0.25, 0.5, 0.75, 1]).ravel())
        length = np.diff(spans)
        rates = torch.cat([r + 0 * scope["t"] for r in model.evaluate(timed, scope | counts)], 1)
        values = rates.nan_to_num(0, 0, 0).numpy().reshape(len(drive.samples), len(spans), 5, -1)
        size, bend = np.abs(values).max(2), 2 * np.abs(np.diff(values, 2, 2)).max(2)
        # Where a rate is near zero, it is held to a share of its mean instead.
        typical = np.average(size, 1, length[:, 0], keepdims=True) if typical is None else typical
        bent = (bend > _BEND * (size + 1e-2 * typical)).any((0, 2)) & (
            length[:, 0] > 100 * drive.nudge
        )
        done.append(spans[bent].mean(1))
        spans = np.stack([spans[bent, 0], done[-1], done[-1], spans[bent, 1]], 1).reshape(-1, 2)
    return np.unique(np.concatenate(done))


def _inside(drive: Drive, spans: Floats, shares: list[float]) -> Floats:
    """Times at those shares of each span, but never at its very ends, where a rate may jump."""
    length = np.diff(spans)
    margin = np.minimum(drive.nudge, length / 2)
    return spans[:, :1] + (length * shares).clip(margin, length - margin)


def _scope(drive: Drive, times: Floats) -> Scope:
    return drive.at(
        np.arange(len(drive.samples)).repeat(len(times)), np.tile(times, len(drive.samples))
    ).scope


def _coefficients(drive: Drive, times: Floats) -> tuple[Program, Floats]:
    """(sample, time, coefficient)."""
    count, at = len(drive.samples), times if drive.varies else times[:1]
    scope = _scope(drive, at)
    program, zero = Program(drive.problem.model, scope), 0 * scope["t"]
    values = torch.cat([zero[:, :0], *(zero + each for each in program.coefficients.values())], 1)
    found = values.cpu().numpy().reshape(count, len(at), values.shape[1])
    return program, np.broadcast_to(found, (count, len(times), found.shape[2]))
