"""Plots that draw on matplotlib axes, by default on new ones, and return them."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import fill
from types import UnionType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError
from fsptorch.fsp.solution import Solution
from fsptorch.inference.adequacy import Match
from fsptorch.inference.profiles import Profile
from fsptorch.information.uncertainty import covariance
from fsptorch.model.prior import Z95
from fsptorch.model.values import as_selection, as_tensor
from fsptorch.moments.solution import MomentSolution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GREY, BLUE, ORANGE = "#8a8f98", "#1565c0", "#d84315"
RADIUS_95 = 2.4477  # √χ²₂(0.95)
_BARS = 50


def given_or_new(ax: Axes | None) -> Axes:
    """Those axes, or those of a new pyplot figure."""
    from matplotlib.axes import Axes  # Slow to import, and only plots need it.

    if ax is not None and not isinstance(ax, Axes):
        raise InputError(f"ax must be matplotlib axes, not {ax!r:.80}.")
    if ax is None:
        import matplotlib.pyplot as plt  # It picks a screen, which a report does not need.

        ax = plt.figure(layout="constrained").add_subplot()
    return ax


def _check(given: object, kind: type | UnionType, what: str) -> None:
    if not isinstance(given, kind):
        raise InputError(f"expected {what}, not {given!r:.80}.")


def plain(text: object) -> str:
    """A user's text, in which $ does not begin a formula."""
    return str(text).replace("$", r"\$")


def heading(text: object) -> str:
    """A user's text, in lines that fit over a small panel."""
    return fill(plain(text).replace(" = ", "\xa0=\xa0"), 30, break_on_hyphens=False)


def plot_distribution(solution: Solution, species: str, ax: Axes | None = None) -> Axes:
    """The distribution of a species at each time, from dark to light."""
    from matplotlib import colormaps

    _check(solution, Solution | MomentSolution, "the result of ft.solve")
    p, times = solution.marginal(species).numpy(force=True), solution.times.reshape(-1).tolist()
    if p.size != len(times) * p.shape[-1]:
        raise InputError("this solution holds a batch. Solve for one set of parameters.")
    p, ax = p.reshape(len(times), -1), given_or_new(ax)
    top = int((p.cumsum(1) < 0.999).sum(1).max()) + 2
    labelled = np.linspace(0, len(times) - 1, min(len(times), 8)).round()
    for place, i in enumerate(np.argsort(times)):
        label = (f"t = {times[i]:g}" if solution.times.ndim else "at rest") * (place in labelled)
        colour = colormaps["viridis"](0.85 * place / max(len(times) - 1, 1))
        ax.stairs(
            p[i, :top],
            np.arange(len(p[i, :top]) + 1) - 0.5,
            color=colour,
            label=label,
            baseline=None,
        )
    # One spike, as of empty cells at the start, should not flatten all the rest.
    height = min(p.max(), 3 * np.median(p.max(1)))
    ax.set(xlabel=f"{species} per cell", ylabel="probability", ylim=(0, 1.05 * height))
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_mean(solution: Solution | MomentSolution, species: str, ax: Axes | None = None) -> Axes:
    """The mean of a species over time, in a band of one standard deviation each way."""
    _check(solution, Solution | MomentSolution, "the result of ft.solve")
    times, ax = solution.times.reshape(-1).numpy(force=True), given_or_new(ax)
    order = np.argsort(times)
    means, spreads = (
        each.numpy(force=True).reshape(-1, len(times))[:, order]
        for each in (solution.mean(species), solution.variance(species).sqrt())
    )
    for mean, spread in zip(means, spreads, strict=True):
        (line,) = ax.plot(times[order], mean, ".-" if len(times) < 30 else "-")
        ax.fill_between(
            times[order],
            (mean - spread).clip(min=0),
            mean + spread,
            color=line.get_color(),
            alpha=0.15,
            linewidth=0,
        )
    ax.set(xlabel="time", ylabel=f"{species} per cell, mean ± s.d.")
    return ax


def plot_match(match: Match, observable: str | None = None, ax: Axes | None = None) -> Axes:
    """One sample's histogram under the fitted distribution; by default its first observable's."""
    _check(match, Match, "one of ft.check_fit(fit).matches")
    view, ax = match.sample.experiment.observe, given_or_new(ax)
    i = view.index(as_selection(observable or view[0], "observable", "observable", view)[0])
    outcomes, which, _ = match.sample.tally
    cells, (seen, fitted) = outcomes[which, i], match.curves[i]
    whole = not view.continuous[i] and (seen == seen.round()).all()
    below = fitted.cumsum() if whole else (fitted.cumsum() - fitted / 2) * (seen[1] - seen[0])
    low = min(np.quantile(cells, 0.002), seen[np.searchsorted(below, 0.002)])
    high = max(
        np.quantile(cells, 0.998), seen[np.searchsorted(below, 0.99)], low + 1e-9 + 5 * whole
    )
    bars = int(np.clip(2 * len(cells) ** 0.5, 8, _BARS))
    if whole:
        edges = np.arange(low, high + 1 + (step := np.ceil((high + 1 - low) / bars)), step) - 0.5
        shares = np.append(0, below)[np.searchsorted(seen, edges)]
    else:
        edges = np.linspace(low, high, bars + 1)
        shares = np.interp(edges, seen, below)
    counted = np.histogram(cells, edges)[0]
    ax.stairs(counted, edges, fill=True, color=GREY, alpha=0.5, label="measured")
    ax.stairs(
        len(cells) * np.diff(shares),
        edges,
        color=BLUE,
        linewidth=1.5,
        label="fitted",
        baseline=None,
    )
    ax.set(xlabel=f"{view[i]} per cell", ylabel="cells")
    if counted.max() > 8 * np.sort(counted)[-2]:  # As when most cells are empty.
        ax.set_yscale("symlog", linthresh=1)
        ax.yaxis.set_major_formatter("{x:g}")
        ax.set_ylabel("cells, log scale")
    ax.set_ylim(bottom=0)
    title = f"{heading(match.sample)}\nmisfit {match.misfit:.1f}"
    ax.set_title(title, fontsize="small", color=ORANGE if match.misfit > 1 else "black")
    return ax


def plot_profile(profile: Profile, ax: Axes | None = None) -> Axes:
    """A profile likelihood, with the line that bounds the 95% range."""
    _check(profile, Profile, 'one profile, as ft.profile(fit)["k"]')
    ax = given_or_new(ax)
    ax.plot(profile.values, profile.drop, ".-", color=BLUE)
    ax.axhline(Z95**2 / 2, color=ORANGE, linewidth=1, linestyle="--")
    ax.set(xlabel=profile.name, ylabel="drop in ln L")
    if profile.values[-1] > 20 * profile.values[0]:
        ax.set_xscale("log")
    return ax


def plot_ellipse(
    information: Any, free: Sequence[str], pair: Sequence[str], ax: Axes | None = None, **style: Any
) -> Axes:
    """The 95% region of two parameters, as fold changes, with the others unknown too.

    Args:
        information: Fisher matrices in ln θ, (..., free, free).
        free: The names of their rows.
        pair: The two to show.
        ax: Where to draw.
        style: For matplotlib's `plot`.
    """
    matrices = as_tensor(information, "information", graph=True).detach().cpu()
    ax = given_or_new(ax)
    if matrices.shape[-2:] != (len(free),) * 2 or len(pair) != 2:
        raise InputError("give matrices with a row for each name in `free`, and a pair of those.")
    rows = [list(free).index(as_selection(n, "pair", "parameter", free)[0]) for n in pair]
    spread = covariance(matrices.reshape(-1, len(free), len(free)))[:, rows][:, :, rows]
    style = {"color": BLUE, **style}
    for outline in _outlines(spread):
        ax.plot(*outline, **style)
        style.pop("label", None)
    ax.set(xlabel=pair[0], ylabel=pair[1])
    fold_ticks(ax)
    return ax


def fold_ticks(ax: Axes) -> None:
    """Mark axes of natural logarithms with a round fold change each way."""
    ax.autoscale_view()
    for axis in ax.xaxis, ax.yaxis:
        excess = np.expm1(min(0.65 * np.abs(axis.get_view_interval()).max(), 99))
        fold = float(f"{1 + excess:.1g}") if excess > 1 else 1 + float(f"{excess:.1g}")
        axis.set_ticks(np.log(fold) * np.array([-1, 0, 1]), [f"÷{fold:g}", "1", f"×{fold:g}"])


def _outlines(matrices: torch.Tensor) -> Floats:
    """(ellipse, 2, point), for those of the 2 × 2 covariances that are finite."""
    values, vectors = np.linalg.eigh(matrices[matrices.isfinite().all(2).all(1)].numpy())
    angle = np.linspace(0, 2 * np.pi, 97)
    circle = RADIUS_95 * np.stack([np.cos(angle), np.sin(angle)])
    outlines: Floats = (vectors * np.sqrt(values.clip(min=0))[:, None]) @ circle
    return outlines
