"""A study file, turned into the objects that the Python interface takes."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fsptorch.app.beliefs import read_prior
from fsptorch.app.designs import JUST_ONE, read_designs, read_experiment
from fsptorch.app.measured import read_data
from fsptorch.app.models import read_model
from fsptorch.app.saved import read_fit
from fsptorch.app.schema import (
    DataSection,
    DesignSection,
    MethodSection,
    SearchSection,
    StudyFile,
    built,
    read_toml,
)
from fsptorch.design.question import Question
from fsptorch.design.rank import rank
from fsptorch.design.ranking import MAX_EXPERIMENTS, Ranking
from fsptorch.design.space import Space, describe
from fsptorch.dynamics.setup import Method
from fsptorch.engine.automatic import Automatic
from fsptorch.engine.rational import ShiftInvert
from fsptorch.engine.series import Chebyshev, Uniformization
from fsptorch.engine.torchdiffeq import Torchdiffeq
from fsptorch.errors import InputError, located, unknown
from fsptorch.fsp.method import FSP
from fsptorch.information.criteria import A, Criterion, D, Ds, E
from fsptorch.information.replicates import Replicates
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior
from fsptorch.model.values import as_whole
from fsptorch.moments.method import LNA, Gaussian, SampleMoments
from fsptorch.planning.find import search
from fsptorch.planning.lab import Lab, Plate
from fsptorch.planning.schedule import Schedule
from fsptorch.planning.strategies import Annealing, Sequential
from fsptorch.protocol.cells import Cells
from fsptorch.protocol.experiment import Experiment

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
        file = StudyFile.checked(read_toml(path))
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
            earlier = [read_experiment(section, path.parent) for section in file.earlier]
        prior = read_prior(file.prior, list(model.parameters), path.parent)
        with located("replicates"):
            days = Replicates(**file.replicates.model_dump()) if file.replicates else None
        title, offered = file.title or path.name, read_designs(file, path.parent)
        return cls(
            title, file, model, prior, offered, earlier, criterion, method, days, path.parent
        )

    @property
    def designs(self) -> Space | Lab | Plate:
        """What can be run."""
        if self.offered is None:
            raise InputError(JUST_ONE)
        for table, sections in ("experiment", self.file.experiment), ("earlier", self.file.earlier):
            for section in sections:
                if section.cells is None:
                    raise InputError(f"{section.name or table}.cells: this is missing. Add it.")
        return self.offered

    @property
    def free(self) -> list[str] | None:
        """The parameters that a design is to tell of; None for all."""
        return self.file.design.free or self.file.fit.free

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
        then = _fitted_part(result["study"])
        now = _fitted_part(self.file.model_dump(exclude_none=True, mode="json"))
        changed = [key for key in now if then[key] != now[key]]
        cells = sorted(sample.fingerprint for each in self.data for sample in each.samples)
        if cells != result["cells"]:
            changed.append("data")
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
        names = "prior", "criterion", "free", "earlier", "method", "replicates"
        return shared | {name: getattr(self, name) for name in names} | {"seed": self.file.seed}

    def question(self) -> Question:
        """What is asked of a design, checked."""
        listed = isinstance(self.designs, Space)
        return Question.of(self.model, **self._arguments(), for_rank=listed)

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
