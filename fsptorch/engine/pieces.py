"""Varying rates as polynomials in time, so that compiled code can read them at any time."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from fsptorch.engine.integrator import FINEST
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.varying import Window

_TERMS = 14
_NODES = chebyshev.chebpts1(_TERMS)
_FIT = np.linalg.inv(chebyshev.chebvander(_NODES, _TERMS - 1))
_PARTS = 4  # Into which a piece is cut.
_NEGLIGIBLE = 1e-14  # Rate × time. Near a rate's zero, rounding allows no better.
_FLAT = 1e-4  # Of a piece's highest value. At the nodes, a simple zero stays above this.
_FEW = 64  # Pieces of a member, up to which a finer tolerance is tried.
_MOST_PIECES = 20_000  # For each member.


class Pieces(NamedTuple):
    """Chebyshev series for some slots of a table, over one step.

    Attributes:
        slots: (rate,).
        begin: (member + 1,); member m has pieces `begin[m]` to `begin[m + 1] - 1`, in order.
        edges: (piece, 2), from the start of the step.
        series: (piece, rate, column, term).
    """

    slots: Ints
    begin: Ints
    edges: Floats
    series: Floats

    @classmethod
    def constant(cls, span: Floats, width: int) -> "Pieces":
        """Without any slot."""
        edges, series = np.stack([0 * span, span], 1), np.zeros((len(span), 0, width, _TERMS))
        return cls(np.zeros(0, np.int64), np.arange(len(span) + 1), edges, series)

    @classmethod
    def of(cls, window: Window, relative: float, tolerance: float) -> "Pieces | None":
        """Cut at the fences, and then until the series converge. None if they do not."""
        varying, span = window.varying, window.span[:, None]
        assert varying.rates is not None
        fences = (varying.fences[window.members] - window.clock[:, None]).clip(0, span)
        points = np.concatenate([0 * span, fences, span], 1)
        owner, at = np.nonzero((np.diff(points) > 0) | (np.arange(points.shape[1] - 1) == 0))
        edges = np.stack([points[owner, at], points[owner, at + 1]], 1)
        done: list[tuple[Ints, Floats, Floats]] = []
        while len(owner):
            if np.bincount(owner).max() > _MOST_PIECES:
                return None
            length = np.diff(edges)
            times = window.clock[owner, None] + edges[:, :1] + length * (1 + _NODES) / 2
            slots, table = varying.rates(window.members[owner].repeat(_TERMS), times.ravel())
            values = table.numpy().reshape(len(owner), _TERMS, *table.shape[1:])
            series = np.moveaxis(values, 1, 3) @ _FIT.T
            error, size = np.abs(series[..., -2:]).sum((2, 3)), np.abs(values).sum(3).min(1)
            least = min(tolerance, _NEGLIGIBLE) if len(owner) <= _FEW * len(span) else _NEGLIGIBLE
            good = ((error <= relative * size) | (error * length <= least)).all(1)
            # Toward a flat zero, a series is all rounding, which the far tail would have to follow.
            low, high = values[..., 0].min(1), values[..., 0].max(1)
            flat = (low < _FLAT * high) & (tolerance < FINEST)
            good &= ~(flat & (high * length > least)).any(1)
            good |= length[:, 0] < 100 * varying.nudge
            series[flat, :, 1:] = 0
            steady = np.ptp(values, axis=1) == 0  # Exactly, so that a factorisation can be kept.
            series[steady] = values[:, 0][steady][:, None] * (np.arange(_TERMS) == 0)
            done.append((owner[good], edges[good], series[good]))
            cuts = np.linspace(edges[~good, 0], edges[~good, 1], _PARTS + 1, axis=1)
            owner = owner[~good].repeat(_PARTS)
            edges = np.stack([cuts[:, :-1], cuts[:, 1:]], 2).reshape(-1, 2)
        owner, edges, series = map(np.concatenate, zip(*done, strict=True))
        order = np.lexsort((edges[:, 1], owner))
        begin = np.searchsorted(owner[order], np.arange(len(span) + 1))
        return cls(slots, begin, edges[order], series[order])
