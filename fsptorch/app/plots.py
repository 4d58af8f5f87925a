"""The report's figures."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsptorch.design.choice import Prospect
from fsptorch.design.ranking import Ranking
from fsptorch.engine.operator import Floats, Ints
from fsptorch.information.uncertainty import covariance

_MOST_PANELS = 6
_MOST_NAMED = 20
_MOST_PARAMETERS = 8
_MOST_ELLIPSES = 16
_RADIUS_95 = 2.4477  # √χ²₂(0.95)
_BEFORE, _AFTER, _BEST = "#8a8f98", "#1565c0", "#d84315"


class _Variable:
    """A design variable: its different values, and which of them each design has (or -1)."""

    def __init__(self, name: str, ranking: Ranking) -> None:
        given = [settings.get(name) for settings in ranking.space.settings]
        self.name, self.values = name, [v for v in dict.fromkeys(given) if v is not None]
        self.numeric = not any(isinstance(value, str) for value in self.values)
        if self.numeric:
            self.values.sort()
        places = {value: place for place, value in enumerate(self.values)}
        self.place = np.array([places.get(value, -1) for value in given])

    def label(self, axis: Any) -> None:
        """Mark an axis whose positions are the values' places."""
        ticks = range(0, len(self.values), -(-len(self.values) // 7))
        axis.set_ticks(ticks, [f"{self.values[i]:.3g}" for i in ticks])
        axis.set_label_text(self.name)


def landscape(ranking: Ranking) -> list[Figure]:
    """The score against each design variable and each pair, with the others at their best."""
    names = dict.fromkeys(name for settings in ranking.space.settings for name in settings)
    variables = [_Variable(name, ranking) for name in names]
    variables = [v for v in variables if len(v.values) > 1] or variables[:1]
    scores, errors = (tensor.cpu().numpy() for tensor in (ranking.scores, ranking.errors))
    scores, label = np.where(np.isfinite(scores), scores, np.nan), ranking.criterion.label

    figure, panels = _panels(len(variables[:_MOST_PANELS]))
    for panel, variable in zip(panels, variables, strict=False):
        best = _best_by(variable.place, len(variable.values), scores)
        _profile(panel, variable, scores[best], errors[best], label)
    figures = [figure]
    numeric = [variable for variable in variables if variable.numeric]
    pairs = [(a, b) for a, b in combinations(numeric, 2) if ((a.place >= 0) & (b.place >= 0)).any()]
    if pairs:
        figure, panels = _panels(len(pairs[:_MOST_PANELS]))
        for panel, (across, up) in zip(panels, pairs, strict=False):
            _heat_map(panel, across, up, scores, label)
        figures.append(figure)
    return figures


def _panels(count: int) -> tuple[Figure, Sequence[Axes]]:
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure((max(3.4 * columns, 6), 3 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _best_by(place: Ints, size: int, scores: Floats) -> Ints:
    """The best design at each place, or -1. Designs at place -1 are left out."""
    order = np.argsort(-scores, kind="stable")
    places, first = np.unique(place[order], return_index=True)
    best = np.full(size + 1, -1)
    best[places] = order[first]
    return best[:-1]


def _profile(panel: Axes, variable: _Variable, scores: Floats, errors: Floats, label: str) -> None:
    if not variable.numeric:
        shown = np.argsort(-scores)[:_MOST_NAMED][::-1]
        panel.errorbar(scores[shown], range(len(shown)), xerr=errors[shown], fmt="o", color=_AFTER)
        panel.set_yticks(range(len(shown)), [f"{variable.values[i]:.30}" for i in shown])
        panel.set_xlabel(label)
        panel.margins(y=0.2)
        return
    x = np.array(variable.values)
    panel.fill_between(x, scores - errors, scores + errors, color=_AFTER, alpha=0.15, linewidth=0)
    panel.plot(x, scores, ".-" if len(x) < 100 else "-", color=_AFTER)
    best = np.nan_to_num(scores, nan=-np.inf).argmax()
    panel.plot(x[best], scores[best], "*", color=_BEST, markersize=13)
    logarithmic = x[0] > 0 and x[-1] > 30 * x[0] and np.median(x) < x[-1] / 3
    panel.set(xlabel=variable.name, ylabel=label, xscale="log" if logarithmic else "linear")
    panel.xaxis.set_major_formatter("{x:g}")


def _heat_map(panel: Axes, across: _Variable, up: _Variable, scores: Floats, label: str) -> None:
    shape = len(up.values), len(across.values)
    place = np.where((up.place >= 0) & (across.place >= 0), up.place * shape[1] + across.place, -1)
    best = _best_by(place, shape[0] * shape[1], scores)
    grid = np.where(best >= 0, scores[best], np.nan).reshape(shape)
    image = panel.imshow(grid, origin="lower", aspect="auto", interpolation="nearest")
    row, column = np.unravel_index(np.nan_to_num(grid, nan=-np.inf).argmax(), shape)
    panel.plot(column, row, "*", color=_BEST, markersize=13)
    across.label(panel.xaxis)
    up.label(panel.yaxis)
    panel.figure.colorbar(image, label=label)


def ellipses(choice: Prospect) -> Figure:
    """The 95% region of each pair of parameters before and after, for some of the prior samples.

    With many parameters, the least well known are shown.
    """
    knowledge = choice.knowledge
    before = knowledge.prior + knowledge.earlier
    old, new = (covariance(f[:_MOST_ELLIPSES]).cpu() for f in (before, before + choice.information))
    spread = new.diagonal(dim1=1, dim2=2).median(0).values
    shown = spread.topk(min(len(spread), _MOST_PARAMETERS)).indices.sort().values.tolist()
    size = max(len(shown) - 1, 1)
    figure = Figure((max(1.7 * size, 5), max(1.6 * size, 3.8)), layout="constrained")
    for (column, i), (row, j) in list(combinations(enumerate(shown), 2)) or [
        ((0, shown[0]), (1, shown[0]))
    ]:
        panel = figure.add_subplot(size, size, (row - 1) * size + column + 1)
        for matrices, colour in (old, _BEFORE), (new, _AFTER):
            for outline in _outlines(matrices[:, [i, j]][:, :, [i, j]]):
                panel.plot(*outline, color=colour, linewidth=1, alpha=max(0.4, 1 / len(matrices)))
        if not panel.lines:
            panel.text(0.5, 0.5, "unbounded", ha="center", transform=panel.transAxes)
        _fold_ticks(panel.xaxis)
        _fold_ticks(panel.yaxis)
        panel.tick_params(labelsize=8)
        panel.set_xlabel(knowledge.free[i] * (row == size))
        panel.set_ylabel(knowledge.free[j] * (column == 0))
    handles = [Line2D([], [], color=colour) for colour in (_BEFORE, _AFTER)]
    figure.legend(handles, ["before", "after"], loc="outside upper right", frameon=False)
    return figure


def _fold_ticks(axis: Any) -> None:
    """Mark an axis of natural logarithms with a round fold change each way."""
    excess = np.expm1(min(0.65 * max(axis.get_view_interval()), 99))
    fold = float(f"{1 + excess:.1g}") if excess > 1 else 1 + float(f"{excess:.1g}")
    axis.set_ticks(np.log(fold) * np.array([-1, 0, 1]), [f"÷{fold:g}", "1", f"×{fold:g}"])


def _outlines(matrices: torch.Tensor) -> Floats:
    """(ellipse, 2, point), for those of the 2 × 2 covariances that are finite."""
    values, vectors = np.linalg.eigh(matrices[matrices.isfinite().all(2).all(1)].numpy())
    angle = np.linspace(0, 2 * np.pi, 49)
    circle = _RADIUS_95 * np.stack([np.cos(angle), np.sin(angle)])
    outlines: Floats = (vectors * np.sqrt(values.clip(min=0))[:, None]) @ circle
    return outlines
