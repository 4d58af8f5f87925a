"""What a study offers: a lab, a plate, or experiments written in terms of grid variables."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import floor, isfinite, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsptorch.app.schema import ExperimentSection, RangeSection, StudyFile, built
from fsptorch.app.signals import Formula, read_signal
from fsptorch.app.views import read_view, read_views
from fsptorch.design.space import MAX_DESIGNS, Grid, Space, check_size
from fsptorch.errors import InputError, located
from fsptorch.model.expression import Expression
from fsptorch.model.values import as_mapping, as_number, as_numbers, as_whole
from fsptorch.planning.lab import Flashes, Lab, Plate, Switch
from fsptorch.protocol.experiment import Experiment

JUST_ONE = "say what can be run with just one of [experiment], [lab] and [plate]."


class _Template:
    """An experiment for each setting of the grid variables.

    Attributes:
        variables: Those that it uses.
    """

    def __init__(self, section: ExperimentSection, known: Sequence[str], folder: Path) -> None:
        self._known = known
        with located("observe"):
            self._observe = read_view(section.observe, folder)
        self.variables: set[str] = set()
        with located("times"):
            self._times = self._formulas(section.times)
        with located("cells"):
            self._cells = self._formulas(1 if section.cells is None else section.cells)
        self._inputs = {}
        for name, steps in section.inputs.items():
            with located(f'input "{name}"'):
                self._inputs[name] = read_signal(steps, name, self._formula, folder)

    def __call__(self, /, **settings: float) -> Experiment:
        """The experiment at those settings."""
        inputs = {}
        for name, signal in self._inputs.items():
            with located(f'input "{name}"'):
                inputs[name] = signal(settings)
        times, cells = ([formula(settings) for formula in f] for f in (self._times, self._cells))
        return Experiment(times, cells, self._observe, inputs)

    def _formulas(self, given: Any) -> list[Formula]:
        return [self._formula(item) for item in (given if isinstance(given, list) else [given])]

    def _formula(self, given: Any) -> Formula:
        if not isinstance(given, str):
            number = as_number(given, "each entry")
            return lambda settings: number
        with located(f'"{given:.80}"'):
            expression = Expression(given)
            expression.check_names(self._known)
        self.variables.update(expression.names)

        @cache
        def value(*numbers: float) -> float:
            scope = dict(
                zip(expression.names, torch.tensor(numbers, dtype=torch.float64), strict=True)
            )
            return float(expression(scope.__getitem__))

        return lambda settings: value(*[settings[name] for name in expression.names])


def read_experiment(section: ExperimentSection, folder: Path) -> Experiment:
    """One that uses no grid variable."""
    return _Template(section, [], folder)()


def read_designs(file: StudyFile, folder: Path) -> Space | Lab | Plate | None:
    """[experiment], [lab] or [plate], if there is one."""
    ways = sum(map(bool, [file.experiment, file.lab, file.plate]))
    if ways > 1:
        raise InputError(JUST_ONE)
    if not ways:
        return None
    if file.experiment:
        if file.search:
            raise InputError("[search] needs a [lab] or a [plate], in place of [experiment].")
        return _space(file.experiment, file.design.grid, folder)
    if file.design.grid or file.design.choose != 1:
        raise InputError("design: `grid` and `choose` go with [experiment]. Remove them.")
    if file.plate:
        settings = file.plate.model_dump()
        with located("plate"):
            settings["observe"] = read_views(file.plate.observe, folder)
            return Plate(**settings)
    assert file.lab
    settings = file.lab.model_dump(exclude_none=True)
    for name, given in file.lab.inputs.items():
        with located(f"lab.inputs.{name}"):
            settings["inputs"][name] = built(Flashes if "half_life" in given else Switch, given)
    with located("lab"):
        settings["observe"] = read_views(file.lab.observe, folder)
        return Lab(**settings)


def _space(sections: Sequence[ExperimentSection], grid: Mapping[str, Any], folder: Path) -> Space:
    """Each experiment at every combination of the grid variables that it uses."""
    axes, templates = {}, {}
    for name, given in as_mapping(grid, "design.grid").items():
        with located(f"design.grid.{name}"):
            axes[name] = _axis(given)
    for number, section in enumerate(sections, 1):
        name = section.name or f"experiment {number}"
        with located(name):
            if name in templates:
                raise InputError("two experiments have this name.")
            templates[name] = _Template(section, list(axes), folder)
    for name in axes:
        if not any(name in template.variables for template in templates.values()):
            raise InputError(f'design.grid: no experiment uses "{name}". Use it, or remove it.')
    named = len(templates) > 1 or not axes
    if named and "name" in axes:
        raise InputError('design.grid: "name" labels the experiments. Call the variable otherwise.')
    check_size(sum(prod(len(axes[v]) for v in each.variables) for each in templates.values()))
    designs = []
    for name, template in templates.items():
        with located(name):
            own = Grid(template, **{v: axes[v] for v in axes if v in template.variables})
        label = {"name": name} if named else {}
        designs += [({**label, **s}, e) for s, e in zip(own.settings, own, strict=True)]
    return Space(designs)


def _axis(given: Any) -> list[float]:
    if not isinstance(given, dict):
        return list(dict.fromkeys(as_numbers(given, "the values")))
    span = RangeSection.checked(given)
    if (span.step is None) == (span.count is None) or (span.log and span.count is None):
        raise InputError("give either step or count; log needs count.")
    if not (isfinite(span.stop - span.start) and span.start <= span.stop):
        raise InputError("start and stop must be finite, and start the smaller.")
    if span.step is not None:
        if not 0 < span.step < np.inf:
            raise InputError(f"step must be positive, not {span.step:g}.")
        count = floor(min((span.stop - span.start) / span.step, 1e18) + 1e-9) + 1
        check_size(count)
        values = span.start + span.step * np.arange(count)
    elif span.log and span.start <= 0:
        raise InputError("with log, start must be positive.")
    else:
        spaced = np.geomspace if span.log else np.linspace
        values = spaced(span.start, span.stop, as_whole(span.count, "count", 1, MAX_DESIGNS))
    return [float(f"{value:.14g}") for value in values]  # So that 0.1 + 0.2 is 0.3.
