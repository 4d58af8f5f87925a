"""The report's figures."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from fsptorch.app.axes import BLUE, GREY, ORANGE, heading, plain, plot_ellipse
from fsptorch.design.choice import Prospect
from fsptorch.design.ranking import Ranking
from fsptorch.engine.operator import Floats, Ints
from fsptorch.information.uncertainty import covariance
from fsptorch.protocol.cells import Cells

_MOST_PANELS = 6
_MOST_NAMED = 20
_MOST_PARAMETERS = 8
_MOST_ELLIPSES = 16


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

    figure, axes = panels(len(variables[:_MOST_PANELS]))
    for panel, variable in zip(axes, variables, strict=False):
        best = _best_by(variable.place, len(variable.values), scores)
        _profile(panel, variable, scores[best], errors[best], label)
    figures = [figure]
    numeric = [variable for variable in variables if variable.numeric]
    both = [(a, b) for a, b in combinations(numeric, 2) if ((a.place >= 0) & (b.place >= 0)).any()]
    if both:
        figure, axes = panels(len(both[:_MOST_PANELS]))
        for panel, (across, up) in zip(axes, both, strict=False):
            _heat_map(panel, across, up, scores, label)
        figures.append(figure)
    return figures


def panels(count: int, most: int = 3, width: float = 3.4) -> tuple[Figure, Sequence[Axes]]:
    """A figure of that many axes, with at most so many in a row, each that many inches wide."""
    columns = min(count, most)
    rows = -(-count // columns)
    figure = Figure((max(width * columns, 6), min(0.88 * width, 3) * rows), layout="constrained")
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
        panel.errorbar(scores[shown], range(len(shown)), xerr=errors[shown], fmt="o", color=BLUE)
        panel.set_yticks(range(len(shown)), [plain(f"{variable.values[i]:.30}") for i in shown])
        panel.set_xlabel(label)
        panel.margins(y=0.2)
        return
    x = np.array(variable.values)
    panel.fill_between(x, scores - errors, scores + errors, color=BLUE, alpha=0.15, linewidth=0)
    panel.plot(x, scores, ".-" if len(x) < 100 else "-", color=BLUE)
    best = np.nan_to_num(scores, nan=-np.inf).argmax()
    panel.plot(x[best], scores[best], "*", color=ORANGE, markersize=13)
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
    panel.plot(column, row, "*", color=ORANGE, markersize=13)
    across.label(panel.xaxis)
    up.label(panel.yaxis)
    panel.figure.colorbar(image, label=label, location="top")


def ellipses(choice: Prospect) -> list[Figure]:
    """The 95% region of each pair of parameters before and after, for some of the prior samples."""
    before = (choice.knowledge.prior + choice.knowledge.earlier)[:_MOST_ELLIPSES]
    after = before + choice.information[:_MOST_ELLIPSES]
    return pairs({"before": before, "after": after}, choice.knowledge.free)


def pairs(
    known: Mapping[str, Tensor], free: Sequence[str], points: Floats | None = None
) -> list[Figure]:
    """For each pair of parameters, the ellipses of some labelled matrices, over any points in ln θ.

    With many parameters, those that the last matrices leave least well known are shown.
    """
    spread = covariance([*known.values()][-1]).diagonal(dim1=1, dim2=2).median(0).values
    shown = spread.topk(min(len(spread), _MOST_PARAMETERS)).indices.sort().values.tolist()
    size, colours = max(len(shown) - 1, 1), [GREY, BLUE][-len(known) :]
    figure = Figure((max(1.7 * size, 5), max(1.6 * size, 3.8)), layout="constrained")
    places = list(combinations(enumerate(shown), 2)) or [((0, shown[0]), (1, shown[0]))]
    for (column, i), (row, j) in places:
        panel = figure.add_subplot(size, size, (row - 1) * size + column + 1)
        if points is not None:
            panel.scatter(
                points[:, i], points[:, j], 5, GREY, alpha=0.6, linewidths=0, rasterized=True
            )
        for matrices, colour in zip(known.values(), colours, strict=True):
            alpha = max(0.4, 1 / len(matrices))
            plot_ellipse(matrices, free, (free[i], free[j]), panel, color=colour, alpha=alpha, lw=1)
        if not panel.has_data():
            panel.text(0.5, 0.5, "unbounded", ha="center", transform=panel.transAxes)
            panel.set(xticks=[], yticks=[])
        panel.tick_params(labelsize=8)
        panel.set(xlabel=free[i] * (row == size), ylabel=free[j] * (column == 0))
    handles = [Line2D([], [], color=colour) for colour in colours]
    figure.legend(handles, list(known), loc="outside upper right", frameon=False)
    return [figure]


def histograms(cells: Cells) -> list[Figure]:
    """Of each observable in the first few samples."""
    columns = [
        (s, *own)
        for s in cells.samples
        for own in zip(s.experiment.observe, s.values.T, strict=True)
    ]
    figure, axes = panels(len(columns[:_MOST_NAMED]), 4, 2.5)
    for panel, (sample, name, values) in zip(axes, columns, strict=False):
        step = np.ceil((np.ptp(values) + 1) / 30) if (values == values.round()).all() else 0
        bins: Any = np.arange(values.min(), values.max() + 1 + step, step) - 0.5 if step else 30
        panel.hist(values, bins, color=GREY)
        panel.set(xlabel=name, ylabel="cells")
        panel.set_title(heading(sample), fontsize="small")
    return [figure]


def time_label(unit: str | None) -> str:
    """For an axis or a column."""
    return f"time ({unit})" if unit else "time"
