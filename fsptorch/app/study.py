"""A study file, turned into the objects that the Python interface takes."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fsptorch.app.beliefs import read_prior
from fsptorch.app.designs import Template, design_space
from fsptorch.app.measured import read_data, read_fit
from fsptorch.app.models import read_model
from fsptorch.app.schema import (
    DataSection,
    DesignSection,
    MethodSection,
    SearchSection,
    StudyFile,
    explain,
    read_toml,
)
from fsptorch.app.views import built, read_views
from fsptorch.design.question import Question
from fsptorch.design.rank import rank
from fsptorch.design.ranking import MAX_EXPERIMENTS, Ranking
from fsptorch.design.space import Space, describe
from fsptorch.dynamics.setup import Method
from fsptorch.engine.automatic import Automatic
from fsptorch.engine.rational import ShiftInvert
from fsptorch.engine.runge_kutta import Torchdiffeq
from fsptorch.engine.series import Chebyshev, Uniformization
from fsptorch.errors import InputError, located, unknown
from fsptorch.fsp.method import FSP
from fsptorch.information.criteria import A, Criterion, D, Ds, E
from fsptorch.information.replicates import Replicates
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior
from fsptorch.model.values import as_whole
from fsptorch.moments.method import LNA, Gaussian, SampleMoments
from fsptorch.planning.find import search
from fsptorch.planning.lab import Flashes, Lab, Plate, Switch
from fsptorch.planning.schedule import Schedule
from fsptorch.planning.strategies import Annealing, Sequential
from fsptorch.protocol.cells import Cells
from fsptorch.protocol.experiment import Experiment

_JUST_ONE = "say what can be run with just one of [experiment], [lab] and [plate]."
_MOST_LISTED = 24


@dataclass(frozen=True)
class Study:
    """What a study file says.

    Attributes:
        file: Its tables, with defaults filled in.
        folder: Where its paths start.
        offered: What can be run, if it says so.
    """

    title: str
    file: StudyFile
    model: Model
    prior: Prior
    offered: Space | Lab | Plate | None
    earlier: list[Experiment]
    criterion: Criterion
    method: Method
    replicates: Replicates | None
    folder: Path

    @classmethod
    def read(cls, path: Path, seed: int | None = None, samples: int | None = None) -> "Study":
        """Read and check the file. Paths in it start from its folder. The arguments override it."""
        try:
            file = StudyFile.model_validate(read_toml(path))
        except ValidationError as error:
            raise explain(error) from None
        file.seed = file.seed if seed is None else seed
        file.design.samples = file.design.samples if samples is None else samples
        with located("model"):
            model = read_model(file.model, path.parent)
        with located("design"):
            criterion = _criterion(file.design)
            as_whole(file.design.choose, "choose", 1, MAX_EXPERIMENTS)
        with located("method"):
            method = _method(file.method)
        with located("earlier"):
            earlier = [Template(section, [], path.parent)() for section in file.earlier]
        prior = read_prior(file.prior, list(model.parameters), path.parent)
        with located("replicates"):
            days = Replicates(**file.replicates.model_dump()) if file.replicates else None
        title, offered = file.title or path.name, _designs(file, path.parent)
        return cls(
            title, file, model, prior, offered, earlier, criterion, method, days, path.parent
        )

    @property
    def designs(self) -> Space | Lab | Plate:
        """What can be run."""
        if self.offered is None:
            raise InputError(_JUST_ONE)
        for section in [*self.file.experiment, *self.file.earlier]:
            if section.cells is None:
                raise InputError(f"{section.name or 'experiment'}.cells: this is missing. Add it.")
        return self.offered

    @cached_property
    def data(self) -> list[Cells]:
        """Its tables of cells."""
        return read_data(self.file.data, self.folder)

    def experiments(self) -> dict[str, Experiment]:
        """By name, the few that it lists, or else those of its data."""
        if isinstance(self.offered, Space) and len(self.offered) <= _MOST_LISTED:
            names = (s["name"] if [*s] == ["name"] else describe(s) for s in self.offered.settings)
            return dict(zip(names, self.offered, strict=True))
        done = [experiment for cells in self.data for experiment in cells.experiments]
        if not done:
            raise InputError(
                f"list from 1 to {_MOST_LISTED} experiments in [[experiment]], or give [data]."
            )
        return {f"measured experiment {i}": each for i, each in enumerate(done, 1)}

    def after(self, folder: Path) -> "Study":
        """The study with the values and the posterior of its fit, which is in that folder."""
        if not (folder / "result.json").exists():
            raise InputError(
                f"there is no fit in {folder}. Run `fsptorch fit`, and give its folder as --fit."
            )
        prior, result = read_fit(folder)
        if result["table"]:  # It was named on the command line.
            self.file.data = [DataSection.model_validate(each) for each in result["study"]["data"]]
        then, now = map(
            _fitted_part, (result["study"], self.file.model_dump(exclude_none=True, mode="json"))
        )
        cells = sorted(sample.fingerprint for each in self.data for sample in each.samples)
        changed = [key for key in now if then[key] != now[key]] + ["data"] * (
            cells != result["cells"]
        )
        if changed and self.file.data:
            raise InputError(
                f"the fit in {folder} had another [{changed[0]}]. Run `fsptorch fit` again."
            )
        for name in result["theta"].keys() - self.model.parameters.keys():
            raise InputError(
                f"the fit in {folder} has an {unknown('parameter', name, self.model.parameters)}"
            )
        model = self.model.replace(parameters={**self.model.parameters, **result["theta"]})
        others = [part for part in self.prior.parts if {*part[0]}.isdisjoint(prior.names)]
        days = self.replicates and replace(
            self.replicates, spread={**self.replicates.spread, **result["spread"]}
        )
        return replace(self, model=model, prior=prior | dict(others), replicates=days)

    def fit_arguments(self) -> dict[str, Any]:
        """The keywords of `fit`."""
        own = self.file.fit.model_dump(exclude_none=True, exclude={"profile"})
        shared = {"replicates": self.replicates, "method": self.method, "seed": self.file.seed}
        return {"free": self.file.design.free} | own | shared

    def _arguments(self) -> dict[str, Any]:
        shared = self.file.design.model_dump(include={"log", "add_prior", "samples"})
        names = "prior", "criterion", "earlier", "method", "replicates"
        own = {name: getattr(self, name) for name in names}
        return (
            shared
            | own
            | {"seed": self.file.seed, "free": self.file.design.free or self.file.fit.free}
        )

    def question(self) -> Question:
        """What is asked of a design, checked."""
        return Question.of(self.model, **self._arguments(), ranks=isinstance(self.designs, Space))

    def rank(self, **options: Any) -> Ranking:
        """Score the listed designs. The options are further arguments of `rank`."""
        return rank(self.model, self.designs, **self._arguments(), **options)

    def search(self, **options: Any) -> Schedule:
        """Search the lab or the plate. The options are further arguments of `search`."""
        assert isinstance(self.designs, Lab | Plate)
        settings = (self.file.search or SearchSection()).model_dump(exclude_none=True)
        if {"strategy", "chains"} & settings.keys():
            kind = Sequential if settings.get("strategy") == "Sequential" else Annealing
            settings["strategy"] = kind(settings.pop("chains", None))
        return search(self.model, self.designs, **self._arguments(), **settings, **options)


def _fitted_part(tables: dict[str, Any]) -> dict[str, Any]:
    """What a fit's posterior depends on, apart from the cells and the method."""
    part = {key: tables.get(key) for key in ("model", "prior")}
    part["replicates"] = tables.get("replicates", {}).get("spread")
    part["data"] = [each | {"file": ""} for each in tables["data"]]
    part["fit"] = [tables["fit"].get(key) for key in ("free", "bounds", "outliers")]
    return json.loads(json.dumps(part), parse_constant=str)


def _designs(file: StudyFile, folder: Path) -> Space | Lab | Plate | None:
    ways = sum(map(bool, [file.experiment, file.lab, file.plate]))
    if ways > 1:
        raise InputError(_JUST_ONE)
    if not ways:
        return None
    if file.experiment:
        if file.search:
            raise InputError("[search] needs a [lab] or a [plate], in place of [experiment].")
        return design_space(file.experiment, file.design.grid, folder)
    if file.design.grid or file.design.choose != 1:
        raise InputError("design: `grid` and `choose` go with [experiment]. Remove them.")
    if file.plate:
        with located("plate"):
            return Plate(
                **file.plate.model_dump() | {"observe": read_views(file.plate.observe, folder)}
            )
    assert file.lab
    settings = file.lab.model_dump(exclude_none=True)
    for name, given in file.lab.inputs.items():
        with located(f"lab.inputs.{name}"):
            settings["inputs"][name] = built(Flashes if "half_life" in given else Switch, given)
    with located("lab"):
        return Lab(**settings | {"observe": read_views(file.lab.observe, folder)})


def _criterion(section: DesignSection) -> Criterion:
    if (section.criterion == "Ds") != (section.interest is not None):
        raise InputError(
            'criterion = "Ds" and `interest`, the parameters that matter, go together.'
        )
    if section.interest is not None:
        return Ds(section.interest, average=section.average)
    criteria: dict[str, type[D | A | E]] = {"D": D, "A": A, "E": E}
    return criteria[section.criterion](average=section.average)


def _method(section: MethodSection) -> Method:
    methods = FSP, SampleMoments, Gaussian, LNA
    integrators = Automatic, Chebyshev, ShiftInvert, Uniformization, Torchdiffeq
    named = {kind.__name__: kind for kind in (*methods, *integrators)}
    settings = section.model_dump(exclude_none=True)
    if section.integrator:
        settings["integrator"] = named[section.integrator]()
    return built(named[settings.pop("name")], settings)
