"""An experiment cut into spans, in each of which every coefficient is a straight line in time."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from fsptorch.dynamics.drive import Drive, Exposure
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.upstream import Upstream
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import LimitError
from fsptorch.protocol.experiment import Experiment
from fsptorch.simulation.program import Program

_BEND = 1e-4  # How far a coefficient may be from its chord, relative to itself.
_MOST_SPANS = 200_000
_MOST_HALVINGS = 30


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
        upstream = Upstream(setup, experiment, samples) if setup.model.odes else None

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
            edges = np.unique(np.concatenate([[begin, finish], stops, *fences]).clip(begin, finish))
            edges, found = _straightened(own, _even(edges, longest))
            ends.append(edges[1:])
            values.append(found)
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


def _straightened(drive: Drive, edges: Floats) -> tuple[Floats, Floats]:
    """Halve the spans that bend. The coefficients are read just inside, since they may jump."""
    for _ in range(_MOST_HALVINGS):
        begin, length = edges[:-1, None], np.diff(edges)[:, None]
        inside = np.minimum(drive.nudge, length / 2)
        times = begin + (length * [0, 0.25, 0.5, 0.75, 1]).clip(inside, length - inside)
        values = _coefficients(drive, times.ravel())[1].reshape(
            len(drive.samples), *times.shape, -1
        )
        size = np.nan_to_num(np.abs(values), posinf=0).max(2)
        with np.errstate(invalid="ignore"):
            bend = np.abs(np.diff(values, 2, 2)).max(2) * 2
        # A coefficient that passes through zero is held to a share of its mean instead.
        typical = (size * length).sum(1, keepdims=True) / length.sum()
        bent = (bend > _BEND * (size + 1e-3 * typical)).any((0, 2)) & (
            length[:, 0] > 100 * drive.nudge
        )
        found = edges, values[:, :, ::4]
        if not bent.any():
            break
        edges = np.union1d(edges, times[bent, 2])
        _check(len(edges))
    return found


def _coefficients(drive: Drive, times: Floats) -> tuple[Program, Floats]:
    """(sample, time, coefficient)."""
    count, at = len(drive.samples), times if drive.varies else times[:1]
    scope = drive.at(np.arange(count).repeat(len(at)), np.tile(at, count)).scope
    program, zero = Program(drive.problem.model, scope), 0 * scope["t"]
    values = torch.cat([zero[:, :0], *(zero + each for each in program.coefficients.values())], 1)
    found = values.cpu().numpy().reshape(count, len(at), values.shape[1])
    return program, np.broadcast_to(found, (count, len(times), found.shape[2]))
