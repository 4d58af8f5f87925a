"""A fit in words, as result.json, and in pictures."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fsptorch.app import plots
from fsptorch.app.axes import BLUE, ORANGE, heading, plot_match, plot_profile
from fsptorch.app.report import Passage, Pictures
from fsptorch.app.saved import written_prior
from fsptorch.app.study import Study
from fsptorch.inference.adequacy import Adequacy
from fsptorch.inference.estimate import Fit
from fsptorch.inference.posterior import Posterior
from fsptorch.inference.profiles import Profile

_MOST_SAMPLES = 48
_MOST_ROWS = 20
_ROUGH = 0.2  # The share of the normal approximation's draws that may be wrong.


@dataclass(frozen=True)
class Fitted:
    """All that `fsptorch fit` found."""

    study: Study
    fit: Fit
    adequacy: Adequacy
    profiles: dict[str, Profile]
    posterior: Posterior | None

    @property
    def ranges(self) -> dict[str, dict[str, tuple[float, float]]]:
        """The 95% ranges, by the way in which they were found."""
        found = {
            "Fisher": self.fit.ranges,
            "profile": {n: p.range for n, p in self.profiles.items()},
            "posterior": self.posterior.ranges if self.posterior else {},
        }
        return {way: ranges for way, ranges in found.items() if ranges}

    def content(self) -> dict[str, Any]:
        """Its part of result.json."""
        fit, posterior = self.fit, self.posterior
        plain = (
            "free log_likelihood aic bic converged errors at_bounds unlearnable replicates spread"
        )
        return {
            "fits": self.adequacy.fits,
            "warnings": self._warnings(),
            "theta": {name: float(value) for name, value in fit.theta.items()},
            **{key: getattr(fit, key) for key in plain.split()},
            "ranges": self.ranges,
            "posterior": posterior
            and {k: getattr(posterior, k) for k in ("unmixed", "r_hat", "ess", "acceptance")},
            "profiles": {
                n: {"values": p.values.tolist(), "drop": p.drop.tolist()}
                for n, p in self.profiles.items()
            },
            "starts": [asdict(start) for start in fit.starts],
            "samples": self.adequacy.to_frame().to_dict("records"),
            "rarest": [
                {"cell": cell, "log_probability": log} for cell, log in self.adequacy.rarest
            ],
            "cells": sorted(sample.fingerprint for sample in fit.data.samples),
            "prior": written_prior((posterior or fit).prior),
        }

    def _warnings(self) -> list[str]:
        notes = [self.posterior.warning] if self.posterior and self.posterior.warning else []
        if not self.adequacy.fits:
            notes.append(
                "The ranges below trust the model, so they are too narrow. Change the model, or "
                "allow for [replicates], a detector or `outliers`."
            )
        for name, profile in self.profiles.items():
            if profile.drop.min() < -0.1:
                notes.append(f"The profile of {name} found a better fit. Use more starts.")
        if not self.posterior and self.fit.approximation[1] > _ROUGH:
            notes.append(
                "The posterior is far from normal, so Fisher's ranges are rough. For better ones, "
                "and a better prior for the next design, add [posterior]."
            )
        return notes + self.fit.notes()

    def passages(self) -> list[Passage]:
        """Whether it can be trusted, and then what it says."""
        found = [Passage(f"{self.study.title}. {self.adequacy.verdict}", notes=self._warnings())]
        shown = self.adequacy.misfits[:_MOST_ROWS]
        rows = [
            [str(m.sample), f"{len(m.sample.values):,}", f"{m.misfit:.1f}", m.worst] for m in shown
        ]
        if rows:
            note = "Sampling alone takes any sample past a misfit of 1 in one data set of 20."
            found.append(
                Passage(
                    "Samples that do not fit",
                    [["sample", "cells", "misfit", "worst"], *rows],
                    [note],
                )
            )
        rare = [[cell, f"{log:.1f}"] for cell, log in self.adequacy.rarest[:5]]
        note = "p is the chance of such a cell under the fit. An ln p of −7 is one in a thousand."
        both = [
            self._values(),
            Passage("The least likely cells", [["cell", "ln p"], *rare], [note]),
        ]
        found += both if self.adequacy.fits else both[::-1]
        if self.fit.replicates:
            days = [
                [d, *(f"{v:.4g}" for v in own.values())] for d, own in self.fit.replicates.items()
            ]
            spread = ["spread of ln θ", *(f"{value:.2g}" for value in self.fit.spread.values())]
            found.append(Passage("Replicates", [["replicate", *self.fit.spread], *days, spread]))
        return found

    def _values(self) -> Passage:
        fit, posterior, ranges = self.fit, self.posterior, self.ranges
        table = [["parameter", "value", *(f"95%, {way}" for way in ranges)]]
        for name, value in fit.theta.items():
            table.append([name, f"{value:.4g}", *(_span(own.get(name)) for own in ranges.values())])
            if posterior:
                table[-1] += [f"{posterior.r_hat[name]:.2f}", f"{posterior.ess[name]:.0f}"]
        table[0] += ["R-hat", "effective draws"] * bool(posterior)
        unit = self.study.model.time_unit
        best = sum(start.log_likelihood > fit.log_likelihood - 1 for start in fit.starts)
        ends = ", ".join(
            f"{n} {status}" for status, n in Counter(s.status for s in fit.starts).items()
        )
        notes = [
            f"Fitted to {fit.data!r}." + f" The unit of time is {unit}." * bool(unit),
            f"ln L = {fit.log_likelihood:.2f}, AIC = {fit.aic:.1f}, BIC = {fit.bic:.1f}.",
            f"{best} of {len(fit.starts)} start(s) reached that ({ends}).",
        ]
        return Passage("Parameters", table, notes)

    def pictures(self) -> list[Pictures]:
        """The report's figures."""
        caption = "Measured cells in grey, and the model in blue. "
        caption += "A misfit above 1, in orange, is more than the sampling of cells explains."
        if len(self.adequacy.matches) > _MOST_SAMPLES:
            caption += f" These are the {_MOST_SAMPLES} samples that fit worst."
        found = [
            Pictures("The fitted distributions", caption, self._distributions),
            Pictures(
                "Uncertainty",
                "Each 95% range, as a fold change from the fitted value, up to a hundredfold.",
                self._ranges,
            ),
        ]
        if self.profiles:
            caption = "The best fit with one parameter held. The 95% range lies under the line."
            found.append(Pictures("Profile likelihoods", caption, self._profiles))
        points, caption = None, "As fold changes from the fitted values."
        if self.posterior:
            draws = np.stack([own.ravel() for own in self.posterior.draws.values()], 1)
            points = np.log(draws[:: 1 + len(draws) // 400]) - self.fit.normal[0]
            caption += " Dots are posterior draws."
        known = {"Fisher's 95% region": self.fit.precision[None]}
        draw = partial(plots.pairs, known, self.fit.free, points)
        return [*found, Pictures("Pairs of parameters", caption, draw)]

    def _distributions(self) -> list[Figure]:
        worst = sorted(self.adequacy.matches, key=lambda match: -match.misfit)[:_MOST_SAMPLES]
        shown, figures = [m for m in self.adequacy.matches if m in worst], []
        for name in dict.fromkeys(n for match in shown for n in match.sample.experiment.observe):
            own = [match for match in shown if name in match.sample.experiment.observe]
            figure, panels = plots.panels(len(own), 4, 2.5)
            for match, panel in zip(own, panels, strict=True):
                plot_match(match, name, panel)
                if len({each.sample.source for each in shown}) > 1:
                    panel.title.set_text(f"{heading(match.sample.source)}\n{panel.get_title()}")
            figures.append(figure)
        return figures

    def _profiles(self) -> list[Figure]:
        figure, panels = plots.panels(len(self.profiles), 4, 2.5)
        for profile, panel in zip(self.profiles.values(), panels, strict=True):
            plot_profile(profile, panel)
        return [figure]

    def _ranges(self) -> list[Figure]:
        names = self.fit.free
        figure = Figure((7, 1.2 + 0.35 * len(names)), layout="constrained")
        panel = figure.add_subplot(xscale="log", xlabel="fold change")
        for i, (way, ranges) in enumerate(self.ranges.items()):
            folds = np.array(
                [np.divide(ends, float(self.fit.theta[n])) for n, ends in ranges.items()]
            )
            low, high = folds.clip(0.01, 100).T
            rows = [names.index(name) + 0.22 * i for name in ranges]
            panel.hlines(rows, low, high, [BLUE, ORANGE, "black"][i], linewidth=2.5, label=way)
        panel.axvline(1, color="black", linewidth=0.5)
        panel.set_yticks(range(len(names)), names)
        panel.set_ylim(len(names), -0.6)
        if np.ptp(np.log(panel.get_xlim())) < 2:
            panel.set_xscale("linear")
        panel.xaxis.set_major_formatter("×{x:g}")
        panel.xaxis.set_minor_formatter("")
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
        return [figure]


def _span(ends: tuple[float, float] | None) -> str:
    if ends is None:
        return ""
    low, high = ends
    if low > 0 and high == math.inf:
        return f"above {low:.3g}"
    if low == 0 and high < math.inf:
        return f"below {high:.3g}"
    if low == 0 or high > 1e12 * low:
        return "unknown"
    digits = max(3, 2 - math.floor(math.log10(max(high / low - 1, 1e-9))))
    return f"{low:.{digits}g} to {high:.{digits}g}"
