"""The benchmark models, each written twice: for fsptorch, and by hand for the baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import fsptorch as ft
from fsptorch.app.study import Study
from scripts.benchmarks.baselines import Job

TOGGLE_STUDY = Path(__file__).parents[2] / "experiments" / "toggle.toml"


@dataclass(frozen=True)
class System:
    """A model, and the same by hand.

    Attributes:
        build: Makes the `ft.Model`.
        rates: Each reaction's rate from the counts, the parameters and the input.
        roomy: A box that holds all but a negligible part of the probability.
    """

    build: Callable[[], ft.Model]
    rates: Callable[[np.ndarray, np.ndarray, float], list]
    roomy: tuple[int, ...]

    def job(self, theta: np.ndarray, experiments: Sequence[ft.Experiment]) -> Job:
        """The baseline's view of some experiments that share an input protocol."""
        model, first = self.build(), experiments[0]
        steps = next(iter(first.inputs.values()), ft.Steps({}))
        return Job(
            model.stoichiometry,
            self.rates,
            theta,
            model.initial.states(model.species),
            [(0.0, 0.0), *zip(steps.times, steps.values, strict=True)],
            [experiment.times for experiment in experiments],
            [model.species.index(name) for name in first.observe],
        )


def _toggle_rates(counts: np.ndarray, theta: np.ndarray, uv: float) -> list:
    (x, y), (b_y, b_x, k_y, k_x, alpha_xy, alpha_yx, gamma_x) = counts, theta
    gamma_y = 3.84e-4 + 0.02 * uv**2 / (2500 + uv**3)
    make_x, make_y = b_x + k_x / (1 + alpha_yx * y**3), b_y + k_y / (1 + alpha_xy * x**2.1)
    return [make_x, gamma_x * x, make_y, gamma_y * y]


def toggle(model: ft.Model) -> System:
    """The toggle switch, as the study file has it or with another start."""
    return System(lambda: model, _toggle_rates, (170, 130))


def toggle_study() -> Study:
    """The study that ships with the project."""
    return Study.read(TOGGLE_STUDY)


def _feedback() -> ft.Model:
    reactions = [
        " -> M; k / (1 + (P / K)^2)",
        "M -> ; g * M",
        "M -> M + P; c * M",
        "P -> ; d * P",
    ]
    return ft.Model(reactions, {"k": 6.0, "K": 70.0, "g": 0.6, "c": 3.0, "d": 0.15})


def _feedback_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (m, p), (k, half, g, c, d) = counts, theta
    return [k / (1 + (p / half) ** 2), g * m, c * m, d * p]


def _titration() -> ft.Model:
    reactions = [
        " -> M; k_m",
        " -> S; k_s",
        "M + S -> C; a * M * S",
        "M -> ; g * M",
        "S -> ; g * S",
        "C -> ; d * C",
    ]
    return ft.Model(reactions, {"k_m": 4.0, "k_s": 3.0, "a": 0.15, "g": 0.3, "d": 0.4})


def _titration_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (m, s, c), (k_m, k_s, a, g, d) = counts, theta
    return [k_m, k_s, a * m * s, g * m, g * s, d * c]


# Two and three varying species. The solver's settings were chosen without them.
UNTUNED = {
    "feedback": (
        System(_feedback, _feedback_rates, (42, 380)),
        ft.Experiment([3, 10, 30], 1, ["M", "P"]),
    ),
    "titration": (
        System(_titration, _titration_rates, (46, 36, 32)),
        ft.Experiment([2, 6, 20], 1, ["M", "C"]),
    ),
}
