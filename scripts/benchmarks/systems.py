"""The benchmark models, each written twice: for fsptorch, and by hand for the baselines."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import fsptorch as ft
from scripts.benchmarks.baselines import Job

TOGGLE_STUDY = Path(__file__).parents[2] / "experiments" / "toggle.toml"


@dataclass(frozen=True)
class System:
    """A model, and the same by hand.

    Attributes:
        build: Makes the `ft.Model`.
        rates: Each reaction's rate from the counts, the parameters and the input.
        roomy: A box that holds all but a negligible part of the probability.
        changes: (reaction, species), if not the model's own.
        signal: The input by hand, if it is a function of time.
    """

    build: Callable[[], ft.Model]
    rates: Callable[[np.ndarray, np.ndarray, float], list]
    roomy: tuple[int, ...]
    changes: np.ndarray | None = None
    signal: Callable[[float], float] | None = None

    def job(self, theta: np.ndarray, experiments: Sequence[ft.Experiment]) -> Job:
        """The baseline's view of some experiments that share an input protocol."""
        model, first = self.build(), experiments[0]
        steps = next(iter(first.inputs.values()), ft.Steps({}))
        return Job(
            model.stoichiometry if self.changes is None else self.changes,
            self.rates,
            theta,
            model.initial.states(model.species),
            [(0.0, 0.0), *zip(steps.times, steps.values, strict=True)],
            [experiment.times for experiment in experiments],
            [model.species.index(name) for name in first.observe],
            self.signal,
        )


def _toggle_rates(counts: np.ndarray, theta: np.ndarray, uv: float) -> list:
    (x, y), (b_y, b_x, k_y, k_x, alpha_xy, alpha_yx, gamma_x) = counts, theta
    gamma_y = 3.84e-4 + 0.02 * uv**2 / (2500 + uv**3)
    make_x, make_y = b_x + k_x / (1 + alpha_yx * y**3), b_y + k_y / (1 + alpha_xy * x**2.1)
    return [make_x, gamma_x * x, make_y, gamma_y * y]


def toggle(model: ft.Model) -> System:
    """The toggle switch, as the study file has it or with another start."""
    return System(lambda: model, _toggle_rates, (260, 190))


@dataclass(frozen=True)
class Toggle:
    """What the toggle's study file says."""

    model: ft.Model
    designs: ft.Grid
    prior: ft.Prior


def _pulse(beta: float, dt: float, uv: float) -> ft.Experiment:
    steps = ft.Steps({3600: uv, 3600 * (1 + beta): 0})
    return ft.Experiment(3600 * dt * np.arange(1, 4), 100, ["x", "y"], {"UV": steps})


def toggle_study() -> Toggle:
    """Read without the command's libraries, which a GPU machine may lack."""
    file = tomllib.loads(TOGGLE_STUDY.read_text("utf-8"))
    x, y, p = np.loadtxt(TOGGLE_STUDY.with_name("toggle_start.csv"), delimiter=",", skiprows=1).T
    ((names, belief),) = file["prior"].items()
    return Toggle(
        ft.Model(**file["model"] | {"initial": ft.StateTable({"x": x, "y": y}, p)}),
        ft.Grid(_pulse, beta=[1, 2, 3, 4], dt=np.arange(1, 7, 0.5), uv=range(1, 15)),
        ft.Prior({tuple(names.split(", ")): ft.lognormal(**belief)}),
    )


def by_protocol(designs: Sequence[ft.Experiment]) -> list[list[int]]:
    """The toggle designs, grouped by their UV pulse."""
    groups: dict[ft.Steps, list[int]] = {}
    for index, experiment in enumerate(designs):
        groups.setdefault(experiment.inputs["UV"], []).append(index)
    return list(groups.values())


def _telegraph_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (on, rna), (k_on, k_off, k_r, gamma) = counts, theta
    return [k_on * (1 - on), k_off * on, k_r * on, gamma * rna]


def telegraph_job(theta: np.ndarray, experiments: Sequence[ft.Experiment]) -> Job:
    """The bursting gene on the two axes that a skilled user would keep: on or not, and RNA."""
    changes, start = [[1, 0], [-1, 0], [0, 1], [0, -1]], (np.zeros((1, 2), int), np.ones(1))
    times = [experiment.times for experiment in experiments]
    return Job(changes, _telegraph_rates, theta, start, [(0.0, 0.0)], times, [1])


def _cascade() -> ft.Model:
    reactions = [" -> A; k_a", "A -> ; g * A", " -> B; k_b * A^2 / (K^2 + A^2)", "B -> ; d * B"]
    return ft.Model(reactions, {"k_a": 40.0, "g": 1.0, "k_b": 50.0, "K": 35.0, "d": 0.4})


def _cascade_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (a, b), (k_a, g, k_b, half, d) = counts, theta
    return [k_a, g * a, k_b * a**2 / (half**2 + a**2), d * b]


def _dimers() -> ft.Model:
    reactions = [
        " -> M; k / (1 + D / K)",
        "M -> ; g * M",
        "M -> M + P; c * M",
        "P -> ; d * P",
        "2 P -> D; a * P * (P - 1) / 2",
        "D -> ; d * D",
    ]
    return ft.Model(reactions, {"k": 2.5, "K": 5.0, "g": 0.8, "c": 1.5, "d": 0.2, "a": 0.05})


def _dimers_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (m, p, dimer), (k, half, g, c, d, a) = counts, theta
    return [k / (1 + dimer / half), g * m, c * m, d * p, a * p * (p - 1) / 2, d * dimer]


def _feedback() -> ft.Model:
    reactions = [" -> U; k / (1 + V / K)", "U -> ; g * U", " -> V; c * U", "V -> ; d * V"]
    return ft.Model(reactions, {"k": 90.0, "K": 40.0, "g": 0.9, "c": 0.8, "d": 0.35})


def _feedback_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (u, v), (k, half, g, c, d) = counts, theta
    return [k / (1 + v / half), g * u, c * u, d * v]


def _three_stage() -> ft.Model:
    reactions = [" -> G; a * (1 - G)", "G -> ; b * G", " -> M; k * G", "M -> ; g * M"]
    reactions += [" -> P; c * M", "P -> ; d * P"]
    return ft.Model(reactions, {"a": 0.4, "b": 0.6, "k": 7.0, "g": 0.9, "c": 2.2, "d": 0.15})


def _three_stage_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (on, m, p), (a, b, k, g, c, d) = counts, theta
    return [a * (1 - on), b * on, k * on, g * m, c * m, d * p]


def _kinase() -> ft.Model:
    reactions = [
        " -> S; k",
        "S -> P; v * S / (K + S)",
        "P -> S; q * P",
        "S -> ; g * S",
        "P -> ; d * P",
    ]
    return ft.Model(reactions, {"k": 28.0, "v": 70.0, "K": 45.0, "q": 0.45, "g": 0.25, "d": 0.3})


def _kinase_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (s, p), (k, v, half, q, g, d) = counts, theta
    return [k, v * s / (half + s), q * p, g * s, d * p]


def _feedforward() -> ft.Model:
    reactions = [" -> A; k", "A -> ; g * A", " -> B; c * A", "B -> ; d * B"]
    reactions += [" -> Z; v * A / (1 + B / K)", "Z -> ; g * Z"]
    return ft.Model(reactions, {"k": 3.0, "g": 1.0, "c": 0.5, "d": 0.45, "v": 1.8, "K": 3.0})


def _feedforward_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (a, b, z), (k, g, c, d, v, half) = counts, theta
    return [k, g * a, c * a, d * b, v * a / (1 + b / half), g * z]


def _titration() -> ft.Model:
    reactions = [" -> M; k", " -> S; q", "M + S -> C; a * M * S", "C -> S; c * C"]
    reactions += ["M -> ; g * M", "S -> ; d * S"]
    return ft.Model(reactions, {"k": 4.0, "q": 1.2, "a": 0.08, "c": 0.7, "g": 0.5, "d": 0.3})


def _titration_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (m, s, bound), (k, q, a, c, g, d) = counts, theta
    return [k, q, a * m * s, c * bound, g * m, d * s]


def _antitoxin() -> ft.Model:
    reactions = [" -> T; k", " -> A; q", "T + A -> ; a * T * A", "T -> ; g * T", "A -> ; d * A"]
    return ft.Model(reactions, {"k": 48.0, "q": 55.0, "a": 0.008, "g": 0.35, "d": 0.6})


def _antitoxin_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (toxin, anti), (k, q, a, g, d) = counts, theta
    return [k, q, a * toxin * anti, g * toxin, d * anti]


def _export() -> ft.Model:
    reactions = [" -> N; k / (1 + (P / K)^2)", "N -> C; e * N", "C -> ; g * C"]
    reactions += [" -> P; c * C", "P -> ; d * P"]
    return ft.Model(reactions, {"k": 7.0, "K": 9.0, "e": 1.4, "g": 0.8, "c": 0.9, "d": 0.5})


def _export_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (n, cyto, p), (k, half, e, g, c, d) = counts, theta
    return [k / (1 + (p / half) ** 2), e * n, g * cyto, c * cyto, d * p]


def _enzyme() -> ft.Model:
    reactions = [" -> E; q", "E -> ; g * E", " -> S; k", "S -> P; v * E * S / (K + S)"]
    reactions += ["S -> ; d * S", "P -> ; g * P"]
    return ft.Model(reactions, {"q": 2.0, "g": 0.6, "k": 7.0, "v": 2.2, "K": 6.0, "d": 0.45})


def _enzyme_rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
    (e, s, p), (q, g, k, v, half, d) = counts, theta
    return [q, g * e, k, v * e * s / (half + s), d * s, g * p]


# The solver's settings were chosen without these.
UNTUNED = {
    "antitoxin": (
        System(_antitoxin, _antitoxin_rates, (175, 135)),
        ft.Experiment([1, 4, 14], 1, ["T", "A"]),
    ),
    "export": (
        System(_export, _export_rates, (30, 38, 52)),
        ft.Experiment([1.5, 5, 16], 1, ["N", "C", "P"]),
    ),
    "enzyme": (
        System(_enzyme, _enzyme_rates, (29, 52, 43)),
        ft.Experiment([1, 4, 14], 1, ["E", "S", "P"]),
    ),
}
# These helped to choose them.
TUNED = {
    "titration": (
        System(_titration, _titration_rates, (34, 30, 26)),
        ft.Experiment([2, 6, 18], 1, ["M", "S", "C"]),
    ),
    "kinase": (
        System(_kinase, _kinase_rates, (145, 140)),
        ft.Experiment([1.5, 5, 15], 1, ["S", "P"]),
    ),
    "feedforward": (
        System(_feedforward, _feedforward_rates, (28, 36, 48)),
        ft.Experiment([1, 4, 12], 1, ["A", "B", "Z"]),
    ),
    "three-stage": (
        System(_three_stage, _three_stage_rates, (2, 42, 330)),
        ft.Experiment([3, 12, 36], 1, ["M", "P"]),
    ),
    "feedback": (
        System(_feedback, _feedback_rates, (150, 210)),
        ft.Experiment([1, 4, 16], 1, ["U", "V"]),
    ),
    "cascade": (
        System(_cascade, _cascade_rates, (130, 190)),
        ft.Experiment([2, 5, 15], 1, ["A", "B"]),
    ),
    "dimers": (
        System(_dimers, _dimers_rates, (26, 60, 40)),
        ft.Experiment([3, 10, 30], 1, ["M", "P", "D"]),
    ),
}


def _chain(length: int, birth: float, speed: float = 1.0) -> System:
    """A molecule passes through forms, the first of which it leaves at that speed."""
    names = [f"X{n}" for n in range(length)]
    reactions = [f"{a} -> {b}; r{a} * {a}" for a, b in zip(names, [*names[1:], ""], strict=True)]
    values = {"k": birth} | {f"r{a}": 1 + n / 7 for n, a in enumerate(names)}
    return System(
        lambda: ft.Model([" -> X0; k", *reactions], values | {"rX0": speed}),
        lambda counts, theta, _: [theta[0], *(theta[1:, None] * counts)],
        (int(birth / speed + 9 * (birth / speed) ** 0.5) + 7,)
        + (int(birth + 9 * birth**0.5) + 7,) * (length - 1),
    )


def _bumps(count: int) -> System:
    """A birth rate that is a sum of bumps along the count, each with its own height."""
    terms = " + ".join(f"h{n} / (1 + (X / 3 - {n})^2)" for n in range(count))
    values = {f"h{n}": 20.0 for n in range(count)} | {"g": 1.0}
    return System(
        lambda: ft.Model([f" -> X; {terms}", "X -> ; g * X"], values),
        lambda counts, theta, _: [
            sum(h / (1 + (counts[0] / 3 - n) ** 2) for n, h in enumerate(theta[:-1])),
            theta[-1] * counts[0],
        ],
        (130,),
    )


def _bursts(mean: float) -> System:
    """The baseline has a reaction for each size of burst, down to a chance of 1e-10."""
    sizes = np.arange(1, int(23 * mean))

    def rates(counts: np.ndarray, theta: np.ndarray, _: float) -> list:
        k, b, g = theta
        return [*(k * (b / (1 + b)) ** sizes / (1 + b)), g * counts[0]]

    reactions = [" -> geometric(b) P; k", "P -> ; g * P"]
    model = partial(ft.Model, reactions, {"k": 1.0, "b": mean, "g": 0.3})
    return System(model, rates, (int(48 * mean),), np.append(sizes, -1)[:, None])


def _lit_gene() -> ft.Model:
    reactions = [" -> G; a * u * (1 - G)", "G -> ; b * G", " -> R; k * G", "R -> ; g * R"]
    return ft.Model(reactions, {"a": 0.5, "b": 0.2, "k": 5.0, "g": 0.1}, inputs={"u": 0})


def _lit_gene_rates(counts: np.ndarray, theta: np.ndarray, light: float) -> list:
    (on, rna), (a, b, k, g) = counts, theta
    return [a * light * (1 - on), b * on, k * on, g * rna]


_LIT_GENE = System(_lit_gene, _lit_gene_rates, (2, 130))
_PULSES = ft.Steps({t: t % 2 for t in range(1, 201)})


def _stressed() -> ft.Model:
    reactions = [" -> G; a * t * exp(-t / 4) * (1 - G)", "G -> ; b * G", " -> N; k * G"]
    reactions += ["N -> C; e * N", "C -> ; g * C"]
    return ft.Model(reactions, {"a": 0.5, "b": 0.3, "k": 8.0, "e": 0.6, "g": 0.25})


def _stressed_rates(counts: np.ndarray, theta: np.ndarray, stress: float) -> list:
    (on, nuclear, cyto), (a, b, k, e, g) = counts, theta
    return [a * stress * (1 - on), b * on, k * on, e * nuclear, g * cyto]


def _watching(system: System) -> tuple[System, ft.Experiment]:
    return system, ft.Experiment([0.5, 2, 6], 1, system.build().species)


SIZES = {
    "10 states": _watching(_chain(1, 0.5)),
    "1 species": _watching(_chain(1, 800)),
    "30 parameters": _watching(_bumps(29)),
    "2 species, stiff": _watching(_chain(2, 30, 3000)),
    "4 species": _watching(_chain(4, 0.4)),
    "5 species": _watching(_chain(5, 0.06)),
    "bursts of 20": _watching(_bursts(20)),
    "a smooth signal": (
        System(_stressed, _stressed_rates, (2, 55, 85), signal=lambda t: t * np.exp(-t / 4)),
        ft.Experiment([2, 8, 25], 1, ["N", "C"]),
    ),
    "100 pulses": (_LIT_GENE, ft.Experiment([50, 100, 200], 1, ["R"], {"u": _PULSES})),
    "1,000 times": (
        _LIT_GENE,
        ft.Experiment(np.linspace(1.1, 101, 1000), 1, ["R"], {"u": ft.Steps({1: 1})}),
    ),
}
