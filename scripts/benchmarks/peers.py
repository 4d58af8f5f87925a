"""Sample paths beside rebop and GillesPy2's C++ solver, which needs g++. Both are in [peers]."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fsptorch as ft
from fsptorch.model.expression import renamed
from scripts.benchmarks.large import GOUTSIAS
from scripts.benchmarks.rows import Row, timed
from scripts.benchmarks.systems import toggle_study

_PATHS = 10_000
Reaction = tuple[list[str], list[str], str, float | None]


def _reactions(model: ft.Model) -> Iterator[Reaction]:
    """The reactants, the products, the propensity, and its constant if it is mass action."""
    values = {name: repr(value) for name, value in model.parameters.items()} | {
        "gamma_y": "3.84e-4"
    }
    for reaction in model.reactions:
        left, right = (
            [
                word.split()[-1]
                for word in side.split("+")
                if word.strip()
                for _ in range(2 if word.split()[0] == "2" else 1)
            ]
            for side in reaction.scheme.split("->")
        )
        text = renamed(reaction.propensity.text, values)
        yield left, right, text, float(text.split("*")[0]) if left else None


def _rebop(model: ft.Model, start: dict[str, int], end: float) -> Callable[[], Any]:
    """By its compiled core, without the Dataset that its wrapper builds for each path."""
    import rebop

    solver = rebop.Gillespie()
    for left, right, text, constant in _reactions(model):
        solver.add_reaction(constant or text, left, right)
    solver.gillespie.set_init(start)
    run = partial(solver.gillespie.run, end, 1, params={}, sparse=None, var_names=None)
    return lambda: [run(seed=seed)[1][model.species[0]][-1] for seed in range(_PATHS)]


def _gillespy(model: ft.Model, start: dict[str, int], end: float) -> Callable[[], Any]:
    """Compiled beforehand."""
    import gillespy2 as gp

    own = gp.Model("model")
    own.add_species(
        [gp.Species(name, start.get(name, 0), mode="discrete") for name in model.species]
    )
    for i, (*sides, text, _) in enumerate(_reactions(model)):
        left, right = ({name: side.count(name) for name in side} for side in sides)
        own.add_reaction(
            gp.Reaction(f"r{i}", left, right, propensity_function=text.replace("^", "**"))
        )
    own.timespan(np.array([0, end], float))
    run = partial(gp.SSACSolver(own).run, number_of_trajectories=_PATHS, seed=1)
    return lambda: [path[model.species[0]][-1] for path in run()]


def simulation() -> Iterator[Row]:
    """10,000 paths of the toggle for 8 hours, and of Goutsias's model for 300 s."""
    toggle = toggle_study().model.replace(initial={"x": 6, "y": 30})
    for name, model, end in ("toggle", toggle, 8 * 3600), ("Goutsias", GOUTSIAS, 300):
        start = {species: int(count[0]) for species, count in model.initial.counts.items()}
        ours = partial(ft.sample_paths, model, ft.Experiment([end]), paths=_PATHS)
        counts = ours()[model.species[0]].numpy()
        for peer, build in ("rebop", _rebop), ("GillesPy2", _gillespy):
            theirs = build(model, start, end)
            runs = [(timed(partial(ours, seed=seed))[0], *timed(theirs)) for seed in range(3)]
            own, other = (min(run[side] for run in runs) for side in (0, 1))
            z = (np.mean(runs[0][2]) - counts.mean()) / counts.std() * (_PATHS / 2) ** 0.5
            detail = f"{own:.2f} s; {peer} {other:.2f} s; the means differ by {abs(z):.1f} s.e."
            yield Row(
                f"paths: {name}",
                f"{other / own:.3g}×",
                "2×",
                other >= 2 * own and abs(z) < 4,
                detail,
            )
